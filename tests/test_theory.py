"""Compares the sampler with the paper's closed-form results."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

import repro
from repro.diffusion.latents import slerp

BETA = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
A = (1 - BETA).cumprod(0)
subsequences = st.sets(st.integers(0, 999), min_size=2, max_size=12).map(sorted)


def sample_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def create_model(seed):
    weight = sample_normal(seed, 4, 4)
    return lambda x, t: torch.tanh(x @ weight + t[:, None] / 500)


def record_trajectory(model, x, tau, eta, noise):
    """Return the x that the sampler passes to `model` at each timestep."""
    states = {}
    repro.sample(lambda x, t: model(states.setdefault(int(t[0]), x), t), x, tau, eta, noise)
    return states


def compute_sigma(eta, a, a_next):
    return eta * ((1 - a_next) / (1 - a) * (1 - a / a_next)).sqrt()


def create_gaussian_model(variance):
    """Return the optimal ε predictor for data distributed as N(0, variance)."""
    return lambda x, t: (1 - A[t[0]]).sqrt() * x / (A[t[0]] * variance + 1 - A[t[0]])


@given(subsequences, st.floats(0, 1))
def test_lemma_1_the_marginals_hold_for_any_admissible_sigma(tau, eta_fraction):
    # From 0 to the η at which σ² reaches 1 − ᾱ′ in some step, which is above 1.
    eta = (
        eta_fraction
        * float(((1 - A[tau[1:]]) / (1 - A[tau[1:]] / A[tau[:-1]])).sqrt().min())
        * 0.9999
    )
    x_0 = 0.7
    # x is affine in the noises. Row 0 has none and gives the mean; each other row has one unit.
    units = torch.eye(len(tau) + 1, dtype=torch.float64)
    x_T = A[tau[-1]].sqrt() * x_0 + (1 - A[tau[-1]]).sqrt() * units[-1]

    def predict_exact_eps(x, t):
        return (x - A[t].sqrt() * x_0) / (1 - A[t]).sqrt()

    states = record_trajectory(predict_exact_eps, x_T, tau, eta, lambda t: units[tau.index(t)])
    assert sorted(states) == tau
    for t, x in states.items():
        assert float(x[0]) == pytest.approx(float(A[t].sqrt() * x_0))
        assert float((x[1:] - x[0]).square().sum()) == pytest.approx(float(1 - A[t]))


@pytest.mark.parametrize("eta", [0.3, 1.0])
def test_theorem_1_the_bound_is_a_weighted_noise_loss_plus_a_constant(eta):
    tau, x_0, last_sigma = [0, 40, 200, 500, 999], sample_normal(0, 64, 4), 0.05

    def compute_bound_and_loss(model):
        prior = Normal(A[999].sqrt() * x_0, (1 - A[999]).sqrt())
        bound, loss = kl_divergence(prior, Normal(0.0, 1.0)).sum(), 0
        for s, t in zip([None, *tau], tau, strict=False):
            eps, a = sample_normal(t + 1, 64, 4), A[t]
            x = a.sqrt() * x_0 + (1 - a).sqrt() * eps
            if s is None:  # the decoder, p(x_0 | x_1)
                bound -= Normal(repro.sample(model, x, [t], eta), last_sigma).log_prob(x_0).sum()
                gamma = (1 - a) / a / (2 * last_sigma**2)
            else:
                sigma = compute_sigma(eta, a, A[s])
                direction = (1 - A[s] - sigma**2).sqrt()
                sampler_mean = record_trajectory(model, x, [s, t], eta, lambda _: torch.zeros(1))[s]
                q = Normal(A[s].sqrt() * x_0 + direction * eps, sigma)  # equation 7
                bound += kl_divergence(q, Normal(sampler_mean, sigma)).sum()
                gamma = (direction - (A[s] * (1 - a) / a).sqrt()) ** 2 / (2 * sigma**2)
            loss += gamma * (model(x, torch.full((64,), t)) - eps).square().sum()
        return float(bound), float(loss)

    bounds, losses = np.transpose([compute_bound_and_loss(create_model(seed)) for seed in range(3)])
    assert np.ptp(bounds) > 100 and np.ptp(bounds - losses) < 1e-6


def test_eta_1_over_all_timesteps_is_ddpm_ancestral_sampling():
    model, x_T = create_model(0), sample_normal(0, 3, 4)
    x = x_T
    for t in range(999, -1, -1):  # Ho, Jain and Abbeel's algorithm 2, with the variance β̃
        eps = model(x, torch.full((3,), t))
        x = (x - BETA[t] / (1 - A[t]).sqrt() * eps) / (1 - BETA[t]).sqrt()
        if t:
            x = x + ((1 - A[t - 1]) / (1 - A[t]) * BETA[t]).sqrt() * sample_normal(t, 3, 4)
    x_0 = repro.sample(model, x_T, range(1000), 1.0, lambda t: sample_normal(t, 3, 4))
    torch.testing.assert_close(x_0, x)


@given(subsequences)
def test_eta_0_is_first_order_dpm_solver(tau):
    model, x = create_model(0), sample_normal(0, 3, 4)
    states = record_trajectory(model, x, tau, 0.0, None)
    half_log_snr = (A / (1 - A)).log() / 2
    for t, s in zip(tau[::-1], tau[-2::-1], strict=False):
        eps, h = model(x, torch.full((3,), t)), half_log_snr[s] - half_log_snr[t]
        x = (A[s] / A[t]).sqrt() * x - (1 - A[s]).sqrt() * h.expm1() * eps
        torch.testing.assert_close(states[s], x)


@pytest.mark.parametrize("direction", ["sample", "encode"])
def test_eta_0_converges_at_first_order_on_gaussian_data(direction):
    variance, x, errors = 0.25, torch.ones(1, 1, dtype=torch.float64), []
    std_at_900 = (A[900] * variance + 1 - A[900]).sqrt()
    for stride in (20, 10, 5):
        model, tau = create_gaussian_model(variance), range(0, 901, stride)
        if direction == "sample":  # the ODE only rescales x
            errors.append(repro.sample(model, x, tau, 0) - variance**0.5 / std_at_900)
        else:
            errors.append(repro.encode(model, x, tau) - std_at_900 / variance**0.5)
    ratios = [float(a / b) for a, b in pairwise(errors)]
    assert ratios == pytest.approx([2, 2], abs=0.1)


def test_encode_and_sample_do_not_clip():
    model, x_0 = create_gaussian_model(25.0), torch.tensor([[-9.0, 4.0]], dtype=torch.float64)
    reconstruction = repro.sample(model, repro.encode(model, x_0, range(1000)), range(1000), 0)
    torch.testing.assert_close(reconstruction, x_0, rtol=0.01, atol=0)


def test_slerp_interpolates_at_equal_angles():
    angles = torch.linspace(0, 1.2, 5)
    circle = 3 * torch.stack([angles.cos(), angles.sin()], dim=1)
    torch.testing.assert_close(slerp(circle[0], circle[-1], 5), circle)
