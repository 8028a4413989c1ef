"""`repro.load_model`: from a model source to a denoiser on the best backend."""

import os
from typing import get_args

from repro.acceleration.device import get_default_device
from repro.acceleration.selection import Backend
from repro.core.architectures import estimate_network_cost
from repro.core.errors import InputError, SamplingError
from repro.core.types import Implementation, Precision
from repro.models.backends import choose_backend
from repro.models.custom_code import CustomFunction
from repro.models.custom_denoiser import CustomDenoiser, load_custom_model
from repro.models.denoiser import Denoiser
from repro.models.sources import classify_source
from repro.models.store import open_model

_MIN_TRIAL_FLOP = 5e14  # 40,000 CIFAR10 evaluations; fewer take less time than the trials


def load_model(
    source: str | os.PathLike[str],
    precision: str = "auto",
    evaluations: int | None = None,
    backend: str = "auto",
) -> Denoiser | CustomDenoiser:
    """Open a hub name, a diffusers directory, a checkpoint's path or URL, or `module:function`.

    The network runs on CUDA if there is a GPU, and otherwise on the CPU. `evaluations` is the
    total number of network evaluations over all images, if known. It decides which
    optimizations amortize their set-up time.
    """
    for name, value, literal_type in (
        ("precision", precision, Precision),
        ("backend", backend, Implementation),
    ):
        if value not in get_args(literal_type):
            raise InputError(f"{name} must be one of {get_args(literal_type)}, not {value!r}")
    if classify_source(source := os.fspath(source)) == "function":
        if precision not in ("auto", "float32") or backend not in ("auto", "eager"):
            raise InputError(f"{source} runs as given; set its precision and backend in its code")
        try:
            return load_custom_model(CustomFunction.find(source))
        except SamplingError as error:
            raise InputError(str(error)) from None
    device, model = get_default_device(), open_model(source)
    _, flop = estimate_network_cost(model.spec.unet)
    is_small_job = evaluations is not None and evaluations * flop < _MIN_TRIAL_FLOP
    requested = Backend(backend, precision)
    selected = choose_backend(model, device, requested, evaluations, skips_trials=is_small_job)
    return Denoiser(model, selected, device, evaluations)
