"""The distribution of work among jobs and GPUs, which does not change the samples."""

import json
import os
import shutil
import subprocess
import sys
from itertools import chain, combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, TINY, run_stages, tiny_plan

from repro.acceleration.gpus import list_visible_gpus
from repro.config.loader import load_config
from repro.core.errors import InputError
from repro.workflow.execution.options import PROFILES, read_options
from repro.workflow.execution.scheduling import list_declared_inputs
from repro.workflow.planning import stores
from repro.workflow.planning.planner import create_plan

SKIP_GPU_CHECK = """
import sys
from repro.acceleration import gpus
list_gpus = gpus.list_visible_gpus
is_gpu_check = lambda: sys._getframe(2).f_code.co_name == "find_gpu_error"
gpus.list_visible_gpus = lambda: [] if is_gpu_check() else list_gpus()
"""
SPY = """
import os, time
def sample(model, x_T, steps, noise):
    began = time.time()
    time.sleep(1)
    with open("seen", "a") as file:
        print(os.environ["CUDA_VISIBLE_DEVICES"], began, time.time(), file=file)
    return -x_T
"""


def read_samples(plan):
    cell_stores = (
        stores.get_sample_store(plan, "digits", cell) for cell in plan.config.grid.list_cells()
    )
    return np.stack([store.create_reader(20)(range(20)) for store in cell_stores]).astype(int)


@pytest.mark.parametrize(
    ("sampling", "shard_bytes", "shards"),
    [
        ({"batch_size": 3}, 1 << 20, 1),
        ({"batch_size": 7}, 1, 3),
        ({"batch_size": 5, "workers": 2}, 1 << 20, 2),
    ],
)
def test_samples_are_independent_of_batches_shards_and_workers(
    out, monkeypatch, sampling, shard_bytes, shards
):
    before = read_samples(tiny_plan(out))
    for name in ("cells", "scores", "tables"):
        shutil.rmtree(out / "work" / name)
    monkeypatch.setattr("repro.storage.shards.SHARD_BYTES", shard_bytes)
    run_stages(plan := tiny_plan(out, {"sampling": sampling}))
    assert len([*out.glob("work/cells/*/S2-etahat/*.npz")]) == shards
    difference = np.abs(read_samples(plan) - before)
    assert difference.max() <= 1 and difference.mean() < 0.01


@given(st.integers(2, 500_000), st.integers(1, 16), st.none() | st.integers(1, 700))
def test_sample_jobs_cover_each_index_once(n, workers, batch):
    settings = [f"sampling={{n: {n}, workers: {workers}, batch_size: {json.dumps(batch)}}}"]
    plan = create_plan(load_config(["paper"], [*settings, "only=cifar10", "grid.eta=0"]), True)
    for cell in plan.config.grid.list_cells():
        parts = [j.rows for j in plan.jobs.values() if j.rule == "sample" and cell in j.cells]
        assert [part.start for part in parts] + [n] == [0] + [part.stop for part in parts]
        assert all(part.start % (batch or 512) == 0 for part in parts)
        assert len(parts) % workers == 0 or len(parts) == -(-n // (batch or 512))


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        (None, ["GPU-a", "GPU-b", "GPU-c"]),
        ("", []),
        ("-1", []),
        ("2, 0", ["2", "0"]),
        ("1,7,0", ["1"]),
        ("GPU-b,MIG-x", ["GPU-b", "MIG-x"]),
    ],
)
def test_visible_gpus_match_cuda(tmp_path, monkeypatch, visible, found):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-%s\\n' a b c")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert list_visible_gpus() == found


def test_more_workers_than_gpus_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a")
    with pytest.raises(InputError, match="workers is 2, but only 1"):
        tiny_plan(tmp_path, {"sampling": {"workers": 2}})


@pytest.mark.slow
def test_cell_uses_all_gpus_with_exclusive_leases(out, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    (tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    command = [sys.executable, "-m", "repro", "run", "tiny.yaml", "--out", out]
    command += ["--set=sampling.batch_size=5", "--set=grid.cells=[{sampler: spy:sample, steps: 2}]"]
    # There are no such GPUs, so every process skips the GPU check and uses the CPU.
    (tmp_path / "sitecustomize.py").write_text(SKIP_GPU_CHECK)
    gpus = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    subprocess.run(
        [*command, "--", "--until", "sample"], cwd=tmp_path, env=os.environ | gpus, check=True
    )
    calls = [line.split() for line in (tmp_path / "seen").read_text().splitlines()]
    assert sorted(gpu for gpu, *_ in calls) == ["GPU-a", "GPU-a", "GPU-b", "GPU-b"]
    for a, b in combinations(calls, 2):
        assert a[0] != b[0] or float(a[2]) <= float(b[1])


def test_long_jobs_wait_for_every_download_and_check(tmp_path):
    plan = create_plan(load_config(["published"], [f"out={tmp_path}", "table2.n=10"]), True)
    declared_inputs = list_declared_inputs(plan)
    for job in plan.jobs.values():
        if job.rule in ("sample", "table2"):
            needs = {plan.jobs[path].rule for path in chain(*declared_inputs[job.output].values())}
            assert needs >= {"data", "download", "load", "inception", "reference"}


def test_shell_characters_in_out_are_rejected_on_cluster(cli, tmp_path):
    arguments = ["run", "demo", "--out", tmp_path / "$(true)", "--", "--profile", "slurm"]
    assert cli(*arguments).is_input_error("cannot pass the $")


def test_slurm_profile_resolves_by_name_or_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slurm").mkdir()
    assert read_options(["--profile=slurm"]).on_cluster and not read_options([]).on_cluster
    monkeypatch.setenv("SNAKEMAKE_PROFILE", str(PROFILES / "slurm"))
    assert read_options([]).on_cluster


@pytest.mark.parametrize("option", [["--touch"], ["--omit-from", "train"], ["--executor", "touch"]])
def test_forcing_jobs_that_would_not_run_is_rejected(cli, out, tmp_path, option):
    (tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    shards = set(out.rglob("*.npz"))
    outcome = cli("run", tmp_path / "tiny.yaml", "--out", out, "--", "--forceall", *option)
    assert outcome.is_input_error("cannot be combined") and set(out.rglob("*.npz")) == shards


def test_dry_run_in_a_workflow_profile_is_detected(tmp_path):
    (tmp_path / "config.yaml").write_text("dry-run: true")
    assert read_options(["--workflow-profile", str(tmp_path), "--forceall"]).is_dry_run
