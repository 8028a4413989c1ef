"""Runs in earlier formats open completely, and files in newer formats are rejected."""

import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, edit_json, run_stages, tiny_plan

from repro.config.loader import read_layer
from repro.core.errors import InputError
from repro.core.types import Cell
from repro.storage.files import FORMAT_VERSION
from repro.training.trainer import Trainer
from repro.workflow.planning import stores
from repro.workflow.planning.plan_files import read_plan, write_plan

FORMATS = ROOT / "tests" / "formats"
NEWER_FORMAT = FORMAT_VERSION + 1


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    """A copy of that format's run, and a function that creates a plan for it."""
    directory = FORMATS / str(request.param)
    out = shutil.copytree(directory / "run", tmp_path / "run")
    settings = read_layer(str(directory / "settings.yaml"))
    return out, lambda *changes: tiny_plan(out, settings, *changes)


def read_fids(out):
    return pd.read_csv(out / "table.csv")["fid"]


def test_stored_table_is_checked_and_rebuilt_without_sampling(stored, cli, evaluations):
    out, plan = stored
    before = read_fids(out)
    assert cli("check", out / "table.csv").status == 3
    run_stages(plan())
    np.testing.assert_allclose(read_fids(out), before, rtol=1e-6)
    assert not evaluations


def test_stored_plan_may_name_a_sampler_by_its_file(tmp_path):
    """Release 0.7.0 stored this spelling, which `run` now rejects."""
    path = write_plan(tiny_plan(tmp_path, {"grid": {"samplers": ["unipc"]}}))
    path.write_text(path.read_text().replace('"UniPC"', '"mine.py:sample"'))
    assert [row.sampler for row in read_plan(path).config.grid.samplers] == ["mine.py:sample"]


def test_stored_shards_match_current_samples(stored):
    out, plan = stored
    cells = [Cell(0.0, 2), Cell("hat", 2)]
    before = [
        stores.get_sample_store(plan(), "digits", cell).create_reader(12)(range(12))
        for cell in cells
    ]
    for name in ("cells", "scores"):
        shutil.rmtree(out / "work" / name)
    run_stages(plan())
    after = [
        stores.get_sample_store(plan(), "digits", cell).create_reader(12)(range(12))
        for cell in cells
    ]
    assert np.abs(np.subtract(after, before, dtype=int)).max() <= 1


def test_stored_cells_and_training_extend(stored, evaluations, monkeypatch):
    _, plan = stored
    run_stages(plan({"sampling": {"n": 13}}))
    assert sum(evaluations) == 3
    steps, original_run_step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda t, x: steps.append(t.step) or original_run_step(t, x)
    )
    run_stages(plan({"training": {"steps": 5}}))
    assert steps == [3, 4]


def write_newer_shard_format(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"ddim-repro " + json.dumps({"format": NEWER_FORMAT}).encode()


@pytest.mark.parametrize(
    ("pattern", "write_newer_format", "change"),
    [
        ("run.json", lambda path: edit_json(path, format=NEWER_FORMAT), {}),
        ("work/scores/*.json", lambda path: edit_json(path, format=NEWER_FORMAT), {}),
        ("work/cells/*/*/pixels/*.npz", write_newer_shard_format, {}),
        ("work/training/*/*.pt", lambda p: torch.save({"format": NEWER_FORMAT}, p), {"steps": 4}),
    ],
)
def test_newer_format_is_rejected_and_kept(stored, pattern, write_newer_format, change):
    out, plan = stored
    write_newer_format(path := min(out.glob(pattern)))
    with pytest.raises(InputError, match=f"{path.name} is in format {NEWER_FORMAT}; upgrade"):
        run_stages(plan({"training": change}))
    assert path.exists()


def test_newer_table_format_is_rejected(stored, cli):
    out, plan = stored
    run_stages(plan())
    table = pd.read_csv(out / "table.csv")
    assert set(table["table_format"]) == {FORMAT_VERSION}
    table.assign(table_format=NEWER_FORMAT).to_csv(out / "table.csv")
    assert cli("check", out / "table.csv").is_input_error(f"is in format {NEWER_FORMAT}")
