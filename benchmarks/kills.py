"""Kill a run at random moments, and compare its table with an uninterrupted run's.

    python benchmarks/kills.py demo --kills 30

Half of the kills hit the launcher alone. Its jobs live on until a start has been refused for
them, and are then killed too. A run that finishes before the last kill is begun again.
"""

import argparse
import csv
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path


def start_launcher(layers: list[str], until: str | None, out: Path) -> subprocess.Popen:
    # Frequent checkpoints let kills interrupt their writes, and let each attempt make progress.
    command = [sys.executable, "-m", "repro", "run", *layers, "--out", str(out)]
    command += ["--set", "training.checkpoint_minutes=0.03"]
    command += ["--", "--until", until] if until else []
    with out.with_suffix(".log").open("a") as log:
        log.write("\n[0 pending] start\n")
        log.flush()
        return subprocess.Popen(command, stdout=log, stderr=log, process_group=0)


def read_table_values(out: Path) -> list[dict[str, str]]:
    """Return every column as text, except the sampling time."""
    with (out / "table.csv").open(encoding="utf-8") as file:
        return [row | {"sampling_seconds": ""} for row in csv.DictReader(file)]


def kill_group(launcher: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(launcher.pid, signal.SIGKILL)


def main(layers: list[str], kills: int, seed: int, until: str | None, directory: Path) -> None:
    began = time.monotonic()
    if start_launcher(layers, until, directory / "undisturbed").wait():
        sys.exit((directory / "undisturbed.log").read_text())
    longest, expected = (
        max(10, (time.monotonic() - began) / 4),
        read_table_values(directory / "undisturbed"),
    )
    draw, hit, refusals, runs = random.Random(seed), Counter(), 0, 0
    orphaned: list[subprocess.Popen] = []
    while hit.total() < kills or not runs:
        out = directory / f"disturbed-{runs}"
        while True:
            launcher = start_launcher(layers, until, out)
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(draw.uniform(0, longest) if hit.total() < kills else None)
            log = out.with_suffix(".log").read_text()
            if launcher.returncode == 0:
                break
            if launcher.returncode is None:
                alone = hit.total() % 2 == 0
                hit[re.findall(r"pending\] (\w+)", log)[-1]] += 1
                launcher.kill() if alone else kill_group(launcher)
                launcher.wait()
                orphaned.append(launcher)
            elif "another run is using" in log.rpartition("] start")[2]:
                refusals += 1
                while orphaned:
                    kill_group(orphaned.pop())
            else:
                sys.exit(f"a start failed by itself:\n{log[-2000:]}")
        if read_table_values(out) != expected:
            sys.exit(f"the table of {out.name} differs from the undisturbed one")
        if left := next(out.rglob(".partial-*"), None):
            sys.exit(f"{left} was left behind")
        runs += 1
    print(f"{hit.total()} kills over {runs} runs, by stage: {dict(hit)}")
    print(f"{refusals} starts were refused while jobs lived. Every table is identical.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="+", metavar="PRESET|FILE.yaml")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--until", choices=["table"], help="end each run before the report")
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), directory=Path(scratch))
