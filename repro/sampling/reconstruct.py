"""Reconstruction from the latent space, as in Table 2, and interpolation between two latents."""

import numpy as np
import torch
from torch import Tensor

from repro.diffusion.latents import encode, slerp
from repro.diffusion.sampler import sample
from repro.diffusion.scaling import convert_from_pixels
from repro.diffusion.schedule import timesteps
from repro.sampling.generate import AnyDenoiser, generate_model_noise


def reconstruct_images(model: AnyDenoiser, images: np.ndarray, steps: int) -> tuple[Tensor, Tensor]:
    """Return x_0 and its unclipped reconstruction, with `steps` linear timesteps each way."""
    x_0 = convert_from_pixels(torch.tensor(images, device=model.device))
    tau = timesteps(steps, "linear", len(model.alpha_bar))
    return x_0, sample(model, encode(model, x_0, tau), tau, 0.0)


def compute_squared_errors(model: AnyDenoiser, images: np.ndarray, steps: int) -> np.ndarray:
    """Return each image's mean squared reconstruction error, with pixels scaled to [0, 1]."""
    x_0, reconstruction = reconstruct_images(model, images, steps)
    return ((reconstruction - x_0) / 2).square().mean((1, 2, 3)).cpu().numpy()


def sample_interpolation(
    model: AnyDenoiser, tau: list[int], seed: int, first_index: int, count: int
) -> Tensor:
    """Return `count` DDIM samples on the slerp path from latent `first_index` to the next."""
    a, b = generate_model_noise(model, seed, "x_T", range(first_index, first_index + 2))
    return sample(model, slerp(a, b, count), tau, 0.0)
