"""The DDIM update: equation 12 of the paper."""

from collections.abc import Callable, Iterable
from math import sqrt

import torch
from torch import Tensor

from repro.core.types import Eta, parse_eta
from repro.diffusion.schedule import compute_alpha_bar, compute_trajectory


def predict_noise(model: Callable[[Tensor, Tensor], Tensor], x: Tensor, t: int) -> Tensor:
    output = model(x, torch.full((1,), t, device=x.device).expand(len(x)))
    return getattr(output, "sample", output)  # a UNet2DModel returns ε in that field


@torch.no_grad()
def sample(
    model: Callable[[Tensor, Tensor], Tensor],
    x_T: Tensor,
    timesteps: Iterable[int],
    eta: Eta,
    noise: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """Run x_T down the timesteps and return x_0, which is not clipped.

    `model(x, t)` predicts ε, with one t per image, and can be a UNet2DModel. Its `alpha_bar`
    attribute is the noise schedule; the default is the paper's. `eta` is a number, or "hat" for σ̂.
    `noise(t)` gives the z of the step from t; by default z comes from torch's generator.
    """
    eta = parse_eta(eta)
    alpha_bar = getattr(model, "alpha_bar", compute_alpha_bar())
    x = x_T
    for t, a, a_next, direction, noise_scale in compute_trajectory(timesteps, eta, alpha_bar):
        eps = predict_noise(model, x, t)
        x0 = (x - sqrt(1 - a) * eps) / sqrt(a)
        if eta == "hat":  # the authors' code clamps only this row; the paper omits that
            x0 = x0.clamp(-1, 1)
            eps = (x - sqrt(a) * x0) / sqrt(1 - a)
        x = sqrt(a_next) * x0 + direction * eps
        if noise_scale > 0:
            z = torch.randn_like(x) if noise is None else noise(t).to(x)
            x = x + noise_scale * z
    return x
