"""Builders and paths that several test files use."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image

from repro.acceleration.isolation import Worker
from repro.acceleration.selection import Backend
from repro.config.loader import apply_overlays
from repro.models.custom_code import CustomFunction
from repro.workflow.execution.environment import publish_plan
from repro.workflow.execution.invalidation import invalidate_stale_outputs
from repro.workflow.planning import state
from repro.workflow.planning.planner import create_plan
from repro.workflow.stages.stage import run_job

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden"
HUB_MODEL = "google/ddpm-cifar10-32"

TINY = {
    "only": ["digits"],
    "datasets": {
        "digits": {"network": {"channels": [8, 8], "blocks": 1, "attention_at": [], "groups": 4}}
    },
    "grid": {"eta": [0, "hat"], "steps": [2, 3]},
    "sampling": {"n": 20},
    "scoring": {"metric": "pixels"},
    "training": {"steps": 3, "batch_size": 4, "processes": 1, "warmup_steps": 0},
}


def shared(name):
    """Large reference material, kept beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return path


def random_images(n, size=8, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (n, size, size, channels), np.uint8)


def save_pngs(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index:03}.png")
    return directory


def pixels_of(images):
    return images.read(range(images.count))


def save_tiny_pipeline(directory, scheduler=None, seed=0, **unet):
    torch.manual_seed(seed)
    layout = {
        "sample_size": 8,
        "block_out_channels": (8, 8),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    pipeline = DDPMPipeline(UNet2DModel(**layout | unet), DDPMScheduler(**scheduler or {}))
    pipeline.save_pretrained(directory)
    return pipeline


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def authors_layout(dataset):
    """A checkpoint of the right keys and shapes that uses no memory: every tensor is one zero."""
    shapes = json.loads((GOLDEN / f"layout_{dataset}.json").read_text())
    return {key: torch.zeros(1).expand(shape) for key, shape in shapes.items()}


def save_celeba(directory, n, train):
    """Smooth random images in the layout that torchvision leaves."""
    (directory / "img_align_celeba").mkdir(parents=True)
    lines = []
    for number, coarse in enumerate(random_images(n, size=24), 1):
        picture = Image.fromarray(coarse).resize((178, 218), Image.Resampling.BICUBIC)
        picture.save(directory / "img_align_celeba" / f"{number:06}.jpg")
        lines.append(f"{number:06}.jpg {0 if number <= train else 1 + number % 2}\r\n")
    (directory / "list_eval_partition.txt").write_bytes("".join(lines).encode())
    return directory


def save_cifar10(directory, images):
    directory.mkdir(parents=True)
    for number, batch in enumerate(np.split(images, 5), 1):
        records = (bytes([3]) + image.transpose(2, 0, 1).tobytes() for image in batch)
        (directory / f"data_batch_{number}.bin").write_bytes(b"".join(records))
    return directory


class Payload:
    """Unpickling this without restriction creates a directory."""

    def __init__(self, directory):
        self.directory = str(directory)

    def __reduce__(self):
        return os.mkdir, (self.directory,)


def tiny_plan(out, *overlays):
    plan = create_plan(apply_overlays([TINY, {"out": str(out)}, *overlays], ""))
    invalidate_stale_outputs(plan)
    return plan


def set_device_precision(monkeypatch, precision):
    """Make `auto` select `precision`, as a GPU's trials would."""

    def choose_backend(model, device, requested, *_):
        return Backend("eager", requested.precision.replace("auto", precision))

    monkeypatch.setattr("repro.models.backends.choose_backend", choose_backend)


def probe_models_in_process(monkeypatch, directory):
    """Run in `directory`, and import its modules anew at each load, as a new process would."""
    load = CustomFunction.load

    def reload(function, *arguments):
        sys.modules.pop(function.name.partition(":")[0], None)
        return load(function, *arguments)

    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(CustomFunction, "load", reload)
    monkeypatch.setattr(Worker, "call", lambda _, function, *values, timeout: function(*values))


def run_stages(plan, report=False):
    """Run the pending jobs in this process, without Snakemake, and return their rules."""
    publish_plan(plan)
    jobs = [job for job in state.list_pending_jobs(plan) if report or job.rule != "report"]
    for job in jobs:
        run_job(plan, job)
    return [job.rule for job in jobs]
