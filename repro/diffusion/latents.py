"""Image encoding and latent interpolation: sections 4.3, 5.3 and 5.4 of the paper."""

from collections.abc import Callable, Iterable
from math import sqrt

import torch
from torch import Tensor

from repro.diffusion.sampler import predict_noise
from repro.diffusion.schedule import compute_alpha_bar, compute_trajectory


@torch.no_grad()
def encode(
    model: Callable[[Tensor, Tensor], Tensor], x_0: Tensor, timesteps: Iterable[int]
) -> Tensor:
    """Run the η = 0 update over ascending timesteps, and return the x_T that decodes to x_0.

    Each step evaluates ε at its starting point, as Euler's method does. x_0 has t = 0.
    """
    alpha_bar = getattr(model, "alpha_bar", compute_alpha_bar())
    x, t = x_0, 0
    for t_next, a_next, a, _, _ in reversed(compute_trajectory(timesteps, 0.0, alpha_bar)):
        eps = predict_noise(model, x, t)
        x0 = (x - sqrt(1 - a) * eps) / sqrt(a)
        x, t = sqrt(a_next) * x0 + sqrt(1 - a_next) * eps, t_next
    return x


def slerp(a: Tensor, b: Tensor, count: int) -> Tensor:
    """Interpolate spherically: return `count` latents from `a` to `b`, at equal angles."""
    theta = torch.acos((a * b).sum() / (a.norm() * b.norm()))
    alpha = torch.linspace(0, 1, count, device=a.device).view(-1, *[1] * a.ndim)
    return (torch.sin((1 - alpha) * theta) * a + torch.sin(alpha * theta) * b) / torch.sin(theta)
