"""Triton kernels for norms and sums on channels-last tensors, with a fixed summation order."""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets a kernel's annotations, so its arguments have none but `tl.constexpr`.
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

# A group norm program processes at least _MIN_SPAN channels of one image. It keeps up to
# _MAX_SINGLE_PASS_SIZE values in registers, and reads larger inputs twice, tile by tile.
_MIN_SPAN, _MAX_SINGLE_PASS_SIZE, _TILE_SIZE, _WARPS = 32, 8192, 4096, 8


@dataclass
class Activation:
    """The unevaluated sum `value + bias + residual`, which the next kernel adds as it reads.

    `bias` has one entry per channel, or one per image and channel.
    """

    value: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None

    def evaluate(self, dtype: torch.dtype) -> Tensor:
        if self.bias is None:
            return self.value.to(dtype)
        out = allocate_like(self.value, self.value.shape[1], dtype)
        value, residual = _to_channels_last(self.value), _to_channels_last(self.residual)
        grid = (triton.cdiv(out.numel(), 2048),)
        _sum_kernel[grid](value, self.bias, residual, out, out.numel(), out.shape[1], BLOCK=2048)
        return out

    def materialize(self) -> Tensor:
        """Evaluate the sum in float32, and keep the result for later readers."""
        self.assign(self.evaluate(torch.float32))
        return self.value

    def assign(self, value: Tensor) -> None:
        self.value, self.bias, self.residual = value, None, None


