"""Runs functions in a child process, so that a crash or a hang fails only that call."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

from loky import ProcessPoolExecutor
from loky.process_executor import TerminatedWorkerError

from repro.acceleration.process import tune_process
from repro.core.errors import ReproError

Result = TypeVar("Result")
# By default loky treats 300 MB of memory growth as a leak, and restarts the process.
_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


class WorkerError(ReproError):
    """The function raised an exception, crashed its process or timed out."""

    @property
    def is_timeout(self) -> bool:
        return isinstance(self.__cause__, TimeoutError)


class Worker:
    """Keeps its process between calls, except after an error, which can corrupt a CUDA context."""

    def __init__(self) -> None:
        self._executor: Any = None

    def call(self, function: Callable[..., Result], *arguments: object, timeout: float) -> Result:
        self._executor = self._executor or ProcessPoolExecutor(
            1, initializer=tune_process, env=_ENVIRONMENT
        )
        try:
            return self._executor.submit(function, *arguments).result(timeout)
        except Exception as error:
            self.close(kill=True)
            if isinstance(error, TimeoutError):
                cause = f"timed out after {timeout:.0f} seconds"
            elif isinstance(error, TerminatedWorkerError):
                cause = "the process crashed"
            else:
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            raise WorkerError(cause) from error

    def close(self, kill: bool = False) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=kill)
        self._executor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(kill=error is not None)
