"""Allocates each GPU to one job at a time."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from repro.acceleration.gpus import VISIBLE_DEVICES_VARIABLE


@contextmanager
def acquire_gpus(gpus: Sequence[str], count: int, lock_directory: Path) -> Iterator[None]:
    """Restrict this process to `count` free GPUs. It must not have initialized CUDA.

    Snakemake only counts GPUs. It starts no more jobs than fit, so this rarely waits.
    """
    while True:
        with ExitStack() as leases:  # acquire all or none, to avoid a deadlock
            acquired_gpus: list[str] = []
            for index, gpu in enumerate(gpus):
                if len(acquired_gpus) < count:
                    with suppress(Timeout):
                        leases.enter_context(
                            FileLock(lock_directory / f"{index}.lock", blocking=False)
                        )
                        acquired_gpus.append(gpu)
            if len(acquired_gpus) == min(count, len(gpus)):
                if gpus:
                    os.environ[VISIBLE_DEVICES_VARIABLE] = ",".join(acquired_gpus)
                yield
                return
        time.sleep(0.5)
