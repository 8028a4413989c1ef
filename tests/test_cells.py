"""One test per cell of a shortened demo, or of the run in `--run DIR`.

A cell that was recorded with the same recipe is compared with that value. Any other cell is
compared with the paper, and is skipped if it has no verdict.

`python tests/test_cells.py` regenerates the recorded values from results/ and the shortened demo.
"""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT

from repro.config.schema import TRAIN, Training
from repro.storage.files import compute_fingerprint, read_record
from repro.verification.reader import read_table
from repro.verification.verdict import Verdict, judge_row

RESULTS, RECORDED = ROOT / "results", ROOT / "tests" / "recorded" / "cells.csv"
RUNS = "demo-recorded", "cifar10-hub", "cifar10-large", "cifar10-extras"
# As fractions of the recorded value. docs/testing.md has the differences that they come from.
IN_FLOAT32, IN_16_BITS = 0.001, 0.011
SHORT_DEMO_ARGUMENTS = "demo", "--set=training.steps=200", "--set=grid.steps=[5, 10]"
USER_ENVIRONMENT = dict(os.environ)  # with their cache, which the fixtures hide


def pytest_generate_tests(metafunc):
    if "cell" in metafunc.fixturenames:
        run = metafunc.config.getoption("--run")
        cells = list_cells(run) if run else pd.read_csv(RECORDED).query("run == 'demo-short'").cell
        metafunc.parametrize("cell", list(cells))


@cache
def list_cells(run):
    return {
        f"{row.dataset}-{row.cell.sampler or f'eta{row.eta}'}-S{row.steps}": row
        for row in read_table(run)
    }


def get_recipe_key(run, row):
    """Return a key of the settings that determine a cell's value, except machine and precision."""
    record = read_record(run / "run.json")
    settings, made_from = record["settings"], record["datasets"][row.dataset]
    dataset, model = settings["datasets"][row.dataset], made_from["model"]
    weights = model.get("weights_sha256")
    if model and dataset["model"] == TRAIN:
        training = Training(**settings["training"]).get_recipe("precision")
        precision = model["training"]["precision"]
        weights = training, precision, dataset["network"], model["images_sha256"]
        if settings["training"].get("seed") not in (None, settings["seed"]):
            weights += (settings["training"]["seed"],)
    reference = row.reference if row.reference == "training set" else made_from["reference"]
    sampling = row.n, row.spacing, settings["seed"], settings["sampling"].get("seeds", 1)
    return compute_fingerprint(weights, sampling, row.metric, reference)


def read_recorded_value(run, cell):
    table = pd.read_csv(RECORDED, dtype={"recipe": str})
    values = table.fid[
        (table.cell == cell) & (table.recipe == get_recipe_key(run, list_cells(run)[cell]))
    ]
    if values.empty:
        return None
    is_exact = set(pd.read_csv(run / "table.csv").precision) == {"float32"}
    return pytest.approx(values.iloc[0], rel=IN_FLOAT32 if is_exact else IN_16_BITS)


def run_launcher(out, *arguments, env=None):
    command = [sys.executable, "-m", "repro", "run", *arguments, "--out", out]
    command += ["--", "--until", "table"]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert (out / "table.csv").exists(), result.stderr
    return out


@pytest.fixture(scope="module")
def run(pytestconfig, tmp_path_factory):
    if given := pytestconfig.getoption("--run"):
        return given
    return run_launcher(tmp_path_factory.mktemp("demo"), *SHORT_DEMO_ARGUMENTS)


def test_cell(run, cell, pytestconfig):
    row, expected = list_cells(run)[cell], read_recorded_value(run, cell)
    if expected is not None:
        assert row.fid == expected
        return
    assert pytestconfig.getoption("--run"), "the demo's settings are not those that were recorded"
    found = judge_row(row)
    if found.verdict in (Verdict.UNDECIDED, Verdict.NOT_COMPARABLE):
        pytest.skip(f"{found.verdict}: {found.reason}")
    assert found.verdict != Verdict.FAIL, found.reason


@pytest.mark.slow
def test_full_demo_matches_recorded_values(tmp_path):
    cells = list_cells(run_launcher(tmp_path, "demo"))
    assert len(cells) == 25
    for cell, row in cells.items():
        assert row.fid == read_recorded_value(tmp_path, cell), cell


@pytest.mark.whole_cell
def test_remeasured_cell_matches_recorded_value(tmp_path, pytestconfig):
    settings = ["grid.cells=[{eta: 0, steps: 10}]", "sampling.n=2048"]
    settings += pytestconfig.getoption("--set")
    arguments = RESULTS / "cifar10-hub.yaml", *(f"--set={setting}" for setting in settings)
    run = run_launcher(tmp_path, *arguments, env=USER_ENVIRONMENT)
    ((cell, row),) = list_cells(run).items()
    assert row.fid == read_recorded_value(run, cell)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        short_demo = run_launcher(Path(directory, "demo-short"), *SHORT_DEMO_ARGUMENTS)
        rows = [
            {
                "run": run.name.removesuffix("-recorded"),
                "cell": cell,
                "recipe": get_recipe_key(run, row),
                "fid": row.fid,
            }
            for run in (*(RESULTS / name for name in RUNS), short_demo)
            for cell, row in list_cells(run).items()
        ]
    pd.DataFrame(rows).drop_duplicates(["cell", "recipe"]).to_csv(RECORDED, index=False)
