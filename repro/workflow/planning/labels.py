"""The labels of the table's rows, which must stay distinct when the table is read again."""

from collections import Counter

from repro.config.grid import Grid
from repro.core.errors import InputError
from repro.core.types import Cell, RowName
from repro.verification.records import Entry
from repro.verification.samplers import resolve_row_name


def get_row_labels(grid: Grid) -> dict[RowName, str]:
    """Return the label of each sampler row, by its name. The default label is the name."""
    rows = grid.list_sampler_rows()
    labels: dict[RowName, str] = {row.name: row.name for row in rows}
    return labels | {row.name: row.label for row in rows if row.label}


def apply_label(labels: dict[RowName, str], cell: Cell) -> Cell:
    return Cell(labels.get(cell.eta, cell.eta), cell.steps)


def check_row_labels(grid: Grid) -> None:
    labels, external_cells = get_row_labels(grid), list(grid.get_external_samples())
    for row in grid.list_sampler_rows():
        if row.label not in (None, labels[row.name]):
            raise InputError(f"{row.name} has two labels, {row.label!r} and {labels[row.name]!r}")
    external_labels = {cell.sampler for cell in external_cells if cell.sampler}
    labels_by_row: dict[str, str] = {}
    for label in [*labels.values(), *sorted(external_labels - set(labels.values()))]:
        row_name, _ = resolve_row_name([Entry("sampler", "sampler", label)])
        if not Cell(row_name, 1).sampler or label.replace(".", "", 1).isdecimal():
            raise InputError(
                f"the label {label!r} reads as one of the η rows; choose another label"
            )
        if (key := str(row_name).casefold()) in labels_by_row:
            raise InputError(
                f"two rows have the labels {labels_by_row[key]!r} and {label!r}; "
                "give each row a distinct label"
            )
        labels_by_row[key] = label
    cells = [apply_label(labels, cell) for cell in grid.list_cells()]
    for cell, count in Counter([*cells, *external_cells]).items():
        if count > 1:
            raise InputError(f"{cell} is a duplicate; give the cell with samples another label")
