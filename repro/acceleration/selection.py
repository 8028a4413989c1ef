"""Selects the fastest backend that agrees with the stock float32 network on this GPU."""

import math
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from repro.acceleration.isolation import Worker, WorkerError
from repro.core.errors import ReproError
from repro.storage.files import (
    compute_fingerprint,
    get_cache_directory,
    hash_file,
    read_optional_record,
    write_record,
)

_TRIAL_TIMEOUT_SECONDS = 900


class Backend(NamedTuple):
    implementation: str  # triton, compiled or eager
    precision: str

    def __str__(self) -> str:
        return f"{self.implementation} {self.precision}"


EXACT_BACKEND = Backend("eager", "float32")


class Workload(Protocol):
    """A short job for one network. It is pickled, and its methods run in a worker process."""

    @property
    def max_error(self) -> float: ...

    def compute_reference(self) -> Any:
        """Return the result of the stock float32 network."""

    def measure(self, backend: Backend, reference: Any) -> tuple[float, float]:
        """Return the error of `backend` relative to `reference`, and its images per second."""


@dataclass(frozen=True)
class Trial:
    error: float | None = None
    rate: float | None = None
    rejection: str | None = None  # why the backend cannot be used
    is_timeout: bool = False  # the trial did not finish, so the backend may be correct

    @classmethod
    def from_error(cls, error: WorkerError) -> "Trial":
        return cls(rejection=str(error), is_timeout=error.is_timeout)


class TrialRunner:
    """Runs trials in `worker`. With a `cache_key`, each backend is tried once and then cached."""

    def __init__(self, workload: Workload, worker: Worker, cache_key: object = None) -> None:
        self._workload, self._worker, self._cache_key = workload, worker, cache_key
        self.deadline = math.inf  # on the clock of `time.monotonic`

    @property
    def _timeout(self) -> float:
        return max(0, min(_TRIAL_TIMEOUT_SECONDS, self.deadline - time.monotonic()))

    @cached_property
    def _reference(self) -> Any:
        return self._worker.call(self._workload.compute_reference, timeout=self._timeout)

    def run_trial(self, backend: Backend) -> Trial:
        if self._cache_key is None:
            return self._measure(backend)
        key = compute_fingerprint(
            self._cache_key, backend, self._workload.max_error, _hash_backend_code()
        )
        path = get_cache_directory() / "backends" / f"{key}.json"
        if record := read_optional_record(path):
            return Trial(**record)
        # An exception or a crash may come from the environment, such as a missing C compiler.
        if (trial := self._measure(backend)).rate:
            write_record(path, asdict(trial))
        return trial

    def _measure(self, backend: Backend) -> Trial:
        workload = self._workload
        try:
            reference = self._reference
            error, rate = self._worker.call(
                workload.measure, backend, reference, timeout=self._timeout
            )
        except WorkerError as failure:
            return Trial.from_error(failure)
        if not math.isfinite(error):
            return Trial(rate=rate, rejection="its output is not finite")
        if error > workload.max_error:
            return Trial(error, rate, f"error {error:.3g} exceeds {workload.max_error:g}")
        return Trial(error, rate)


def select_backend(runner: TrialRunner, candidates: Iterable[Sequence[Backend]]) -> Backend:
    """Return the fastest candidate that agrees with the stock network.

    Each sequence of `candidates` is ordered from the fastest precision to the most exact, so its
    trials stop at the first that agrees.
    """
    trials = {}
    for sequence in candidates:
        for backend in sequence:
            trials[backend] = runner.run_trial(backend)
            if not trials[backend].rejection:
                break
            print(f"Backend {backend} is rejected: {trials[backend].rejection}", file=sys.stderr)
    if fastest := find_fastest_backend(trials):
        return fastest
    causes = "; ".join(f"{backend}: {trial.rejection}" for backend, trial in trials.items())
    raise NoBackendError(f"no backend agrees with the stock float32 network ({causes})")


class NoBackendError(ReproError):
    """Every candidate was rejected."""


def find_fastest_backend(trials: dict[Backend, Trial]) -> Backend | None:
    rates = {backend: trial.rate or 0 for backend, trial in trials.items() if not trial.rejection}
    return max(rates, key=rates.__getitem__, default=None)


def _hash_backend_code() -> str:
    """A trial is valid only for the layers and libraries that it ran."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return compute_fingerprint([hash_file(path) for path in sources], version("diffusers"))
