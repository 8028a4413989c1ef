"""Creates a plan from a config."""

import os
import re
from pathlib import Path

from repro.acceleration.gpus import list_visible_gpus
from repro.config.schema import TRAIN, Config
from repro.core.errors import InputError
from repro.core.types import RowName
from repro.data.sources import open_test_images
from repro.models.custom_code import CustomFunction
from repro.models.identity import list_known_weights
from repro.models.sources import classify_source
from repro.scoring import inception_score, precision_recall
from repro.scoring.fid import fingerprint_set
from repro.storage.files import fingerprint_files, make_absolute
from repro.workflow.planning.directory import check_work_directory
from repro.workflow.planning.external_samples import inspect_external_samples
from repro.workflow.planning.graph import build_job_graph
from repro.workflow.planning.inputs import (
    create_extractor,
    get_extractor_name,
    inspect_inputs,
    require_same_size,
)
from repro.workflow.planning.labels import check_row_labels
from repro.workflow.planning.plan import Plan

_DEFAULT_CLUSTER_WORKERS = 8


def create_plan(config: Config, on_cluster: bool = False) -> Plan:
    """Validate and hash every input, without writing to the output directory."""
    config = _resolve_paths(config)
    output_directory = Path(str(config.out))
    check_work_directory(output_directory)
    # Snakemake puts the path between double quotes in a shell command.
    if on_cluster and (character := re.search(r'[$`"\\]', str(output_directory.resolve()))):
        raise InputError(
            f"Snakemake cannot pass the {character[0]} in {config.out} to cluster jobs; "
            "choose another --out"
        )
    work, extractor = output_directory / "work", create_extractor(config)
    check_row_labels(config.grid)
    external_samples = {
        path: inspect_external_samples(Path(path))
        for path in config.grid.get_external_samples().values()
    }
    _check_sample_counts(config, [samples.image_count for samples in external_samples.values()])
    inputs, model_aliases = {}, {}
    for dataset_name in config.datasets:
        models = inspect_inputs(dataset_name, config, extractor, work, external_samples)
        names_by_key: dict[str, str] = {}
        for name, model in models.items():
            if (first_name := names_by_key.setdefault(model.model_key, name)) == name:
                inputs[name] = model
            else:
                model_aliases[name] = first_name
    sampler_names = {row.sampler for row in config.grid.list_sampler_rows() if ":" in row.sampler}
    gpus = [] if on_cluster or config.device == "cpu" else list_visible_gpus()
    plan = Plan(
        config=config,
        inputs=inputs,
        model_aliases=model_aliases,
        external_samples=external_samples,
        samplers={name: CustomFunction.find(name, work) for name in sorted(sampler_names)},
        sampler_file_keys=_fingerprint_sampler_files(config),
        extractor_name=get_extractor_name(extractor),
        known_weights=list_known_weights(),
        on_cluster=on_cluster,
        gpus=gpus,
        workers=_count_workers(config, len(gpus), on_cluster),
    )
    if config.table2.n and isinstance(source := plan.table2_source, Path):
        dataset_name = config.table2_dataset
        images = open_test_images(source, dataset_name)
        expected_shape = inputs[dataset_name].shape or images.shape
        require_same_size(expected_shape, images.shape, str(source), dataset_name)
        plan.table2_key = fingerprint_set(images, source)
    plan.jobs = build_job_graph(plan)
    return plan


def _fingerprint_sampler_files(config: Config) -> dict[RowName, str]:
    """Hash the existing files that are values of each row's `kwargs`, such as a checkpoint."""
    keys: dict[RowName, str] = {}
    for row in config.grid.list_sampler_rows():
        paths = (make_absolute(v) for _, v in sorted(row.kwargs.items()) if isinstance(v, str))
        # Unlike `Path.is_file`, it does not raise for text that is too long to be a path.
        if files := list(filter(os.path.isfile, paths)):
            keys[row.name] = fingerprint_files(files)
    return keys


def _check_sample_counts(config: Config, external_counts: list[int]) -> None:
    count = min([config.sampling.n, *external_counts])
    for key, minimum in (
        ("inception_score", inception_score.MIN_SAMPLES),
        ("precision_recall", precision_recall.MIN_SAMPLES),
    ):
        if key in config.scoring.optional_metrics and count < minimum:
            raise InputError(f"scoring.{key} needs {minimum} samples per cell, not {count}")


def _count_workers(config: Config, gpu_count: int, on_cluster: bool) -> int:
    required_counts = {"sampling.workers": config.sampling.workers}
    if config.needs_model and any(d.model == TRAIN for d in config.datasets.values()):
        required_counts["training.processes"] = config.training.processes
    for key, required_count in required_counts.items():
        if required_count and 0 < gpu_count < required_count:
            raise InputError(f"{key} is {required_count}, but only {gpu_count} GPUs are visible")
    default_count = _DEFAULT_CLUSTER_WORKERS if on_cluster else max(1, gpu_count)
    return config.sampling.workers or default_count


def _resolve_paths(config: Config) -> Config:
    """Make paths absolute, because jobs run in `work/`, and drop unselected data sets."""

    def resolve_path(text: str | None) -> str | None:
        return text and str(make_absolute(text))

    def resolve_source(source: str | None) -> str | None:
        if source in (None, TRAIN) or not config.needs_model:
            return source
        is_local = classify_source(str(source)) in ("directory", "file")
        return resolve_path(source) if is_local else source

    content = config.model_dump()
    for entry in content["grid"]["cells"] or ():
        entry["samples"] = resolve_path(entry["samples"])
    content["out"] = resolve_path(config.out)
    content["scoring"]["inception_weights"] = resolve_path(config.scoring.inception_weights)
    content["table2"]["images"] = resolve_path(config.table2.images)
    content["datasets"] = {}
    for dataset_name, dataset in config.get_selected_datasets().items():
        paths = {key: resolve_path(getattr(dataset, key)) for key in ("images", "reference")}
        paths |= {key: resolve_source(getattr(dataset, key)) for key in ("model", "init_from")}
        others = {label: resolve_source(source) for label, source in dataset.other_models.items()}
        content["datasets"][dataset_name] = dataset.model_dump() | paths | {"other_models": others}
    return Config.model_validate(content)
