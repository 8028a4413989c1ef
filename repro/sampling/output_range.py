"""Rejects the output of a custom sampler or model if it cannot be images in [−1, 1]."""

import math
from typing import Any

from torch import Tensor

from repro.core.errors import SamplingError

MAX_MEAN_MAGNITUDE = 3.0
# The mean absolute error of ε that a trained network stays below, and that an untrained one has.
_TRAINED_ERROR, _UNTRAINED_ERROR = 0.1, 1.0
_TEST_IMAGE_COUNT = 8


def require_image_range(x_0: Tensor, x_T: Tensor, model: Any, name: str) -> None:
    """`model` is evaluated only if the mean magnitude of `x_0` exceeds MAX_MEAN_MAGNITUDE."""
    if x_0.to(x_T).equal(x_T):
        raise SamplingError(f"{name} returned x_T unchanged, not x_0")
    magnitude = float(x_0.double().abs().mean())
    if MAX_MEAN_MAGNITUDE < magnitude < math.inf and (
        magnitude > MAX_MEAN_MAGNITUDE * _measure_amplified_error(model, x_T[:_TEST_IMAGE_COUNT])
    ):
        raise SamplingError(
            f"the output of {name} is far outside [-1, 1]: its mean absolute value is "
            f"{magnitude:.3g}, and its range is [{x_0.min():.3g}, {x_0.max():.3g}]"
        )


def _measure_amplified_error(model: Any, x_T: Tensor) -> float:
    """Every correct sampler amplifies the error of an untrained network by 1 / √ᾱ, up to 157.

    The limit grows by that amount, so that such a network gets a poor score and not an error. The
    sampler's evaluations cannot measure it, because their inputs may be in the wrong scale.
    """
    a = float(model.alpha_bar[-1])
    error = float((x_T - math.sqrt(1 - a) * model(x_T, len(model.alpha_bar) - 1)).abs().mean())
    return (min(_UNTRAINED_ERROR, error) - _TRAINED_ERROR) / math.sqrt(a)
