"""Device selection, numerical modes, host-device transfers and timing."""

import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from repro.acceleration.gpus import list_visible_gpus, query_driver_version
from repro.core.errors import ReproError
from repro.core.types import Record

Result = TypeVar("Result")


def get_default_device() -> torch.device:
    """Return CUDA if a GPU is visible. Raise ReproError if torch cannot use that GPU."""
    if cause := find_gpu_error():
        raise ReproError(
            f"{cause} (NVIDIA driver {query_driver_version()}, torch.version.cuda "
            f"{torch.version.cuda}); install a torch build that matches the driver and the GPU, "
            "or set CUDA_VISIBLE_DEVICES= (empty) to run on the CPU"
        )
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def find_gpu_error() -> str | None:
    with warnings.catch_warnings(action="ignore"):  # torch warns about the same causes
        if not torch.cuda.is_available():
            return "a GPU is visible, but torch cannot use it" if list_visible_gpus() else None
        major, minor = torch.cuda.get_device_capability()
    matches = (re.match(r"(?:sm|compute)_(\d+)", name) for name in torch.cuda.get_arch_list())
    if 10 * major + minor < min((int(match[1]) for match in matches if match), default=0):
        return f"torch has no kernels for this GPU's compute capability, {major}.{minor}"
    return None


def measure_seconds(function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `function` and its wall time, including the GPU work that it queues."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    result = function()
    synchronize()
    return result, time.perf_counter() - start


def has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def set_float32_mode(precision: str = "float32") -> Iterator[None]:
    """Make cuDNN deterministic, and allow TF32 in convolutions only if `precision` is "tf32"."""
    cudnn: Any = torch.backends.cudnn
    operators: list[Any] = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]

    def apply_settings(modes: list[str], deterministic: bool, benchmark: bool) -> None:
        cudnn.allow_tf32 = modes[0] == "tf32"  # torch raises if its older flag disagrees
        for operator, mode in zip(operators, modes, strict=True):
            operator.fp32_precision = mode
        cudnn.deterministic, cudnn.benchmark = deterministic, benchmark

    previous_modes = [operator.fp32_precision for operator in operators]
    previous_flags = cudnn.deterministic, cudnn.benchmark
    mode = "tf32" if precision == "tf32" else "ieee"
    apply_settings([mode, mode, "ieee"], True, False)
    try:
        yield
    finally:
        apply_settings(previous_modes, *previous_flags)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory, because a copy from pageable memory waits for the GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def use_deterministic_algorithms(device: torch.device) -> Iterator[None]:
    """On CUDA, prevent compiled code from using atomic additions or autotuned reductions."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    previous_fill, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = previous_fill


def stream_to_host(results: Iterable[Tensor]) -> Iterator[np.ndarray]:
    """Yield each of `results` as a NumPy array, on CUDA only after the next one is queued.

    The GPU therefore stays busy while the caller copies, checks and writes a result.
    """
    pending_copies: list[tuple[Tensor, torch.Event]] = []
    for result in results:
        if not result.is_cuda:
            yield result.numpy()
            continue
        host_tensor = result.to("cpu", non_blocking=True)
        pending_copies.append(
            (host_tensor, torch.cuda.current_stream(result.device).record_event())
        )
        if len(pending_copies) > 1:
            yield _wait_for_copy(*pending_copies.pop(0))
    yield from (_wait_for_copy(*pair) for pair in pending_copies)


def _wait_for_copy(host_tensor: Tensor, copy_event: torch.Event) -> np.ndarray:
    copy_event.synchronize()
    return host_tensor.numpy()


def describe_device(device: torch.device) -> Record:
    cpu_description = (
        f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    )
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_description
    return {"device": name, "torch": str(torch.__version__)}
