"""A model as code: wraps what `module:function` returns, and runs it as given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.acceleration.device import get_default_device
from repro.core.architectures import get_image_shape
from repro.core.errors import InputError, SamplingError, wrap_custom_errors
from repro.core.limits import MAX_IMAGE_SIDE, MAX_TIMESTEPS
from repro.core.types import AS_GIVEN, Record, Weights
from repro.models.custom_code import CustomFunction, LoadedFunction
from repro.models.sources import locate_model
from repro.models.spec import PAPER_SCHEDULER, ModelSpec, find_scheduler_spec

# Pixels in a batch: 32 and 512 images of CIFAR10.
_PIXELS_PER_CPU_BATCH, _PIXELS_PER_GPU_BATCH = 2**15, 2**19


class CustomDenoiser:
    """Has the interface of `Denoiser`. Any error of the custom code is a SamplingError.

    `default_shape` is the data set's image shape.
    """

    backend = precision = AS_GIVEN

    def __init__(
        self,
        name: str,
        create_network: LoadedFunction,
        device: torch.device,
        default_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.name, self.device, self._activate = name, device, create_network.activate
        self.record: Record = {"weights": Weights.OTHER}
        self.on_evaluations: Callable[[int], object] = lambda count: None  # for progress bars
        if parameters := create_network.list_required_parameters():
            raise SamplingError(
                f"{name} requires the arguments ({', '.join(parameters)}); "
                "name a function that takes none and returns the model"
            )
        with wrap_custom_errors(name, "raised an error"), _make_repeatable(device):
            self.network = network = create_network()
            if isinstance(network, torch.nn.Module):
                network.to(device).eval()
        if _has_base_class(network, "DiffusionPipeline"):
            raise SamplingError(f"{name} returned a pipeline; return its `unet` instead")
        if not callable(network):
            raise SamplingError(
                f"{name} returned {_describe_value(network)}, "
                "not a UNet2DModel or a callable (x, t) -> eps"
            )
        is_unet = _has_base_class(network, "UNet2DModel")
        self.unet_config: Record = dict(network.config) if is_unet else {}
        self._input_dtype = network.dtype if is_unet else torch.float32
        with wrap_custom_errors(name, "returned an invalid model"), self._activate():
            spec = _find_saved_scheduler(network, self.unet_config) or ModelSpec(
                {}, PAPER_SCHEDULER
            )
            self._prediction_type = spec.scheduler["prediction_type"]
            self.alpha_bar = _read_alpha_bar(network, spec.alpha_bar)
            self._shape = _read_image_shape(network, self.unet_config, default_shape)
        height, width, _ = self._shape or (32, 32, 3)
        pixel_count = _PIXELS_PER_GPU_BATCH if device.type == "cuda" else _PIXELS_PER_CPU_BATCH
        self.batch_size = max(1, pixel_count // (height * width))

    @property
    def image_shape(self) -> tuple[int, int, int]:
        if not self._shape:
            raise SamplingError(
                f"the image size of {self.name} is unknown; "
                "give its model the attribute image_shape = (height, width, channels)"
            )
        return self._shape

    @property
    def concurrent_batch_size(self) -> int:
        return self.batch_size

    @torch.no_grad()
    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        # The network gets copies, because it may modify its inputs or reuse its output buffer.
        x_t = x.to(self.device, self._input_dtype, copy=True)
        t = torch.as_tensor(t, device=self.device).expand(len(x)).clone()
        with wrap_custom_errors(self.name, "raised an error"), self._activate():
            output = self.network(x_t, t)
        output = getattr(output, "sample", output)
        require_float_tensor(output, x.shape, f"the model of {self.name}")
        self.on_evaluations(len(x))
        output = output.to(x, copy=True)
        if self._prediction_type != "epsilon":
            from repro.models.denoiser import convert_to_noise

            a = torch.from_numpy(self.alpha_bar[t.long().tolist()]).to(x.device)
            output = convert_to_noise(output, x, a, self._prediction_type).to(x)
        return output.contiguous()


def load_custom_model(
    function: CustomFunction,
    default_shape: tuple[int, ...] | None = None,
    work_directory: Path | None = None,
) -> CustomDenoiser:
    return CustomDenoiser(
        function.name, function.load(work_directory), get_default_device(), default_shape
    )


def require_float_tensor(value: Any, shape: torch.Size, name: str) -> None:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.shape == shape):
        raise SamplingError(
            f"{name} returned {_describe_value(value)}, not a float tensor of shape {tuple(shape)}"
        )


@contextmanager
def _make_repeatable(device: torch.device) -> Iterator[None]:
    """Fix the seed and the thread count, so that every job computes the same weights."""
    thread_count = torch.get_num_threads()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)


def _describe_value(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__


def _has_base_class(network: Any, class_name: str) -> bool:
    """Compare names, so that diffusers is not imported. `torch.compile` sets `_orig_mod`."""
    bases = type(getattr(network, "_orig_mod", network)).__mro__
    return any(base.__name__ == class_name for base in bases)


def _find_saved_scheduler(network: Any, unet_config: Record) -> ModelSpec | None:
    """Return the scheduler at the source that `from_pretrained` recorded in `unet_config`."""
    if not (source := unet_config.get("_name_or_path")):
        return None
    try:
        directory = locate_model(str(source), weights=False)
    except InputError as error:
        if hasattr(network, "alpha_bar"):
            return None
        raise InputError(
            f"its scheduler is unknown ({error}); set its alpha_bar if it predicts ε"
        ) from None
    return find_scheduler_spec(directory)


def _read_alpha_bar(network: Any, default: np.ndarray) -> np.ndarray:
    if (values := getattr(network, "alpha_bar", None)) is None:
        return default
    alpha_bar = torch.as_tensor(values, dtype=torch.float64).detach().cpu().numpy().copy()
    is_sequence = alpha_bar.ndim == 1 and 0 < len(alpha_bar) <= MAX_TIMESTEPS
    if not (is_sequence and np.all(np.diff([1, *alpha_bar, 0]) < 0)):
        raise ValueError(
            f"alpha_bar must be up to {MAX_TIMESTEPS:,} strictly decreasing numbers between 1 and 0"
        )
    return alpha_bar


def _read_image_shape(
    network: Any, unet_config: Record, default_shape: tuple[int, ...] | None
) -> tuple[int, int, int] | None:
    shape = getattr(network, "image_shape", None)
    if shape is None:
        shape = get_image_shape(unet_config) if unet_config.get("sample_size") else default_shape
    if shape is None:
        return None
    height, width, channels = map(int, shape)
    if channels not in (1, 3) or not 0 < min(height, width) <= max(height, width) <= MAX_IMAGE_SIDE:
        raise ValueError(f"image_shape is {shape}, expected (height, width, 1 or 3 channels)")
    if default_shape and (height, width) != default_shape[:2]:
        raise ValueError(
            f"it is for {width}×{height} images, "
            f"but the data set is {default_shape[1]}×{default_shape[0]}"
        )
    return height, width, channels
