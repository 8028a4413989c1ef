"""Generates the images of one cell, by image index."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from repro.acceleration.device import describe_device, stream_to_host
from repro.core.errors import SamplingError, wrap_custom_errors
from repro.core.types import Cell, Record, parse_eta
from repro.data.images import split_range
from repro.diffusion.noise import derive_seed, generate_noise
from repro.diffusion.pixels import convert_to_pixels
from repro.diffusion.sampler import sample
from repro.diffusion.schedule import timesteps
from repro.models.custom_denoiser import CustomDenoiser, require_float_tensor
from repro.models.denoiser import Denoiser
from repro.sampling.output_range import require_image_range

if TYPE_CHECKING:
    from repro.diffusion.solvers import Sampler

AnyDenoiser = Denoiser | CustomDenoiser
# ε(x_T, t) by the images' indices and t. Cells with the same first timestep share it.
FirstEvaluationCache = dict[tuple[range, int], Tensor]


def generate_model_noise(model: AnyDenoiser, seed: int, purpose: str, indices: range) -> Tensor:
    height, width, channels = model.image_shape
    return generate_noise(seed, purpose, indices, (channels, height, width), model.device)


@dataclass(frozen=True)
class SampleGenerator:
    """Image i depends on the model, cell, spacing, seed and i. All cells share their noise."""

    model: AnyDenoiser
    cell: Cell
    spacing: str | list[int]
    seed: int
    first_evaluations: FirstEvaluationCache | None = None
    sampler: "Sampler | None" = None  # replaces the paper's DDIM update
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def timesteps(self) -> list[int]:
        return timesteps(self.cell.steps, self.spacing, len(self.model.alpha_bar))

    @property
    def is_built_in(self) -> bool:
        """Whether the cell is the paper's update on a saved network, which has no state."""
        return not (self.sampler or isinstance(self.model, CustomDenoiser))

    def build_record(self) -> Record:
        image_count = self.counts["images"]
        return {
            **self.cell._asdict(),
            "spacing": None if self.sampler else self.spacing,
            "seed": self.seed,
            "weights_sha256": self.model.record.get("weights_sha256"),
            "precision": self.model.precision,
            "backend": self.model.backend,
            "batch_size": self.model.concurrent_batch_size,
            **({"evaluations": self.counts["evaluations"] / image_count} if image_count else {}),
            **describe_device(self.model.device),
        }

    def generate_batches(self, indices: range) -> Iterator[np.ndarray]:
        batch_ranges = split_range(indices.start, indices.stop, self.model.batch_size)
        for pixels in stream_to_host(
            convert_to_pixels(self._sample_batch(batch_range)) for batch_range in batch_ranges
        ):
            if np.isnan(pixels).any():  # the cast to uint8 would turn NaN into black
                if self.sampler:
                    raise SamplingError(f"{self.cell.sampler} returned NaN or infinity")
                raise SamplingError(
                    f"the model's output is not finite at {self.cell}, "
                    f"in {self.model.precision}; check its weights"
                )
            yield pixels.astype(np.uint8)

    def images(self, indices: range) -> np.ndarray:
        return np.concatenate(list(self.generate_batches(indices)))

    def _sample_batch(self, indices: range) -> Tensor:
        model = self.model
        x_T = generate_model_noise(model, self.seed, "x_T", indices)
        self.counts["images"] += len(indices)

        def generate_step_noise(t: float) -> Tensor:
            return generate_model_noise(model, self.seed, f"z_{float(t):.17g}", indices)

        def predict(x: Tensor, t: Tensor) -> Tensor:
            self.counts["evaluations"] += len(x)
            if x is not x_T or self.first_evaluations is None:
                return model(x, t)
            if (key := (indices, self.timesteps[-1])) in self.first_evaluations:
                model.on_evaluations(len(x))  # a cache hit counts as progress
            else:
                self.first_evaluations[key] = model(x, t)
            return self.first_evaluations[key]

        network: Any = predict
        network.alpha_bar = model.alpha_bar.copy()

        def run_sampler() -> Any:
            if self.sampler:  # it may modify its input
                with wrap_custom_errors(str(self.cell.sampler), "raised an error"):
                    return self.sampler(network, x_T.clone(), self.cell.steps, generate_step_noise)
            eta = parse_eta(self.cell.eta)
            return sample(network, x_T, self.timesteps, eta, generate_step_noise)

        if self.is_built_in:
            return run_sampler()
        with torch.random.fork_rng([x_T.device] if x_T.is_cuda else []), torch.no_grad():
            # Seed per batch, so that a resumed job does not repeat earlier batches' random numbers.
            torch.manual_seed(derive_seed(self.seed, "own", indices.start))
            x_0 = run_sampler()
        require_float_tensor(x_0, x_T.shape, str(self.cell.sampler))
        # The name of custom code has the form `module:function`.
        names = str(self.cell.sampler), getattr(model, "name", "")
        if custom_names := [name for name in names if ":" in name]:
            require_image_range(x_0, x_T, model, " with ".join(custom_names))
        return x_0.detach().to(x_T)
