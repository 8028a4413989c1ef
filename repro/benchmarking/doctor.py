"""`ddim-repro doctor`: checks and times every computation path on this machine."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from loky import cpu_count

from repro.acceleration.device import describe_device, get_default_device
from repro.acceleration.gpus import VISIBLE_DEVICES_VARIABLE, query_driver_version
from repro.acceleration.isolation import Worker, WorkerError
from repro.acceleration.selection import Backend, Trial, TrialRunner, find_fastest_backend
from repro.benchmarking import stages
from repro.benchmarking.seeded import save_seeded_inception
from repro.benchmarking.stages import Stage
from repro.core.architectures import PAPER_SHAPES, build_paper_unet_config
from repro.core.errors import InputError, ReproError
from repro.core.types import Record
from repro.scoring.inception import load_stock_network
from repro.storage.files import read_record, write_record

NETWORKS = {name: build_paper_unet_config(name) for name in PAPER_SHAPES}
_SKIPPED_TRIAL = Trial(rejection="skipped: the time limit was reached", is_timeout=True)
_MAX_TIME_FRACTION = 0.4  # of the time limit, per check and for the parallel compilation


def run_doctor(
    as_json: bool, output_path: Path | None, time_limit: float, inception_weights: Path | None
) -> int:
    if output_path and output_path.exists() and not _is_report(output_path):
        raise InputError(f"{output_path} exists and is not a doctor report; choose another --out")
    if inception_weights:
        load_stock_network(inception_weights)
    doctor = Doctor(as_json, output_path, time_limit)
    device = doctor.check_device()
    with tempfile.TemporaryDirectory() as directory:
        weights = inception_weights or save_seeded_inception(Path(directory, "inception.pth"))
        doctor.check_stages(
            [
                stages.create_training_stage("cifar10", NETWORKS["cifar10"], device),
                stages.create_scoring_stage(weights.resolve(), device),
                *(stages.create_sampling_stage(*item, device) for item in NETWORKS.items()),
            ]
        )
    if as_json:
        print(json.dumps(doctor.report))
    return 0 if doctor.report["ok"] else 1


def _is_report(path: Path) -> bool:
    with suppress(InputError):
        return "checks" in read_record(path)
    return False


class Doctor:
    def __init__(self, as_json: bool, output_path: Path | None, time_limit: float) -> None:
        self._stream, self._output_path = sys.stderr if as_json else sys.stdout, output_path
        self._time_limit, self._deadline = time_limit, time.monotonic() + time_limit
        self.report: Record = {"machine": {}, "checks": [], "selected": {}}

    def check_device(self) -> torch.device:
        """If torch cannot use the GPU, report that and check the CPU."""
        try:
            device = get_default_device()
        except ReproError as error:
            self.report["gpu_error"] = str(error)
            self._print_and_save(f"GPU: {error}")
            os.environ[VISIBLE_DEVICES_VARIABLE], device = "", torch.device("cpu")
        machine = describe_device(device) | {
            "cuda": torch.version.cuda,
            "driver": query_driver_version(),
        }
        machine |= {name: version(name) for name in ("ddim-repro", "diffusers", "torch-fidelity")}
        self.report["machine"] = machine
        self._print_and_save(", ".join(f"{key} {value}" for key, value in machine.items()))
        return device

    def check_stages(self, all_stages: list[Stage]) -> None:
        trials: dict[str, dict[Backend, Trial]] = {stage.name: {} for stage in all_stages}
        with Worker() as worker:
            runners = {stage.name: TrialRunner(stage.workload, worker) for stage in all_stages}
            paths = [(stage, path) for stage in all_stages for path in stage.paths]
            paths.sort(key=lambda pair: _get_priority(*pair))
            self._precompile([pair for pair in reversed(paths) if _is_compiled_early(*pair)])
            for stage, path in paths:
                if isinstance(path, Backend):
                    trial = self._run_trial(runners[stage.name], path)
                    trials[stage.name][path] = trial
                else:
                    trial = self._run_peer(worker, stage.peers[path])
                self._add_check(stage, path, trial)
        for stage in all_stages:
            self._add_selection(stage, trials[stage.name])
        selected = self.report["selected"]
        rates = {name: entry["rate"] for name, entry in selected.items()}
        self.report["ok"] = len(selected) == len(all_stages) and "gpu_error" not in self.report
        self.report["table1_hours"] = hours = stages.project_table1_hours(rates)
        projection = f"{hours:,.1f} hours" if hours else "an unknown time"
        self._print_and_save(f"Sampling and scoring all of Table 1 would take {projection}.")

    def _get_timeout(self) -> float:
        return min(self._deadline - time.monotonic(), _MAX_TIME_FRACTION * self._time_limit)

    def _precompile(self, paths: list[tuple[Stage, Backend | str]]) -> None:
        """Fill the compilation caches in parallel. The timed runs follow sequentially."""
        deadline = time.monotonic() + self._get_timeout()

        def compile_path(stage: Stage, path: Backend | str) -> None:
            function = (
                partial(_run_workload, stage, path)
                if isinstance(path, Backend)
                else stage.peers[path]
            )
            if (timeout := deadline - time.monotonic()) > 0:
                with Worker() as worker, suppress(WorkerError):
                    worker.call(function, timeout=timeout)

        if paths and (process_count := cpu_count() // 2) > 1:
            self._print_and_save(f"Compiling {len(paths)} paths in parallel")
            with ThreadPoolExecutor(process_count) as pool:
                list(pool.map(compile_path, *zip(*paths, strict=True)))

    def _run_trial(self, runner: TrialRunner, backend: Backend) -> Trial:
        if (timeout := self._get_timeout()) <= 0:
            return _SKIPPED_TRIAL
        runner.deadline = time.monotonic() + timeout
        return runner.run_trial(backend)

    def _run_peer(self, worker: Worker, measure_rate: Callable[[], float]) -> Trial:
        if (timeout := self._get_timeout()) <= 0:
            return _SKIPPED_TRIAL
        try:
            return Trial(rate=worker.call(measure_rate, timeout=timeout))
        except WorkerError as error:
            return Trial.from_error(error)

    def _add_check(self, stage: Stage, path: Backend | str, trial: Trial) -> None:
        entry = {"stage": stage.name, "path": str(path), "is_peer": not isinstance(path, Backend)}
        self.report["checks"].append(entry | asdict(trial))
        parts = [f"{_format_rate(trial.rate)} {stage.unit} per second"] if trial.rate else []
        if trial.rejection:
            parts.append(trial.rejection)
        elif trial.error is not None:
            limit = stage.workload.max_error
            parts.append(f"agrees (error {trial.error:.2g}, limit {limit:g} {stage.error_unit})")
        self._print_and_save(f"{stage.name}, {path}: {'; '.join(parts)}")

    def _add_selection(self, stage: Stage, trials: dict[Backend, Trial]) -> None:
        if not (backend := find_fastest_backend(trials)):
            if any(trial.is_timeout for trial in trials.values()):
                outcome = f"undetermined after {self._time_limit:g} seconds; raise --time-limit"
            else:
                outcome = "no backend passed its check"
            self._print_and_save(f"{stage.name}: {outcome}")
            return
        rate = trials[backend].rate
        speedups = {
            check["path"]: rate / check["rate"]
            for check in self.report["checks"]
            if check["stage"] == stage.name and check["is_peer"] and check["rate"]
        }
        entry = {"backend": str(backend), "rate": rate, "speedups": speedups}
        self.report["selected"][stage.name] = entry
        ratios = "".join(f"; {ratio:.2f}× {peer}" for peer, ratio in speedups.items())
        self._print_and_save(f"{stage.name}: selected {backend}{ratios}")

    def _print_and_save(self, line: str) -> None:
        print(line, file=self._stream, flush=True)
        if self._output_path:
            write_record(self._output_path, self.report)


def _get_priority(stage: Stage, path: Backend | str) -> int:
    """Return 0 without torch.compile, 2 for a rarely used compiled precision, and otherwise 1."""
    if "compiled" not in str(path):
        return 0
    return 2 if isinstance(path, Backend) and path.precision in ("tf32", "float32") else 1


def _is_compiled_early(stage: Stage, path: Backend | str) -> bool:
    return _get_priority(stage, path) == 1 or str(path).startswith("triton")


def _run_workload(stage: Stage, backend: Backend) -> None:
    stage.workload.measure(backend, stage.workload.compute_reference())


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
