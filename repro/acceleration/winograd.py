"""Winograd convolution (Lavin and Gray, 2016), with up to 6× fewer multiplications at 3×3."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from repro.acceleration import cpu_kernels as kernels
from repro.acceleration.onednn import create_packed_convolution

# The arguments are the input, an optional per-channel shift (N×C or 1×C) and an optional residual.
Convolution = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
MIN_CHANNELS = 32  # with fewer channels, the tile transforms cost more than they save


class Transforms(NamedTuple):
    """A correlation of d with g along one axis is `output` · ((`kernel` · g) ⊙ (`input` · d))."""

    input: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


def select_unet_tile_size(kernel_size: tuple[int, ...], image_size: int) -> tuple[int, int] | None:
    if kernel_size != (3, 3) or image_size < 8:
        return None
    return (10, 10) if image_size >= 16 else (6, 6)


@cache
def compute_transforms(kernel_length: int, point_count: int) -> Transforms:
    """Return the Toom-Cook matrices: evaluate two polynomials, multiply, and interpolate.

    The evaluation points are tan(`angle`): evenly spaced on the projective line, and shifted
    slightly towards ±1. Their error amplification is within 2% of a numerical search's minimum.
    """
    angle = np.pi * np.arange(point_count)[:, None] / point_count
    angle += 0.1 * np.sin(4 * angle)

    def build_evaluation_matrix(term_count: int) -> np.ndarray:
        return np.sin(angle) ** np.arange(term_count) * np.cos(angle) ** np.arange(term_count)[::-1]

    output_count = point_count - kernel_length + 1
    matrices = (
        np.linalg.inv(build_evaluation_matrix(point_count)).T,
        build_evaluation_matrix(kernel_length),
        build_evaluation_matrix(output_count).T,
    )
    return Transforms(*(np.ascontiguousarray(matrix, np.float32) for matrix in matrices))


def create_tiled_convolution(
    layer: nn.Conv2d,
    input_shape: torch.Size,
    tile_size: tuple[int, int],
    norm: nn.GroupNorm | None,
    relu: bool,
) -> Convolution:
    """Return `layer` for inputs of `input_shape`, computed on overlapping tiles of `tile_size`."""
    vertical, horizontal = map(compute_transforms, layer.kernel_size, tile_size)
    stride, padding = (len(vertical.output), len(horizontal.output)), tuple(map(int, layer.padding))
    output_size = [input_shape[2 + i] + 2 * padding[i] - layer.kernel_size[i] + 1 for i in (0, 1)]
    grid = [input_shape[0], *(math.ceil(output_size[i] / stride[i]) for i in (0, 1))]
    bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias

    # Each position in a tile has a separate matrix, so the product is a grouped 1×1 convolution.
    position_count = math.prod(tile_size)
    kernel_transform = torch.from_numpy(np.kron(vertical.kernel, horizontal.kernel))
    weight = kernel_transform @ layer.weight.reshape(-1, kernel_transform.shape[1]).T
    flat_shape = (1, 1, math.prod(grid), position_count * layer.in_channels)
    multiply = create_packed_convolution(
        weight.view(-1, layer.in_channels, 1, 1),
        (1, flat_shape[3], 1, flat_shape[2]),
        groups=position_count,
    )
    input_arguments = vertical.input, horizontal.input, stride, padding
    transform_input = kernels.create_input_transform(*tile_size)
    transform_output = kernels.create_output_transform(*tile_size)

    def convolve(x: Tensor, shift: Tensor | None, residual: Tensor | None) -> Tensor:
        images, tiles = to_nhwc_array(x), x.new_empty(*grid, *tile_size, layer.in_channels)
        if norm:  # per image, so that the normalized values stay in the CPU cache
            norm_arguments = norm.num_groups, norm.eps, norm.weight.numpy(), norm.bias.numpy()
            normalized = x.new_empty(1, *images.shape[1:]).numpy()
            for image, image_tiles in zip(images[:, None], tiles.numpy()[:, None], strict=True):
                kernels.apply_group_norm_silu(image, normalized, *norm_arguments)
                transform_input(normalized, image_tiles, *input_arguments)
        else:
            transform_input(images, tiles.numpy(), *input_arguments)
        products = multiply(tiles.view(flat_shape).permute(0, 3, 1, 2))
        y = x.new_empty(len(x), *output_size, layer.out_channels)
        transform_output(
            to_nhwc_array(products).reshape(*grid, *tile_size, -1),
            y.numpy(),
            vertical.output,
            horizontal.output,
            (bias if shift is None else bias + shift).expand(len(x), -1).contiguous().numpy(),
            to_nhwc_array(y[:0] if residual is None else residual),
            0.0 if relu else -math.inf,
        )
        return y.permute(0, 3, 1, 2)

    return convolve


def to_nhwc_array(x: Tensor) -> np.ndarray:
    return x.permute(0, 2, 3, 1).contiguous().numpy()
