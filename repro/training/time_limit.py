"""The time at which a training must save a checkpoint, before its Slurm job's time limit."""

import math
import os
import subprocess
import time

_STOP_MARGIN_SECONDS = 300  # for one training step and a 1.3 GB checkpoint on a shared file system
_STOP_MARGIN_FRACTION = 0.25  # of the remaining time; applies to jobs shorter than 20 minutes
_QUERY_TIMEOUT_SECONDS = 60


def get_stop_time() -> float:
    """Return the Unix time at which this Slurm job should save its state, or infinity."""
    if not (job_id := os.environ.get("SLURM_JOB_ID")):
        return math.inf
    try:  # SLURM_JOB_END_TIME does not exist before Slurm 23.02
        end_time = int(
            subprocess.check_output(
                ["squeue", "--noheader", "--jobs", job_id, "--format=%e"],
                env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
                timeout=_QUERY_TIMEOUT_SECONDS,
            )
        )
    except (OSError, ValueError, subprocess.SubprocessError):  # no time limit, or no squeue
        return math.inf
    return end_time - min(_STOP_MARGIN_SECONDS, _STOP_MARGIN_FRACTION * (end_time - time.time()))
