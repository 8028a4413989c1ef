"""The optimization pass that prepares a `UNet2DModel` for sampling."""

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from torch import nn

from repro.acceleration.device import has_onednn
from repro.acceleration.layers import (
    FoldedAttention,
    SharedTimestep,
    fuse_upsampling,
    is_plain_residual,
)
from repro.acceleration.memory import retain_freed_memory
from repro.acceleration.reduced import ReducedPrecisionLayer
from repro.acceleration.selection import Backend
from repro.core.architectures import is_wide


def optimize_unet(
    unet: UNet2DModel, backend: Backend, device: torch.device, is_small_job: bool
) -> UNet2DModel:
    """Rewrite `unet` in place. If `is_small_job`, skip layers that take seconds to prepare.

    A reduced precision applies to the inner convolutions and single-head attention, which are
    nearly all of the work. The first and last convolutions, the time embedding, norms and residual
    sums stay in float32.
    """
    dtype = getattr(torch, backend.precision.replace("tf32", "float32"))
    is_eager_float32 = backend.implementation == "eager" and dtype == torch.float32
    uses_cpu_layers = (
        is_eager_float32 and has_onednn(device) and is_wide(unet.config) and not is_small_job
    )
    unet.eval().requires_grad_(False)
    unet.time_proj = SharedTimestep(unet.time_proj)
    for name, layer in list(unet.named_modules()):
        if isinstance(layer, Attention) and FoldedAttention.can_fold(layer):
            unet.set_submodule(name, FoldedAttention(layer, dtype))
        elif isinstance(layer, Upsample2D) and layer.use_conv and not uses_cpu_layers:
            layer.conv, layer.interpolate = fuse_upsampling(layer.conv), False
    unet.to(device, memory_format=torch.channels_last)

    if uses_cpu_layers:
        _use_cpu_layers(unet)
    elif backend.implementation == "triton":
        from repro.acceleration.cuda_layers import use_triton_layers

        use_triton_layers(unet, dtype)
    elif dtype != torch.float32:
        for name, layer in list(unet.named_modules()):
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and "." in name:
                unet.set_submodule(name, ReducedPrecisionLayer(layer, dtype))
    return unet


def _use_cpu_layers(unet: UNet2DModel) -> None:
    from repro.acceleration.cpu_layers import FastConvolution, FusedResidual
    from repro.acceleration.winograd import select_unet_tile_size

    retain_freed_memory()
    for name, layer in list(unet.named_modules()):
        if is_plain_residual(layer):
            unet.set_submodule(name, FusedResidual(layer, select_unet_tile_size))
    for name, layer in list(unet.named_modules()):
        if isinstance(layer, nn.Conv2d) and not name.endswith(".stock"):  # not wrapped yet
            unet.set_submodule(name, FastConvolution(layer, select_unet_tile_size))
