"""Inputs that change during a run, and corrupt cache entries, give no wrong result."""

import shutil

import pandas as pd
import pytest
from support import (
    random_images,
    run_stages,
    save_pngs,
    save_tiny_pipeline,
    set_device_precision,
    tiny_plan,
)

from repro.core.errors import ReproError
from repro.storage.files import fingerprint_files
from repro.workflow.planning import paths


@pytest.mark.parametrize(
    ("changed", "rule"),
    [("model", "load"), ("images", "data"), ("reference", "reference"), ("test", "table2")],
)
def test_input_overwritten_after_planning_is_not_stored(tmp_path, tiny_model, changed, rule):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    images = str(save_pngs(tmp_path / "input", random_images(3)))
    dataset = {"model": str(model), "reference" if changed == "reference" else "images": images}
    settings = {"only": ["mine"], "datasets": {"mine": dataset}}
    if changed == "test":
        images = str(save_pngs(tmp_path / "test", random_images(3)))
        settings["table2"] = {"n": 2, "steps": 2, "images": images}
    plan = tiny_plan(tmp_path / "out", settings)
    if changed == "model":
        save_tiny_pipeline(model, seed=1)
    else:
        save_pngs(tmp_path / images, random_images(3, seed=1))
    with pytest.raises(ReproError, match="changed after the run began"):
        run_stages(plan)
    assert not paths.get_output_path(plan, rule, "mine").exists()
    assert rule in run_stages(tiny_plan(tmp_path / "out", settings))


@pytest.mark.parametrize("content", [b"", b"0123", b"\xff" * 12])
def test_corrupt_fingerprint_is_recomputed(tmp_path, cache, content):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text(path.name)
    expected = [fingerprint_files([path]) for path in paths]
    for entry in (cache / "fingerprints").iterdir():
        entry.write_bytes(content)
    assert [fingerprint_files([path]) for path in paths] == expected


@pytest.mark.parametrize(
    ("content", "precision"),
    [("", "float32"), ('{"format": 1, "precision": 7}', "bfloat16")],
)
def test_corrupt_precision_record_keeps_the_samples(
    tmp_path, monkeypatch, evaluations, content, precision
):
    with monkeypatch.context() as patch:
        set_device_precision(patch, precision)
        run_stages(tiny_plan(tmp_path))
    (record,) = tmp_path.glob("work/precisions/*.json")
    record.write_text(content)
    evaluations.clear()
    run_stages(tiny_plan(tmp_path, {"sampling": {"n": 21}}))
    assert sum(evaluations) == 8
    assert set(pd.read_csv(tmp_path / "table.csv")["precision"]) == {precision}
