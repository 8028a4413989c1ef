"""Fused Numba kernels for operations that are memory-bound in torch.

Images are N×H×W×C and tiles N×rows×columns×A×B×C, all float32 and contiguous.

The channel loops vectorize because the length of each sum is a compile-time constant, and
because unsigned indices need no negative-index check.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import float32, njit, uint64
from numpy import ndarray


def _compile_kernel(function: Callable) -> Callable:
    options: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable, as in a read-only container
        return njit(**options)(function)


@cache
def create_input_transform(A: int, B: int) -> Callable[..., None]:
    """Return a kernel that maps each A×B window of the padded image to a tile.

    The tile is `vertical` · window · `horizontal`ᵀ. The image height must be at least A.
    """

    def kernel(
        images: ndarray,
        tiles: ndarray,
        vertical: ndarray,
        horizontal: ndarray,
        stride: tuple[int, int],
        padding: tuple[int, int],
    ) -> None:
        N, H, W, C = images.shape
        _, rows, columns, _, _, _ = tiles.shape
        source, target = images.reshape(-1), tiles.reshape(-1)
        row_buffer = np.zeros(max(padding[1] + W, (columns - 1) * stride[1] + B) * C, np.float32)
        weights = np.empty(A, np.float32)
        for tile_row in range(N * rows):
            n, top = tile_row // rows, tile_row % rows * stride[0] - padding[0]
            # At an edge, clamp the window to the image and shift its weights to compensate. A
            # bounds check in the inner loop would prevent vectorization on most processors.
            first_row = min(max(top, 0), H - A)
            for a in range(A):
                for i in range(A):
                    weights[i] = (
                        vertical[a, first_row + i - top] if 0 <= first_row + i - top < A else 0
                    )
                for k in range(uint64(W * C)):
                    total = float32(0)
                    for i in range(A):
                        total += weights[i] * source[uint64((n * H + first_row + i) * W * C) + k]
                    row_buffer[uint64(padding[1] * C) + k] = total
                for column in range(columns):
                    for b in range(B):
                        start = uint64((((tile_row * columns + column) * A + a) * B + b) * C)
                        for c in range(uint64(C)):
                            total = float32(0)
                            for j in range(B):
                                total += (
                                    horizontal[b, j]
                                    * row_buffer[uint64((column * stride[1] + j) * C) + c]
                                )
                            target[start + c] = total

    return _compile_kernel(kernel)


@cache
def create_output_transform(A: int, B: int) -> Callable[..., None]:
    """Return a kernel that computes `vertical` · tile · `horizontal`ᵀ + `bias` + `residual`.

    `bias` is N×C, and `residual` is empty or has the shape of `images`. The output is clamped to
    at least `min_value`.
    """

    def kernel(
        tiles: ndarray,
        images: ndarray,
        vertical: ndarray,
        horizontal: ndarray,
        bias: ndarray,
        residual: ndarray,
        min_value: float,
    ) -> None:
        N, H, W, C = images.shape
        _, rows, columns, _, _, _ = tiles.shape
        source, target = tiles.reshape(-1), images.reshape(-1)
        flat_residual = residual.reshape(-1)
        row_buffer, lower_bound = np.empty(B * C, np.float32), float32(min_value)
        for tile in range(N * rows * columns):
            n, top = tile // (rows * columns), tile // columns % rows * len(vertical)
            left = tile % columns * len(horizontal)
            for y in range(min(len(vertical), H - top)):
                for k in range(uint64(B * C)):
                    total = float32(0)
                    for a in range(A):
                        total += vertical[y, a] * source[uint64((tile * A + a) * B * C) + k]
                    row_buffer[k] = total
                for x in range(min(len(horizontal), W - left)):
                    start = uint64(((n * H + top + y) * W + left + x) * C)
                    for c in range(uint64(C)):
                        total = bias[n, c] + (
                            flat_residual[start + c] if len(flat_residual) else float32(0)
                        )
                        for b in range(B):
                            total += horizontal[x, b] * row_buffer[uint64(b * C) + c]
                        target[start + c] = (
                            lower_bound if total < lower_bound else total
                        )  # NaN stays NaN

    return _compile_kernel(kernel)


@_compile_kernel
def _exp(x: float) -> float:
    """Return exp(x) to float32 precision. The C library's exp does not vectorize."""
    x = min(max(x, float32(-80)), float32(80))
    exponent = np.floor(x * float32(1 / np.log(2)) + float32(0.5))
    remainder = x - exponent * float32(np.log(2))
    series = float32(1)
    for term in range(7, 0, -1):
        series = float32(1) + series * remainder * float32(1 / term)
    return series * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)


@_compile_kernel
def apply_group_norm_silu(
    images: ndarray, out: ndarray, group_count: int, eps: float, weight: ndarray, bias: ndarray
) -> None:
    """Write SiLU(GroupNorm(`images`)) to `out`, per image, so the three passes hit the cache."""
    N, H, W, C = images.shape
    source, target = images.reshape(N, H * W, C), out.reshape(N, H * W, C)
    mean, scale = np.empty(C, np.float32), np.empty(C, np.float32)
    for n in range(N):
        mean[:] = scale[:] = 0
        for pixel in range(H * W):
            for c in range(C):
                mean[c] += source[n, pixel, c]
        _average_groups(mean, group_count, H * W)
        for pixel in range(H * W):
            for c in range(C):
                scale[c] += (source[n, pixel, c] - mean[c]) * (source[n, pixel, c] - mean[c])
        _average_groups(scale, group_count, H * W)
        for c in range(C):
            scale[c] = weight[c] / np.sqrt(scale[c] + eps)
        for pixel in range(H * W):
            for c in range(C):
                y = (source[n, pixel, c] - mean[c]) * scale[c] + bias[c]
                target[n, pixel, c] = y / (float32(1) + _exp(-y))


@_compile_kernel
def _average_groups(sums: ndarray, group_count: int, pixel_count: int) -> None:
    for group in sums.reshape(group_count, -1):
        group[:] = group.sum() / (len(group) * pixel_count)
