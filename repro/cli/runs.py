"""The commands that run and inspect the workflow and the machine."""

import argparse

from repro.cli.arguments import AddCommand, create_integer_parser, parse_path


def _run_workflow(args: argparse.Namespace) -> int:
    from repro.config.loader import load_config
    from repro.workflow.execution.launch import launch_workflow

    config = load_config(args.layers, args.set)
    if args.out:
        config = config.model_copy(update={"out": str(args.out)})
    return launch_workflow(config, args.snakemake_options)


def _show_status(args: argparse.Namespace) -> int:
    from repro.workflow.execution.status import show_status

    show_status(args.run)
    return 0


def _run_doctor(args: argparse.Namespace) -> int:
    from repro.benchmarking.doctor import run_doctor

    return run_doctor(args.json, args.out, args.time_limit, args.inception_weights)


def add_commands(add_command: AddCommand) -> None:
    add = add_command(
        "run",
        _run_workflow,
        "train or load, sample, score and check",
        "Options after -- go to Snakemake.",
    )
    add(
        "layers",
        nargs="*",
        metavar="PRESET|FILE.yaml",
        help="demo, quick, finetune, published, paper (the default) or a file; later ones override",
    )
    add("--out", type=parse_path, metavar="DIR", help="default: results/<last preset or file>")
    add("--set", action="append", default=[], metavar="KEY.PATH=VALUE", help="change one setting")

    add = add_command("status", _show_status, "show a run's progress and its remaining time")
    add(
        "run",
        nargs="?",
        type=parse_path,
        metavar="RUN",
        help="its output directory; default: all in results/",
    )

    add = add_command(
        "doctor",
        _run_doctor,
        "check and time every computation path on this machine",
        "Exit status: 0 if every default path works, and 1 otherwise.",
    )
    add("--json", action="store_true", help="print the results as JSON, and progress to stderr")
    add("--out", type=parse_path, metavar="FILE.json", help="also save the results as they arrive")
    add(
        "--time-limit",
        type=create_integer_parser(1),
        default=600,
        metavar="SECONDS",
        help="default: 600",
    )
    add("--inception-weights", type=parse_path, metavar="FILE", help="default: seeded weights")
