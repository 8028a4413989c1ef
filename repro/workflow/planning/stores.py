"""Locates samples, features and scores. Their keys depend on the stored model and precision."""

from pathlib import Path
from typing import get_args

from repro.core.types import AS_GIVEN, Cell, Precision, Record
from repro.revisions import get_revision
from repro.storage.files import compute_fingerprint, read_optional_record, read_record
from repro.storage.shards import ShardStore
from repro.workflow.planning import migrations, paths
from repro.workflow.planning.graph import OUTPUT_PATTERNS
from repro.workflow.planning.jobs import get_dataset_name
from repro.workflow.planning.keys import get_sampler_key, get_sampling_key
from repro.workflow.planning.plan import Plan

_EXPLICIT_PRECISIONS = [precision for precision in get_args(Precision) if precision != "auto"]


def has_model(plan: Plan, model_name: str) -> bool:
    return paths.get_model_path(plan, model_name).exists()


def read_model_id(plan: Plan, model_name: str) -> str:
    """Return the hash of the weights and the noise schedule."""
    return str(read_record(paths.get_model_path(plan, model_name))["id"])


def read_precision(plan: Plan, model_name: str) -> str:
    """Return the precision of the samples. `auto` is float32 until a job has selected another."""
    if plan.inputs[model_name].custom_model:
        return AS_GIVEN
    is_automatic = plan.config.sampling.precision == "auto"
    if not (is_automatic and paths.get_precision_path(plan, model_name).exists()):
        return plan.nominal_precision
    if choice := read_precision_choice(plan, model_name):
        return str(choice["precision"])
    # The record is corrupt, but the directory of any samples identifies their precision.
    for precision in _EXPLICIT_PRECISIONS if has_model(plan, model_name) else ():
        if _has_samples(plan, model_name, precision):
            return str(precision)
    return plan.nominal_precision


def read_precision_choice(plan: Plan, model_name: str) -> Record:
    """Return an empty record if the choice is missing or corrupt."""
    choice = read_optional_record(paths.get_precision_path(plan, model_name))
    return choice if choice.get("precision") in _EXPLICIT_PRECISIONS else {}


def has_started_sampling(plan: Plan, model_name: str) -> bool:
    """Return whether this grid or an earlier one has fixed the model's precision."""
    score_paths = plan.work.glob(
        OUTPUT_PATTERNS["fid"].format(job=f"{get_dataset_name(model_name)}-*")
    )
    return (
        bool(read_precision_choice(plan, model_name))
        or _has_samples(plan, model_name, read_precision(plan, model_name))
        or any(  # samples may be deleted once they are scored
            record["model"]["id"] == read_model_id(plan, model_name)
            and migrations.get_recorded_precision(record, "float32") == "float32"
            for record in filter(None, map(read_optional_record, score_paths))
        )
    )


def get_sample_store(
    plan: Plan, model_name: str, cell: Cell, seed: int | None = None
) -> ShardStore:
    """The model must exist, because the directory name contains its ID."""
    has_named_spacing = isinstance(plan.get_dataset(model_name).spacing, str)
    has_all_timesteps = has_named_spacing and cell.steps == plan.inputs[model_name].T
    ignores_spacing = has_all_timesteps or bool(cell.sampler)
    seed = plan.config.seed if seed is None else seed
    precision = read_precision(plan, model_name)
    directory = _get_cells_directory(plan, model_name, seed, precision, ignores_spacing)
    row_name = f"eta{cell.eta}"
    if cell.sampler:
        prefix = "own" if plan.get_custom_sampler(cell) else plan.get_sampler_row(cell).sampler
        row_name = f"{prefix}-{get_sampler_key(plan, cell)}"
    return ShardStore(directory / f"S{cell.steps}-{row_name}", "images")


def get_feature_store(
    plan: Plan, model_name: str, cell: Cell, seed: int | None = None
) -> ShardStore:
    sample_directory = get_sample_store(plan, model_name, cell, seed).directory
    return ShardStore(sample_directory / plan.extractor_name, "features")


def get_score_path(
    plan: Plan, model_name: str, cell: Cell, seed: int, n: int, is_failure: bool = False
) -> Path:
    """Scores are stored outside the sample directory, which the user may delete."""
    features = get_feature_store(plan, model_name, cell, seed).directory.relative_to(plan.work)
    reference_name = paths.get_reference_path(plan, model_name).name
    key = compute_fingerprint(features.as_posix(), n, reference_name, get_revision("scores"))
    directory = paths.FAILURES_DIRECTORY if is_failure else paths.SCORES_DIRECTORY
    return plan.work / directory / f"{get_dataset_name(model_name)}-{key}.json"


def find_score_path(plan: Plan, model_name: str, cell: Cell, seed: int, n: int) -> Path | None:
    """Return the path of the cell's stored score or failure, if there is one."""
    for is_failure in (False, True) if has_model(plan, model_name) else ():
        if (path := get_score_path(plan, model_name, cell, seed, n, is_failure)).exists():
            return path
    return None


def _get_cells_directory(
    plan: Plan, model_name: str, seed: int, precision: str, ignores_spacing: bool
) -> Path:
    sampling_key = get_sampling_key(plan, model_name, seed, precision, ignores_spacing)
    key = compute_fingerprint(read_model_id(plan, model_name), sampling_key)
    return plan.work / "cells" / f"{get_dataset_name(model_name)}-{key}"


def _has_samples(plan: Plan, model_name: str, precision: str) -> bool:
    return any(
        _get_cells_directory(plan, model_name, plan.config.seed, precision, flag).exists()
        for flag in (False, True)
    )
