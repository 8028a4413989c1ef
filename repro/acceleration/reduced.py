"""A 16-bit layer wrapper. Scoring uses it too, so this module does not import diffusers."""

import torch
from torch import Tensor, nn


class ReducedPrecisionLayer(nn.Module):
    """Runs `layer` in the 16-bit `dtype`, and returns float32."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype = layer.to(dtype), dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.to(self.dtype)).float()
