"""oneDNN convolutions with prepacked weights. torch's default reorders them on every call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def create_packed_convolution(
    weight: Tensor,
    input_shape: Sequence[int],
    bias: Tensor | None = None,
    padding: Sequence[int] = (0, 0),
    stride: Sequence[int] = (1, 1),
    groups: int = 1,
    relu: bool = False,
) -> Callable[[Tensor], Tensor]:
    """Pack `weight` for channels-last inputs of `input_shape` and the current thread count."""
    geometry = (padding, stride, (1, 1), groups)
    packed_weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
    activation = "relu" if relu else "none"
    return lambda x: torch.ops.mkldnn._convolution_pointwise(
        x, packed_weight, bias, *geometry, activation, [], ""
    )
