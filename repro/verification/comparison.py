"""Match the cells of two tables or models, and decide which cell of each pair has the lower FID."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from repro.core.types import BASELINE, Cell, Reference
from repro.verification import paper
from repro.verification.difference import (
    Difference,
    compute_difference,
    compute_full_sample_difference,
    find_pairing_obstacle,
    has_standard_error,
    have_different_reference_hashes,
)
from repro.verification.verdict import FID_METRIC, PIXEL_METRIC, Row, group_by, is_one_of

UNLABELLED_MODEL = "the unlabelled model"
_ModelRows = dict[str | None, list[Row]]  # the rows of one data set, by model label


class Outcome(StrEnum):
    """The result for cell B, relative to cell A."""

    BETTER = "better"
    WORSE = "worse"
    TIE = "tie"
    UNDECIDED = "undecided"  # the difference has no confidence interval
    NOT_COMPARABLE = "not comparable"


@dataclass(frozen=True)
class Comparison:
    a: Row | None  # None if only B has the cell
    b: Row | None
    difference: Difference | None  # B − A, or None if the cells are not comparable
    notes: tuple[str, ...]  # why the cells are not comparable or not paired, and what is assumed

    @property
    def row(self) -> Row:
        """A row that identifies the data set and the cell."""
        row = self.b or self.a
        assert row
        return row

    @property
    def outcome(self) -> Outcome:
        if not self.difference:
            return Outcome.NOT_COMPARABLE
        if not (interval := self.difference.interval):
            return Outcome.UNDECIDED
        if interval[1] < 0:
            return Outcome.BETTER
        return Outcome.WORSE if interval[0] > 0 else Outcome.TIE


def compare_cells(a: Row, b: Row, names: tuple[str, str] = ("A", "B")) -> Comparison:
    """Compare `b` with `a`. The notes refer to the two cells by `names`."""
    sides = [*zip(names, (a, b), strict=True)]
    if obstacles := [*_list_missing_values(sides), *_list_scoring_mismatches(a, b)]:
        return Comparison(a, b, None, tuple(obstacles))
    if a.n != b.n:
        note = f"the sample counts differ ({a.n:,} and {b.n:,}), and FID's bias depends on them"
        if estimated := compute_full_sample_difference(a, b):
            note += f"; the estimated difference at {paper.SAMPLES:,} samples is {estimated}"
        return Comparison(a, b, None, (note,))
    difference, notes = compute_difference(a, b), []
    if difference.standard_error is None:
        notes += [
            f"{name} has no standard error" for name, row in sides if not has_standard_error(row)
        ]
    elif not difference.is_paired:
        notes.append(f"not paired: {find_pairing_obstacle(a, b)}")
    if not (a.reference_sha256 and b.reference_sha256):
        notes.append("the references are assumed to be equal, because a hash is not recorded")
    elif have_different_reference_hashes(a, b):
        notes.append("the references are assumed to be equal, because both are the training set")
    if a.is_fid and not (_describe_inception(a) and _describe_inception(b)):
        notes.append("the Inception networks are assumed to be equal, because one is not recorded")
    return Comparison(a, b, difference, tuple(notes))


def compare_tables(rows_a: Sequence[Row], rows_b: Sequence[Row]) -> list[Comparison]:
    """Return a comparison for each cell of either table, with the shared cells first."""
    datasets_a, datasets_b = _group_models(rows_a), _group_models(rows_b)
    comparisons = [
        comparison
        for name in datasets_a | datasets_b
        for model_a, model_b in _match_models(datasets_a.get(name, {}), datasets_b.get(name, {}))
        for comparison in _compare_model_cells(model_a, model_b, ("A", "B"))
    ]
    return sorted(comparisons, key=lambda comparison: not (comparison.a and comparison.b))


def compare_models(rows: Sequence[Row]) -> list[Comparison]:
    """Compare each model of a data set (B) with its baseline (A), by default the first model."""
    comparisons: list[Comparison] = []
    for models in _group_models(rows).values():
        baseline_label = BASELINE if BASELINE in models else next(iter(models))
        baseline_rows = models.pop(baseline_label)
        for label, model_rows in models.items():
            names = (baseline_label or BASELINE, label or UNLABELLED_MODEL)
            comparisons += _compare_model_cells(baseline_rows, model_rows, names)
    # External samples are scored once per run, so they are not missing from the other models.
    return [item for item in comparisons if (item.a and item.b) or not item.row.sample_source]


def group_by_model(rows: Sequence[Row]) -> _ModelRows:
    """Group one data set's rows. External samples have no label, and join the baseline's cells."""
    baseline_cells = {row.cell for row in rows if row.model == BASELINE}

    def get_label(row: Row) -> str | None:
        joins_baseline = row.sample_source and baseline_cells and row.cell not in baseline_cells
        return row.model or (BASELINE if joins_baseline else None)

    return group_by(rows, get_label)


def _group_models(rows: Sequence[Row]) -> dict[str, _ModelRows]:
    datasets = group_by(rows, lambda row: row.dataset)
    return {name: group_by_model(group) for name, group in datasets.items()}


def _match_models(models_a: _ModelRows, models_b: _ModelRows) -> list[tuple[list[Row], list[Row]]]:
    """Match models by label, or a side's only model with every model of the other side."""
    if min(len(models_a), len(models_b)) == 1:
        return [(a, b) for a in models_a.values() for b in models_b.values()]
    return [(models_a.get(label, []), models_b.get(label, [])) for label in models_a | models_b]


