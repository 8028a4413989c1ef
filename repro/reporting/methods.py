"""Arrange the cells of one data set with a row per method and a column per S or NFE."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from repro.core.types import BASELINE, DDIM, format_row_label, get_row_sort_key
from repro.verification.verdict import Row

EXTERNAL_MARK = "†"
MAX_LISTED_CELLS = 3
_PAPER_ROW_LABELS = {0.0: "DDIM (η = 0)", 1.0: "DDPM (η = 1)", "hat": "DDPM (σ̂)"}
_MAX_NFE_RATIO = 1.06  # quadratic timesteps repeat, so DDIM has NFE 96 at S = 100


@dataclass(frozen=True, eq=False)
class Method:
    """The cells of one model and sampler. External samples form separate methods."""

    label: str
    rows: list[Row]


class Column(NamedTuple):
    heading: str
    rows: dict[Method, Row]


def describe_external_samples(rows: Sequence[Row]) -> list[str]:
    """Return the note that explains `EXTERNAL_MARK`, if any row has it."""
    sources = ", ".join(dict.fromkeys(row.sample_source for row in rows if row.sample_source))
    return [f"{EXTERNAL_MARK} The samples were generated elsewhere: {sources}."] if sources else []


def describe_cells(rows: Sequence[Row]) -> str:
    if len(rows) > MAX_LISTED_CELLS:
        return f"{len(rows)} cells"
    return " | ".join(str(row.cell) for row in rows)


def group_by_method(rows: Sequence[Row]) -> list[Method]:
    """Order the methods by model, then as in the paper. External samples come last."""
    models = list(dict.fromkeys(row.model for row in rows))
    groups: dict[tuple, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.steps):
        key = bool(row.sample_source), models.index(row.model), get_row_sort_key(row.eta)
        groups.setdefault(key, []).append(row)
    return [Method(_format_method_label(groups[key][0]), groups[key]) for key in sorted(groups)]


def arrange_columns(methods: Sequence[Method]) -> list[Column]:
    """Return a column per S if S determines the cost of every cell, and otherwise one per NFE."""
    cells = [(method, row) for method in methods for row in method.rows]
    step_columns = _group_by_steps(cells)
    if all(map(_has_uniform_nfe, step_columns)):
        return step_columns
    groups: list[dict[Method, Row]] = []
    first_nfe = 0.0
    for nfe, index in sorted((row.nfe, i) for i, (_, row) in enumerate(cells) if row.nfe):
        method, row = cells[index]
        if nfe > _MAX_NFE_RATIO * first_nfe or method in groups[-1]:
            groups.append({})
            first_nfe = nfe
        groups[-1][method] = row
    nfe_columns = [Column(_format_nfe_heading(list(group.values())), group) for group in groups]
    return nfe_columns + _group_by_steps([cell for cell in cells if not cell[1].nfe])


def _format_method_label(row: Row) -> str:
    label = _PAPER_ROW_LABELS.get(row.eta) or row.cell.sampler
    label = label or f"{DDIM} ({format_row_label(row.eta)})"
    if row.model and not (row.sample_source and row.model == BASELINE):
        label = f"{row.model} + {label}"
    return label + EXTERNAL_MARK if row.sample_source else label


def _group_by_steps(cells: Sequence[tuple[Method, Row]]) -> list[Column]:
    groups: dict[int, dict[Method, Row]] = {}
    for method, row in cells:
        groups.setdefault(row.steps, {})[method] = row
    return [Column(f"S = {steps}", groups[steps]) for steps in sorted(groups)]


def _has_uniform_nfe(column: Column) -> bool:
    """Return whether the cells have nearly equal NFE, which for other samplers is also near S.

    A crashed cell is ignored, because its NFE was not measured.
    """
    rows = [row for row in column.rows.values() if not row.failure]
    counts = [row.nfe for row in rows if row.nfe]
    counts += [row.steps for row in rows if row.cell.sampler and row.evaluations]
    return not counts or max(counts) <= _MAX_NFE_RATIO * min(counts)


def _format_nfe_heading(rows: Sequence[Row]) -> str:
    """Format the NFE range of `rows`, which are sorted by NFE."""
    bounds = (f"{round(row.nfe or 0, 1):g}" for row in (rows[0], rows[-1]))
    return f"NFE = {'–'.join(dict.fromkeys(bounds))}"
