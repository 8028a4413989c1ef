"""Render the comparison with the paper as Markdown and as LaTeX. `check` reads both formats."""

from collections.abc import Callable, Iterator, Sequence

from repro.core.types import BASELINE
from repro.reporting import latex
from repro.reporting.escaping import escape_latex, escape_markdown
from repro.reporting.layout import Section
from repro.verification.captions import PROTOCOL_PREFIX

_PROTOCOL_FIELDS = (
    "weights",
    "initial_weights",
    "training_images",
    "spacing",
    "reference",
    "inception",
)
_MAX_LINES_PER_FLOAT = 36  # a float cannot span pages


def render_markdown(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        table_rows = _iterate_table_rows(section, escape_markdown, "*{}*")
        header, *rows = ("| " + " | ".join(row) + " |" for row in table_rows)
        rule = "|---" * 2 + "|--:" * len(section.text_table.columns) + "|"
        blocks += [f"## {escape_markdown(section.heading)}", "\n".join([header, rule, *rows])]
        blocks.append(escape_markdown(_create_footnote(section)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_latex(sections: Sequence[Section]) -> str:
    floats = []
    for section in sections:
        header, *rows = _iterate_table_rows(section, escape_latex, r"\textit{{{}}}")
        line_count = len(section.comparison_line_names)
        groups = [rows[start : start + line_count] for start in range(0, len(rows), line_count)]
        caption = f"{section.heading}. {_create_footnote(section)}".strip()
        alignment = "ll" + "r" * len(section.text_table.columns)
        group_count = _MAX_LINES_PER_FLOAT // line_count
        for start in range(0, len(groups), group_count):
            tabular = latex.render_tabular(alignment, header, groups[start : start + group_count])
            floats.append(latex.render_float(caption, [tabular]))
    return latex.render_document(floats)


def _create_footnote(section: Section) -> str:
    """Return the protocol that `check` needs to judge the export, and the section's legend."""
    compared_cells = section.frame[section.frame["paper_fid"].notna()]
    settings = []
    for name in _PROTOCOL_FIELDS:
        values = compared_cells[name].dropna().unique()
        if len(values) == 1:
            settings.append(f"{name} = {values[0]}")
    if section.model not in (None, BASELINE):
        settings.append("role = additional model")  # `check` passes no cell with this setting
    protocol = [f"{PROTOCOL_PREFIX}{'; '.join(settings)}."] if settings else []
    return " ".join(protocol + section.legend)


def _iterate_table_rows(
    section: Section, escape: Callable[[str], str], italic_template: str
) -> Iterator[list[str]]:
    table = section.comparison_table.map(escape)
    yield ["", "", *(f"S = {steps}" for steps in table.columns)]
    for (label, line_name), *texts in table.itertuples(name=None):
        if line_name == "estimate":
            texts = [italic_template.format(text) if text else "" for text in texts]
        row_header = escape(label) if line_name == section.line_names[0] else ""
        yield [row_header, escape(line_name), *texts]
