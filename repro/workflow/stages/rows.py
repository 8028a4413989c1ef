"""Builds the rows of table.csv from the scores of each cell and seed."""

import json
import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from statistics import fmean, stdev

import pandas as pd

from repro.core.types import INCEPTION_2015, Cell, Record, format_spacing
from repro.models.identity import identify_weights
from repro.scoring.estimate import COLUMNS as ESTIMATE_COLUMNS
from repro.storage.files import read_record
from repro.verification.verdict import FID_METRIC, PIXEL_METRIC, Row
from repro.workflow.planning import migrations, paths, state, stores
from repro.workflow.planning.jobs import get_dataset_name
from repro.workflow.planning.labels import apply_label, get_row_labels
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.redaction import redact_record
from repro.workflow.stages.scores import OPTIONAL_METRIC_COLUMNS
from repro.workflow.stages.weights_columns import get_weights_columns

_OPTIONAL_COLUMNS = ("fid", "evaluations", "influences", "failure", *ESTIMATE_COLUMNS)
_MISSING_SCORE = "missing: a job failed before this cell was scored"


def build_table_rows(
    plan: Plan, model_name: str, cells: Sequence[Cell], scores: list[Record], provenance: Record
) -> list[Record]:
    """Return one row per cell. A cell fails if any seed has a failure or no score."""
    labels, rows = get_row_labels(plan.config.grid), []
    failures = {state.get_cell(score): score for score in reversed(scores) if "failure" in score}
    aggregates = _aggregate_seeds([score for score in scores if "failure" not in score])
    custom_model = plan.inputs[model_name].custom_model
    for cell in cells:
        score = failures.get(cell) or aggregates.get(cell, {})
        if cell not in failures and score.get("seeds", 0) < len(plan.seeds):
            score = {"failure": _MISSING_SCORE}
        if not (cell.sampler or "failure" in score):
            score = migrations.upgrade_score(score, plan.get_nfe(model_name, cell))
        functions = {
            "sampler_code": plan.get_custom_sampler(cell),
            "model_code": custom_model.function if custom_model else None,
        }
        kwargs = plan.get_sampler_row(cell).kwargs if cell.sampler else {}
        rows.append(
            {
                **_get_scoring_columns(plan, get_dataset_name(model_name)),
                "n": plan.config.sampling.n,
                **{name: f.hash_source(plan.work) for name, f in functions.items() if f},
                **({"sampler_kwargs": json.dumps(redact_record(kwargs))} if kwargs else {}),
                "spacing": format_spacing(plan.get_dataset(model_name).spacing),
                "seed": plan.config.seed,
                "precision": stores.read_precision(plan, model_name),
                **get_weights_columns(identify_weights(provenance["model"], plan.known_weights)),
                **provenance["reference"],
                "file_format": "npz",
                "clip_sample": "False",
                **dict.fromkeys(_OPTIONAL_COLUMNS),
                **score,
                **apply_label(labels, cell)._asdict(),
            }
        )
    return rows


def build_external_rows(plan: Plan, dataset_name: str) -> list[Record]:
    """Return a row for each cell with external samples. It has no column about their sampling."""
    records, rows = state.read_external_records(plan), []
    for cell, path in plan.config.grid.get_external_samples().items():
        rows.append(
            {
                **_get_scoring_columns(plan, dataset_name),
                **cell._asdict(),
                "n": plan.count_external_samples(path),
                "sample_source": Path(path).name,
                "file_format": plan.external_samples[path].file_format or None,
                **records[cell].get("reference", {}),
                **dict.fromkeys(_OPTIONAL_COLUMNS),
                **records[cell].get("score", {"failure": _MISSING_SCORE}),
            }
        )
        rows[-1]["influences"] = tuple(rows[-1]["influences"] or ()) or None  # a `Row` is hashed
    return rows


def _get_scoring_columns(plan: Plan, dataset_name: str) -> Record:
    scoring = plan.config.scoring
    return {
        "dataset": dataset_name,
        "tolerance": scoring.tolerance,
        "metric": FID_METRIC if scoring.metric == "inception" else PIXEL_METRIC,
        "inception": _read_inception_identity(plan),
        "inception_sha256": plan.extractor.weights_sha256,
    }


def convert_to_row(columns: Record) -> Row:
    return Row(**{f.name: columns[f.name] for f in fields(Row) if f.name in columns})


def _aggregate_seeds(scores: list[Record]) -> dict[Cell, Record]:
    """Return one score per cell. Columns that are not aggregated come from its first seed."""
    if not scores:
        return {}
    # The error of the extrapolation is common to all seeds, so the interval's bounds are averaged.
    mean_columns = ("fid", *ESTIMATE_COLUMNS, "evaluations", *OPTIONAL_METRIC_COLUMNS)
    aggregations = {column: (column, _compute_mean) for column in mean_columns} | {
        "seeds": ("fid", len),
        "fid_spread": ("fid", lambda values: stdev(values) if len(values) > 1 else None),
        "standard_error": ("standard_error", _combine_standard_errors),
        "influences": ("influences", _average_influences),
        "sampling_seconds": ("sampling_seconds", lambda values: round(fmean(values), 3)),
        "device": ("device", _join_distinct),
        "versions": ("versions", _join_distinct),
    }
    columns = ["eta", "steps", *{column for column, _ in aggregations.values()}]
    frame = pd.DataFrame(scores, columns=columns).reset_index(names="score_index")
    groups = frame.groupby(["eta", "steps"], sort=False)
    table = groups.agg(score_index=("score_index", "first"), **aggregations)
    table = table.set_index("score_index").astype(object)
    return {
        state.get_cell(scores[index]): scores[index] | aggregate
        for index, aggregate in zip(
            table.index, table.where(table.notna(), None).to_dict("records"), strict=True
        )
    }


def _compute_mean(values: pd.Series) -> float | None:
    return None if values.hasnans else fmean(values)


def _combine_standard_errors(errors: pd.Series) -> float | None:
    return None if errors.hasnans else math.hypot(*errors) / len(errors)


def _average_influences(influences: pd.Series) -> tuple[float, ...] | None:
    return None if influences.hasnans else tuple(map(fmean, zip(*influences, strict=True)))


def _join_distinct(texts: pd.Series) -> str:
    return "; ".join(sorted(set(texts.str.split("; ").explode())))


def _read_inception_identity(plan: Plan) -> str | None:
    if plan.extractor.metric != "inception":
        return None
    path = paths.get_output_path(plan, "inception")
    if plan.extractor.weights:
        return read_record(path).get("inception") if path.exists() else None
    return INCEPTION_2015
