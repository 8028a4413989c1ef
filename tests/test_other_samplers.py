"""Rows that are not the paper's: diffusers' solvers and custom samplers."""

import os
import py_compile
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from support import ROOT, TINY, random_images, run_stages, save_pngs, tiny_plan

import repro
from repro.core.types import Cell
from repro.diffusion.schedule import compute_alpha_bar
from repro.diffusion.solvers import SOLVERS
from repro.workflow.planning import stores

A = compute_alpha_bar()
DDPM = """
import repro
from helper import ETA
def sample(model, x_T, steps, noise):
    return repro.sample(model, x_T, repro.timesteps(steps, "linear"), ETA, noise)
"""


def gaussian_eps(x, t):
    a = float(A[int(torch.as_tensor(t).flatten()[0])])
    return (1 - a) ** 0.5 * x / (0.25 * a + 1 - a)


gaussian_eps.alpha_bar = A


@pytest.fixture
def run(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    mine = {"model": str(tiny_model), "images": str(save_pngs(tmp_path / "in", random_images(9)))}

    def table(*samplers, steps=3, edit=lambda: None):
        grid = {"eta": [0, 1], "steps": steps, "samplers": samplers}
        table.plan = tiny_plan("out", {"only": ["mine"], "datasets": {"mine": mine}, "grid": grid})
        edit()
        table.rules = run_stages(table.plan)
        for name in ("mine", "helper", "pack", "pack.mine", "pack.helper", "heun"):
            sys.modules.pop(name, None)  # each job is a new process
        return pd.read_csv(tmp_path / "out" / "table.csv")

    return table


@pytest.mark.parametrize("name", SOLVERS)
def test_solver_has_lower_error_than_ddim(name):
    x_T, exact = torch.ones(1, 1, 2, 2), 0.5 / (0.25 * A[999] + 1 - A[999]) ** 0.5
    ddim = repro.sample(gaussian_eps, x_T, np.linspace(0, 999, 20).astype(int), 0)
    errors = [(SOLVERS[name](gaussian_eps, x_T, s, None) - exact).abs().max() for s in (20, 200)]
    assert max(errors) < (ddim - exact).abs().max() / 10
    assert SOLVERS[name](gaussian_eps, x_T, 1, None).isfinite().all()


def test_dpm_solver_is_diffusers_with_log_snr_steps():
    scheduler = DPMSolverMultistepScheduler(
        solver_order=3, use_lu_lambdas=True, final_sigmas_type="sigma_min"
    )
    scheduler.set_timesteps(11)
    scheduler.timesteps = scheduler.timesteps[:10]  # the 11th, t = 0, is where the last step ends
    x = x_T = torch.linspace(-2, 2, 4).view(1, 1, 2, 2)
    for t in scheduler.timesteps:
        x = scheduler.step(gaussian_eps(x, t), t, x).prev_sample
    torch.testing.assert_close(SOLVERS["DPM-Solver++"](gaussian_eps, x_T, 10, None), x)


def test_rows_are_compared_at_measured_nfe(run, cli):
    shutil.copy(ROOT / "examples" / "heun.py", ".")
    Path("mine.py").write_text(
        "def sample(m, x, s, z): return sum(m(x, 5) / s for _ in range(2 * s))"
    )
    table = run("dpm-solver++", "unipc", "heun:sample", "mine:sample", steps=[3, 4, 6])
    counts = table.groupby("sampler")["evaluations"].unique().map(list).to_dict()
    assert counts.pop("mine:sample") == [6, 8, 12]
    assert counts == {name: [3, 4, 6] for name in ["DDIM", *SOLVERS, "heun:sample"]}
    assert table["fid"].notna().all() and table["eta"].isna().sum() == 12
    assert table["sampler_code"].nunique() == 2
    output = cli("check", "out/table.csv").out
    assert re.search(r"mine:sample at NFE 8 \D+ DDIM at NFE 6 \(", output)
    assert re.search(r"mine:sample at NFE 6 \D+ DDIM at NFE 6 \(", output)


def test_the_example_converges_at_second_order():
    sample = runpy.run_path(ROOT / "examples" / "heun.py")["sample"]
    exact = 0.5 / (0.25 * A[800] + 1 - A[800]) ** 0.5
    coarse, fine = (float(sample(gaussian_eps, torch.ones(1), s, None)) - exact for s in (19, 39))
    assert 3.4 < coarse / fine < 5.2


@pytest.mark.parametrize("package", ["", "pack"])
def test_custom_sampler_shares_noise_and_edit_reruns_only_its_cells(run, evaluations, package):
    directory, name = Path(package), f"{package}.mine:sample".lstrip(".")
    directory.mkdir(exist_ok=True)
    (directory / "mine.py").write_text(DDPM.replace("from helper", f"from {package and '.'}helper"))
    for eta in (0, 1):
        (directory / "helper.py").write_text(f"ETA = {eta}")
        evaluations.clear()
        fids = run(name)["fid"]
        assert fids[2] == fids[eta] != fids[1 - eta]
    assert sum(evaluations) == 20 * 3 + 8  # the range check evaluates 8 images
    assert run(name)["fid"].equals(fids) and not run.rules


HELPER_IMPORTS = {
    "same directory": "from helper import ETA",
    "PYTHONPATH": "from helper import ETA",
    "sys.path": "import sys; sys.path.insert(0, 'lib'); from helper import ETA",
    "file location": (
        "import importlib.util as u; spec = u.spec_from_file_location('helper', 'lib/helper.py'); "
        "spec.loader.exec_module(helper := u.module_from_spec(spec)); ETA = helper.ETA"
    ),
}


@pytest.mark.parametrize("mechanism", HELPER_IMPORTS)
def test_helper_edit_with_equal_size_and_mtime_reruns_sampler(run, evaluations, mechanism):
    helper = Path("helper.py" if mechanism == "same directory" else "lib/helper.py").absolute()
    helper.parent.mkdir(exist_ok=True)
    if mechanism == "PYTHONPATH":
        sys.path.append(str(helper.parent))
    # The import is inside the function, so it runs only when a batch is sampled.
    source = DDPM.replace("from helper import ETA\n", "")
    Path("mine.py").write_text(source.replace(":\n", f":\n    {HELPER_IMPORTS[mechanism]}\n"))
    hashes, initial_path = [], [*sys.path]
    for eta, evaluation_count in (0, 168), (0, 0), (1, 68), (1, 0), (0, 0):
        helper.write_text(f"ETA = {eta}")
        os.utime(helper, (1e9, 1e9))
        if not hashes:
            py_compile.compile(helper)
        evaluations.clear()
        table, sys.path[:] = run("mine:sample"), initial_path
        assert table["fid"][2] == table["fid"][eta] and sum(evaluations) == evaluation_count
        hashes.append(table["sampler_code"][2])
    assert hashes[0] == hashes[4] != hashes[2]


def test_corrupt_dependency_record_reruns_sampler(run):
    Path("lib").mkdir()
    Path("lib/helper.py").write_text("ETA = 0")
    Path("mine.py").write_text(DDPM.replace("from helper import ETA", HELPER_IMPORTS["sys.path"]))
    initial_path = [*sys.path]
    run("mine:sample")
    sys.path[:] = initial_path
    (record,) = Path("out/work/samplers").glob("*.json")
    record.write_text("")
    Path("lib/helper.py").write_text("ETA = 1")
    distances = run("mine:sample")["fid"]
    assert distances[2] == distances[1]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (None, "cannot be imported: ModuleNotFoundError"),
        ("return (", "cannot be imported: SyntaxError"),
        ("return x[:, :1]", "returned torch.float32 (20, 1, 8, 8), not a float tensor of shape"),
        ("return x.numpy()", "returned ndarray"),
        ("return x / 0", "returned NaN or infinity"),
        ("open('/home/a b/private/c.txt')", "directory: 'c.txt'"),
        ("raise OSError('no https://me:key@host/a.pt?token=key')", "OSError: no ..."),
        ("raise SystemExit(3)", "raised an error: SystemExit"),
    ],
)
def test_failing_sampler_fails_only_its_cells_and_is_retried(run, cli, body, cause):
    if body:
        Path("mine.py").write_text(f"def sample(model, x, steps, noise):\n    {body}")
    table = run("mine:sample", "unipc").set_index("sampler")
    assert table["verdict"]["mine:sample"] == "fail" and cause in table["reason"]["mine:sample"]
    assert table["fid"].notna().sum() == 3 and "key" not in table["reason"]["mine:sample"]
    checked = cli("check", "out/table.csv")
    assert checked.status == 1 and cause in checked.out and cli("report", "out").status == 0
    run("mine:sample", "unipc")
    assert run.rules == ["sample", "features", "fid", "table"]


