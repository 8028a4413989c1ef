"""Build the tables for a paper, one per metric, independently of the output format."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from repro.reporting.methods import Column, Method, describe_external_samples
from repro.verification import paper
from repro.verification.verdict import CRASHED, FID_METRIC, Row, is_near_paper_sample_count

_INCOMPARABLE_MARK = "‡"
_ABSENT_TEXT = "–"


class Metric(NamedTuple):
    field: str  # of `Row`
    name: str
    identifier: str  # the suffix of the LaTeX label
    decimals: int
    is_higher_better: bool = False
    scale: int = 1

    @property
    def capitalized_name(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def format_value(self, row: Row) -> str:
        value = getattr(row, self.field)
        return "" if value is None else f"{self.scale * value:.{self.decimals}f}"


OPTIONAL_METRICS = (
    Metric("kid", "KID × 1000", "kid", 2, scale=1000),
    Metric("inception_score", "Inception Score", "is", 2, is_higher_better=True),
    Metric("feature_precision", "precision", "precision", 3, is_higher_better=True),
    Metric("feature_recall", "recall", "recall", 3, is_higher_better=True),
)


class _Protocol(NamedTuple):
    """Two values are comparable if these fields are equal."""

    sample_count: int
    metric: str
    reference: str | None
    inception: str | None


@dataclass(frozen=True)
class TableEntry:
    text: str
    margin: str = ""  # the text after ±
    mark: str = ""
    is_best: bool = False

    @property
    def is_absent(self) -> bool:
        return self.text == _ABSENT_TEXT


@dataclass(frozen=True)
class MetricTable:
    identifier: str
    title: str
    notes: list[str]
    headings: list[str]
    entries: dict[Method, list[TableEntry]]


def get_distance_metric(rows: Sequence[Row]) -> Metric:
    name = " or ".join(sorted({row.metric or FID_METRIC for row in rows}))
    if all(row.is_fid for row in rows):
        return Metric("fid", name, "fid", 2)
    return Metric("fid", name, "distance", 3)  # pixel distances differ in the third decimal


def get_displayed_distance(row: Row) -> float | None:
    """Return the estimate if there is one, the measured value otherwise, or None if invalid."""
    value = estimate.value if (estimate := row.full_sample_estimate) else row.fid
    return value if value is not None and math.isfinite(value) and not row.failure else None


def format_sample_counts(rows: Sequence[Row]) -> str:
    return " or ".join(f"{n:,}" for n in sorted({row.n for row in rows}))


def build_metric_tables(methods: Sequence[Method], columns: Sequence[Column]) -> list[MetricTable]:
    """Return the table of the distance, then one for each optional metric that has a value."""
    rows = [row for method in methods for row in method.rows]
    metrics = [metric for metric in OPTIONAL_METRICS if any(map(metric.format_value, rows))]
    return [
        _build_table(metric, methods, columns) for metric in [get_distance_metric(rows), *metrics]
    ]


def _build_table(
    metric: Metric, methods: Sequence[Method], columns: Sequence[Column]
) -> MetricTable:
    rows = [row for method in methods for row in method.rows]
    scored_rows = [row for row in rows if _get_value(metric, row) is not None]
    protocols = Counter(_get_protocol(metric, row) for row in scored_rows or rows)
    protocol = protocols.most_common(1)[0][0]
    entries: dict[Method, list[TableEntry]] = {method: [] for method in methods}
    for column in columns:
        column_entries = _format_column(metric, column, protocol)
        for method in methods:
            entries[method].append(column_entries.get(method, TableEntry(_ABSENT_TEXT)))
    notes = _describe_margins(metric, scored_rows)
    if any(entry.is_best for method_entries in entries.values() for entry in method_entries):
        notes.append("The best value of each column is in bold.")
    if other_rows := [row for row in scored_rows if _get_protocol(metric, row) != protocol]:
        notes.append(
            f"{_INCOMPARABLE_MARK} Not comparable with the unmarked values: the sample count "
            f"({format_sample_counts(other_rows)}), reference or feature network differs."
        )
    notes += describe_external_samples(rows)
    headings = [column.heading for column in columns]
    if any(row.sample_source and not row.nfe for row in rows):
        notes.append("Their NFE is unknown, so they are listed by their step count S.")
    elif len({heading.partition(" = ")[0] for heading in headings}) > 1:
        notes.append("Cells of unknown NFE are listed by their step count S.")
    title = _format_title(metric, scored_rows or rows, protocol.sample_count)
    return MetricTable(metric.identifier, title, notes, headings, entries)


def _format_title(metric: Metric, rows: Sequence[Row], sample_count: int) -> str:
    is_estimated = metric.field == "fid" and all(row.full_sample_estimate for row in rows)
    name = f"Estimated {metric.name}" if is_estimated else metric.capitalized_name
    direction = "higher" if metric.is_higher_better else "lower"
    return f"{name} of {sample_count:,} samples on {rows[0].dataset} ({direction} is better)"


def _get_value(metric: Metric, row: Row) -> float | None:
    if metric.field == "fid":
        return get_displayed_distance(row)
    value = getattr(row, metric.field)
    is_valid = value is not None and math.isfinite(value) and not row.failure
    return metric.scale * value if is_valid else None


def _get_protocol(metric: Metric, row: Row) -> _Protocol:
    is_estimate = metric.field == "fid" and row.full_sample_estimate
    sample_count = paper.SAMPLES if is_estimate or is_near_paper_sample_count(row.n) else row.n
    inception = row.inception or row.inception_sha256
    return _Protocol(sample_count, row.metric or FID_METRIC, row.reference, inception)


def _format_column(metric: Metric, column: Column, protocol: _Protocol) -> dict[Method, TableEntry]:
    """Mark the best of at least two values that have `protocol`. Equal rounded values tie."""
    entries, comparable_values = {}, {}
    for method, row in column.rows.items():
        if (value := _get_value(metric, row)) is None:
            entries[method] = TableEntry(CRASHED if row.failure else "no value")
        elif _get_protocol(metric, row) != protocol:
            entries[method] = replace(_format_entry(metric, row, value), mark=_INCOMPARABLE_MARK)
        else:
            entries[method] = _format_entry(metric, row, value)
            comparable_values[method] = round(value, metric.decimals)
    if len(comparable_values) > 1:
        best_value = (max if metric.is_higher_better else min)(comparable_values.values())
        for method, value in comparable_values.items():
            entries[method] = replace(entries[method], is_best=value == best_value)
    return entries


def _format_entry(metric: Metric, row: Row, value: float) -> TableEntry:
    text = f"{value:.{metric.decimals}f}"
    if metric.field != "fid":
        return TableEntry(text)
    if estimate := row.full_sample_estimate:
        text, _, margin = str(estimate).partition(" ± ")
        return TableEntry(text, margin)
    has_spread = row.fid_spread is not None
    return TableEntry(text, f"{row.fid_spread:.{metric.decimals}f}" if has_spread else "")


def _describe_margins(metric: Metric, rows: Sequence[Row]) -> list[str]:
    if metric.field != "fid":
        return []
    notes = []
    if estimated_rows := [row for row in rows if row.full_sample_estimate]:
        notes.append(
            f"≈ marks an estimate from {format_sample_counts(estimated_rows)} samples, "
            "± its 90% confidence interval."
        )
    if any(row.fid_spread is not None and not row.full_sample_estimate for row in rows):
        notes.append("A measured value is the mean ± the standard deviation over seeds.")
    return notes
