"""DPM-Solver++ and UniPC from diffusers' schedulers, with a custom sampler's signature."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
from torch import Tensor

from repro.core.types import DPM_SOLVER, UNIPC

# (model, x_T, steps, noise) → x_0
Sampler = Callable[[Any, Tensor, int, Callable[[int], Tensor]], Tensor]


def _sample_multistep(
    scheduler_class: Any, model: Any, x: Tensor, steps: int, noise: object, **options: Any
) -> Tensor:
    """Sample at order 3 with uniform log-SNR steps, as DPM-Solver++ recommends for CIFAR10.

    `options` are further arguments of `scheduler_class`.
    """
    a = model.alpha_bar
    betas = 1 - a / np.append(1, a[:-1])
    scheduler = scheduler_class(
        len(a),
        trained_betas=betas,
        use_exponential_sigmas=True,
        final_sigmas_type="sigma_min",
        **{"solver_order": 3} | options,
    )
    # The authors' last step ends at t = 0. diffusers' begins there, which wastes an evaluation.
    scheduler.set_timesteps(steps + 1)
    scheduler.timesteps, scheduler.sigmas = scheduler.timesteps[:-1], scheduler.sigmas[:-1]
    scheduler.set_begin_index(0)  # its index lookup is wrong if timesteps repeat
    # The schedulers truncate fractional timesteps, so round to the nearest one here.
    log_sigmas = np.log(scheduler.sigmas[:-1].numpy())
    nearest_timesteps = np.interp(log_sigmas, np.log((1 - a) / a) / 2, np.arange(len(a))).round()
    for t in nearest_timesteps.astype(int).tolist():
        x = scheduler.step(model(x, t), t, x).prev_sample
    return x


SOLVERS: dict[str, Sampler] = {
    DPM_SOLVER: partial(_sample_multistep, DPMSolverMultistepScheduler),
    UNIPC: partial(_sample_multistep, UniPCMultistepScheduler),
}
