"""A run recovers from kills, full disks, corrupt files and failed cells with the same scores."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import torch
from support import ROOT, TINY, run_stages, tiny_plan

from repro.core.errors import InputError, ReproError, exit_on_failure
from repro.sampling import generate
from repro.workflow.execution.run_lock import acquire_run_lock, register_process
from repro.workflow.execution.start import start_run
from repro.workflow.planning import state
from repro.workflow.stages.stage import run_job

RUN = [sys.executable, "-m", "repro", "run"]


def read_fids(out):
    return pd.read_csv(out / "table.csv", dtype=str)["fid"].tolist()


def delete_scores(out):
    shutil.rmtree(out / "work" / "scores")
    (out / "table.csv").unlink()


def flip_byte(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0xFF
    path.write_bytes(content)


CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-300]),
    "values": lambda path: flip_byte(path, path.stat().st_size // 2),
    "record": lambda path: flip_byte(path, -5),
}


@pytest.mark.slow
def test_random_kills_preserve_table(tmp_path):
    (config := tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    script = [sys.executable, ROOT / "benchmarks" / "kills.py", config, "--kills=3", "--seed=1"]
    result = subprocess.run([*script, "--until=table"], capture_output=True, text=True)
    assert result.returncode == 0 and "3 kills" in result.stdout, result.stderr


@pytest.mark.slow
def test_orphaned_job_holds_run_lock(cli, out, tmp_path):
    out.rename(tmp_path / "out")
    (config := tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    arguments = [config, "--out", tmp_path / "out", "--set", "training.steps=50000"]
    with psutil.Popen([*RUN, *arguments], stdout=subprocess.PIPE, process_group=0) as launcher:
        try:
            assert any(b"Checkpoints" in line for line in launcher.stdout)
            for process in (*launcher.children(), launcher):  # Snakemake, but not its job
                process.kill()
            launcher.wait()
            time.sleep(0.5)
            assert cli("run", *arguments).is_input_error("(train digits, process")
            assert "running\n  train digits" in cli("status", tmp_path / "out").out
            plain = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "-c1"]
            plain += ["--configfile", config, "--config", "out=out"]
            result = subprocess.run(plain, cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode and "another run is using" in result.stderr
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
        launcher.stdout.read()
    assert "stopped" in cli("status", tmp_path / "out").out


def test_queued_job_exits_after_later_run_starts(tmp_path, monkeypatch):
    (left := tmp_path / "work" / "cells" / ".partial-1-shard").mkdir(parents=True)
    with acquire_run_lock(tmp_path / "work", "first") as earlier:
        assert not left.exists()
        with (
            pytest.raises(InputError, match="first, process"),
            acquire_run_lock(tmp_path / "work", "second"),
        ):
            pass
    monkeypatch.setenv(*earlier.popitem())
    with (
        acquire_run_lock(tmp_path / "work", "second"),
        pytest.raises(ReproError, match="a later run"),
        register_process(tmp_path / "work", "job"),
    ):
        pass


@pytest.mark.parametrize("writes", range(1, 30, 3))
def test_run_resumes_after_full_disk(finished_run, tmp_path, monkeypatch, writes):
    left, fsync = iter(range(writes)), os.fsync

    def sync_until_disk_full(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"), exit_on_failure():
        patch.setattr(os, "fsync", sync_until_disk_full)
        run_stages(tiny_plan(tmp_path))
    assert not any(tmp_path.rglob(".partial-*"))
    run_stages(tiny_plan(tmp_path))
    assert read_fids(tmp_path) == read_fids(finished_run)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("kind", ["images", "features"])
def test_corrupt_shard_is_regenerated(out, evaluations, kind, corruption):
    before, (features,) = read_fids(out), out.glob("work/cells/*/S3-etahat/pixels/*.npz")
    corrupt_path = features if kind == "features" else features.parents[1] / features.name
    CORRUPTIONS[corruption](corrupt_path)
    if kind == "images":
        features.unlink()
    delete_scores(out)
    assert "features" in run_stages(tiny_plan(out))  # the job that has a GPU
    assert read_fids(out) == before and sum(evaluations) == 60 * (kind == "images")


@pytest.mark.parametrize(
    "pattern", ["references/*.npz", "references/*.json", "sampled/*", "trained/*/provenance.json"]
)
def test_other_corrupt_files_are_regenerated(out, evaluations, pattern):
    before = read_fids(out)
    CORRUPTIONS["empty"](*(out / "work").glob(pattern))
    delete_scores(out)
    run_stages(tiny_plan(out))
    assert read_fids(out) == before and not evaluations


def test_corrupt_reference_features_do_not_change_kid(out, pixels_as_inception, monkeypatch):
    monkeypatch.setattr(
        "repro.storage.downloads.Download.fetch", lambda _: out
    )  # the Inception weights

    def kid():
        run_stages(tiny_plan(out, {"scoring": {"metric": "inception", "kid": True}}))
        return pd.read_csv(out / "table.csv")["kid"].tolist()

    before, (features,) = kid(), out.glob("work/references/*.npy")
    features.write_bytes(features.read_bytes()[:-100_000] + bytes(100_000))
    delete_scores(out)
    assert kid() == before


@pytest.mark.parametrize("corruption", ["cut", "values"])
def test_corrupt_weights_are_rejected(out, corruption):
    CORRUPTIONS[corruption](*out.glob("work/trained/*/unet/*.safetensors"))
    with pytest.raises(ReproError, match="safetensors is corrupt"):
        run_stages(tiny_plan(out, {"sampling": {"n": 21}}))


def test_non_finite_cell_does_not_affect_other_cells(finished_run, tmp_path, monkeypatch):
    sample = generate.sample

    def sample_non_finite(model, x_T, timesteps, eta, noise):
        x_0 = sample(model, x_T, timesteps, eta, noise)
        return x_0 * torch.nan if (eta, len(timesteps)) == (0, 2) else x_0

    with monkeypatch.context() as patch:
        patch.setattr(generate, "sample", sample_non_finite)
        run_stages(tiny_plan(tmp_path))
    first = pd.read_csv(tmp_path / "table.csv").iloc[0]
    assert first["verdict"] == "fail" and "not finite" in first["reason"]
    assert read_fids(tmp_path)[1:] == read_fids(finished_run)[1:]
    run_stages(tiny_plan(tmp_path))
    assert read_fids(tmp_path) == read_fids(finished_run)


def test_crashed_job_writes_partial_table(out, cli, tmp_path, monkeypatch):
    before = read_fids(out)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "crash.py").write_text("import os\ndef sample(*_): os._exit(9)")
    (tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    more = ["--set=grid.samplers=crash:sample", "--set=grid.eta=[0, 1, hat]"]
    result = cli("run", "tiny.yaml", "--out", out, *more)
    assert result.status == 1 and "the sample stage failed" in result.err
    table = pd.read_csv(out / "table.csv", dtype=str)
    assert table["fid"][[0, 1, 4, 5]].tolist() == before and table["fid"][:6].notna().all()
    assert table["reason"][6:].str.startswith("missing").tolist() == [True, True]
    assert "missing" in (out / "report.html").read_text()


def test_status_shows_cell_progress_and_remaining_time(out, cli, monkeypatch):
    assert cli("status", out).is_input_error("no run has started")
    plan = tiny_plan(out, {"sampling": {"n": 80}})
    start_run(plan)
    output = cli("status", out).out
    assert "stopped" in output and output.count("25%") == 4 and "600 network evaluations" in output

    monkeypatch.setattr(
        "repro.workflow.execution.status.read_npz_record", lambda _: {"seconds": 500}
    )
    assert "Time left: about 100 minutes" in cli("status", out).out  # 200 evaluations took 2,000 s
    run_stages(plan, report=True)
    output = cli("status", out.rename(out.with_name("elsewhere"))).out
    assert "finished" in output and output.count("done") == 4


def test_status_counts_saved_training_steps(tmp_path, cli, monkeypatch):
    plan = tiny_plan(tmp_path, {"training": {"checkpoint_minutes": 0, "preview_every": 2}})
    start_run(plan)
    monkeypatch.setattr("repro.training.run._write_preview", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        for job in state.list_pending_jobs(plan):
            run_job(plan, job)
    output = cli("status", tmp_path).out
    assert re.search(r"2 of 3 training steps.*and 1 training steps.*Time left: very", output, re.S)
