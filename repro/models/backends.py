"""The candidate backends of a UNet, and the short sampling job that compares them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from repro.acceleration.device import (
    describe_device,
    get_default_device,
    measure_seconds,
    set_float32_mode,
)
from repro.acceleration.isolation import Worker
from repro.acceleration.microbatches import MicrobatchExecutor
from repro.acceleration.selection import Backend, NoBackendError, TrialRunner, select_backend
from repro.core.architectures import estimate_network_cost, get_image_shape, is_wide
from repro.core.errors import InputError
from repro.diffusion.noise import generate_noise
from repro.diffusion.sampler import sample
from repro.diffusion.schedule import timesteps
from repro.models.denoiser import Denoiser, convert_to_noise, get_batch_size
from repro.models.store import Model

PRECISIONS = ("float16", "tf32", "float32")  # float16 is as fast as bfloat16, with 3 more bits
# The mean absolute difference from float32's pixels, on a 0–255 scale. See docs/speed.md for FID.
MAX_DRIFT = 0.1
_MIN_COMPILE_FLOP = 1e17  # 8 million CIFAR10 evaluations; less does not amortize a compilation


@dataclass(frozen=True)
class SamplingWorkload:
    model: Model
    image_count: int | None = None  # None is one batch
    steps: int = 10
    max_error: float = MAX_DRIFT

    def compute_reference(self) -> np.ndarray:
        device, spec = get_default_device(), self.model.spec
        unet = copy.deepcopy(self.model.unet).to(device).eval()
        alpha_bar = torch.from_numpy(spec.alpha_bar).to(device)
        prediction_type = spec.scheduler["prediction_type"]
        microbatches = MicrobatchExecutor(device, 128)

        def predict(x: Tensor, t: Tensor) -> Tensor:
            output = microbatches.map(lambda rows: unet(x[rows], t[rows]).sample, len(x))
            return convert_to_noise(output, x, alpha_bar[t], prediction_type)

        with set_float32_mode():
            return self._sample_pixels(predict, self.steps)

    def measure(self, backend: Backend, reference: np.ndarray) -> tuple[float, float]:
        denoiser = self.build_denoiser(backend)
        self._sample_pixels(denoiser, 1)  # compiles, and prepares the layers
        pixels, seconds = measure_seconds(lambda: self._sample_pixels(denoiser, self.steps))
        evaluation_count = len(pixels) * len(set(self._get_timesteps(self.steps)))
        return float(np.abs(pixels - reference).mean()), evaluation_count / seconds

    def build_denoiser(self, backend: Backend) -> Denoiser:
        return Denoiser(copy.deepcopy(self.model), backend, get_default_device())

    def _get_timesteps(self, steps: int) -> list[int]:
        T = len(self.model.spec.alpha_bar)
        return timesteps(min(steps, T), "quadratic", T)

    def _sample_pixels(self, network: Callable[[Tensor, Tensor], Tensor], steps: int) -> np.ndarray:
        def predict(x: Tensor, t: Tensor) -> Tensor:
            return network(x, t)

        predict.alpha_bar = self.model.spec.alpha_bar  # type: ignore[attr-defined]
        device = get_default_device()
        height, width, channels = get_image_shape(self.model.spec.unet)
        indices = range(self.image_count or get_batch_size(self.model, device))
        x_T = generate_noise(0, "trial", indices, (channels, height, width), device)
        x_0 = sample(predict, x_T, self._get_timesteps(steps), eta=0)
        return torch.where(x_0.isfinite(), x_0.clamp(-1, 1) * 127.5, torch.nan).cpu().numpy()


def choose_backend(
    model: Model,
    device: torch.device,
    requested: Backend,
    evaluations: int | None,
    preferred_implementation: str | None = None,
    skips_trials: bool = False,
) -> Backend:
    """Resolve each "auto" in `requested`, for a job of `evaluations` (None is unknown).

    `preferred_implementation`, which a resumed run began with, is used if it agrees on this GPU.
    """
    implementation, precision = requested
    fallback = Backend("eager", precision.replace("auto", "float32"))
    if device.type != "cuda":
        if implementation not in ("auto", "eager"):
            raise InputError(f"the {implementation} backend requires a CUDA GPU")
        return fallback
    if "auto" not in requested:
        return requested
    if implementation == "auto" and (skips_trials or not is_wide(model.spec.unet)):
        return fallback

    implementations = [implementation]
    if implementation == "auto":
        total_flop = (evaluations or 0) * estimate_network_cost(model.spec.unet)[1]
        should_compile = total_flop >= _MIN_COMPILE_FLOP
        implementations = ["triton", "eager", *(["compiled"] if should_compile else [])]
    precisions = PRECISIONS if precision == "auto" else [precision]
    candidates = [
        [Backend(name, candidate) for candidate in precisions] for name in implementations
    ]
    cache_key = model.record["weights_sha256"], vars(model.spec), describe_device(device)
    with Worker() as worker:
        runner = TrialRunner(SamplingWorkload(model), worker, cache_key)
        if implementation == "auto" and preferred_implementation:
            preferred = Backend(preferred_implementation, precision)
            if not runner.run_trial(preferred).rejection:
                return preferred
        try:
            return select_backend(runner, candidates)
        except NoBackendError:
            if implementation != "auto":
                raise
            return fallback  # a requested precision is used even if its drift is over the limit
