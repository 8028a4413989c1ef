"""Convolutions with float32 weights on a GPU's float16 tensor cores, in Triton.

A float32 number is split into high + low / 2048, where both are float16, for 22 significant bits.
A float32 input needs three products, because low × low is below the rounding error. A float16
input needs two. Rounded weights would bias every image's result in the same direction, and so
change FID; rounded activations do not. A value outside float16's range gives NaN or infinity.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets a kernel's annotations, so its arguments have none but `tl.constexpr`.
import math

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_ROWS, _MAX_LANES, _WARPS = 128, 64, 4  # output pixels, filters and warps per program
_LOW_SCALE = tl.constexpr(2048)


class SplitConvolution(nn.Module):
    """`layer`, which has a bias and equal strides, optionally followed by a ReLU."""

    def __init__(
        self, layer: nn.Conv2d, relu: bool = False, output_dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.bias, self._relu, self._stride = layer.bias, relu, layer.stride[0]
        self._kernel_size, self._padding = layer.kernel_size, tuple(map(int, layer.padding))
        self._output_dtype = output_dtype
        weight = layer.weight.permute(0, 2, 3, 1).flatten(1).contiguous()
        self._high = weight.half()
        self._low = ((weight - self._high) * _LOW_SCALE.value).half()

    def forward(self, x: Tensor) -> Tensor:
        (image_count, channels, *size), (filter_count, term_count) = x.shape, self._high.shape
        if channels * math.prod(self._kernel_size) != term_count:
            raise RuntimeError(f"the convolution's weights do not match {channels} input channels")
        out_size = [
            (side + 2 * padding - kernel_size) // self._stride + 1
            for side, padding, kernel_size in zip(
                size, self._padding, self._kernel_size, strict=True
            )
        ]
        out = x.new_empty(image_count, *out_size, filter_count, dtype=self._output_dtype)
        pixel_count = image_count * math.prod(out_size)
        lanes = min(_MAX_LANES, max(16, triton.next_power_of_2(filter_count)))
        is_aligned = channels % 16 == 0
        _convolution_kernel[(triton.cdiv(pixel_count, _ROWS) * triton.cdiv(filter_count, lanes),)](
            x.contiguous(memory_format=torch.channels_last),
            self._high,
            self._low,
            self.bias,
            out,
            channels,
            filter_count,
            term_count,
            pixel_count,
            *size,
            *out_size,
            *self._padding,
            self._kernel_size[1],
            self._stride,
            RELU=self._relu,
            ALIGNED=is_aligned,
            ROWS=_ROWS,
            LANES=lanes,
            STEP=math.gcd(channels, 128 // x.element_size()) if is_aligned else 32,
            num_warps=_WARPS,
        )
        return out.permute(0, 3, 1, 2)


@triton.jit(do_not_specialize=range(8, 17))  # from `pixel_count` on, so layers share one binary
def _convolution_kernel(
    x,
    high,
    low,
    bias,
    out,
    channels,
    filter_count,
    term_count,
    pixel_count,
    height,
    width,
    out_height,
    out_width,
    pad_y,
    pad_x,
    kernel_width,
    stride,
    RELU: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
):
    lane_block_count = tl.cdiv(filter_count, LANES)
    pixel = tl.program_id(0) // lane_block_count * ROWS + tl.arange(0, ROWS)
    lane = tl.program_id(0) % lane_block_count * LANES + tl.arange(0, LANES)
    top = pixel // out_width % out_height * stride - pad_y
    left = pixel % out_width * stride - pad_x
    image = pixel // (out_width * out_height)
    corner = x + ((image * height + top) * width + left).to(tl.int64)[:, None] * channels
    top = tl.where(pixel < pixel_count, top, height)

    total, correction = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for start in range(0, term_count, STEP):
        term = start + tl.arange(0, STEP)
        if ALIGNED:  # the STEP terms are consecutive channels of one pixel, so loads are vectors
            tap = start // channels
            channel = (start - tap * channels + tl.arange(0, STEP))[None]
        else:
            tap, channel = (term // channels)[None], (term % channels)[None]
        tap_y, tap_x = tap // kernel_width, tap % kernel_width
        row, column = top[:, None] + tap_y, left[:, None] + tap_x
        is_in_bounds = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        offset = (tap_y * width + tap_x) * channels + channel
        a = tl.load(corner + offset, is_in_bounds & (term < term_count)[None], 0)
        index = lane[None] * term_count + term[:, None]
        is_weight = (lane < filter_count)[None] & (term < term_count)[:, None]
        b_high, b_low = tl.load(high + index, is_weight, 0), tl.load(low + index, is_weight, 0)
        if a.dtype == tl.float16:
            total = tl.dot(a, b_high, total)
            correction = tl.dot(a, b_low, correction)
        else:
            a_high = a.to(tl.float16)
            a_low = ((a - a_high.to(tl.float32)) * _LOW_SCALE).to(tl.float16)
            # Tensor cores truncate their sums, so the long sum is accumulated outside them.
            cross_terms = tl.dot(a_low, b_high, tl.dot(a_high, b_low)) / _LOW_SCALE
            total += tl.dot(a_high, b_high, cross_terms)
    y = total + correction / _LOW_SCALE + tl.load(bias + lane, lane < filter_count, 0)[None]
    mask = (pixel < pixel_count)[:, None] & (lane < filter_count)[None]
    target = pixel.to(tl.int64)[:, None] * filter_count + lane[None]
    tl.store(out + target, tl.where(y < 0, 0, y) if RELU else y, mask)