def apply_group_norm(
    norm: nn.GroupNorm,
    x: Activation,
    dtype: torch.dtype,
    skip: Tensor | None = None,
    input_copy: Tensor | None = None,
    materialize: bool = False,
    silu: bool = True,
) -> Tensor:
    """Return `norm` of the concatenation of `x` and `skip` along the channels.

    The same pass writes that concatenation to `input_copy`, and materializes `x` if requested.
    """
    image_count, x_channels, height, width = x.value.shape
    channels, pixel_count = norm.num_channels, height * width
    skip_channels = channels - x_channels
    skip_shape = image_count, skip_channels, height, width
    is_valid_shape = skip_channels == 0 if skip is None else skip.shape == skip_shape
    if not is_valid_shape:
        raise RuntimeError("the input's size or channels do not match the network")
    group_size = channels // norm.num_groups
    span = group_size * math.gcd(
        norm.num_groups, triton.next_power_of_2(math.ceil(_MIN_SPAN / group_size))
    )
    lanes = triton.next_power_of_2(span)
    rows = triton.next_power_of_2(pixel_count)
    if rows * lanes > _MAX_SINGLE_PASS_SIZE:
        rows = max(1, _TILE_SIZE // lanes)
    out = allocate_like(x.value, channels, dtype)
    needs_materialization = materialize and x.bias is not None
    materialized = (
        allocate_like(x.value, x_channels, torch.float32) if needs_materialization else None
    )
    _group_norm_kernel[(image_count * channels // span,)](
        _to_channels_last(x.value),
        x.bias,
        _to_channels_last(x.residual),
        _to_channels_last(skip),
        norm.weight,
        norm.bias,
        out,
        materialized,
        input_copy,
        pixel_count,
        bias_stride=x_channels if x.bias is not None and x.bias.numel() > x_channels else 0,
        eps=norm.eps,
        X_CHANNELS=x_channels,
        SKIP_CHANNELS=skip_channels,
        GROUP=group_size,
        SPAN=span,
        SILU=silu,
        SINGLE_PASS=rows >= pixel_count,
        ROWS=rows,
        LANES=lanes,
        num_warps=max(1, min(16, rows * lanes * _WARPS // _TILE_SIZE)),
    )
    if materialized is not None:
        x.assign(materialized)
    return out


def allocate_like(template: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    shape = len(template), channels, *template.shape[2:]
    return torch.empty(
        shape, dtype=dtype, device=template.device, memory_format=torch.channels_last
    )


def _to_channels_last(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous(memory_format=torch.channels_last)


@triton.jit
def _load_input(
    value,
    shift,
    residual,
    skip,
    row,
    channel,
    mask,
    X_CHANNELS: tl.constexpr,
    SKIP_CHANNELS: tl.constexpr,
):
    offset, is_x_channel = row * X_CHANNELS + channel, mask & (channel < X_CHANNELS)
    x = tl.load(value + offset, is_x_channel, 0).to(tl.float32) + shift
    if residual is not None:
        x += tl.load(residual + offset, is_x_channel, 0)
    if skip is not None:
        x += tl.load(
            skip + row * SKIP_CHANNELS + channel - X_CHANNELS, mask & (channel >= X_CHANNELS), 0
        )
    return x


@triton.jit
def _group_norm_kernel(
    value,
    value_bias,
    residual,
    skip,
    weight,
    bias,
    out,
    materialized,
    input_copy,
    pixel_count,
    bias_stride,
    eps,
    X_CHANNELS: tl.constexpr,
    SKIP_CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    SILU: tl.constexpr,
    SINGLE_PASS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Each program processes SPAN channels of one image, so a second pass hits the L2 cache."""
    span_count: tl.constexpr = (X_CHANNELS + SKIP_CHANNELS) // SPAN
    image, lane = (tl.program_id(0) // span_count).to(tl.int64), tl.arange(0, LANES)
    channel, lane_mask = tl.program_id(0) % span_count * SPAN + lane, lane < SPAN
    first_row, rows = image * pixel_count, tl.arange(0, ROWS)[:, None]
    shift = tl.zeros((LANES,), tl.float32)
    if value_bias is not None:
        shift = tl.load(
            value_bias + image * bias_stride + channel, lane_mask & (channel < X_CHANNELS), 0
        )

    # Sums relative to the first pixel avoid cancellation in the variance.
    origin = _load_input(
        value, shift, residual, skip, first_row, channel, lane_mask, X_CHANNELS, SKIP_CHANNELS
    )
    shift, columns = shift[None], channel[None]
    mask = (rows < pixel_count) & lane_mask[None]
    x = _load_input(
        value, shift, residual, skip, first_row + rows, columns, mask, X_CHANNELS, SKIP_CHANNELS
    )
    sums = tl.where(mask, x - origin[None], 0)
    squares = sums * sums
    if not SINGLE_PASS:
        for start in range(ROWS, pixel_count, ROWS):
            row, valid = first_row + start + rows, (start + rows < pixel_count) & lane_mask[None]
            tile = _load_input(
                value, shift, residual, skip, row, columns, valid, X_CHANNELS, SKIP_CHANNELS
            )
            tile = tl.where(valid, tile - origin[None], 0)
            sums += tile
            squares += tile * tile
    offset = tl.sum(sums, 0) / pixel_count
    mean, variance = origin + offset, tl.sum(squares, 0) / pixel_count - offset * offset

    same_group = lane[:, None] // GROUP == lane[None] // GROUP
    deviation = mean - tl.sum(tl.where(same_group, mean[:, None], 0), 0) / GROUP
    variance = (
        tl.sum(tl.where(same_group, (variance + deviation * deviation)[:, None], 0), 0) / GROUP
    )
    scale = tl.load(weight + channel, lane_mask, 0) * tl.rsqrt(variance + eps)
    output_bias = tl.load(bias + channel, lane_mask, 0) + deviation * scale

    # In reverse, because the tiles that were read last are the most likely to be cached.
    tile_count = 1 if SINGLE_PASS else tl.cdiv(pixel_count, ROWS)
    for index in range(tile_count):
        pixel = (tile_count - 1 - index) * ROWS + rows
        row, valid = first_row + pixel, (pixel < pixel_count) & lane_mask[None]
        if SINGLE_PASS:
            tile = x
        else:
            tile = _load_input(
                value, shift, residual, skip, row, columns, valid, X_CHANNELS, SKIP_CHANNELS
            )
        y = (tile - mean[None]) * scale[None] + output_bias[None]
        target = row * (X_CHANNELS + SKIP_CHANNELS) + columns
        tl.store(out + target, y * tl.sigmoid(y) if SILU else y, valid)
        if input_copy is not None:
            tl.store(input_copy + target, tile, valid)
        if materialized is not None:
            tl.store(
                materialized + row * X_CHANNELS + columns, tile, valid & (columns < X_CHANNELS)
            )


@triton.jit
def _sum_kernel(value, bias, residual, out, size, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(value + index, index < size).to(tl.float32) + tl.load(bias + index % CHANNELS)
    if residual is not None:
        y += tl.load(residual + index, index < size)
    tl.store(out + index, y, index < size)
