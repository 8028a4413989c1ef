"""Times the sides of a comparison alternately, each in a separate process."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from repro.storage.files import get_cache_directory

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
REPRO_COMMAND = [sys.executable, "-m", "repro"]
# Runs the workload once in an empty directory, and returns its duration in seconds.
Benchmark = Callable[[Path], float]


def run_command(command: list, directory: Path, allowed_statuses: tuple = (0,)) -> str:
    """Run `command` with an empty cache, except for the backend trials, and return its stdout."""
    (directory / "cache").mkdir(exist_ok=True)
    if not (backends := directory / "cache" / "backends").exists():
        (get_cache_directory() / "backends").mkdir(parents=True, exist_ok=True)
        backends.symlink_to(get_cache_directory() / "backends")
    environment = os.environ | {"DDIM_REPRO_CACHE": str(directory / "cache")}
    result = subprocess.run(
        list(map(str, command)), cwd=directory, env=environment, capture_output=True, text=True
    )
    if result.returncode not in allowed_statuses:
        sys.exit(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout


def create_process_benchmark(command: list, allowed_statuses: tuple = (0,)) -> Benchmark:
    def benchmark(directory: Path) -> float:
        start_time = time.perf_counter()
        run_command(command, directory, allowed_statuses=allowed_statuses)
        return time.perf_counter() - start_time

    return benchmark


def build_script_command(file_name: str, function_name: str, **arguments: object) -> list:
    return [
        sys.executable,
        BENCHMARKS_DIRECTORY / file_name,
        function_name,
        json.dumps(arguments, default=str),
    ]


def time_alternately(benchmarks: list[Benchmark], repeats: int) -> list[list[float]]:
    """Return each benchmark's times. Alternating them spreads load spikes over all of them."""
    times: list[list[float]] = [[] for _ in benchmarks]
    for _ in range(repeats):
        for benchmark, benchmark_times in zip(benchmarks, times, strict=True):
            with tempfile.TemporaryDirectory() as directory:
                benchmark_times.append(benchmark(Path(directory)))
    return times


def format_median_and_range(values: list[float], digits: int = 1) -> str:
    """Format the median, and the range if there is more than one value."""
    median, low, high = (
        f"{statistic(values):.{digits}f}" for statistic in (statistics.median, min, max)
    )
    return f"{median} ({low}–{high})" if len(values) > 1 else median


def describe_machine() -> str:
    from repro.acceleration.device import cpu_has_bfloat16, describe_device, get_default_device

    cpuinfo_path = Path("/proc/cpuinfo")
    model_match = (
        re.search(r"model name\s*: (.*)", cpuinfo_path.read_text())
        if cpuinfo_path.exists()
        else None
    )
    packages = ("torch", "diffusers", "torch-fidelity", "numba")
    return "; ".join(
        [
            describe_device(get_default_device())["device"],
            model_match[1] if model_match else platform.processor(),
            f"{'with' if cpu_has_bfloat16() else 'no'} bfloat16 instructions",
            ", ".join(f"{name} {version(name)}" for name in packages),
        ]
    )
