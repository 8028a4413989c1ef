"""Tuning of the C allocator for large, short-lived tensors."""

import ctypes
import platform

# Parameter numbers in malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def retain_freed_memory() -> None:
    """Stop glibc from unmapping freed activations, which causes page faults on their reuse."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 1 << 30)
        mallopt(_MMAP_MAX, 0)
        mallopt(_ARENA_MAX, 1)  # other threads' arenas ignore the two settings above
