"""The `ddim-repro` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from repro.acceleration.process import tune_process
from repro.cli import images, runs, tables
from repro.cli.arguments import parse_path
from repro.core.errors import InputError, exit_on_failure
from repro.core.progress import replace_unencodable_output


class _VersionAction(argparse.Action):
    """Reads the package metadata only when `--version` is given, because the import is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(parser.prog, version("ddim-repro"))
        parser.exit()


class _RaisingArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _build_parser() -> argparse.ArgumentParser:
    parser = _RaisingArgumentParser(
        prog="ddim-repro", description="Reproduce Table 1 of the DDIM paper."
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the release and exit"
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add_command(
        name: str, action: Callable[[argparse.Namespace], int], summary: str, epilog: str = ""
    ) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        subparser.set_defaults(command=name, action=action)
        return subparser.add_argument

    for module in (runs, images, tables):
        module.add_commands(add_command)
    return parser


def _is_one_path(arguments: Sequence[str]) -> bool:
    return len(arguments) == 1 and arguments[0][:1] not in ("", "-")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    separator_index = (
        arguments.index("--") if arguments[:1] == ["run"] and "--" in arguments else len(arguments)
    )
    with exit_on_failure():
        replace_unencodable_output()
        parser = _build_parser()
        args, unparsed = parser.parse_known_args(arguments[:separator_index])
        if args.command == "run" and not any(argument.startswith("-") for argument in unparsed):
            args.layers += unparsed  # argparse stops collecting them at the first option
        elif args.command == "compare" and not args.b and _is_one_path(unparsed):
            args.b = parse_path(unparsed[0])  # likewise, as in `compare A --json B`
        elif unparsed:
            parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
        args.snakemake_options = arguments[separator_index + 1 :]
        tune_process()
        return int(args.action(args))
