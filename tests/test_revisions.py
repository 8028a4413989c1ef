"""An edit remakes the results that it can change, and a released revision keeps its results."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from golden_results import GOLDEN_RESULTS, compute_results, get_golden_key
from support import ROOT, run_stages, tiny_plan

from repro import revisions
from repro.core.errors import ReproError
from repro.revisions import ENTRY_POINTS, get_revision, hash_component
from repro.training.trainer import Trainer

CELL_RULES = ["sample", "features", "fid", "table"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return compute_results(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("component", ENTRY_POINTS)
def test_source_hash_is_released(component):
    assert isinstance(get_revision(component), int), "run `python -m repro.revisions`"


@pytest.mark.parametrize("component", ENTRY_POINTS)
def test_revision_gives_its_recorded_results(results, component):
    """If the change is intended, increment the revision, and run tests/golden_results.py."""
    expected = json.loads(GOLDEN_RESULTS.read_text())[get_golden_key(component)]
    # On another CPU a few pixels round to the adjacent value.
    np.testing.assert_allclose(results[component], expected, rtol=1e-3, atol=1e-6)


@pytest.fixture
def edit_source(tmp_path, monkeypatch):
    """Edit a copy of the package, and compute revisions from that copy."""
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "repro", tmp_path / "edited" / "repro", ignore=ignore)

    def edit_source(file, old, new):
        source = (package / file).read_text()
        assert old in source
        (package / file).write_text(source.replace(old, new))
        monkeypatch.setattr(revisions, "PACKAGE_DIRECTORY", package)
        revisions._get_hasher.cache_clear()
        get_revision.cache_clear()
        return package

    yield edit_source
    get_revision.cache_clear()


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("diffusion/sampler.py", "# the authors' code", "# their code", ""),
        ("diffusion/sampler.py", "Run x_T down", "Take x_T down", ""),
        ("diffusion/noise.py", "uniform", "unit_interval", ""),
        ("diffusion/noise.py", "bits", "state", ""),
        ("diffusion/noise.py", "_shift", "_shift_right", ""),
        ("diffusion/noise.py", "seed: int", "seed: 'int | None'", ""),
        ("sampling/generate.py", "check its weights", "check the checkpoint", ""),
        ("sampling/generate.py", "raised an error", "failed", ""),
        ("scoring/statistics.py", '"mu"', '"mean"', ""),
        ("diffusion/sampler.py", "x0.clamp(-1, 1)", "x0.clamp(-2, 2)", "sampler encoder"),
        ("diffusion/schedule.py", "0.8 * T", "0.9 * T", "sampler encoder"),
        ("diffusion/noise.py", "+ 0.5)", "+ 0.25)", "sampler encoder training"),
        ("diffusion/pixels.py", ".round()", ".floor()", "sampler"),
        ("diffusion/solvers.py", '"solver_order": 3', '"solver_order": 2', "solvers"),
        ("sampling/generate.py", '"x_T"', '"start"', "sampler"),
        ("sampling/generate.py", 'f"z_', 'f"y_', "sampler"),
        ("models/denoiser.py", "signal * output + noise", "noise * output + signal", "sampler"),
        ("acceleration/unet.py", "unet.eval()", "unet.train()", "sampler"),
        ("training/recipe.py", ".square().mean()", ".abs().mean()", "training"),
        ("training/batches.py", "< 0.5", "< 0.25", "training"),
        ("training/trainer.py", "optim.Adam(", "optim.AdamW(", "training"),
        ("scoring/features.py", "/ 255", "/ 256", "pixels inception"),
        ("scoring/inception.py", '["2048"]', '["768"]', "inception"),
        ("scoring/statistics.py", "/ (n - 1)", "/ n", "statistics scores"),
        ("scoring/statistics.py", "2 * root_trace", "root_trace", "scores"),
        ("scoring/estimate.py", "inv_cdf(0.95)", "inv_cdf(0.9)", "scores"),
        ("data/celeba.py", "(25, 57, 153, 185)", "(25, 45, 153, 173)", "images"),
        ("models/weight_files.py", '("ema", None,', '(None, "ema",', "loader"),
    ],
)
def test_edit_changes_only_dependent_components(edit_source, file, old, new, expected):
    edit_source(file, old, new)
    assert [c for c in ENTRY_POINTS if isinstance(get_revision(c), str)] == expected.split()


@pytest.mark.parametrize(
    ("component", "expected_rules", "evaluation_count"),
    [
        ("sampler", CELL_RULES, 160),
        ("solvers", [], 0),
        ("training", ["train", *CELL_RULES], 0),  # the weights, and so the samples, are equal
        ("pixels", ["reference", "features", "fid", "table"], 0),
        ("inception", [], 0),
        ("images", ["data", "train", "reference", *CELL_RULES], 0),
        ("statistics", ["reference", "fid", "table"], 0),
        ("scores", ["fid", "table"], 0),
    ],
)
def test_new_revision_reruns_dependent_jobs(
    out, evaluations, cache, monkeypatch, request, component, expected_rules, evaluation_count
):
    shutil.rmtree(out / "work" / "references")
    run_stages(tiny_plan(out, {"sampling": {"n": 19}}))  # fills the statistics cache
    run_stages(tiny_plan(out))
    steps, original_run_step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda t, x: steps.append(t.step) or original_run_step(t, x)
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            revisions, "hash_component", lambda c: "edited" if c == component else hash_component(c)
        )
        request.addfinalizer(get_revision.cache_clear)
        get_revision.cache_clear()
        score_count = len([*out.glob("work/scores/cells/*")])
        assert run_stages(tiny_plan(out)) == expected_rules
    assert sum(evaluations) == evaluation_count
    assert len(steps) == (3 if component == "training" else 0)
    expected_count = 2 if component in ("pixels", "statistics") else 1  # keyed by the pixels
    assert len([*cache.glob("statistics/*.npz")]) == expected_count
    remakes_scores = expected_rules and component != "training"
    assert len([*out.glob("work/scores/cells/*")]) == score_count + (4 if remakes_scores else 0)
    get_revision.cache_clear()
    assert run_stages(tiny_plan(out)) == (["table"] if expected_rules else [])


def test_new_helper_module_is_hashed(edit_source):
    package = edit_source("diffusion/pixels.py", ".round()", ".round().add(helper.OFFSET)")
    (package / "diffusion" / "helper.py").write_text("OFFSET = 1")
    edit_source("diffusion/pixels.py", "from torch", "from . import helper\nfrom torch")
    first_hash = get_revision("sampler")
    edit_source("diffusion/helper.py", "1", "2")
    assert get_revision("sampler") != first_hash


def test_missing_source_is_an_error(edit_source):
    package = edit_source("scoring/statistics.py", "def compute_statistics", "def renamed")
    (package / "diffusion" / "solvers.py").unlink()
    (package / "diffusion" / "noise.py").unlink()
    for component, cause in [
        ("statistics", "does not define compute_statistics"),
        ("solvers", "diffusion.solvers is missing"),
        ("sampler", "cannot find the source of repro.diffusion.noise"),
    ]:
        with pytest.raises(ReproError, match=cause):
            get_revision(component)
    with pytest.raises(ReproError, match="missing or empty"):
        revisions.hash_package_source("absent")


def test_command_releases_edited_source(edit_source):
    package = edit_source("diffusion/noise.py", "+ 0.5)", "+ 0.25)")
    command = [sys.executable, "-m", "repro.revisions", "--increment", "training"]
    subprocess.run(command, cwd=package.parent, check=True)
    before, after = (
        json.loads((directory / "revisions" / "released.json").read_text())
        for directory in (ROOT / "repro", package)
    )
    for component, increment in ("sampler", 0), ("training", 1):
        revision = before[component]["revision"] + increment
        assert after[component] == {"revision": revision, "source_hash": hash_component(component)}
