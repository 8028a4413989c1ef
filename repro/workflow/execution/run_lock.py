"""The lock on a run's output directory.

Each active process holds a file lock, which the operating system releases when the process ends.
A new run writes a new owner token. Jobs that an earlier run left in a cluster queue detect that
when they start, and exit.
"""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from repro.core.errors import InputError, ReproError
from repro.storage.files import PARTIAL_PREFIX, remove_path, write_text

OWNER_VARIABLE = "DDIM_REPRO_OWNER"
_LOCK_TIMEOUT_SECONDS = 5


@contextmanager
def acquire_run_lock(work: Path, role: str) -> Iterator[dict[str, str]]:
    """Yield the environment variables that `register_process` requires."""
    with _lock_process_list(work, _LOCK_TIMEOUT_SECONDS):
        if processes := _list_active_processes(work):
            raise InputError(
                f"another run is using {work.parent} ({processes[0]}); wait for it, stop it, or "
                "choose --out"
            )
        # Delete partial files before any write, because the disk may be full.
        for partial_path in [
            *work.parent.glob(f"{PARTIAL_PREFIX}*"),
            *work.rglob(f"{PARTIAL_PREFIX}*"),
        ]:
            remove_path(partial_path)
        write_text(work / "owner", owner := secrets.token_hex(8))
        lock = _acquire_process_lock(work, role)
    try:
        yield {OWNER_VARIABLE: owner}
    finally:
        lock.release()


@contextmanager
def register_process(work: Path, role: str) -> Iterator[None]:
    with _lock_process_list(work):
        if (work / "owner").read_text() != os.environ[OWNER_VARIABLE]:
            raise ReproError(f"a later run has acquired the lock on {work.parent}")
        lock = _acquire_process_lock(work, role)
    try:
        yield
    finally:
        lock.release()


def list_active_processes(work: Path) -> list[str]:
    with _lock_process_list(work, _LOCK_TIMEOUT_SECONDS):
        return _list_active_processes(work)


@contextmanager
def _lock_process_list(work: Path, timeout: float = -1) -> Iterator[None]:
    """Make listing and registering processes atomic."""
    try:
        with FileLock(work / "run.lock", timeout=timeout):
            yield
    except Timeout:
        raise InputError(f"another run is using {work.parent}; wait for it") from None


def _acquire_process_lock(work: Path, role: str) -> FileLock:
    name = f"{role}, process {os.getpid()} on {socket.gethostname()}"
    lock = FileLock(work / "occupants" / f"{name}.lock", thread_local=False)
    lock.acquire()
    return lock


def _list_active_processes(work: Path) -> list[str]:
    processes = []
    for path in sorted(work.glob("occupants/*.lock")):
        try:
            with FileLock(path, blocking=False):
                path.unlink(missing_ok=True)
        except Timeout:
            processes.append(path.stem)
    return processes
