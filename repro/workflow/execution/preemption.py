"""Resubmission of pre-empted Slurm jobs, which Snakemake's executor plugin does not handle."""

import os
import shlex
import shutil
from pathlib import Path

from repro.storage.files import write_text

_STATUS_FILTER = """#!/usr/bin/env bash
set -o pipefail
{command} "$@" | sed 's/|PREEMPTED$/|FAILED/'
"""


def enable_preemption_retries(script_directory: Path) -> None:
    """Make the Snakemake scheduler in this process resubmit pre-empted jobs.

    The plugin treats PREEMPTED as a running state and expects Slurm to requeue the job, which
    never happens under PreemptMode=CANCEL. So its two status commands are wrapped to report
    FAILED, and requeueing is disabled so that Slurm does not start a second copy of the job.
    """
    for name in ("sacct", "squeue"):
        if command := shutil.which(name):
            script_path = script_directory / name
            write_text(script_path, _STATUS_FILTER.format(command=shlex.quote(command)))
            script_path.chmod(0o755)
    # The entry is relative because the run's path may contain the separator ":".
    os.environ["PATH"] = os.path.relpath(script_directory) + os.pathsep + os.environ["PATH"]
    os.environ["SBATCH_NO_REQUEUE"] = "1"
