"""Sampler labels and arguments, explicit timesteps, and cells with external samples."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from snakemake.common.configfile import load_configfile
from support import probe_models_in_process, random_images, run_stages, save_pngs, tiny_plan

import repro
from repro.config.loader import load_snakemake_config
from repro.core.errors import ReproError, SamplingError
from repro.diffusion.schedule import compute_alpha_bar
from repro.sampling.output_range import require_image_range
from repro.workflow.execution.start import start_run

SAMPLER = """
import repro
def sample(model, x_T, steps, noise, eta=0, scale=1, path=None):
    return scale * repro.sample(model, x_T, repro.timesteps(steps, "linear"), eta, noise)
"""


@pytest.fixture
def run(tmp_path, tiny_model, monkeypatch):
    probe_models_in_process(monkeypatch, tmp_path)
    Path("ablation.py").write_text(SAMPLER)
    np.savez("images.npz", images=random_images(9))

    def read_table(grid, dataset=(), report=False, edit=lambda: None, **settings):
        dataset = {"model": str(tiny_model), "images": "images.npz", **dict(dataset)}
        overlay = {"only": ["mine"], "datasets": {"mine": dataset}, "grid": {"steps": 3} | grid}
        read_table.plan = plan = tiny_plan("out", overlay, settings)
        edit()
        read_table.rules = run_stages(plan, report)
        return pd.read_csv("out/table.csv")

    return read_table


@pytest.fixture
def sample_images(run, cli, tiny_model):
    def sample(*options, out="samples.npz"):
        assert cli("sample", "--model", tiny_model, "--n", 20, "--out", out, *options).status == 0
        return out

    return sample


def create_row(label=None, **kwargs):
    return {"sampler": "ablation:sample", "label": label, "kwargs": kwargs}


def test_kwargs_reach_sampler_and_relabelling_does_not_resample(run, evaluations):
    rows = [create_row("a"), create_row("b", eta=1), create_row(eta=1, path="/private/x.pt")]
    table = run({"eta": [0, 1], "samplers": rows}).set_index("sampler")
    assert [table["fid"]["a"], table["fid"]["b"]] == list(table["fid"]["DDIM"])
    assert table["sampler_kwargs"]["b"] == '{"eta": 1}' and table["fid"].nunique() == 2
    assert "private" not in Path("out/table.csv").read_text() + Path("out/run.json").read_text()
    evaluations.clear()
    relabelled = run({"eta": [0, 1], "samplers": ["ablation:sample", create_row("a", eta=1)]})
    assert not evaluations
    assert relabelled.set_index("sampler")["fid"]["a"] == table["fid"]["b"]


def test_relabelling_runs_only_the_table(run):
    run({"samplers": [create_row("old", eta=1)]})
    assert list(run({"samplers": [create_row("new", eta=1)]})["sampler"])[-1] == "new"
    assert run.rules == ["table"]


def test_kwargs_reach_diffusers_scheduler(run):
    rows = [
        {"sampler": "unipc", "kwargs": kwargs} for kwargs in ({}, {"solver_order": 1}, {"y": 1})
    ]
    table = run({"eta": 0, "samplers": rows}).set_index("sampler")
    assert table["fid"]["UniPC"] != table["fid"]["UniPC (solver_order=1)"] > 0
    assert "unexpected keyword argument 'y'" in table["reason"]["UniPC (y=1)"]


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"samplers": [create_row("a"), create_row("A", eta=1)]}, "distinct label"),
        ({"samplers": [create_row("UniPC"), "unipc"]}, "distinct label"),
        ({"samplers": [create_row("a"), create_row("b")]}, "is a duplicate"),
        *(({"samplers": [create_row(text)]}, "η rows") for text in ("DDIM", "hat", "η = 0.5", "1")),
        ({"samplers": [create_row("a\nb")]}, "one line"),
        ({"samplers": [create_row(path="https://a:b@host/x")]}, "must not be a URL"),
        ({"samplers": [create_row(hf_token="abc")]}, "hf_token is a credential"),
        ({"cells": [{"eta": 0, "steps": 3, "label": "a"}]}, "takes no label"),
        ({"cells": [{"label": "a", "steps": 3}]}, "either eta or sampler"),
        ({"cells": [{"sampler": "euler", "steps": 3}]}, "module:function"),
        ({"cells": [{"eta": 0, "steps": 3, "samples": p} for p in ("a", None)]}, "a label instead"),
        ({"cells": [{"eta": 0, "steps": 3, "samples": "missing.npz"}]}, "does not exist"),
    ],
)
def test_invalid_row_is_rejected(run, grid, cause):
    with pytest.raises(repro.InputError, match=cause):
        run(grid)


def test_output_far_outside_image_range_fails_only_its_cell(run):
    table = run({"eta": 0, "samplers": [create_row("a"), create_row("b", scale=127.5)]})
    assert list(table["fid"].notna()) == [True, True, False]
    assert "(scale=127.5) is far outside [-1, 1]" in table["reason"][2]


def test_range_limit_is_not_raised_for_an_accurate_model():
    def predict(x, t):
        return 0.95 * x

    predict.alpha_bar, x_T = compute_alpha_bar(), torch.randn(4, 3, 8, 8)
    require_image_range(-x_T, x_T, predict, "sampler")
    with pytest.raises(SamplingError, match="far outside"):
        require_image_range(5 * x_T, x_T, predict, "sampler")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 80 * x_T - model(80 * x_T, 999)", "far outside"),
        ("model(x_T, 999); return x_T", "returned x_T unchanged"),
        ("return x_T.mul_(0.5)", "does not use pixel"),  # an in-place update is valid
    ],
)
def test_sampler_mistakes_fail_with_an_accurate_model(run, body, cause):
    Path("accurate.py").write_text("def load():\n    return lambda x, t: x.clamp(-4, 4)")
    Path("ablation.py").write_text(f"def sample(model, x_T, steps, noise):\n    {body}")
    table = run({"cells": [{"sampler": "ablation:sample", "steps": 1}]}, {"model": "accurate:load"})
    assert cause in table["reason"][0]


def test_changed_file_in_kwargs_reruns_only_its_row(run, evaluations):
    rows = [create_row("a"), create_row("b", path="coefficients.txt")]
    for content, evaluation_count in ("1", 120), ("1", 0), ("2", 60):
        evaluations.clear()
        Path("coefficients.txt").write_text(content)
        run({"cells": [row | {"steps": 3} for row in rows]}, sampling={"batch_size": 20})
        assert 20 * evaluations.count(20) == evaluation_count


def test_snakemake_config_file_keeps_numbers_in_kwargs(tmp_path):
    path = tmp_path / "ablation.yaml"
    path.write_text("grid: {steps: 5, samplers: [{sampler: 'a:b', kwargs: {tolerance: 1e-3}}]}")
    grid = load_snakemake_config(load_configfile(path), [path], {"grid": {"steps": "7"}}).grid
    assert grid.samplers[0].kwargs == {"tolerance": 0.001} and grid.steps == [7]


def test_external_cell_adds_no_column_to_sampler_rows(run):
    cells = [{"eta": 0, "steps": 2}, {"label": "EDM", "steps": 35, "samples": "images.npz"}]
    table = run({"cells": cells, "samplers": "unipc"}).set_index("sampler")
    assert table["steps"].to_dict() == {"DDIM": 2, "UniPC": 2, "EDM": 35} and len(table) == 3


def test_explicit_timesteps_match_named_spacing(run, sample_images):
    expected = run({}, {"spacing": "quadratic"})
    table = run({}, {"spacing": [800, 0, 200]}, report=True)
    assert table["fid"].equals(expected["fid"]) and set(table["spacing"]) == {"[0 200 800]"}
    assert not run({}, {"spacing": [0, 300, 800]})["fid"].equals(expected["fid"])
    listed = sample_images("--eta", 0, "--spacing", "0,200,800", out="listed.npz")
    named = sample_images("--eta", 0, "--spacing", "quadratic", "--steps", 3)
    np.testing.assert_array_equal(np.load(listed)["images"], np.load(named)["images"])


@pytest.mark.parametrize(
    ("spacing", "cause"),
    [([0, 5], "steps must be 2, not 3"), ([0, 5, 1000], "0 to 999"), ([0, 1.5, 2], "list of")],
)
def test_invalid_timesteps_are_rejected(run, spacing, cause):
    with pytest.raises(repro.InputError, match=cause):
        run({}, {"spacing": spacing})


@pytest.mark.parametrize(
    "options", [["--eta", 0], ["--spacing", "linear"], ["--sampler", "unipc", "--eta", 0], []]
)
def test_sample_command_needs_eta_and_spacing_or_sampler(cli, options):
    outcome = cli("sample", "--model", "a/b", "--steps", 3, "--n", 1, "--out", "x.npz", *options)
    assert outcome.is_input_error("either --eta and --spacing, or --sampler")


@pytest.mark.parametrize("sampler", ["UniPC", "ablation:sample"])
def test_exported_samples_score_as_the_sampled_cell(run, sample_images, sampler):
    path = sample_images("--sampler", sampler, "--steps", 3, out="pngs")
    cells = [{"sampler": sampler, "steps": 3}, {"label": "theirs", "steps": 3, "samples": path}]
    table = run({"cells": cells}, report=True)
    sampled, external = table.iloc[0], table.iloc[1]
    for column in ("fid", "standard_error", "influences", "n", "reference_sha256"):
        assert sampled[column] == external[column]
    assert (external["sampler"], external["sample_source"]) == ("theirs", "pngs")
    assert external[["seed", "spacing", "weights", "model_source", "evaluations"]].isna().all()
    assert str(Path.cwd()) not in Path("out/run.json").read_text()


def test_external_cells_need_no_model_and_are_keyed_by_content(run, cli):
    def score_samples(path, **settings):
        grid = {"cells": [{"eta": 0, "steps": 10, "samples": path}]}
        return run(grid, {"model": "train"}, sampling={"seeds": 2}, **settings).iloc[0]

    np.savez("a.npz", images=random_images(30, seed=1))
    row = score_samples("a.npz", report=True)
    assert run.rules == ["data", "reference", "external", "table", "report"] and row["n"] == 20
    shutil.copy("a.npz", "b.npz")
    assert score_samples("b.npz")["sample_source"] == "b.npz" and run.rules == ["table"]
    np.savez("b.npz", images=random_images(30, seed=1)[:20])
    assert score_samples("b.npz")["fid"] == row["fid"]
    np.savez("b.npz", images=random_images(7, seed=2))
    changed_row = score_samples("b.npz")
    assert changed_row["n"] == 7 and changed_row["fid"] != row["fid"]
    start_run(run.plan)
    assert "S = 10, from external samples: done" in cli("status", "out").out


def test_external_cell_is_estimated(run, pixels_as_inception):
    np.savez("a.npz", images=random_images(500, seed=1))
    grid = {"cells": [{"eta": 0, "steps": 10, "samples": "a.npz"}]}
    row = run(grid, sampling={"n": 50_000}, scoring={"metric": "inception"}).iloc[0]
    assert row["n"] == 500 and row["estimate_low"] < row["estimate"] < row["estimate_high"]


def test_unusable_external_samples_are_rejected(run):
    grid = {"cells": [{"eta": 0, "steps": 10, "samples": "samples"}]}
    save_pngs(Path("samples"), random_images(4, size=16))
    with pytest.raises(repro.InputError, match="is for 16×16 images, but mine is 8×8"):
        run(grid)
    save_pngs(Path("samples"), random_images(4))
    with pytest.raises(repro.InputError, match="belongs to one data set"):
        run(grid, only=["mine", "digits"])
    with pytest.raises(ReproError, match="changed after the run began"):
        run(grid, edit=lambda: save_pngs(Path("samples"), random_images(4, seed=1)))
