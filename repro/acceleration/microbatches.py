"""Splits a batch into microbatches that fit the device's memory and threads."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from repro.core.errors import InputError, ReproError
from repro.core.memory_errors import is_out_of_memory


def get_images_per_thread(optimal_count: int) -> int:
    """Return `optimal_count`, reduced above four threads so that total memory stays constant."""
    return max(1, min(optimal_count, 4 * optimal_count // torch.get_num_threads()))


class MicrobatchExecutor:
    """Calls a function on microbatches. An out-of-memory error permanently halves their size.

    On a CPU each thread runs separate microbatches, which avoids a barrier after every layer.
    """

    def __init__(self, device: torch.device, max_size: int) -> None:
        self.device, self.max_size = device, max(1, max_size)

    @property
    def batch_size(self) -> int:
        """The maximum number of images that the device processes concurrently."""
        return self.max_size * self.thread_count

    @property
    def thread_count(self) -> int:
        return torch.get_num_threads() if self.device.type == "cpu" else 1

    def map(self, function: Callable[[slice], Tensor], row_count: int) -> Tensor:
        """Call `function` on slices that cover `row_count` rows, and concatenate the results."""

        def run_microbatch(rows: slice) -> Tensor:
            # Both modes are thread-local. A caller's autocast would corrupt the packed weights.
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                return function(rows)

        while row_count:
            round_count = math.ceil(row_count / (self.max_size * self.thread_count))
            size = math.ceil(row_count / (round_count * self.thread_count))
            # Layers are packed for one shape, so the last slice overlaps to have the same size.
            starts = [*range(0, row_count - size, size), row_count - size]
            slices = [slice(start, start + size) for start in starts]
            map_slices = (
                _get_thread_pool(self.thread_count).map
                if min(self.thread_count, len(slices)) > 1
                else map
            )
            try:
                *outputs, last_output = map_slices(run_microbatch, slices)
                return torch.cat([*outputs, last_output[len(slices) * size - row_count :]])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise ReproError(
                        f"out of memory on {self.device} at a batch size of 1"
                    ) from None
                self.max_size = size // 2
        raise InputError("the batch is empty")


def map_over_threads(function: Callable[[slice], object], row_count: int) -> None:
    """Split `row_count` rows evenly among torch's threads, and call `function` on each slice."""
    thread_count = torch.get_num_threads()
    size = math.ceil(row_count / thread_count)
    slices = [slice(start, start + size) for start in range(0, row_count, size)]
    list(_get_thread_pool(thread_count).map(function, slices))


@cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a thread pool in which each thread runs torch single-threaded."""
    barrier = threading.Barrier(thread_count)

    def set_single_threaded(_: int) -> None:
        torch.get_num_threads()  # the first call initializes the thread from the global setting
        torch.set_num_threads(1)
        barrier.wait()

    pool = ThreadPoolExecutor(thread_count)
    list(pool.map(set_single_threaded, range(thread_count)))
    torch.set_num_threads(thread_count)  # otherwise later threads would be single-threaded too
    return pool


if hasattr(os, "register_at_fork"):  # a forked process does not inherit the pool's threads
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
