import json
import math

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN

import repro

pytestmark = pytest.mark.usefixtures("two_threads")

ALPHA_BAR = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0)
INDEX = torch.arange(12, dtype=torch.float64).view(1, 3, 2, 2)
X_T = 1.5 * torch.sin(0.9 * INDEX + 1)
CELLS = json.loads((GOLDEN / "sampler.json").read_text())


def predict_eps(x, t):
    a, t = ALPHA_BAR[t].view(-1, 1, 1, 1).to(x), t.view(-1, 1, 1, 1).to(x)
    return (1 - a).sqrt() * x / (0.25 * a + 1 - a) + 0.1 * torch.sin(3 * x + t / 100)


def get_noise(t):
    return math.sqrt(2) * torch.sin(1.7 * t + 2.3 * INDEX + 0.5)


@pytest.mark.parametrize("cell", CELLS, ids=lambda c: f"{c['spacing']}-{c['steps']}-{c['eta']}")
def test_sampler_matches_authors_code(cell):
    tau = repro.timesteps(cell["steps"], cell["spacing"])
    for dtype, tolerance in [(torch.float64, 1e-5), (torch.float32, 1e-4)]:
        x_0 = repro.sample(predict_eps, X_T.to(dtype), tau, cell["eta"], get_noise)
        assert x_0.dtype == dtype
        np.testing.assert_allclose(x_0.flatten(), cell["x0"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("eta", [0.0, 0.2, 0.5, 1.0, "hat"])
def test_hub_model_samples_match_authors_code(hub_model, eta):
    golden = np.load(GOLDEN / "cifar10_samples.npz")
    z = dict(zip(golden["timesteps"].tolist(), torch.tensor(golden["noise"]), strict=True))
    tau = repro.timesteps(10, "quadratic")
    x_0 = repro.sample(hub_model, torch.tensor(golden["x_T"]), tau, eta, z.get)
    np.testing.assert_allclose(x_0, golden[f"eta_{eta}"], rtol=0, atol=2e-3)


@pytest.mark.parametrize("steps", [10, 50])
@pytest.mark.parametrize(
    ("eta", "scheduler_class", "options"),
    [(0, DDIMScheduler, {"eta": 0}), (1, DDIMScheduler, {"eta": 1}), (1, DDPMScheduler, {})],
)
def test_sampler_matches_diffusers_schedulers(steps, eta, scheduler_class, options):
    scheduler = scheduler_class(clip_sample=False)
    scheduler.set_timesteps(steps)
    x, scheduler_generator, sampler_generator = (
        X_T,
        torch.Generator().manual_seed(1),
        torch.Generator().manual_seed(1),
    )
    for t in scheduler.timesteps:
        x = scheduler.step(
            predict_eps(x, t[None]), t, x, generator=scheduler_generator, **options
        ).prev_sample

    def z(_):
        return torch.randn(X_T.shape, generator=sampler_generator, dtype=X_T.dtype)

    x_0 = repro.sample(predict_eps, X_T, repro.timesteps(steps, "linear"), eta, z)
    np.testing.assert_allclose(x_0, x, rtol=0, atol=1e-4)


def test_timesteps_match_paper():
    assert repro.timesteps(10, "quadratic") == [0, 9, 39, 88, 158, 246, 355, 483, 632, 800]
    assert repro.timesteps(10, "linear") == list(range(0, 1000, 100))
    assert repro.timesteps(1000, "quadratic") == repro.timesteps(1000, "linear") == [*range(1000)]


@given(st.integers(1, 1000), st.sampled_from(["linear", "quadratic"]))
def test_timesteps_have_requested_length_and_ascend(steps, spacing):
    tau = repro.timesteps(steps, spacing)
    assert len(tau) == steps and tau == sorted(tau) and tau[0] == 0 and tau[-1] < 1000
    assert {type(t) for t in tau} == {int}


@pytest.mark.parametrize(("steps", "expected_nfe"), [(10, 10), (50, 49), (100, 96)])
def test_repeated_timestep_does_not_increase_nfe(steps, expected_nfe):
    model_timesteps = []

    def record_and_predict(x, t):
        model_timesteps.append(t.tolist())
        return predict_eps(x, t)

    repro.sample(record_and_predict, X_T.repeat(2, 1, 1, 1), repro.timesteps(steps, "quadratic"), 1)
    assert len(model_timesteps) == expected_nfe and model_timesteps[0] == [800, 800]


@pytest.mark.parametrize(
    ("tau", "eta", "cause"),
    [
        ([0, 500], -0.1, "negative"),
        ([0, 500], math.nan, "finite"),
        ([0, 500], "ddim", "number or 'hat'"),
        ([0, 100, 900], 1.5, "no real value"),
        ([0, 100, 900], 1e200, "no real value"),
        ([0, 1000], 0, "from 0 to 999"),
        ([], 0, "one or more"),
    ],
)
def test_invalid_arguments_are_rejected_before_model_call(tau, eta, cause):
    with pytest.raises(repro.InputError, match=cause):
        repro.sample(None, X_T, tau, eta)


def test_eta_above_one_is_accepted_if_update_is_real():
    x_0 = repro.sample(predict_eps, X_T, range(1000), 1.2, get_noise)
    assert x_0.isfinite().all()
    assert not x_0.allclose(repro.sample(predict_eps, X_T, range(1000), 1, get_noise), atol=1e-2)
