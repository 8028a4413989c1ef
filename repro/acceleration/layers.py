"""Device-independent layers that are equivalent to diffusers' and need fewer operations."""

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn import functional


class SharedTimestep(nn.Module):
    """Embeds a 1×1 timestep tensor once, although `UNet2DModel` broadcasts it to 1×N."""

    def __init__(self, projection: nn.Module) -> None:
        super().__init__()
        self.projection = projection

    def forward(self, t: Tensor) -> Tensor:
        return self.projection(t[0, :1] if t.ndim == 2 else t)


class FoldedAttention(nn.Module):
    """Single-head self-attention with two projections instead of four.

    The key matrix is folded into the query projection, and the key bias cancels in the softmax.
    The value matrix and bias are folded into the output projection, because softmax rows sum to 1.
    """

    def __init__(self, attention: Attention, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm, self.dtype = attention.group_norm, dtype
        self.scale, self.divisor = attention.scale, attention.rescale_output_factor
        q, k, v, out = attention.to_q, attention.to_k, attention.to_v, attention.to_out[0]
        self.query = _create_pointwise_convolution(k.weight.T @ q.weight, k.weight.T @ q.bias)
        self.out = _create_pointwise_convolution(
            out.weight @ v.weight, out.weight @ v.bias + out.bias
        )

    @staticmethod
    def can_fold(attention: Attention) -> bool:
        return bool(
            attention.heads == 1
            and attention.group_norm is not None
            and attention.spatial_norm is None
            and attention.to_q.bias is not None
            and attention.residual_connection
        )

    def forward(self, x: Tensor, temb: Tensor | None = None) -> Tensor:
        # GroupNorm on CUDA returns channels-first output, which no fused attention kernel accepts.
        normalized = self.norm(x).contiguous(memory_format=torch.channels_last)
        query, key = (
            image.to(self.dtype).flatten(2).mT[:, None]
            for image in (self.query(normalized), normalized)
        )
        attended = functional.scaled_dot_product_attention(query, key, key, scale=self.scale)
        y = x + self.out(attended[:, 0].mT.unflatten(2, x.shape[2:]))
        return y if self.divisor == 1 else y / self.divisor


def is_plain_residual(block: nn.Module) -> bool:
    """Return whether `block` is DDPM's residual block, which each device has a fused layer for."""
    return (
        isinstance(block, ResnetBlock2D)
        and isinstance(block.nonlinearity, nn.SiLU)
        and block.time_embedding_norm == "default"
        and block.output_scale_factor == 1
        and not (block.up or block.down or block.skip_time_act)
    )


def _create_pointwise_convolution(weight: Tensor, bias: Tensor) -> nn.Module:
    layer = nn.Conv2d(weight.shape[1], weight.shape[0], 1, device="meta")
    return _set_weights(layer, weight[..., None, None], bias)


def fuse_upsampling(layer: nn.Conv2d) -> nn.Module:
    """Fuse 2× nearest-neighbour upsampling and the 3×3 `layer`, with 4/9 of the multiplications."""
    taps = layer.weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    weight = (taps @ layer.weight @ taps.T).transpose(0, 1)
    transposed = nn.ConvTranspose2d(layer.in_channels, layer.out_channels, 4, 2, 1, device="meta")
    return _set_weights(transposed, weight, layer.bias)


def _set_weights(
    layer: nn.Conv2d | nn.ConvTranspose2d, weight: Tensor, bias: Tensor | None
) -> nn.Module:
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
    return layer