def _compare_model_cells(
    rows_a: list[Row], rows_b: list[Row], names: tuple[str, str]
) -> Iterator[Comparison]:
    cells_a: dict[Cell, Row] = {row.cell: row for row in rows_a}
    cells_b: dict[Cell, Row] = {row.cell: row for row in rows_b}
    for cell in cells_a | cells_b:
        a, b = cells_a.get(cell), cells_b.get(cell)
        if a and b:
            comparison = compare_cells(a, b, names)
            yield replace(comparison, notes=(*comparison.notes, *_list_sampling_mismatches(a, b)))
        else:
            yield Comparison(a, b, None, (f"missing from {names[1] if a else names[0]}",))


def _list_sampling_mismatches(a: Row, b: Row) -> Iterator[str]:
    """These may be the subject of the comparison, so they do not prevent it."""
    if a.spacing and b.spacing and a.spacing != b.spacing:
        spacings = (
            textwrap.shorten(text, 30, placeholder=" …]") for text in (a.spacing, b.spacing)
        )
        yield f"the spacings differ ({' and '.join(spacings)})"
    if a.evaluations and b.evaluations and a.evaluations != b.evaluations:
        yield f"the NFEs differ ({a.evaluations:.5g} and {b.evaluations:.5g})"


def _list_missing_values(sides: list[tuple[str, Row]]) -> Iterator[str]:
    for name, row in sides:
        if row.failure:
            yield f"{name} crashed: {row.failure}"
        elif row.fid is None or not math.isfinite(row.fid):
            yield f"{name} has no finite value"


def _list_scoring_mismatches(a: Row, b: Row) -> Iterator[str]:
    metric_a, metric_b = a.metric or FID_METRIC, b.metric or FID_METRIC
    if not is_one_of(metric_a, metric_b):
        yield f"the metrics differ ({metric_a} and {metric_b})"
        return
    if not is_one_of(metric_a, FID_METRIC, PIXEL_METRIC):  # a higher value may be better
        yield f"{metric_a} is not a Fréchet distance"
    if a.reference_sha256 and b.reference_sha256:
        if have_different_reference_hashes(a, b) and not all(
            map(_has_identified_reference, (a, b))
        ):
            hashes = f"{a.reference_sha256[:12]} and {b.reference_sha256[:12]}"
            yield f"the references differ (SHA-256 {hashes})"
    else:
        reference_a, reference_b = _describe_reference(a), _describe_reference(b)
        if reference_a and reference_b and reference_a != reference_b:
            yield f"the references differ ({reference_a} and {reference_b})"
    if a.is_fid and not _has_same_inception(a, b):
        networks = f"{_describe_inception(a)} and {_describe_inception(b)}"
        yield f"the Inception networks differ ({networks})"


def _has_identified_reference(row: Row) -> bool:
    """Only CIFAR-10's training set is identified by its Inception features, in any file format."""
    return (
        (row.dataset, row.reference) == ("cifar10", Reference.TRAINING_SET)
        and row.is_fid
        and not row.find_unrecognized("reference", "reference_n")
    )


def _describe_reference(row: Row) -> str:
    unrecognized = [value.text for value in row.find_unrecognized("reference", "reference_n")]
    return ", ".join(filter(None, [row.reference, *unrecognized]))


def _has_same_inception(a: Row, b: Row) -> bool:
    """Two files contain the same network if both were identified as the 2015 network."""
    if all(
        row.has_fid_inception and not row.find_unrecognized("inception", "inception_sha256")
        for row in (a, b)
    ):
        return True
    description_a, description_b = _describe_inception(a), _describe_inception(b)
    return description_a == description_b or not (description_a and description_b)


def _describe_inception(row: Row) -> str:
    if row.inception_sha256:
        return f"SHA-256 {row.inception_sha256[:12]}"
    unrecognized = row.find_unrecognized("inception", "inception_sha256")
    return unrecognized[0].text if unrecognized else row.inception or ""
