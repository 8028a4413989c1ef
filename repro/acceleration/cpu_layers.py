"""Inference-only float32 CPU layers for channels-last tensors."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from repro.acceleration.onednn import create_packed_convolution
from repro.acceleration.winograd import MIN_CHANNELS, Convolution, create_tiled_convolution

if TYPE_CHECKING:  # scoring uses this module, and diffusers is slow to import
    from diffusers.models.resnet import ResnetBlock2D

# Maps the kernel size and the image's shorter side to a Winograd tile size, or to None. Larger
# tiles save more multiplications, but have larger rounding errors and larger weights.
TileSizeSelector = Callable[[tuple[int, ...], int], tuple[int, int] | None]


class FastConvolution(nn.Module):
    """`layer`, optionally preceded by `norm` and SiLU, and optionally followed by a ReLU.

    The weights are repacked when the input shape or the thread count changes.
    """

    def __init__(
        self,
        layer: nn.Conv2d,
        select_tile_size: TileSizeSelector,
        relu: bool = False,
        norm: nn.GroupNorm | None = None,
    ) -> None:
        super().__init__()
        self.stock, self._select_tile_size, self._relu, self._norm = (
            layer,
            select_tile_size,
            relu,
            norm,
        )
        self._lock = threading.Lock()
        self._convolutions: dict[object, Convolution] = {}

    def forward(
        self, x: Tensor, shift: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        key = x.shape, torch.get_num_threads()
        with self._lock:
            if key not in self._convolutions:
                self._convolutions.clear()  # Winograd weights are up to 11 times the layer's size
                self._convolutions[key] = self._create_convolution(x.shape)
            convolve = self._convolutions[key]
        return convolve(x, shift, residual)

    def _create_convolution(self, shape: torch.Size) -> Convolution:
        layer, norm = self.stock, self._norm
        tile_size = self._select_tile_size(layer.kernel_size, min(shape[2:]))
        is_wide = min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
        fills_tile = tile_size and shape[2] >= tile_size[0] and shape[3] >= tile_size[1]
        if tile_size and fills_tile and is_wide and layer.stride == (1, 1):
            return create_tiled_convolution(layer, shape, tile_size, norm, self._relu)
        padding = tuple(map(int, layer.padding))
        convolve_directly = create_packed_convolution(
            layer.weight, shape, layer.bias, padding, layer.stride, relu=self._relu
        )

        def convolve(x: Tensor, shift: Tensor | None, residual: Tensor | None) -> Tensor:
            y = convolve_directly(functional.silu(norm(x), inplace=True) if norm else x)
            if shift is not None:
                y += shift[..., None, None]
            return y if residual is None else y.add_(residual)

        return convolve


class FusedResidual(nn.Module):
    """diffusers' residual block, with its norms and additions fused into the convolutions."""

    def __init__(self, block: "ResnetBlock2D", select_tile_size: TileSizeSelector) -> None:
        super().__init__()
        self.conv1 = FastConvolution(block.conv1, select_tile_size, norm=block.norm1)
        self.conv2 = FastConvolution(block.conv2, select_tile_size, norm=block.norm2)
        self.time_projection = nn.Sequential(block.nonlinearity, block.time_emb_proj)
        shortcut = block.conv_shortcut
        self.shortcut = FastConvolution(shortcut, select_tile_size) if shortcut else nn.Identity()

    def forward(self, x: Tensor, temb: Tensor) -> Tensor:
        return self.conv2(
            self.conv1(x, shift=self.time_projection(temb)), residual=self.shortcut(x)
        )