def test_path_of_a_sampler_file_is_rejected(cli, tmp_path):
    outcome = cli("run", "demo", "--out", tmp_path, "--set", "grid.samplers=mine.py:sample")
    assert outcome.is_input_error("write mine:sample,")


def test_sampler_runs_in_launch_directory_with_noise_for_any_t(run):
    Path("scale.txt").write_text("0.5")
    Path("mine.py").write_text(
        "def sample(model, x, steps, noise):\n"
        "    assert not noise(0.1).equal(noise(0.9)) and noise(3).equal(noise(3.0))\n"
        "    return x * float(open('scale.txt').read())"
    )
    assert run("mine:sample", edit=lambda: os.chdir("in"))["fid"].notna().all()


def test_edit_during_run_is_not_stored_under_old_key(run):
    code = Path("mine.py")
    code.write_text("def sample(model, x, steps, noise): return x")
    table = run("mine:sample", edit=lambda: code.write_text(code.read_text() + " / 2"))
    assert "edited after the run began" in table["reason"][2]


def test_sampler_using_global_rng_is_reproducible_with_distinct_draws(run, monkeypatch):
    Path("mine.py").write_text("import torch\ndef sample(m, x, s, n): return torch.randn_like(x)")
    monkeypatch.setitem(TINY["sampling"], "batch_size", 5)
    fid = run("mine:sample")["fid"][2]
    images = stores.get_sample_store(run.plan, "mine", Cell("mine:sample", 3)).create_reader(20)(
        range(20)
    )
    shutil.rmtree("out")
    assert len(np.unique(images, axis=0)) == 20 and run("mine:sample")["fid"][2] == fid


def test_external_row_of_other_sampler_is_not_comparable(cli, tmp_path):
    rows = "cifar10,0,10,50000,13.4,DDIMScheduler\ncifar10,0,10,50000,6.37,DPM-Solver\n"
    rows += "cifar10,1,10,50000,41,DDPM\ncifar10,0.5,10,50000,30,ours\n"
    (tmp_path / "t.csv").write_text("dataset,eta,steps,n,fid,Sampler\n" + rows)
    assert "2 pass, 2 not comparable" in cli("check", tmp_path / "t.csv").out
