"""The `check` and `diagnose` commands: read a table, judge its cells and print the result."""

from pathlib import Path

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import read_limited_bytes
from repro.reporting.publication import PUBLICATION_MARKER
from repro.reporting.terminal import print_diagnosis, print_notes, print_table2, print_verdicts
from repro.verification.reader import Table, TableOptions, load_table
from repro.verification.run_files import judge_table2
from repro.verification.verdict import get_exit_status, judge_row

_NO_OPTIONS = TableOptions()


def check_table(path: Path, options: TableOptions = _NO_OPTIONS) -> int:
    """Return 0 if every cell passes or is disputed, 1 if any fails, and 3 otherwise.

    If `path` is a run's directory, the verdicts of its Table 2 are included.
    """
    table = load_checked_table(path, options)
    table2 = judge_table2(path) if path.is_dir() else []
    judgements = [judge_row(row) for row in table.rows]
    print_verdicts(judgements)
    print_notes(table.notes)
    if table2:
        print_table2(table2)
    verdicts = [judgement.verdict for judgement in judgements]
    return get_exit_status(verdicts + [row["verdict"] for row in table2])


def diagnose_table(path: Path, options: TableOptions = _NO_OPTIONS) -> None:
    table = load_checked_table(path, options)
    print_diagnosis([judge_row(row) for row in table.rows])
    print_notes(table.notes)


def load_checked_table(path: Path, options: TableOptions) -> Table:
    """Load `path`. For a run's table.md or table.tex, which omit the protocol, load table.csv."""
    with wrap_read_errors(path):
        is_publication = path.is_file() and PUBLICATION_MARKER.encode() in read_limited_bytes(path)
    if not is_publication:
        return load_table(path, options)
    csv_path = path.with_name("table.csv")
    if path.stem != csv_path.stem or not csv_path.is_file():
        raise InputError(
            f"{path} is a table for a paper, which omits the protocol; pass the run's table.csv, "
            "paper-comparison.md or paper-comparison.tex"
        )
    table = load_table(csv_path, options)
    note = f"{path.name} omits the protocol, so these are the values and verdicts of {csv_path}."
    return Table(table.rows, [*table.notes, note])
