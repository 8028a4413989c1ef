"""Print verdicts and diagnoses to the terminal."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from repro.core.types import Record
from repro.reporting.console import create_console
from repro.reporting.datasets import DatasetResults, build_dataset_results
from repro.reporting.layout import Section, build_sections
from repro.reporting.summary import describe_loose_tolerance, summarize_verdicts
from repro.verification.verdict import Judgement, Verdict

_VERDICT_STYLES: dict[str, str] = {
    Verdict.PASS: "green",
    Verdict.DISPUTED: "cyan",
    Verdict.FAIL: "bold red",
    Verdict.UNDECIDED: "yellow",
    Verdict.NOT_COMPARABLE: "dim",
}
_LINE_STYLES = {"ours": "", "estimate": "italic"}


def print_verdicts(judgements: Sequence[Judgement]) -> None:
    for dataset in build_dataset_results(judgements):
        _print_dataset(dataset)
    print_notes(["", *summarize_verdicts(judgements)])


def print_diagnosis(judgements: Sequence[Judgement]) -> None:
    console = create_console()
    for section in build_sections(judgements):
        console.print(f"\n{section.heading}", style="bold", soft_wrap=True)
        lines = [*(section.causes or [section.no_cause_message]), *section.evidence_notes]
        console.print("\n".join(lines), soft_wrap=True)
    if tolerance_note := describe_loose_tolerance(judgements):
        print_notes([tolerance_note.strip()])


def print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        create_console().print(note, soft_wrap=True)


def print_table2(rows: Sequence[Record]) -> None:
    console = create_console()
    console.print(f"\nReconstruction error of {rows[0]['n']:,} images", style="bold")
    for row in rows:
        line = f"S = {row['steps']}: {row['error']:.3g}"
        if row["paper_error"]:
            line += f", paper {row['paper_error']}"
        line += f"; {row['verdict']}: {row['reason']}"
        console.print(line, soft_wrap=True)


def _print_dataset(dataset: DatasetResults) -> None:
    """Print a table per model, then the comparisons. Each note follows its first table only."""
    console = create_console()
    printed_notes: set[str] = set()
    for section in dataset.sections:
        console.print(f"\n{section.heading}", style="bold", soft_wrap=True)
        console.print(_build_terminal_table(section))
        source = dataset.models.get(section.model)
        lines = [f"Model: {source}" if source else ""]
        lines += [note for note in section.legend if note not in printed_notes]
        printed_notes.update(section.legend)
        lines += section.reasons
        if section.claims:
            lines.append(section.claims_heading)
        for claim in section.claims:
            lines += [f"  {claim}", *(f"    {reversal}" for reversal in claim.reversals)]
        if section.has_failed_cell:
            lines += section.causes
        print_notes([line for line in lines if line])
    if dataset.comparisons:
        print_notes(["", *dataset.comparisons])


def _build_terminal_table(section: Section) -> Table:
    """Add a table row per line name, so that a wrapped value stays beside its name."""
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    has_line_names = len(section.line_names) > 1
    if has_line_names:
        table.add_column("", style="dim")
    for steps in section.verdict_table.columns:
        table.add_column(f"S = {steps}", justify="right", overflow="fold")
    for (label, line_name), *texts in section.text_table.itertuples(name=None):
        headers = [label if line_name == section.line_names[0] else ""]
        if has_line_names:
            headers.append(line_name)
        cells = (
            Text(text, _get_style(line_name, verdict))
            for text, verdict in zip(texts, section.verdict_table.loc[label], strict=True)
        )
        table.add_row(*headers, *cells)
    return table


def _get_style(line_name: str, verdict: str) -> str:
    if line_name == "verdict":
        return _VERDICT_STYLES.get(verdict, "dim")
    return _LINE_STYLES.get(line_name, "dim")
