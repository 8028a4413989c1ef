"""The jobs that each change reruns. The stages run in this process."""

import os
import shutil
from collections import namedtuple

import numpy as np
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

from repro.core.errors import InputError
from repro.core.types import Cell
from repro.models.loading import load_model
from repro.sampling.generate import SampleGenerator
from repro.storage.npz import read_npz_record
from repro.training.trainer import Trainer
from repro.verification.reader import read_table
from repro.workflow.execution.cost_estimate import estimate_run_cost, print_cost_estimate
from repro.workflow.execution.options import Options
from repro.workflow.execution.start import start_run
from repro.workflow.execution.targets import find_forced_outputs
from repro.workflow.planning import paths, state, stores
from repro.workflow.stages.stage import run_job

CELL_RULES = ["sample", "features", "fid", "table"]


def read_fids(out):
    return pd.read_csv(out / "table.csv").set_index(["eta", "steps"])["fid"]


@pytest.mark.parametrize(
    ("change", "rules", "evaluation_count"),
    [
        ({}, [], 0),
        ({"scoring": {"tolerance": 0.2}}, ["table"], 0),
        ({"sampling": {"batch_size": 3}}, ["table"], 0),
        ({"sampling": {"batch_size": 3, "workers": 4}}, ["table"], 0),
        ({"training": {"accumulation": 2, "checkpoint_minutes": 1}}, ["table"], 0),
        ({"sampling": {"n": 10}}, CELL_RULES, 0),
        ({"sampling": {"n": 25}}, CELL_RULES, 5 * 8),
        ({"grid": {"steps": [2, 3, 4]}}, CELL_RULES, 20 * 7),
        ({"sampling": {"precision": "bfloat16"}}, CELL_RULES, 160),
        ({"datasets": {"digits": {"spacing": "quadratic"}}}, CELL_RULES, 140),
        ({"training": {"steps": 4}}, ["train", *CELL_RULES], 160),
        ({"seed": 1}, ["train", *CELL_RULES], 160),
    ],
)
def test_changed_setting_reruns_only_dependent_jobs(
    out, evaluations, change, rules, evaluation_count
):
    before, plan = read_fids(out), tiny_plan(out, change)
    # Cells that start at the same t share an evaluation, which the estimate ignores.
    assert evaluation_count <= estimate_run_cost(plan).evaluations <= evaluation_count * 10 / 7
    assert run_stages(plan) == rules and sum(evaluations) == evaluation_count
    assert read_fids(out).equals(before) == ("fid" not in rules)
    assert run_stages(tiny_plan(out)) == ["table"] * bool(change) and read_fids(out).equals(before)


@pytest.mark.parametrize(
    ("rule", "expected_rules", "evaluation_count", "step_count"),
    [
        ("train", ["train", *CELL_RULES], 0, 3),
        ("samples", CELL_RULES, 160, 0),
        ("features", CELL_RULES[1:], 0, 0),
        ("table", ["table"], 0, 0),
    ],
)
def test_forced_rule_is_recomputed(
    out, evaluations, monkeypatch, rule, expected_rules, evaluation_count, step_count
):
    steps, original_run_step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda t, x: steps.append(t.step) or original_run_step(t, x)
    )
    before, plan = read_fids(out), tiny_plan(out)
    start_run(plan, find_forced_outputs(plan, Options(forced_names=[rule])))
    assert run_stages(plan) == expected_rules and read_fids(out).equals(before)
    assert (sum(evaluations), len(steps)) == (evaluation_count, step_count)


def test_forced_reference_replaces_the_cached_statistics(out, cache):
    for _ in range(2):
        for path in cache.glob("statistics/*.npz"):
            os.utime(path, (0, 0))
        plan = tiny_plan(out)
        start_run(plan, find_forced_outputs(plan, Options(forced_names=["reference"])))
        assert run_stages(plan) == ["reference", "fid", "table"]
    (path,) = cache.glob("statistics/*.npz")
    assert path.stat().st_mtime > 0


def test_forceall_discards_only_the_ancestors_of_its_targets(out):
    plan = tiny_plan(out)
    outputs = find_forced_outputs(plan, Options(targets=["models"], forces_all=True))
    assert {plan.jobs[output].rule for output in outputs} == {"data", "train"}


