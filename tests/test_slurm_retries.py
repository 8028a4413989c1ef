"""Time limits and pre-emption, with shell scripts in place of Slurm's commands."""

import math
import os
import subprocess
import sys
import time

import pytest
from support import ROOT, run_stages, tiny_plan

from repro.core.errors import ReproError
from repro.training.time_limit import get_stop_time
from repro.workflow.execution.retries import repeat_while_training_advances

SNAKEFILE = """
from pathlib import Path
from repro.workflow.execution.preemption import enable_preemption_retries

onstart:
    enable_preemption_retries(Path("slurm-commands").absolute())

rule all:
    input: "model", "statistics"

rule train:
    output: "model"
    shell: "false"

rule reference:
    output: "statistics"
    shell: "false"
"""
# The training is job 1, and then job 3. Job 2 completes, or the plugin would poll 10 s later.
SBATCH = """
case "$*" in *rule_reference*) touch statistics; echo 2; exit;; esac
echo "no_requeue=$SBATCH_NO_REQUEUE $*" | head -n 1 >> submissions
if [ "$(wc -l < submissions)" = 1 ]; then echo 1; else touch model; echo 3; fi
"""
SACCT = r"""case "$*" in *State*) printf '1|PREEMPTED\n2|COMPLETED\n3|COMPLETED\n';; esac"""


@pytest.fixture
def install_command(tmp_path, monkeypatch):
    (directory := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)

    def install(name, script):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    return install


def test_preempted_job_is_resubmitted_on_one_node(tmp_path, install_command):
    install_command("sbatch", SBATCH)
    install_command("sacct", SACCT)
    for name in ("scancel", "scontrol", "sinfo", "squeue", "sacctmgr", "sshare"):
        install_command(name, "true")
    (directory := tmp_path / "12:00").mkdir()
    (directory / "Snakefile").write_text(SNAKEFILE)
    command = [sys.executable, "-m", "snakemake", "--profile", ROOT / "profiles" / "slurm"]
    command += ["--slurm-no-account", "--slurm-init-seconds-before-status-checks", "1"]
    command += ["--seconds-between-status-checks", "1"]
    subprocess.run(command, cwd=directory, check=True, timeout=120)
    submissions = (directory / "submissions").read_text().splitlines()
    assert len(submissions) == 2
    assert all("no_requeue=1 " in line and " --nodes=1 " in line for line in submissions)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 87400", 87_100),
        ("echo 1400", 1300),
        ("echo NONE", math.inf),
        ("exit 1", math.inf),
    ],
)
def test_stop_time_precedes_the_time_limit(install_command, monkeypatch, script, expected):
    install_command("squeue", f'[ "$SLURM_TIME_FORMAT $3" = "%s 42" ] && {script}')
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert get_stop_time() == expected


def test_retries_are_renewed_only_while_training_advances(tmp_path, install_command, monkeypatch):
    install_command("squeue", "echo 0")  # the time limit has passed, so each job takes one step
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    plan = tiny_plan(tmp_path / "run", {"grid": {"eta": [0], "steps": [2]}})
    plan.on_cluster, errors = True, []

    def run_snakemake():
        try:
            run_stages(plan)
        except ReproError as error:
            errors.append(str(error))
            return 1
        return 0

    exit_statuses = [1, 0]
    assert repeat_while_training_advances(plan, lambda: exit_statuses.pop(0)) == 1
    assert repeat_while_training_advances(plan, run_snakemake) == 0
    assert len(errors) == 2 and "step 1 of 3" in errors[0] and "step 2 of 3" in errors[1]
