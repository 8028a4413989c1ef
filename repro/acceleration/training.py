"""Prepares a `UNet2DModel` for training, without changing its parameters."""

import math
import warnings
from collections.abc import Callable

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from repro.core.architectures import is_wide

# By device type. 1e16 FLOP are 2,000 CIFAR10 steps, which amortize the minutes of compilation.
MIN_COMPILE_FLOP = {"cuda": 1e16}


def compile_for_training(
    unet: UNet2DModel, total_flop: float, device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the forward pass of `unet`, compiled if `total_flop` amortizes the compilation."""

    def run_eager(x: Tensor, t: Tensor) -> Tensor:
        return unet(x, t).sample

    if device.type == "cuda":
        use_deterministic_layers(unet)
    elif is_wide(unet.config):
        from repro.acceleration.cpu_training import use_tiled_convolutions

        use_tiled_convolutions(unet)
    if total_flop < MIN_COMPILE_FLOP.get(device.type, math.inf):
        return run_eager
    from torch._dynamo.exc import TorchDynamoException
    from torch._functorch import config

    forward = torch.compile(run_eager, dynamic=False)

    def run_compiled(x: Tensor, t: Tensor) -> Tensor:
        nonlocal forward
        try:
            # Otherwise the backward pass is compiled later, outside this `try`.
            with config.patch(force_non_lazy_backward_lowering=True):
                return forward(x, t)
        except (TorchDynamoException, NotImplementedError) as error:  # no compiler, or an old GPU
            warnings.warn(f"continuing without torch.compile: {error!s:.200}", stacklevel=1)
            forward = run_eager
            return run_eager(x, t)

    return run_compiled


def use_deterministic_layers(unet: UNet2DModel) -> None:
    """Replace the operations whose deterministic gradient is slow.

    torch's unfused attention multiplies in float32, and the compiled gradient of `interpolate`
    sorts indices.
    """
    for layer in unet.modules():
        if isinstance(layer, Attention) and layer.added_kv_proj_dim is None:
            layer.set_processor(AttnProcessor())
        elif isinstance(layer, Upsample2D) and layer.use_conv:
            layer.interpolate = False
            layer.conv.register_forward_pre_hook(_repeat_pixels)


def _repeat_pixels(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    x = inputs[0].permute(0, 2, 3, 1)
    image_count, height, width, channels = x.shape
    repeated = x[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    return repeated.reshape(image_count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
