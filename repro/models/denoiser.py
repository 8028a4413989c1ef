"""Wraps a network as the function that the sampler calls: (x, t) → ε."""

import sys
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from repro.acceleration.device import set_float32_mode, use_deterministic_algorithms
from repro.acceleration.microbatches import MicrobatchExecutor, get_images_per_thread
from repro.acceleration.selection import Backend
from repro.acceleration.unet import optimize_unet
from repro.core.architectures import estimate_network_cost, get_image_shape
from repro.models.store import Model

# Elements in the first activation of a batch: 16 and 512 images in the CIFAR10 network.
_ELEMENTS_PER_THREAD, _ELEMENTS_PER_GPU = 2**21, 2**26
# Below 2.5e12 FLOP (200 CIFAR10 evaluations), skip the set-up of the optimized CPU layers.
_SMALL_JOB_FLOP = 2.5e12


class Denoiser:
    """Predicts ε for any prediction type, with the dtype and device of the input x.

    The model's network is rewritten in place. `evaluations`, if known, decides which optimizations
    amortize their set-up. `batch_size` has a default for the device, which the caller can override.
    """

    def __init__(
        self, model: Model, backend: Backend, device: torch.device, evaluations: int | None = None
    ) -> None:
        self.backend, self.precision = backend
        self.device = device
        self.record = model.record
        self.on_evaluations: Callable[[int], object] = lambda count: None  # for progress bars
        self.alpha_bar = model.spec.alpha_bar
        self.image_shape = get_image_shape(model.spec.unet)
        self._prediction_type = model.spec.scheduler["prediction_type"]
        self._alpha_bar = torch.from_numpy(self.alpha_bar).to(device)

        self.batch_size = get_batch_size(model, device)
        # On a GPU the batch is split only after an out-of-memory error.
        cpu_microbatch_size = self.batch_size // torch.get_num_threads()
        self.microbatches = MicrobatchExecutor(
            device, sys.maxsize if device.type == "cuda" else cpu_microbatch_size
        )
        _, flop = estimate_network_cost(model.spec.unet)
        is_small_job = evaluations is not None and evaluations * flop < _SMALL_JOB_FLOP
        unet = optimize_unet(model.unet, backend, device, is_small_job)
        self._network = self._batch_network = lambda x, t: unet(x, t).sample
        if self.backend == "compiled":
            self._batch_network = torch.compile(self._network, dynamic=False)

    @property
    def concurrent_batch_size(self) -> int:
        return min(self.batch_size, self.microbatches.batch_size)

    @torch.no_grad()
    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        x_t = x.to(self.device, torch.float32, memory_format=torch.channels_last)
        t = torch.as_tensor(t, device=self.device).expand(len(x))
        # Comparing values would synchronize with the GPU. The sampler's t is a broadcast scalar.
        is_shared_timestep = t.stride(0) == 0 or (t.is_cpu and bool((t == t[:1]).all()))
        # Each batch size is compiled separately, so a last, smaller batch runs uncompiled.
        network = self._batch_network if len(x) == self.batch_size else self._network

        def run_microbatch(rows: slice) -> Tensor:
            return network(x_t[rows], t[:1, None] if is_shared_timestep else t[rows])

        with (
            set_float32_mode(self.precision),
            use_deterministic_algorithms(self.device)
            if self.backend == "compiled"
            else nullcontext(),
        ):
            output = self.microbatches.map(run_microbatch, len(x))
        self.on_evaluations(len(x))
        if self._prediction_type != "epsilon":
            output = convert_to_noise(output, x_t, self._alpha_bar[t.long()], self._prediction_type)
        return output.to(x).contiguous()


def get_batch_size(model: Model, device: torch.device) -> int:
    height, width, _ = get_image_shape(model.spec.unet)
    elements_per_image = height * width * model.unet.config.block_out_channels[0]
    if device.type == "cuda":
        return max(1, min(4096, _ELEMENTS_PER_GPU // elements_per_image))
    return (
        get_images_per_thread(min(512, _ELEMENTS_PER_THREAD // elements_per_image))
        * torch.get_num_threads()
    )


def convert_to_noise(output: Tensor, x_t: Tensor, a: Tensor, prediction_type: str) -> Tensor:
    """Return ε from the network's `output`. `a` is each image's ᾱ."""
    if prediction_type == "epsilon":
        return output
    signal, noise = (level.sqrt().float().view(-1, 1, 1, 1) for level in (a, 1 - a))
    if prediction_type == "v_prediction":
        return signal * output + noise * x_t
    return (x_t - signal * output) / noise
