"""diffusers' noise schedules beyond those of `repro.diffusion`, as explicit betas."""

import numpy as np

from repro.core.types import Record

_MAX_BETA = 0.999


def compute_betas(scheduler: Record) -> list[float] | None:
    """Return the betas of a sigmoid, laplace or exp schedule, and None for any other."""
    T, schedule = scheduler["num_train_timesteps"], scheduler["beta_schedule"]
    if schedule == "sigmoid":
        start, end = scheduler["beta_start"], scheduler["beta_end"]
        return list(map(float, start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, T)))))
    time = np.arange(T + 1) / T
    if schedule == "laplace":
        log_snr = -np.copysign(0.5, 0.5 - time) * np.log(1 - 2 * np.abs(0.5 - time) + 1e-6)
        alpha_bar = (1 + np.exp(-log_snr)) ** -0.5
    elif schedule == "exp":
        alpha_bar = np.exp(-12 * time)
    else:
        return None
    return list(map(float, np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], _MAX_BETA)))
