"""The selection rejects planted wrong, slow and crashing backends, and a run keeps its choice."""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from support import random_images, run_stages, tiny_plan

from repro.acceleration.isolation import Worker, WorkerError
from repro.acceleration.selection import (
    EXACT_BACKEND,
    Backend,
    NoBackendError,
    Trial,
    TrialRunner,
    select_backend,
)
from repro.core.errors import InputError
from repro.models import backends
from repro.models.backends import SamplingWorkload, choose_backend
from repro.models.store import open_model
from repro.scoring.backends import ScoringWorkload
from repro.storage.files import read_record

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the worker need not import pytest
CUDA = torch.device("cuda")


@dataclass(frozen=True)
class PlantedWorkload(SamplingWorkload):
    """The implementation's name is the defect that is planted in the real denoiser."""

    def build_denoiser(self, backend):
        defect, precision = backend
        denoiser = super().build_denoiser(Backend("eager", precision))

        def predict(x, t):
            if defect == "raising":
                raise RuntimeError("illegal memory access")
            time.sleep(0.2 if defect == "slow" else 0)
            return denoiser(x, t) * {"wrong": 1.01, "overflowing": torch.inf}.get(defect, 1)

        return predict


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


@pytest.fixture
def workload(tiny_model):
    return PlantedWorkload(open_model(str(tiny_model)), image_count=16, steps=4)


def test_planted_backends_are_rejected_and_trials_are_cached(workload, worker, cache, capsys):
    names = ["wrong", "overflowing", "slow", "correct", "raising"]
    candidates = [[Backend(name, "float32")] for name in names]
    assert select_backend(TrialRunner(workload, worker, "key"), candidates)[0] == "correct"

    assert "raising float32 is rejected: RuntimeError: illegal memory" in capsys.readouterr().err
    assert len([*cache.glob("backends/*")]) == 4  # an exception may not recur, so it is not cached

    cached = TrialRunner(workload, None, "key")
    trials = {name: cached.run_trial(Backend(name, "float32")) for name in names[:4]}
    assert "exceeds 0.1" in trials["wrong"].rejection
    assert "not finite" in trials["overflowing"].rejection
    assert trials["slow"].rejection is None and trials["slow"].error < 1e-2
    with pytest.raises(NoBackendError, match="wrong float32: error"):
        select_backend(cached, candidates[:2])


def test_worker_survives_a_crash_and_a_hang():
    with Worker() as worker:
        with pytest.raises(WorkerError, match="crashed"):
            worker.call(signal.raise_signal, signal.SIGKILL, timeout=60)
        with pytest.raises(WorkerError, match="timed out"):
            worker.call(time.sleep, 600, timeout=0.5)
        assert worker.call(os.getpid, timeout=60) != os.getpid()


class InlineWorker:
    def call(self, function, *arguments, timeout):
        return function(*arguments)


@pytest.mark.parametrize(
    ("gain", "first", "expected"),
    [(1, "float16", "float16"), (1e6, "float16", "float32"), (1, "bfloat16", "float32")],
)
def test_reduced_precision_is_rejected_if_it_drifts_or_overflows(workload, gain, first, expected):
    workload.model.unet.mid_block.resnets[0].conv1.weight.data *= gain
    candidates = [Backend("eager", name) for name in (first, "float32")]
    runner = TrialRunner(SamplingWorkload(workload.model, 16), InlineWorker())
    assert select_backend(runner, [candidates]).precision == expected


def test_corrupt_trial_record_is_measured_again(workload, cache):
    runner = TrialRunner(workload, InlineWorker(), "key")
    runner.run_trial(EXACT_BACKEND)
    (path,) = cache.glob("backends/*.json")
    path.write_text("")
    assert runner.run_trial(EXACT_BACKEND).rate == read_record(path)["rate"] > 0


def test_inception_trial_detects_shifted_features(seeded_inception, monkeypatch):
    workload = ScoringWorkload(seeded_inception, image_count=3)
    clean, fid = workload.compute_reference()
    assert workload.measure(EXACT_BACKEND, (clean, fid))[0] < workload.max_error
    assert workload.measure(EXACT_BACKEND, (1.01 * clean, fid))[0] > workload.max_error


@pytest.fixture
def fake_trials(monkeypatch):
    """Trial outcomes by backend, as a GPU might give them. Any other backend is rejected."""
    rates = {"triton float16": 9, "eager float16": 3, "compiled float16": 10, "eager tf32": 2}

    def run_trial(runner, backend):
        rate = rates.get(str(backend))
        return Trial(0, rate) if rate else Trial(rejection="planted")

    monkeypatch.setattr(TrialRunner, "run_trial", run_trial)
    monkeypatch.setattr(backends, "describe_device", lambda device: {})
    return rates


@pytest.mark.parametrize(
    ("requested", "evaluations", "preferred", "expected"),
    [
        ("auto auto", 10**6, None, "triton float16"),
        ("auto auto", 10**12, None, "compiled float16"),
        ("eager auto", 10**6, None, "eager float16"),
        ("auto tf32", 10**6, None, "eager tf32"),
        ("auto bfloat16", 10**6, None, "eager bfloat16"),
        ("compiled tf32", 10**6, None, "compiled tf32"),
        ("auto float16", 10**12, "eager", "eager float16"),
        ("auto tf32", 10**6, "triton", "eager tf32"),
    ],
)
def test_settings_override_the_selection(
    wide_model, fake_trials, requested, evaluations, preferred, expected
):
    model, backend = open_model(str(wide_model)), Backend(*requested.split())
    assert str(choose_backend(model, CUDA, backend, evaluations, preferred)) == expected


def test_cuda_backend_on_cpu_is_rejected(tiny_model):
    with pytest.raises(InputError, match="triton backend requires a CUDA GPU"):
        choose_backend(None, torch.device("cpu"), Backend("triton", "auto"), None)


def test_run_records_and_keeps_its_backend(wide_model, tmp_path, fake_trials, monkeypatch):
    monkeypatch.setattr(backends, "choose_backend", lambda m, _, *a: choose_backend(m, CUDA, *a))
    del fake_trials["triton float16"]
    images = tmp_path / "images.npz"
    np.savez(images, images=random_images(4, 16))
    settings = {"datasets": {"digits": {"model": str(wide_model), "images": str(images)}}}
    settings["grid"] = {"eta": [0], "steps": [1]}
    run_stages(tiny_plan(tmp_path / "run", settings, {"sampling": {"n": 2}}))
    fake_trials.update({"triton float16": 9, "eager tf32": 20})
    run_stages(tiny_plan(tmp_path / "run", settings, {"sampling": {"n": 3}}))
    (choice,) = tmp_path.glob("run/work/precisions/*.json")
    assert json.loads(choice.read_text())["backend"] == "eager"
    row = pd.read_csv(tmp_path / "run" / "table.csv").iloc[0]
    assert (row["n"], row["backend"], row["precision"]) == (3, "eager", "float16")
