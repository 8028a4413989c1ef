"""Converts the sampler's output to the pixels that are stored and scored."""

import torch
from torch import Tensor


def convert_to_pixels(x: Tensor) -> Tensor:
    """Map N×C×H×W in [−1, 1] to N×H×W×C in 0 … 255. Non-finite values become NaN.

    Values are rounded, as in the paper. Truncation would darken the images.
    """
    pixels = ((x + 1) * 127.5).clamp(0, 255).round()
    return torch.where(x.isfinite(), pixels, torch.nan).permute(0, 2, 3, 1).contiguous()
