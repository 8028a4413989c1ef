"""Heun's method on the DDIM ODE, as an example of a custom sampler. See docs/samplers.md."""

from itertools import pairwise

import numpy as np

import repro


def sample(model, x_T, steps, noise):
    """Each Heun step costs 2 NFE. Euler steps at the end make the total NFE equal `steps`."""
    tau = sorted(set(repro.timesteps(steps // 2 + 1, "quadratic", len(model.alpha_bar))))[::-1]
    sigma = np.sqrt(1 / model.alpha_bar - 1).tolist()

    def compute_slope(y, t):  # with y = x / √ᾱ, the ODE is dy/dσ = ε
        return model(y / (1 + sigma[t] ** 2) ** 0.5, t)

    y = x_T * (1 + sigma[tau[0]] ** 2) ** 0.5
    for t, t_next in pairwise(tau):
        initial_slope, h = compute_slope(y, t), sigma[t_next] - sigma[t]
        is_euler = steps % 2 == 0 and t_next == tau[-1]
        y = y + h * (
            initial_slope
            if is_euler
            else (initial_slope + compute_slope(y + h * initial_slope, t_next)) / 2
        )
    return y - sigma[tau[-1]] * compute_slope(y, tau[-1])
