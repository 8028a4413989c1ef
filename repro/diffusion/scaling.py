"""Scales stored pixels to the network's input range."""

from torch import Tensor


def convert_from_pixels(pixels: Tensor) -> Tensor:
    """Convert N×H×W×C uint8 `pixels` to an N×C×H×W float tensor in [−1, 1]."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1
