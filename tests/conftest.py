import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock

# Idle OpenMP threads spin by default, which starves the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Each pytest-xdist worker and its subprocesses use their own share of the cores. Thread pools that
# compete for the same cores make small operations several times slower.
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    first_index = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(cores)
    worker_cores = cores[first_index :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])]
    os.sched_setaffinity(0, worker_cores)
    os.environ.setdefault("OMP_NUM_THREADS", str(len(worker_cores)))

import pytest
import torch

from repro.acceleration.device import find_gpu_error

if find_gpu_error():  # the tests also run beside a GPU that torch cannot use
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.cuda.is_available = lambda: False
if not torch.cuda.is_available():  # Triton reads it on import, and then runs kernels with NumPy
    os.environ["TRITON_INTERPRET"] = "1"

from huggingface_hub import hf_hub_download
from hypothesis import settings
from PIL import Image
from support import HUB_MODEL, run_stages, save_tiny_pipeline, shared, tiny_plan

import repro
from repro.benchmarking.seeded import save_seeded_inception
from repro.cli import main
from repro.models.denoiser import Denoiser
from repro.scoring.features import FeatureExtractor
from repro.workflow.stages import inception

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    add = parser.addoption
    add("--run", type=Path, metavar="DIR", help="check this run's cells, in tests/test_cells.py")
    add("--set", action="append", default=[], help="a setting for the run of `-m whole_cell`")


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that the workers finish at about the same time."""
    longest_files = "cells", "recovery", "workflow", "fid", "recorded_samples", "cuda_kernels"
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest_files)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """No test, and no fixture of any scope, touches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDIM_REPRO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def blank_loss_figure():
    """Skip drawing loss.png at each checkpoint. tests/test_report.py checks the real figure."""
    figure = Mock()
    figure.savefig = Image.new("L", (600, 300)).save
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("repro.training.history.Figure", lambda **_: figure)
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DDIM_REPRO_CACHE", str(directory))
    return directory


@pytest.fixture
def two_threads():
    """Run microbatches concurrently, even in a worker that has one core."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def is_input_error(self, cause):
        assert (self.status, len(self.err.strip().splitlines())) == (2, 1), self
        assert cause in self.err
        return True


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def evaluations(monkeypatch):
    counts, call = [], Denoiser.__call__
    monkeypatch.setattr(
        Denoiser, "__call__", lambda m, x, t: counts.append(len(x)) or call(m, x, t)
    )
    return counts


@pytest.fixture
def pixels_as_inception(monkeypatch):
    """Replace Inception with the first 192 pixel values. The list receives each batch's size."""
    counts = []

    def features(batches):
        for images in batches:
            counts.append(len(images))
            yield images.reshape(len(images), -1)[:, :192].astype("float32") / 255

    network = SimpleNamespace(batch_size=256, features=features, record=dict)
    monkeypatch.setattr(FeatureExtractor, "network", network)
    monkeypatch.setattr(inception, "INCEPTION", SimpleNamespace(fetch=lambda: Path(__file__)))
    return counts


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    rules = run_stages(tiny_plan(out))
    assert rules == ["data", "train", "reference", "sample", "features", "fid", "table"]
    return out


@pytest.fixture
def out(finished_run, tmp_path):
    """A copy of `finished_run`, in another directory and with other timestamps."""
    return shutil.copytree(finished_run, tmp_path / "moved", copy_function=shutil.copyfile)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_tiny_pipeline(directory)
    return directory


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """The smallest network that uses the same optimized layers as the paper's networks."""
    directory = tmp_path_factory.mktemp("model")
    save_tiny_pipeline(
        directory, sample_size=16, block_out_channels=(32, 64), attention_head_dim=None
    )
    return directory


@pytest.fixture(scope="session")
def hub_model():
    try:
        hf_hub_download(HUB_MODEL, "config.json")
    except OSError:
        pytest.skip(f"{HUB_MODEL} is not cached, and the hub is out of reach")
    return repro.load_model(HUB_MODEL, "float32")


@pytest.fixture(scope="session")
def seeded_inception(tmp_path_factory):
    return save_seeded_inception(tmp_path_factory.mktemp("inception") / "seeded.pth")


@pytest.fixture(scope="session")
def real_inception(tmp_path_factory):
    path = tmp_path_factory.mktemp("inception") / "real.pth"
    subprocess.run([sys.executable, shared("tools/inception_for_tests.py"), path], check=True)
    return path


@pytest.fixture(scope="session")
def synthetic_checkpoint(tmp_path_factory):
    def make(dataset):
        path = tmp_path_factory.mktemp("checkpoint") / f"{dataset}.ckpt"
        tool = shared("tools/synthetic_checkpoint.py")
        subprocess.run([sys.executable, tool, dataset, path], check=True)
        return path

    return make
