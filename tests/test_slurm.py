"""The demo on a real one-node Slurm. As root: `pytest -m slurm`."""

import os
import shutil
import subprocess
import sys
import time

import pandas as pd
import pytest
from support import ROOT

pytestmark = pytest.mark.slurm


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    directory = tmp_path_factory.mktemp("slurm")
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    monkeypatch.setenv("PATH", str(directory / "bin"), prepend=os.pathsep)
    with subprocess.Popen(
        [ROOT / "tests" / "slurm.sh", directory], stdout=subprocess.PIPE
    ) as script:
        try:
            assert script.stdout.readline() == b"ready\n", f"see the logs in {directory}"
            yield
        finally:
            script.terminate()


def list_slurm_jobs(*options):
    """Each as its id, its state, its GPUs and the comment that names its rule."""
    command = ["squeue", "--noheader", "--Format=JobID,State,tres-per-job,Comment:80", *options]
    return [line.split() for line in subprocess.check_output(command, text=True).splitlines()]


def test_cancelled_job_resumes_and_matches_local_table(slurm, tmp_path):
    run = [sys.executable, "-m", "repro", "run", "demo", "--set=training.checkpoint_minutes=0.1"]
    out, threads = tmp_path / "it's on Slurm", ["--max-threads", "2"]
    options = ["--profile", "slurm", *threads, "--slurm-status-command", "squeue"]
    options += ["--slurm-no-account", "--slurm-init-seconds-before-status-checks", "2"]
    with subprocess.Popen([*run, "--out", out, "--", *options]) as launcher:
        try:
            while not any(out.glob("work/training/*/step-*.pt")):
                assert launcher.poll() is None
                time.sleep(0.5)
            (training,) = (job for job in list_slurm_jobs() if job[-1].startswith("rule_train"))
            subprocess.run(["scancel", training[0]], check=True)
            assert launcher.wait(1200) == 0
        finally:
            launcher.terminate()
    submitted = list_slurm_jobs("--states=all")
    assert {job[1] for job in submitted} <= {"CANCELLED", "COMPLETED"}
    assert any("gpu" in job[2] for job in submitted if job[-1].startswith("rule_sample"))
    assert not any(job[-1].startswith("rule_data") for job in submitted)

    subprocess.run([*run, "--out", tmp_path / "local", "--", *threads], check=True)
    tables = [
        pd.read_csv(directory / "table.csv", dtype=str) for directory in (out, tmp_path / "local")
    ]
    pd.testing.assert_frame_equal(*(table.drop(columns="sampling_seconds") for table in tables))
