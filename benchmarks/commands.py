"""Time and peak memory of each command and function, on a small and a large input. Prints Markdown.

The large input is ten times the usual size. Networks are tiny and FID starts from features, so that
the results show the overhead that `speed.py` does not.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from timing import REPRO_COMMAND, build_script_command, describe_machine

import repro

TINY_RUN = {
    "only": ["digits"],
    "datasets": {
        "digits": {"network": {"channels": [8, 8], "blocks": 1, "attention_at": [], "groups": 4}}
    },
    "scoring": {"metric": "pixels"},
    "training": {"steps": 3, "batch_size": 4, "processes": 1},
}


class Case(NamedTuple):
    label: str
    size: str
    command: list
    is_function: bool = False  # the process prints the duration of the call, without its imports


def create_command_case(label: str, size: str, *arguments: object) -> Case:
    return Case(f"`{arguments[0]}`{label}", size, [*REPRO_COMMAND, *arguments])


def create_function_case(name: str, size: str, **arguments: object) -> Case:
    command = build_script_command("functions.py", f"time_{name}", **arguments)
    return Case(
        f"`repro.{name}`" if name in repro.__all__ else f"`{name}`", size, command, is_function=True
    )


def write_input(name: str, **arguments: object) -> None:
    """Use a child process, because later children would inherit the peak memory of this one."""
    subprocess.run(build_script_command("inputs.py", f"write_{name}", **arguments), check=True)


def write_config(name: str, settings: dict) -> list[str]:
    Path(f"{name}.yaml").write_text(json.dumps(settings))
    return ["run", f"{name}.yaml", "--out", name]


def list_run_cases(is_large: bool) -> Iterator[Case]:
    eta_count = 50 if is_large else 5
    planning = write_config("paper", {"grid": {"eta": [i / 50 for i in range(eta_count)]}})
    size = f"{eta_count * 10} cells"
    yield create_command_case(", planning `paper`", size, *planning, "--", "--dry-run")

    n = 500_000 if is_large else 100
    settings = TINY_RUN | {"grid": {"eta": [0], "steps": [2]}, "sampling": {"n": n}}
    yield create_command_case(", one cell", f"{n:,} samples", *write_config("cell", settings))

    grid = {"eta": [i / 100 for i in range(100 if is_large else 1)], "steps": [1, 2, 3, 4, 5]}
    run = write_config("grid", TINY_RUN | {"grid": grid, "sampling": {"n": 100}})
    size = f"{len(grid['eta']) * 5} cells"
    yield create_command_case(", 100 samples per cell", size, *run)
    yield create_command_case(", up to date", size, *run)
    for name in ("status", "check", "diagnose", "report"):
        yield create_command_case("", size, name, "grid")
    yield create_command_case("", size, "compare", "grid", "grid")


def list_model_cases(is_large: bool) -> Iterator[Case]:
    n, size = (500_000, "500,000 images") if is_large else (16, "16 images")
    write_input("model", path="tiny", side=8, channels=[8, 8], groups=4)
    options = "--model tiny --steps 2 --eta 0 --spacing linear --out samples.npz --n"
    yield create_command_case("", size, "sample", *options.split(), n)
    for name in ("sample", "encode"):
        yield create_function_case(name, size, source="tiny", n=n)

    channels = [416, 800, 800, 800] if is_large else [32, 32]
    size = "350M parameters" if is_large else "0.3M parameters"
    write_input("model", path="model", side=32, channels=channels, groups=32)
    yield create_command_case("", size, "convert", "model", "--out", "converted")
    yield create_function_case("load_model", size, source="model")


def list_image_cases(is_large: bool) -> Iterator[Case]:
    n = 500_000 if is_large else 100
    write_input("images", path="images", n=n)
    yield create_command_case("", f"{n:,} PNGs", "prepare", "images", "--out", "images.npz")
    if is_large:
        write_input("celeba", path="celeba.zip")
        arguments = "prepare", "celeba.zip", "--as", "celeba", "--out", "celeba.npz"
        yield create_command_case(" with `--as celeba`", "162,770 synthetic JPEGs", *arguments)


def list_scoring_cases(is_large: bool) -> Iterator[Case]:
    n, estimate_n = (500_000, 49_000) if is_large else (500, 500)
    write_input("statistics", path="reference.npz")
    write_input("features", path="a.npy", n=n)
    write_input("features", path="b.npy", n=estimate_n)
    size, estimate_size = f"{n:,} features", f"{estimate_n:,} features"
    yield create_command_case("", size, "fid", "a.npy", "reference.npz")
    yield create_function_case("compute_fid", size, path="a.npy", reference="reference.npz")
    arguments = "fid", "b.npy", "reference.npz", "--estimate"
    yield create_command_case(" with `--estimate`", estimate_size, *arguments)
    yield create_function_case(
        "estimate_fid", estimate_size, path="b.npy", reference="reference.npz"
    )


def list_metric_cases(is_large: bool) -> Iterator[Case]:
    """The large input has the usual size, because precision and recall take quadratic time."""
    n = 50_000 if is_large else 500
    write_input("features", path="a.npy", n=n)
    write_input("features", path="b.npy", n=n - 1)
    size = f"{n:,} features"
    yield create_function_case("compute_inception_score", size, path="a.npy")
    yield create_function_case("compute_precision_recall", size, path="a.npy", reference="b.npy")


def list_fixed_cases(is_large: bool) -> Iterator[Case]:
    if is_large:
        yield create_command_case(" of `demo`", "25 cells", "run", "demo", "--out", "demo")
    else:
        yield create_command_case("", "", "--help")


GROUPS = {
    "runs": list_run_cases,
    "models": list_model_cases,
    "images": list_image_cases,
    "scoring": list_scoring_cases,
    "metrics": list_metric_cases,
    "fixed": list_fixed_cases,
}


def measure_case(case: Case) -> tuple[float, int]:
    """Return the seconds, and the peak resident MiB of the command's largest process."""
    environment = os.environ | {"DDIM_REPRO_CACHE": str(Path("cache").resolve())}
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(map(str, case.command), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read()
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # 3 is a table without a verdict
        sys.exit(f"{case.label} failed:\n{output[-2000:]}")
    return float(output.split()[-1]) if case.is_function else seconds, usage.ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"])
    args = parser.parse_args()
    print(f"| interface | input | seconds | peak MiB |\n{'|---' * 4}|")
    for group in args.only:
        for size in args.sizes or ("small", "large"):
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                for case in GROUPS[group](size == "large"):
                    seconds, mebibytes = measure_case(case)
                    row = f"| {case.label} | {case.size} | {seconds:.2f} | {mebibytes:,} |"
                    print(row, flush=True)
    print(f"\n{describe_machine()}")  # last, because it imports torch


if __name__ == "__main__":
    main()
