"""A differentiable 3×3 Winograd convolution for float32 training on a CPU.

Images are channels-last, and tiles are N×rows×columns×size×size×C.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repro.acceleration import cpu_kernels as kernels
from repro.acceleration.microbatches import map_over_threads
from repro.acceleration.winograd import (
    MIN_CHANNELS,
    compute_transforms,
    select_unet_tile_size,
    to_nhwc_array,
)


def use_tiled_convolutions(network: nn.Module) -> None:
    """Accelerate the 3×3 convolutions of `network` in place. Its parameters are unchanged."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
            and (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
            and layer.bias is not None
            and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
        ):
            layer.__class__ = _TiledConv2d


class _TiledConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        tile_size = select_unet_tile_size(self.kernel_size, min(x.shape[2:]))
        if tile_size and not torch.is_autocast_enabled("cpu"):
            return _TiledConvolution.apply(x, self.weight, self.bias, tile_size[0])
        return super().forward(x)


class _TiledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, tile_size: int) -> Tensor:
        context.save_for_backward(x, weight)
        context.transforms = transforms = compute_transforms(3, tile_size)
        tiles = _split_into_tiles(x.detach(), transforms.input, padding=1)
        matrices = _transform_weight(weight, transforms.kernel).mT
        products = _multiply_by_position(_group_by_position(tiles), matrices)
        return _merge_tiles(products, transforms.output, x.shape[2:], bias.detach())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """The gradient of `x` is a convolution of the output's gradient with the flipped weight.

        That convolution is linear in the weight, and its adjoint gives the weight's gradient.
        """
        (x, weight), (gradient,), transforms = context.saved_tensors, gradients, context.transforms
        flipped_transform = transforms.kernel[:, ::-1]
        tiles = _group_by_position(_split_into_tiles(gradient, transforms.input, padding=1))
        products = _multiply_by_position(tiles, _transform_weight(weight, flipped_transform))
        x_gradient = _merge_tiles(products, transforms.output, x.shape[2:])

        adjoint_transform = np.pad(transforms.output, ((0, 2), (0, 0))).T
        x_tiles = _group_by_position(_split_into_tiles(x.detach(), adjoint_transform, padding=0))
        products = _multiply_by_position(tiles.mT, x_tiles)
        weight_gradient = _merge_tiles(products, flipped_transform.T, (3, 3))
        return x_gradient, weight_gradient, gradient.sum((0, 2, 3)), None


def _split_into_tiles(x: Tensor, matrix: np.ndarray, padding: int) -> Tensor:
    """Return `matrix` · window · `matrix`ᵀ for windows of `x` that overlap by two pixels."""
    size, stride, matrix = len(matrix), len(matrix) - 2, matrix.copy()
    grid = [math.ceil(length / stride) for length in x.shape[2:]]
    images, tiles = to_nhwc_array(x), x.new_empty(len(x), *grid, size, size, x.shape[1])
    transform = kernels.create_input_transform(size, size)
    arguments = matrix, matrix, (stride, stride), (padding, padding)
    map_over_threads(lambda rows: transform(images[rows], tiles.numpy()[rows], *arguments), len(x))
    return tiles


def _merge_tiles(
    tiles: Tensor, matrix: np.ndarray, image_size: Sequence[int], bias: Tensor | None = None
) -> Tensor:
    """Return the images that consist of the blocks `matrix` · tile · `matrix`ᵀ, plus `bias`."""
    (stride, size), channel_count, matrix = matrix.shape, tiles.shape[-1], matrix.copy()
    grid = [math.ceil(length / stride) for length in image_size]
    source = tiles.view(-1, *grid, size, size, channel_count).numpy()
    y = tiles.new_empty(len(source), *image_size, channel_count)
    biases = (y.new_zeros(channel_count) if bias is None else bias).repeat(len(y), 1)
    transform = kernels.create_output_transform(size, size)
    arguments = matrix, matrix, biases.numpy(), y[:0].numpy(), -math.inf
    map_over_threads(lambda rows: transform(source[rows], y.numpy()[rows], *arguments), len(y))
    return y.permute(0, 3, 1, 2)


def _transform_weight(weight: Tensor, matrix: np.ndarray) -> Tensor:
    """Return one matrix of output channels × input channels per position in a tile."""
    filters = torch.from_numpy(to_nhwc_array(weight.detach()))
    return _merge_tiles(filters, matrix, (len(matrix), len(matrix))).flatten(2).permute(2, 0, 1)


def _group_by_position(tiles: Tensor) -> Tensor:
    return tiles.flatten(0, 2).flatten(1, 2).transpose(0, 1)


def _multiply_by_position(left: Tensor, right: Tensor) -> Tensor:
    """Return `left` @ `right` as rows × positions × columns. `torch.bmm` would copy the result."""
    products = left.new_empty(left.shape[1], len(left), right.shape[2])

    def multiply(positions: slice) -> None:
        for position in range(len(left))[positions]:
            torch.mm(left[position], right[position], out=products[:, position])

    map_over_threads(multiply, len(left))
    return products
