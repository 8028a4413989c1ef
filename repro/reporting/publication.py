"""Render the tables for a paper as Markdown and as LaTeX."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from repro.reporting import latex
from repro.reporting.datasets import DatasetResults
from repro.reporting.escaping import escape_latex, escape_markdown
from repro.reporting.metric_tables import MetricTable, TableEntry

# A comment in each table. `check` does not judge the values of a file that contains it.
PUBLICATION_MARKER = "ddim-repro: this table omits the protocol; the verdicts are in table.csv"
# Approximate widths in points at \footnotesize. The text width of `article` is 345 pt, and a
# wider table extends equally into both margins.
_MAX_TABLE_WIDTH, _COLUMN_PADDING, _CHARACTER_WIDTH, _MARGIN_CHARACTER_WIDTH = 370, 6, 4.3, 3.3


def render_markdown(datasets: Sequence[DatasetResults]) -> str:
    blocks = []
    for dataset in datasets:
        for table in dataset.metric_tables:
            rows = [["Method", *table.headings], ["---", *["--:"] * len(table.headings)]]
            rows += [
                [escape_markdown(method.label), *map(_format_markdown_entry, entries)]
                for method, entries in table.entries.items()
            ]
            blocks += [
                f"## {escape_markdown(table.title)}",
                "\n".join(f"| {' | '.join(row)} |" for row in rows),
                escape_markdown(" ".join([*dataset.model_notes, *table.notes])),
                f"<!-- {PUBLICATION_MARKER} -->",
            ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_latex(datasets: Sequence[DatasetResults], run_name: str) -> str:
    floats = []
    for dataset in datasets:
        for table in dataset.metric_tables:
            label = f"{run_name}-{dataset.name}-{table.identifier}"
            label = re.sub(r"[^A-Za-z0-9_.-]", lambda match: f"+{ord(match[0]):X}", label)
            lines = [rf"\label{{tab:{label}}}", f"% {PUBLICATION_MARKER}"]
            lines += [_render_tabular(table, columns) for columns in _split_columns(table)]
            caption = " ".join([f"{table.title}.", *dataset.model_notes, *table.notes])
            floats.append(latex.render_float(caption, lines))
    return latex.render_document(floats)


def _format_markdown_entry(entry: TableEntry) -> str:
    text = f"**{entry.text}**" if entry.is_best else entry.text
    return (f"{text} ± {entry.margin}" if entry.margin else text) + entry.mark


def _format_latex_entry(entry: TableEntry) -> str:
    text = escape_latex(entry.text)
    if entry.is_best:
        text = rf"\textbf{{{text}}}"
    if entry.margin:
        text += rf"{{\tiny$\pm${entry.margin}}}"
    return text + escape_latex(entry.mark)


def _split_columns(table: MetricTable) -> Iterator[slice]:
    """Yield consecutive ranges of columns, each of which fits the page beside the labels."""
    label_length = max(len(method.label) for method in table.entries)
    available_width = _MAX_TABLE_WIDTH - _COLUMN_PADDING - _CHARACTER_WIDTH * label_length
    start, total_width = 0, 0.0
    for index, heading in enumerate(table.headings):
        entries = [TableEntry(heading), *(entries[index] for entries in table.entries.values())]
        width = _COLUMN_PADDING + max(map(_estimate_width, entries))
        if index > start and total_width + width > available_width:
            yield slice(start, index)
            start, total_width = index, 0.0
        total_width += width
    yield slice(start, None)


def _estimate_width(entry: TableEntry) -> float:
    margin_width = _MARGIN_CHARACTER_WIDTH * len(f"±{entry.margin}") if entry.margin else 0
    return _CHARACTER_WIDTH * len(entry.text + entry.mark) + margin_width


def _render_tabular(table: MetricTable, columns: slice) -> str:
    """Render the methods that have a cell in `columns`, with a rule between models."""
    methods = [
        method
        for method, entries in table.entries.items()
        if not all(entry.is_absent for entry in entries[columns])
    ]
    row_groups = [
        [
            [escape_latex(method.label), *map(_format_latex_entry, table.entries[method][columns])]
            for method in group
        ]
        for _, group in groupby(methods, lambda method: method.rows[0].origin)
    ]
    headings = [escape_latex(heading) for heading in table.headings[columns]]
    return latex.render_tabular("l" + "r" * len(headings), ["Method", *headings], row_groups)
