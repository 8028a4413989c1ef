"""Detects out-of-memory errors without importing torch."""

import re

# The messages of torch's CPU allocator, the CUDA driver and cuBLAS.
_OUT_OF_MEMORY_MESSAGE = re.compile("allocate memory|out of memory|ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on the host or on a GPU."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"  # torch's exception class
        or _OUT_OF_MEMORY_MESSAGE.search(str(error)) is not None
    )
