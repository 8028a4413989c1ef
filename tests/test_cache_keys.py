"""The keys of stored work equal those of release 0.5.1, and its stored run opens and extends."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from cache_keys import CONFIGURATIONS, GOLDEN_KEYS, list_download_keys, list_run_keys
from support import ROOT, run_stages

from repro.config.loader import load_config
from repro.training.trainer import Trainer
from repro.workflow.execution.invalidation import invalidate_stale_outputs
from repro.workflow.planning.plan_files import read_latest_plan
from repro.workflow.planning.planner import create_plan

STORED = ROOT / "tests" / "formats" / "1-0.5.1"


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_run_keys_are_unchanged(configuration, tmp_path):
    expected = json.loads(GOLDEN_KEYS.read_text())[configuration]
    assert list_run_keys(configuration, tmp_path) == expected


def test_download_keys_are_unchanged():
    assert list_download_keys() == json.loads(GOLDEN_KEYS.read_text())["downloads"]


@pytest.fixture
def resume_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def resume_run(*settings):
        plan = create_plan(load_config(["settings.yaml"], ["out=run", *settings]))
        invalidate_stale_outputs(plan)
        return plan, run_stages(plan, report=not settings)

    yield resume_run
    sys.modules.pop("stored_sampler", None)


def test_stored_run_is_republished_without_network_evaluations(resume_run, evaluations, cache):
    stored_plan = read_latest_plan(STORED / "run")
    assert list(stored_plan.samplers) == ["stored_sampler:sample"]
    resume_run()
    assert not evaluations  # for the cells, Table 2 and the figures
    for name, column in ("table.csv", "fid"), ("table2.csv", "error"):
        found, expected = (pd.read_csv(f"{run}/{name}")[column] for run in ("run", STORED / "run"))
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_stored_run_extends_every_row(resume_run, evaluations):
    resume_run("sampling.n=13", "table2.n=5")
    # Each data set has four rows of 3 steps, and two of them share their first evaluation.
    # The range check of the custom sampler adds one evaluation.
    assert sum(evaluations) == 2 * (4 * 3 - 1 + 1) + 2 * 2


def test_stored_training_extends(resume_run, monkeypatch):
    steps, original_run_step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda t, x: steps.append(t.step) or original_run_step(t, x)
    )
    resume_run("training.steps=4")
    assert steps == [3]


def test_statistics_cache_keys_are_unchanged(resume_run, cache):
    shutil.rmtree("run/work/references")
    resume_run("sampling.n=11")
    found = sorted(path.name for path in cache.glob("statistics/*.npz"))
    assert found == ["5f357dcd6778-pixels.npz", "e7ff00d2bfad-pixels.npz"]
