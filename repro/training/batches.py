"""Training batches. Each depends only on the seed and the step, however it is split."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from repro.acceleration.device import copy_to_device
from repro.config.schema import Training
from repro.data.images import Images, split_range
from repro.diffusion.noise import generate_noise
from repro.diffusion.scaling import convert_from_pixels
from repro.training.recipe import create_generator

_MAX_MEMORY_FRACTION = 0.2  # of the GPU's free memory, for a preloaded data set
_UPLOAD_BYTES = 64 << 20


class Batch(NamedTuple):
    x_0: Tensor
    t: Tensor
    eps: Tensor


class DeviceImages:
    """A data set that resides in GPU memory as uint8."""

    def __init__(self, images: Images, device: torch.device) -> None:
        self.count = images.count
        self._pixels = torch.empty(images.count, *images.shape, dtype=torch.uint8, device=device)
        for rows in split_range(0, images.count, max(1, _UPLOAD_BYTES // math.prod(images.shape))):
            self._pixels[rows.start : rows.stop] = torch.from_numpy(images.read(rows))

    def read(self, indices: Sequence[int]) -> Tensor:
        return self._pixels[copy_to_device(torch.tensor(indices), self._pixels.device)]


ImageSource = Images | DeviceImages


def preload_images(images: Images, device: torch.device) -> ImageSource:
    """Copy `images` to the GPU if they fit. Otherwise each batch is read from the host."""
    if device.type != "cuda":
        return images
    free_bytes, _ = torch.cuda.mem_get_info(device)
    fits_in_memory = images.count * math.prod(images.shape) <= _MAX_MEMORY_FRACTION * free_bytes
    return DeviceImages(images, device) if fits_in_memory else images


def draw_batch(
    images: ImageSource,
    settings: Training,
    seed: int,
    step: int,
    rows: range,
    T: int,
    device: torch.device,
) -> Batch:
    """Return the given `rows` of the batch of `step`."""
    generator, batch_size = create_generator(seed, "batch", step), settings.batch_size
    t = torch.randint(T, (batch_size,), generator=generator)
    flip = (torch.rand(batch_size, generator=generator) < 0.5) & settings.flips
    if settings.stratified_timesteps:  # one timestep from each of `batch_size` equal strata
        t = (torch.randperm(batch_size, generator=generator) * T + t) // batch_size
    positions = range(step * batch_size + rows.start, step * batch_size + rows.stop)
    offsets = (divmod(position, images.count) for position in positions)
    indices = [_shuffle_epoch(seed, epoch, images.count)[offset] for epoch, offset in offsets]
    pixels, t, flip = (
        copy_to_device(tensor, device)
        for tensor in (torch.as_tensor(images.read(indices)), t[rows], flip[rows])
    )
    x_0 = convert_from_pixels(pixels)
    x_0 = torch.where(flip.view(-1, 1, 1, 1), x_0.flip(-1), x_0)
    return Batch(x_0, t, generate_noise(seed, "training", positions, x_0.shape[1:], device))


@lru_cache(maxsize=2)
def _shuffle_epoch(seed: int, epoch: int, count: int) -> list[int]:
    return torch.randperm(count, generator=create_generator(seed, "epoch", epoch)).tolist()
