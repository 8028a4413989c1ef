"""Noise schedules, timestep subsequences, and the coefficients of each sampling step."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from repro.core.errors import InputError
from repro.core.types import Eta, parse_eta

PAPER_T = 1000


def compute_alpha_bar(
    kind: str = "linear", T: int = PAPER_T, beta_start: float = 1e-4, beta_end: float = 0.02
) -> np.ndarray:
    """Return ᾱ_t for t = 0 … T − 1 in float64.

    The defaults are the paper's. `kind` is a `beta_schedule` name of diffusers.
    """
    if kind == "linear":
        beta = np.linspace(beta_start, beta_end, T)
    elif kind == "scaled_linear":
        beta = np.linspace(math.sqrt(beta_start), math.sqrt(beta_end), T) ** 2
    elif kind == "squaredcos_cap_v2":  # Nichol and Dhariwal, 2021
        signal = np.cos((np.arange(T + 1) / T + 0.008) / 1.008 * np.pi / 2) ** 2
        beta = np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    else:
        raise InputError(
            f"the noise schedule {kind!r} is not linear, scaled_linear or squaredcos_cap_v2"
        )
    return np.cumprod(1 - beta)


def timesteps(steps: int, spacing: str | list[int], T: int = PAPER_T) -> list[int]:
    """Return the paper's subsequence τ of `steps` timesteps in ascending order.

    Quadratic spacing can repeat a timestep. With steps = T, both spacings give every timestep.
    `spacing` can also be the list of timesteps itself.
    """
    if isinstance(spacing, list):
        if len(spacing) != steps:
            raise InputError(
                f"spacing lists {len(spacing)} timesteps, so steps must be {len(spacing)}, "
                f"not {steps}"
            )
        return sorted(spacing)
    if spacing not in ("linear", "quadratic"):
        raise InputError(f"spacing must be 'linear' or 'quadratic', not {spacing!r}")
    if not isinstance(steps, int | np.integer) or not 1 <= steps <= T:
        raise InputError(f"steps must be an integer from 1 to T = {T}, not {steps}")
    if spacing == "linear" or steps == T:
        return [i * T // int(steps) for i in range(steps)]
    # Squared and then truncated, in this order: other ways of rounding end at 799, not 800.
    return (np.linspace(0, math.sqrt(0.8 * T), steps) ** 2).astype(int).tolist()


class Step(NamedTuple):
    """The coefficients of x′ = √a_next · x̂0 + direction · ε + noise_scale · z."""

    t: int
    a: float  # ᾱ at t
    a_next: float  # ᾱ at the next lower timestep; 1 after the last step
    direction: float
    noise_scale: float


def compute_trajectory(timesteps: Iterable[int], eta: Eta, alpha_bar: np.ndarray) -> list[Step]:
    """Return the steps from noise to image. A repeated timestep is a no-op and is skipped."""
    eta = parse_eta(eta)
    descending = sorted({int(t) for t in timesteps}, reverse=True)
    if not descending or descending[-1] < 0 or descending[0] >= len(alpha_bar):
        raise InputError(f"timesteps must be one or more numbers from 0 to {len(alpha_bar) - 1}")
    alpha_bar_pairs = list(pairwise([*alpha_bar[descending].tolist(), 1.0]))
    steps = []
    for t, (a, a_next) in zip(descending, alpha_bar_pairs, strict=True):
        sigma_hat = math.sqrt(1 - a / a_next)
        sigma_ddpm = math.sqrt((1 - a_next) / (1 - a)) * sigma_hat
        if eta == "hat":  # DDPM's mean with larger noise, and none at t = 0
            sigma, noise_scale = sigma_ddpm, sigma_hat if t > 0 else 0.0
        else:
            sigma = noise_scale = eta * sigma_ddpm
        direction_variance = 1 - a_next - sigma * sigma
        if direction_variance < -1e-12:
            max_eta = min(math.sqrt((1 - a) / (1 - a / b)) for a, b in alpha_bar_pairs[:-1])
            raise InputError(
                f"eta = {eta} is too large: the update at t = {t} has no real value; "
                f"these timesteps allow up to {math.floor(max_eta * 1e4) / 1e4}"
            )
        steps.append(Step(t, a, a_next, math.sqrt(max(direction_variance, 0)), noise_scale))
    return steps
