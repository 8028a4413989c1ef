"""The optimization pass for torch-fidelity's Inception network."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch_fidelity.feature_extractor_inceptionv3 import BasicConv2d, FeatureExtractorInceptionV3
from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

from repro.acceleration.device import has_onednn
from repro.acceleration.memory import retain_freed_memory
from repro.acceleration.reduced import ReducedPrecisionLayer
from repro.acceleration.selection import Backend

_INPUT_SIZE = FeatureExtractorInceptionV3.INPUT_IMAGE_SIZE


def optimize_inception(
    network: FeatureExtractorInceptionV3, device: torch.device, backend: Backend
) -> nn.Module:
    """Return a module that maps N×H×W×C uint8 images to the pool features."""
    # The network declares its layers in the order in which it runs them.
    body = nn.Sequential(*(layer for layer in network.children() if layer is not network.fc))
    blocks = {name: block for name, block in body.named_modules() if isinstance(block, BasicConv2d)}
    for block in blocks.values():
        block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    body.requires_grad_(False).to(device).to(memory_format=torch.channels_last)
    dtype = torch.float16 if backend.precision == "float16" else torch.float32
    if backend.implementation == "triton":
        from repro.acceleration.split_convolution import SplitConvolution

        for name, block in blocks.items():
            body.set_submodule(name, SplitConvolution(block.conv, relu=True, output_dtype=dtype))
    elif dtype != torch.float32:
        return nn.Sequential(_Resize(), ReducedPrecisionLayer(body, dtype), nn.Flatten())
    elif has_onednn(device):
        from repro.acceleration.cpu_layers import FastConvolution

        retain_freed_memory()
        for name, block in blocks.items():
            body.set_submodule(name, FastConvolution(block.conv, _select_tile_size, relu=True))
    return nn.Sequential(_Resize(), body, nn.Flatten())


def _select_tile_size(kernel_size: tuple[int, ...], image_size: int) -> tuple[int, int] | None:
    """10×10 tiles would double the feature error, which is too close to the limit of 1e-4."""
    tile_sizes: dict[object, tuple[int, int]]
    tile_sizes = {(3, 3): (8, 8), (5, 5): (8, 8), (1, 7): (1, 12), (7, 1): (12, 1)}
    return tile_sizes.get(kernel_size) if image_size > 8 else None


class _Resize(nn.Module):
    """torch-fidelity's scaling and bilinear resize, as one matrix multiplication per axis."""

    def forward(self, images: Tensor) -> Tensor:
        x = (images.expand(-1, -1, -1, 3).float() - 128) / 128
        image_count, height, width, _ = x.shape
        resized_rows = _get_resize_matrix(width, x.device) @ x
        resized = _get_resize_matrix(height, x.device) @ resized_rows.reshape(
            image_count, height, -1
        )
        return resized.view(image_count, _INPUT_SIZE, _INPUT_SIZE, 3).permute(0, 3, 1, 2)


@lru_cache(maxsize=8)
def _get_resize_matrix(length: int, device: torch.device) -> Tensor:
    identity = torch.eye(length, device=device)[None, None]
    size = (_INPUT_SIZE, length)
    return interpolate_bilinear_2d_like_tensorflow1x(identity, size, align_corners=False)[0, 0]
