"""Resamples the first images of each measured CIFAR10 row from that run's config, in float32.

`python tests/test_recorded_samples.py` regenerates the recorded images.
"""

import tempfile

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, UNet2DModel
from support import HUB_MODEL, ROOT

from repro.config.loader import load_config
from repro.core.types import Cell
from repro.diffusion.pixels import convert_to_pixels
from repro.sampling.generate import SampleGenerator, generate_model_noise
from repro.workflow.planning.planner import create_plan
from repro.workflow.planning.stores import get_sample_store
from repro.workflow.stages.stage import run_job

CONFIG_PATH = ROOT / "results" / "cifar10-hub.yaml"
RECORDED_PATH = ROOT / "tests" / "recorded" / "cifar10-hub.npz"
IMAGE_COUNT = 5  # enough to enable the optimized CPU layers
ETAS = ["0.0", "0.2", "0.5", "1.0", "hat"]
# On a 0–255 scale. docs/testing.md lists the measured differences behind these tolerances.
MAX_MEAN_DIFFERENCE, MAX_PIXEL_DIFFERENCE = 0.01, 1


def sample_first_images(output_directory, etas):
    cells = ", ".join(f"{{eta: {eta}, steps: 10}}" for eta in etas)
    settings = f"grid.cells=[{cells}]", f"sampling.n={IMAGE_COUNT}", "sampling.precision=float32"
    plan = create_plan(load_config([str(CONFIG_PATH)], [*settings, f"out={output_directory}"]))
    assert plan.config.datasets["cifar10"].model == HUB_MODEL
    for job in plan.jobs.values():
        if job.rule in ("load", "sample"):
            run_job(plan, job)
    stores = {
        cell: get_sample_store(plan, "cifar10", cell) for cell in plan.config.grid.list_cells()
    }
    return {
        str(cell.eta): store.create_reader(IMAGE_COUNT)(range(IMAGE_COUNT))
        for cell, store in stores.items()
    }


@pytest.mark.parametrize(
    "etas", [["0.5"], pytest.param(ETAS, marks=pytest.mark.slow)], ids=",".join
)
def test_first_samples_match_recorded_images(tmp_path, hub_model, etas):
    samples = sample_first_images(tmp_path, etas)
    for eta in etas:
        difference = np.abs(samples[eta].astype(int) - np.load(RECORDED_PATH)[eta])
        assert difference.mean() <= MAX_MEAN_DIFFERENCE, eta
        assert difference.max() <= MAX_PIXEL_DIFFERENCE, eta


@torch.no_grad()
def test_sigma_hat_matches_diffusers_fixed_large_variance(hub_model, monkeypatch):
    generator = SampleGenerator(hub_model, Cell("hat", 20), "quadratic", 0)
    unet = UNet2DModel.from_pretrained(HUB_MODEL)
    x = generate_model_noise(hub_model, 0, "x_T", range(1)).cpu()
    scheduler = DDPMScheduler(variance_type="fixed_large", clip_sample=True)
    scheduler.set_timesteps(timesteps=generator.timesteps[::-1])
    for t in scheduler.timesteps:
        z = generate_model_noise(hub_model, 0, f"z_{t}", range(1)).cpu()
        monkeypatch.setattr(f"{DDPMScheduler.__module__}.randn_tensor", lambda *_, z=z, **__: z)
        x = scheduler.step(unet(x, t).sample, t, x).prev_sample
    difference = np.abs(generator.images(range(1)) - convert_to_pixels(x).numpy())
    assert difference.mean() <= MAX_MEAN_DIFFERENCE and difference.max() <= MAX_PIXEL_DIFFERENCE


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        np.savez_compressed(RECORDED_PATH, **sample_first_images(directory, ETAS))
