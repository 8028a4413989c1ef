"""The `compare` command: read one or two tables, and print the difference in each cell."""

import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from repro.core.errors import InputError
from repro.core.types import DDIM, Cell, Record
from repro.reporting.check import load_checked_table
from repro.reporting.console import create_console
from repro.reporting.methods import describe_cells
from repro.reporting.metric_tables import get_distance_metric
from repro.verification.comparison import Comparison, Outcome, compare_models, compare_tables
from repro.verification.reader import TableOptions
from repro.verification.verdict import FID_METRIC, Row

_OUTCOME_STYLES = {Outcome.BETTER: "green", Outcome.WORSE: "red", Outcome.NOT_COMPARABLE: "dim"}
_NUMBER_COLUMNS = ("A", "B", "B − A", "90% interval")
_MAX_DECIMALS = 6


def compare_paths(path_a: Path, path_b: Path | None, options: TableOptions, as_json: bool) -> int:
    """Return 0 if any cell has a difference, and 3 otherwise.

    Without `path_b`, the models in `path_a` are compared with its baseline.
    """
    tables = {path: load_checked_table(path, options) for path in (path_a, path_b) if path}
    if path_b:
        comparisons = compare_tables(tables[path_a].rows, tables[path_b].rows)
    elif not (comparisons := compare_models(tables[path_a].rows)):
        raise InputError(
            f"{path_a} has one model per data set; pass a second run or table, "
            "or use `check` to compare its samplers with DDIM"
        )
    if as_json:
        print(json.dumps([*map(_build_record, comparisons)], indent=1))
    else:
        _print_comparisons(comparisons, path_a, path_b or path_a)
    for path, table in tables.items():
        for note in table.notes:
            print(f"{path}: {note}", file=sys.stderr)
    return 0 if any(comparison.difference for comparison in comparisons) else 3


def _build_record(comparison: Comparison) -> Record:
    row, difference = comparison.row, comparison.difference
    low, high = (difference and difference.interval) or (None, None)
    record = {
        "dataset": row.dataset,
        "sampler": row.cell.sampler or DDIM,
        "eta": None if row.cell.sampler else row.eta,
        "steps": row.steps,
        "difference": difference and difference.value,
        "standard_error": difference and difference.standard_error,
        "low": low,
        "high": high,
        "outcome": comparison.outcome,
        "paired": bool(difference and difference.is_paired),
        "notes": comparison.notes,
    }
    for side, side_row in (("a", comparison.a), ("b", comparison.b)):
        for field in ("model", "metric", "fid", "n", "evaluations"):
            value = getattr(side_row, field, None)
            is_valid_json = not isinstance(value, float) or math.isfinite(value)
            record[f"{field}_{side}"] = value if is_valid_json else None
    return record


def _print_comparisons(comparisons: Sequence[Comparison], path_a: Path, path_b: Path) -> None:
    console = create_console()
    console.print(f"A: {path_a}\nB: {path_b}", soft_wrap=True)
    sections: dict[str, list[Comparison]] = {}
    for comparison in comparisons:
        if comparison.a and comparison.b:
            sections.setdefault(_format_heading(comparison.a, comparison.b), []).append(comparison)
    for heading, section in sections.items():
        console.print(f"\n{heading}", style="bold", soft_wrap=True)
        console.print(_build_terminal_table(section))
        for line in _list_notes(section):
            console.print(line, soft_wrap=True)
    lines = _list_notes([c for c in comparisons if not (c.a and c.b)], has_dataset_names=True)
    counts = Counter(comparison.outcome for comparison in comparisons)
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome])
    lines.append(f"B relative to A: {totals}." if sections else "A and B share no cell.")
    console.print("\n" + "\n".join(lines), soft_wrap=True)


def _format_heading(a: Row, b: Row) -> str:
    metric = " and ".join(dict.fromkeys(row.metric or FID_METRIC for row in (a, b)))
    labels = [f"{side} is {row.model}" for side, row in (("A", a), ("B", b)) if row.model]
    return f"{a.dataset}: {', '.join([metric, *labels])}"


def _build_terminal_table(comparisons: Sequence[Comparison]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for name in ("cell", *_NUMBER_COLUMNS, "outcome", "paired"):
        is_number = name in _NUMBER_COLUMNS
        table.add_column(name, justify="right" if is_number else "left", overflow="fold")
    decimals = min(_MAX_DECIMALS, max(map(_count_decimals, comparisons)))
    for comparison in comparisons:
        values = [row.fid if row else None for row in (comparison.a, comparison.b)]
        texts = ["–" if value is None else f"{value:.{decimals}f}" for value in values]
        difference = comparison.difference
        interval = difference.interval if difference else None
        table.add_row(
            str(comparison.row.cell),
            *texts,
            f"{difference.value:+.{decimals}f}" if difference else "–",
            " to ".join(f"{bound:+.{decimals}f}" for bound in interval) if interval else "–",
            Text(comparison.outcome, _OUTCOME_STYLES.get(comparison.outcome, "")),
            ("yes" if difference.is_paired else "no") if difference else "–",
        )
    return table


def _count_decimals(comparison: Comparison) -> int:
    """Return the metric's decimals, or more if the interval's half-width would round to zero."""
    decimals = get_distance_metric([comparison.row]).decimals
    low, high = (comparison.difference and comparison.difference.interval) or (0, 0)
    return max(decimals, -math.floor(math.log10((high - low) / 2))) if high > low else decimals


def _list_notes(comparisons: Sequence[Comparison], has_dataset_names: bool = False) -> list[str]:
    """Return one line per distinct note, with the cells that it applies to."""
    # A cell that is missing from several models has one comparison per model.
    rows_by_note: dict[str, dict[Cell, Row]] = {}
    for comparison in comparisons:
        row = comparison.row
        prefix = f"{row.dataset} ({row.model}): " if row.model else f"{row.dataset}: "
        for note in comparison.notes:
            text = prefix + note if has_dataset_names else note
            rows_by_note.setdefault(text, {})[row.cell] = row
    return [f"{note} ({describe_cells([*rows.values()])})" for note, rows in rows_by_note.items()]
