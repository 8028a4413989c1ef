"""Our training step's agreement with the stock float32 network, and its rate."""

from dataclasses import dataclass

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor, nn

from repro.acceleration.device import get_default_device, measure_seconds, set_float32_mode
from repro.acceleration.selection import Backend
from repro.config.schema import Training
from repro.core.architectures import get_image_shape
from repro.data.images import wrap_pixels
from repro.models.store import Model
from repro.training.batches import ImageSource, draw_batch, preload_images
from repro.training.trainer import Trainer

_ROUNDING_ERROR = 0.02  # of a bfloat16 gradient, relative to its norm


@dataclass(frozen=True)
class TrainingWorkload:
    """The error is the first gradient's, relative to the change from another dropout mask."""

    model: Model
    batch_size: int
    steps: int
    max_error: float = 2

    def compute_reference(self) -> tuple[np.ndarray, float]:
        device, settings = get_default_device(), Training(batch_size=self.batch_size)
        unet = UNet2DModel.from_config(self.model.spec.unet, dropout=settings.dropout)
        unet.load_state_dict(self.model.unet.state_dict())
        unet.to(device).train()
        rows = range(self.batch_size)
        x_0, t, eps = draw_batch(self._create_images(), settings, 0, 0, rows, 1000, device)

        def compute_gradient(seed: int) -> Tensor:
            torch.manual_seed(seed)
            unet.zero_grad()
            with set_float32_mode():
                predicted = unet(DDPMScheduler().add_noise(x_0, eps, t), t).sample
                nn.functional.mse_loss(predicted, eps).backward()
            nn.utils.clip_grad_norm_(unet.parameters(), settings.gradient_clip)
            return _flatten_gradients(unet)

        first, second = map(compute_gradient, (1, 2))
        return first.numpy(), float((first - second).norm() + _ROUNDING_ERROR * first.norm())

    def measure(self, backend: Backend, reference: tuple[np.ndarray, float]) -> tuple[float, float]:
        total_steps = 10**6 if backend.implementation == "compiled" else 1  # decides compilation
        settings = Training.model_validate(
            {"steps": total_steps, "batch_size": self.batch_size, "precision": backend.precision}
        )
        weights, images = self.model.unet.state_dict(), self._create_images()
        trainer = Trainer(self.model.spec, settings, 0, get_default_device(), weights)
        trainer.run_step(images)
        expected, error_scale = reference
        error = (_flatten_gradients(trainer.unet) - torch.as_tensor(expected)).norm() / error_scale

        def train_steps() -> None:
            for _ in range(self.steps):
                trainer.run_step(images)
            trainer.collect_losses()

        return float(error), self.steps / measure_seconds(train_steps)[1]

    def _create_images(self) -> ImageSource:
        shape = 1024, *get_image_shape(self.model.spec.unet)
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return preload_images(wrap_pixels(pixels), get_default_device())


def _flatten_gradients(unet: nn.Module) -> Tensor:
    gradients = [weight.grad for weight in unet.parameters() if weight.grad is not None]
    return torch.cat([gradient.flatten() for gradient in gradients]).cpu()
