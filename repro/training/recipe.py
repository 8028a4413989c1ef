"""DDPM's recipe: the initial weights, the schedules and the loss."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from repro.config.schema import Training
from repro.diffusion.noise import derive_seed

# The last layer of each residual branch, and of the network. They are initialized near zero.
_LAST_LAYERS = ("conv2", "to_out.0", "conv_out")


def initialize_weights(unet: nn.Module, seed: int) -> None:
    """Apply Xavier uniform initialization, with zero biases."""
    generator = create_generator(seed, "weights")
    for name, layer in unet.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            gain = 1e-5 if name.endswith(_LAST_LAYERS) else 1.0
            nn.init.xavier_uniform_(layer.weight, gain, generator)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def get_learning_rate(settings: Training, step: int) -> float:
    return settings.learning_rate * min(1, (step + 1) / (settings.warmup_steps or 1))


def get_ema_decay(settings: Training, step: int, is_fine_tuning: bool) -> float:
    """Return the decay that keeps the initial weights out of a short training's average.

    From random weights it ramps up, and reaches 0.9999 at step 90,000. From trained weights the
    average starts at twice `warmup_steps`, when the fresh optimizer has settled, and is uniform
    until it is as long as the EMA's window.
    """
    if not is_fine_tuning:
        return min(settings.ema_decay, (1 + step) / (10 + step))
    averaged_steps = max(0, step - 2 * (settings.warmup_steps or 0))
    return min(settings.ema_decay, averaged_steps / (averaged_steps + 1))


def compute_loss(
    network: Callable[[Tensor, Tensor], Tensor],
    batch: Sequence[Tensor],
    alpha_bar: Tensor,
    prediction_type: str,
) -> Tensor:
    """Return the mean squared error over images and pixels. For ε that is the paper's L_1."""
    x_0, t, eps = batch
    a = alpha_bar[t].view(-1, 1, 1, 1)
    signal, noise = a.sqrt().float(), (1 - a).sqrt().float()
    if prediction_type == "v_prediction":
        target = signal * eps - noise * x_0
    else:
        target = eps if prediction_type == "epsilon" else x_0
    return (network(signal * x_0 + noise * eps, t).float() - target).square().mean()


def create_generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))
