"""Gaussian noise that is a function of (seed, purpose, image index) and of nothing else.

torch's generators differ between devices and depend on the batch that is drawn. SplitMix64
(Steele, Lea and Flood, 2014) can jump to any position, so a few integer operations give any
image's noise, on any device.
"""

import hashlib
import math

import torch
from torch import Tensor

# SplitMix64's constants, as signed int64 values.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
_MIX_2 = 0x94D049BB133111EB - 2**64


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` to a 63-bit seed. Distinct arguments give independent seeds."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def _shift_unsigned(bits: Tensor, bit_count: int) -> Tensor:
    """Apply a logical right shift, because `>>` on int64 extends the sign."""
    return (bits >> bit_count) & ((1 << (64 - bit_count)) - 1)


def splitmix64(seed: int, position: Tensor) -> Tensor:
    bits = (position + 1) * _GAMMA + seed
    bits = (bits ^ _shift_unsigned(bits, 30)) * _MIX_1
    bits = (bits ^ _shift_unsigned(bits, 27)) * _MIX_2
    return bits ^ _shift_unsigned(bits, 31)


def generate_noise(
    seed: int, purpose: str, image_indices: range, shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """Return standard normal float32 noise of `shape` for each index in `image_indices`."""
    size = math.prod(shape)
    position = torch.arange(image_indices.start * size, image_indices.stop * size, device=device)
    bits = splitmix64(derive_seed(seed, purpose), position)
    uniform = (_shift_unsigned(bits, 12).double() + 0.5) / 2**52
    return torch.special.ndtri(uniform).float().view(len(image_indices), *shape)
