"""The UNet's Triton layers, which minimize the memory passes over each activation.

Convolutions multiply in `dtype` through cuDNN, without their bias. The layers exchange
`Activation`s, so the norm that reads a result next also adds its bias and its float32 residual.
"""

from typing import Any

import torch
from diffusers import UNet2DModel
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional

from repro.acceleration.cuda_kernels import Activation, allocate_like, apply_group_norm
from repro.acceleration.layers import FoldedAttention, is_plain_residual
from repro.acceleration.split_convolution import SplitConvolution
from repro.core.errors import InputError

_BLOCK_TYPES = {"DownBlock2D", "AttnDownBlock2D", "UpBlock2D", "AttnUpBlock2D"}


def use_triton_layers(unet: UNet2DModel, dtype: torch.dtype) -> None:
    """Replace every layer of `unet`, whose attention and upsampling are already rewritten."""
    block_types = {*unet.config.down_block_types, *unet.config.up_block_types}
    residual_blocks = [layer for layer in unet.modules() if isinstance(layer, ResnetBlock2D)]
    if not (block_types <= _BLOCK_TYPES and all(map(is_plain_residual, residual_blocks))):
        raise InputError("the triton backend supports only the block types of DDPM's U-Net")
    for name, layer in list(unet.named_modules()):
        if isinstance(layer, ResnetBlock2D):
            unet.set_submodule(name, ResidualBlock(layer, dtype))
        elif isinstance(layer, FoldedAttention) and layer.divisor == 1:
            unet.set_submodule(name, SelfAttention(layer))
        elif isinstance(layer, Downsample2D | Upsample2D):
            unet.set_submodule(name, Resampling(layer, dtype))
        elif name.split(".")[-2:-1] == ["attentions"]:
            unet.set_submodule(name, StockLayer(layer))
    unet.up_blocks = nn.ModuleList(map(UpBlock, unet.up_blocks))
    unet.conv_in = InputConvolution(unet.conv_in)
    unet.conv_norm_out, unet.conv_act = OutputNorm(unet.conv_norm_out, dtype), nn.Identity()
    unet.conv_out = SplitConvolution(unet.conv_out)


def _detach_bias(layer: Any, dtype: torch.dtype) -> tuple[Any, Tensor]:
    bias, layer.bias = layer.bias, None
    return layer.to(dtype), bias


class InputConvolution(SplitConvolution):
    def forward(self, x: Tensor) -> Any:
        return Activation(super().forward(x))


class OutputNorm(nn.Module):
    def __init__(self, norm: nn.GroupNorm, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm, self.dtype = norm, torch.float16 if dtype == torch.float16 else torch.float32

    def forward(self, x: Activation) -> Tensor:
        return apply_group_norm(self.norm, x, self.dtype)


class StockLayer(nn.Module):
    """Runs a layer that has no Triton version, such as multi-head attention, in float32."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Activation, temb: Tensor | None = None) -> Activation:
        return Activation(self.layer(x.materialize()))


class Resampling(nn.Module):
    """The downsampling or upsampling convolution between two resolutions."""

    def __init__(self, layer: Downsample2D | Upsample2D, dtype: torch.dtype) -> None:
        super().__init__()
        (self.conv, self.bias), self.dtype = _detach_bias(layer.conv, dtype), dtype
        self._needs_padding = isinstance(layer, Downsample2D) and layer.padding == 0

    def forward(self, x: Activation) -> Activation:
        h = x.evaluate(self.dtype)
        if self._needs_padding:
            h = functional.pad(h, (0, 1, 0, 1))
        return Activation(self.conv(h), self.bias)


class ResidualBlock(nn.Module):
    def __init__(self, block: ResnetBlock2D, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm1, self.norm2, self.dtype = block.norm1, block.norm2, dtype
        self.conv1, bias = _detach_bias(block.conv1, dtype)
        self.time_projection = block.time_emb_proj
        self.time_projection.bias += bias
        self.conv2, self.bias = _detach_bias(block.conv2, dtype)
        self.shortcut = None
        if block.conv_shortcut:
            self.shortcut, bias = _detach_bias(block.conv_shortcut, dtype)
            self.bias += bias

    def forward(self, x: Activation, temb: Tensor, skip: Tensor | None = None) -> Activation:
        channels = self.norm1.num_channels
        concatenated = allocate_like(x.value, channels, self.dtype) if self.shortcut else None
        # With a skip connection, only the shortcut needs x again, and it reads `concatenated`.
        h = apply_group_norm(
            self.norm1, x, self.dtype, skip, concatenated, materialize=skip is None
        )
        shifted = Activation(self.conv1(h), self.time_projection(functional.silu(temb)))
        h = self.conv2(apply_group_norm(self.norm2, shifted, self.dtype))
        return Activation(h, self.bias, self.shortcut(concatenated) if self.shortcut else x.value)


class SelfAttention(nn.Module):
    def __init__(self, folded: Any) -> None:
        super().__init__()
        self.norm, self.scale, self.dtype = folded.norm, folded.scale, folded.dtype
        self.query = folded.query.to(self.dtype)
        self.out, self.bias = _detach_bias(folded.out, self.dtype)

    def forward(self, x: Activation, temb: Tensor | None = None) -> Activation:
        normalized = apply_group_norm(self.norm, x, self.dtype, materialize=True, silu=False)
        key = normalized.flatten(2).mT
        query = functional.linear(key, self.query.weight.flatten(1), self.query.bias)
        query, key = query[:, None], key[:, None]
        attended = functional.scaled_dot_product_attention(query, key, key, scale=self.scale)
        y = functional.linear(attended[:, 0], self.out.weight.flatten(1))
        return Activation(y.mT.unflatten(2, normalized.shape[2:]), self.bias, x.value)


class UpBlock(nn.Module):
    """Passes each skip connection to its residual block, where diffusers would concatenate it."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.resnets, self.attentions = block.resnets, getattr(block, "attentions", None)
        self.upsamplers = block.upsamplers or ()

    def forward(self, x: Activation, skips: tuple[Activation, ...], temb: Tensor) -> Activation:
        for index, (resnet, skip) in enumerate(zip(self.resnets, reversed(skips), strict=True)):
            x = resnet(x, temb, skip.materialize())
            if self.attentions:
                x = self.attentions[index](x)
        for upsampler in self.upsamplers:
            x = upsampler(x)
        return x
