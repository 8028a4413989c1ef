"""The rates of diffusers and torch-fidelity, used as their documentation shows.

Each timing excludes the set-up and a warm-up. torch's defaults apply, so convolutions use TF32.
"""

import copy
from pathlib import Path

import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

from repro.acceleration.device import get_default_device, measure_seconds
from repro.core.architectures import get_image_shape
from repro.models.store import Model
from repro.scoring.inception import load_stock_network
from repro.training.trainer import resolve_training_precision

_FIDELITY_BATCH_SIZE = 64  # torch-fidelity's default


def measure_pipeline_rate(
    model: Model, image_count: int, batch_size: int, steps: int, is_optimized: bool = False
) -> float:
    """Return `DDIMPipeline`'s evaluations per second.

    `is_optimized` selects float16, channels-last tensors and torch.compile.
    """
    pipeline = DDIMPipeline(copy.deepcopy(model.unet).eval(), DDIMScheduler())
    pipeline.to(get_default_device())
    pipeline.set_progress_bar_config(disable=True)
    if is_optimized:
        pipeline.unet.half()
        pipeline.unet.to(memory_format=torch.channels_last).compile(dynamic=False)

    def generate_images(batch_count: int, step_count: int) -> None:
        for _ in range(batch_count):
            pipeline(batch_size=batch_size, num_inference_steps=step_count, output_type="np")

    generate_images(1, 3 if is_optimized else 1)  # a later step has another layout, and recompiles
    batch_count = image_count // batch_size
    _, seconds = measure_seconds(lambda: generate_images(batch_count, steps))
    return batch_count * batch_size * steps / seconds


def measure_fidelity_rate(weights: Path, image_count: int) -> float:
    """Return the images per second of torch-fidelity's feature extractor."""
    device = get_default_device()
    network = load_stock_network(weights).to(device)
    images = torch.randint(256, (image_count, 3, 32, 32), dtype=torch.uint8)

    @torch.no_grad()
    def extract_features(pixels: torch.Tensor) -> None:
        for batch in pixels.split(_FIDELITY_BATCH_SIZE):
            network(batch.to(device))[0].cpu()

    extract_features(images[: _FIDELITY_BATCH_SIZE if device.type == "cuda" else 1])
    return image_count / measure_seconds(lambda: extract_features(images))[1]


def measure_loop_rate(
    model: Model, batch_size: int, steps: int, is_mixed_precision: bool = False
) -> float:
    """Return the training steps per second of a plain diffusers loop."""
    device, config = get_default_device(), model.spec.unet
    unet = UNet2DModel.from_config(config, dropout=0.1).to(device).train()
    scheduler, ema = DDPMScheduler(), EMAModel(unet.parameters())
    optimizer = torch.optim.Adam(unet.parameters(), 2e-4)
    height, width, channels = get_image_shape(config)
    images = torch.rand(batch_size, channels, height, width) * 2 - 1
    dtype = (
        getattr(torch, resolve_training_precision("auto", config, device))
        if is_mixed_precision
        else None
    )

    def train_steps(count: int) -> None:
        for _ in range(count):
            x_0 = images.to(device)
            noise, t = torch.randn_like(x_0), torch.randint(1000, (batch_size,), device=device)
            with torch.autocast(device.type, dtype, enabled=is_mixed_precision):
                predicted = unet(scheduler.add_noise(x_0, noise, t), t).sample
                loss = torch.nn.functional.mse_loss(predicted, noise)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            ema.step(unet.parameters())
            loss.item()

    train_steps(1)
    return steps / measure_seconds(lambda: train_steps(steps))[1]