def test_extended_run_equals_single_run(out, tmp_path):
    for directory in (out, tmp_path / "uninterrupted"):
        run_stages(tiny_plan(directory, {"sampling": {"n": 31}}))
    np.testing.assert_allclose(read_fids(out), read_fids(tmp_path / "uninterrupted"), rtol=1e-3)


def test_shared_first_evaluation_preserves_samples(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("repro.sampling.grouping.ROUND_BYTES", 1)
    mine = {"model": str(tiny_model), "images": str(save_pngs(tmp_path / "in", random_images(3)))}
    settings = {"only": ["mine"], "datasets": {"mine": mine | {"spacing": "quadratic"}}}
    plan = tiny_plan(tmp_path / "out", settings, {"sampling": {"batch_size": 6}})
    run_stages(plan)
    model = load_model(tiny_model)
    model.batch_size = 6
    for cell in plan.config.grid.list_cells():
        expected_samples = SampleGenerator(model, cell, "quadratic", 0).images(range(20))
        assert np.array_equal(
            stores.get_sample_store(plan, "mine", cell).create_reader(20)(range(20)),
            expected_samples,
        )


def test_run_keeps_its_initial_precision(out, tmp_path, monkeypatch):
    def run_and_read_precision(directory, device_precision, **sampling):
        set_device_precision(monkeypatch, device_precision)
        plan = tiny_plan(directory, {"sampling": sampling})
        run_stages(plan)
        shards = stores.get_sample_store(plan, "digits", Cell(0.0, 2)).list_shards(
            plan.config.sampling.n
        )
        (precision,) = {read_npz_record(path)["precision"] for _, path in shards}
        assert set(pd.read_csv(directory / "table.csv")["precision"]) == {precision}
        return precision

    assert run_and_read_precision(out, "float16", n=25) == "float32"
    new = tmp_path / "new"
    assert (
        run_and_read_precision(new, "float16")
        == run_and_read_precision(new, "float32", n=25)
        == "float16"
    )
    reduced = read_fids(new)
    assert run_and_read_precision(new, "float16", n=25, precision="float32") == "float32"
    assert not read_fids(new).equals(reduced)
    assert run_and_read_precision(new, "float32", n=25) == "float16" and read_fids(new).equals(
        reduced
    )


@pytest.mark.parametrize("deleted", ["cells", "scores"])
def test_another_grid_on_another_device_keeps_float32(tmp_path, monkeypatch, deleted):
    save_tiny_pipeline(tmp_path / "model", {"num_train_timesteps": 4})
    images = save_pngs(tmp_path / "in", random_images(3))
    mine = {"model": str(tmp_path / "model"), "images": str(images), "spacing": "quadratic"}
    settings, out = {"only": ["mine"], "datasets": {"mine": mine}}, tmp_path / "out"
    run_stages(tiny_plan(out, settings))
    shutil.rmtree(out / "work" / deleted)
    set_device_precision(monkeypatch, "float16")
    run_stages(tiny_plan(out, settings, {"grid": {"steps": [4]}}))
    assert set(pd.read_csv(out / "table.csv")["precision"]) == {"float32"}


def test_seeds_give_the_mean_and_spread_of_single_runs(tmp_path, tiny_model, evaluations, cli):
    mine = {"model": str(tiny_model), "images": str(save_pngs(tmp_path / "in", random_images(9)))}
    settings, out = {"only": ["mine"], "datasets": {"mine": mine}}, tmp_path / "out"
    single_seed_fids = []
    for seed in (4, 5, 6):
        run_stages(tiny_plan(out, settings, {"seed": seed}))
        single_seed_fids.append(read_fids(out))
    evaluations.clear()
    assert run_stages(tiny_plan(out, settings, {"seed": 4, "sampling": {"seeds": 3}})) == ["table"]
    table = pd.read_csv(out / "table.csv")
    np.testing.assert_allclose(table["fid"], np.mean(single_seed_fids, axis=0))
    np.testing.assert_allclose(table["fid_spread"], np.std(single_seed_fids, axis=0, ddof=1))
    assert table["fid_spread"].min() > 0 and " ± " in cli("check", out / "table.csv").out
    assert all(len(row.influences) == 20 for row in read_table(out / "table.csv"))
    run_stages(tiny_plan(out, settings, {"seed": 4, "sampling": {"seeds": 4}}))
    assert sum(evaluations) == 160 and set(pd.read_csv(out / "table.csv")["seeds"]) == {4}


def test_input_files_are_keyed_by_content(tmp_path, evaluations):
    model, reference, out = tmp_path / "model", tmp_path / "reference", tmp_path / "out"
    save_tiny_pipeline(model)
    save_pngs(reference, random_images(5))
    mine = {
        "only": ["mine"],
        "datasets": {"mine": {"model": str(model), "reference": str(reference)}},
    }
    assert run_stages(tiny_plan(out, mine)) == ["load", "reference", *CELL_RULES]
    for file in [*model.rglob("*"), *reference.iterdir()]:
        os.utime(file)
    assert run_stages(tiny_plan(out, mine)) == []
    save_pngs(reference, random_images(5, seed=1))
    assert run_stages(tiny_plan(out, mine)) == ["reference", "fid", "table"]
    save_tiny_pipeline(model, seed=1)
    assert run_stages(tiny_plan(out, mine)) == ["load", *CELL_RULES] and sum(evaluations) == 320


def test_repacked_images_reuse_training_and_samples(out, evaluations):
    before, copy = read_fids(out), out / "copy.npz"
    np.savez_compressed(copy, **np.load(paths.get_images_path(tiny_plan(out), "digits")))
    run_stages(tiny_plan(out, {"datasets": {"digits": {"images": str(copy)}}}))
    assert read_fids(out).equals(before) and not evaluations
    assert len([*(out / "work" / "training").iterdir()]) == 1


def test_deleted_files_are_regenerated_only_if_required(out, evaluations):
    before = read_fids(out)
    shutil.rmtree(out / "work" / "cells")
    (out / "table.csv").write_text("edited")
    assert run_stages(tiny_plan(out)) == ["table"] and read_fids(out).equals(before)
    shutil.rmtree(out / "work" / "scores")
    (out / "table.csv").unlink()
    assert run_stages(tiny_plan(out)) == CELL_RULES and read_fids(out).equals(before)


def test_retrained_weights_invalidate_scores(out):
    before = pd.read_csv(out / "table.csv")["weights_sha256"]
    for name in ("trained", "training"):
        shutil.rmtree(out / "work" / name)
    assert run_stages(tiny_plan(out, {"scoring": {"tolerance": 0.1}})) == ["table"]
    accumulation_settings = {"training": {"accumulation": 2}}
    plan = tiny_plan(out, accumulation_settings, {"sampling": {"n": 21}})
    run_job(plan, state.list_pending_jobs(plan)[0])
    assert run_stages(tiny_plan(out, accumulation_settings)) == CELL_RULES
    assert set(pd.read_csv(out / "table.csv")["weights_sha256"]).isdisjoint(before)


def test_deleted_weights_are_restored_from_checkpoint(out, evaluations):
    next((out / "work" / "trained").rglob("*.safetensors")).unlink()
    assert run_stages(tiny_plan(out, {"sampling": {"n": 21}})) == ["train", *CELL_RULES]
    assert sum(evaluations) == 8


def test_cell_with_all_timesteps_ignores_spacing(out):
    plans = [
        tiny_plan(out, {"datasets": {"digits": {"spacing": s}}}) for s in ("linear", "quadratic")
    ]
    assert len({stores.get_sample_store(plan, "digits", Cell(0.0, 1000)) for plan in plans}) == 1


def test_results_contain_no_local_directory(tmp_path, tiny_model):
    mine = {"model": str(tiny_model), "images": str(save_pngs(tmp_path / "in", random_images(3)))}
    run_stages(tiny_plan(tmp_path / "out", {"only": ["mine"], "datasets": {"mine": mine}}))
    for name in ("table.csv", "run.json"):
        assert str(tmp_path.parent) not in (tmp_path / "out" / name).read_text()


def test_model_with_other_image_size_is_rejected(tmp_path, tiny_model):
    with pytest.raises(InputError, match="is for 8×8 images, but cifar10 is 32×32"):
        tiny_plan(
            tmp_path, {"only": ["cifar10"], "datasets": {"cifar10": {"model": str(tiny_model)}}}
        )


def test_insufficient_disk_space_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(1e6))
    with pytest.raises(InputError, match=r"has 1 MB free, and this run needs 1\.3 GB"):
        print_cost_estimate(tiny_plan(tmp_path, {"sampling": {"n": 1_000_000}}))
