"""The commands that read a table of results."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from repro.cli.arguments import AddCommand, create_integer_parser, parse_path
from repro.core.errors import InputError
from repro.core.types import normalize_dataset_name
from repro.verification.numbers import parse_fraction

if TYPE_CHECKING:
    from repro.verification.reader import TableOptions

_TABLE_HELP = "a table in CSV, Markdown or LaTeX, or a run's directory"


def _parse_tolerance(text: str) -> float:
    message = f"{text} is not a fraction between 0 and 1, such as 0.1 or 10%"
    try:
        tolerance = parse_fraction(text, "tolerance")
    except InputError:
        raise argparse.ArgumentTypeError(message) from None
    if tolerance is None or not 0 < tolerance < 1:
        raise argparse.ArgumentTypeError(message)
    return tolerance


def _get_table_options(args: argparse.Namespace) -> "TableOptions":
    from repro.verification.reader import TableOptions

    return TableOptions(args.dataset or None, args.n, args.tolerance)


def _check_table(args: argparse.Namespace) -> int:
    from repro.reporting.check import check_table

    return check_table(args.table, _get_table_options(args))


def _diagnose_table(args: argparse.Namespace) -> int:
    from repro.reporting.check import diagnose_table

    diagnose_table(args.table, _get_table_options(args))
    return 0


def _compare_tables(args: argparse.Namespace) -> int:
    from repro.reporting.comparison import compare_paths
    from repro.verification.reader import TableOptions

    options = TableOptions(args.dataset or None, args.n, is_fallback=True)
    return compare_paths(args.a, args.b, options, args.json)


def _regenerate_report(args: argparse.Namespace) -> int:
    from repro.workflow.stages.publishing import regenerate_report

    print(f"Wrote the report to {regenerate_report(args.run)}")
    return 0


def _add_default_arguments(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--dataset",
        type=normalize_dataset_name,
        metavar="NAME",
        help="the data set, if the table does not specify it",
    )
    add_argument(
        "--n",
        type=create_integer_parser(1),
        help="the sample count, if the table does not specify it",
    )


def _add_table_arguments(add_argument: Callable[..., object]) -> None:
    add_argument("table", type=parse_path, metavar="{TABLE,RUN}", help=_TABLE_HELP)
    _add_default_arguments(add_argument)
    add_argument(
        "--tolerance",
        type=_parse_tolerance,
        metavar="T",
        help="a fraction of the paper's FID (default: the run's setting, or else 0.05, "
        "and 0.1 for a retrained model)",
    )


def add_commands(add_command: AddCommand) -> None:
    add_argument = add_command(
        "check",
        _check_table,
        "compare a table with the paper's results",
        "Exit status: 0 if all cells pass, 1 if any fails, 2 for bad input, and 3 otherwise.",
    )
    _add_table_arguments(add_argument)

    add_argument = add_command(
        "diagnose",
        _diagnose_table,
        "diagnose why a table deviates from the paper, and suggest fixes",
    )
    _add_table_arguments(add_argument)

    add_argument = add_command(
        "compare",
        _compare_tables,
        "compare two runs or tables: the difference B − A in each cell, with its interval",
        "Exit status: 0 if any cell was compared, 2 for bad input, and 3 otherwise.",
    )
    add_argument("a", type=parse_path, metavar="A", help=_TABLE_HELP)
    add_argument(
        "b",
        type=parse_path,
        nargs="?",
        metavar="B",
        help="likewise; without B, each model in A is compared with A's baseline",
    )
    add_argument("--json", action="store_true", help="print a list with one entry per cell")
    _add_default_arguments(add_argument)

    add_argument = add_command(
        "report",
        _regenerate_report,
        "regenerate a run's report, charts, Markdown and LaTeX from its tables",
    )
    add_argument(
        "run", type=parse_path, metavar="RUN", help="a run directory; work/ is not required"
    )
