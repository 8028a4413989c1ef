"""The command of every rule: `python -m repro.workflow.execution.job RULE JOB_NAME`."""

import os
import re
import sys
from contextlib import suppress

from repro.acceleration.gpus import VISIBLE_DEVICES_VARIABLE
from repro.acceleration.process import tune_process
from repro.core import progress
from repro.core.errors import ReproError, exit_on_failure, print_redacted_traceback
from repro.workflow.execution.cost_estimate import check_disk_space, estimate_run_cost
from repro.workflow.execution.environment import read_published_plan
from repro.workflow.execution.gpu_leases import acquire_gpus
from repro.workflow.execution.resources import ResourceAllocation
from repro.workflow.execution.run_lock import register_process
from repro.workflow.planning.graph import OUTPUT_PATTERNS
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.state import list_pending_jobs
from repro.workflow.stages.stage import run_job

_MAX_LOG_PREFIX_LENGTH = 120


def main(rule: str, job_name: str) -> None:
    progress.on_stdout = True
    progress.replace_unencodable_output()
    tune_process()
    with exit_on_failure():
        plan = read_published_plan()
        os.chdir(plan.work)
        # A job's name includes the revisions of the source code.
        if not (job := plan.jobs.get(OUTPUT_PATTERNS[rule].format(job=job_name))):
            raise ReproError("the source of ddim-repro changed after the run began; run again")
        if plan.config.device == "cpu":
            os.environ[VISIBLE_DEVICES_VARIABLE] = ""
        gpu_count = ResourceAllocation(plan).count_gpus(rule)
        with (
            register_process(plan.work, job.label),
            acquire_gpus(plan.gpus, gpu_count, plan.work / "gpus"),
        ):
            _label_log(plan, job)
            if rule != "check":
                print(f"[{len(list_pending_jobs(plan))} pending] {job.description}", flush=True)
            check_disk_space(plan, estimate_run_cost(plan, [job]), ReproError)
            run_job(plan, job)


def _label_log(plan: Plan, job: Job) -> None:
    """Add a header and a second name with S and η, because Snakemake names a log by wildcards."""
    print(job.description, file=sys.stderr, flush=True)
    if job.cells:
        text = job.details.replace("η", "eta").replace("σ̂", "hat")
        prefix = re.sub(r"[^A-Za-z0-9.+-]+", "_", text).strip("_")[:_MAX_LOG_PREFIX_LENGTH]
        log_path = plan.work / job.log
        link_path = log_path.with_name(
            f"{prefix}_{job.name.removeprefix(job.dataset_name + '-')}.log"
        )
        with suppress(OSError):  # some file systems have no hard links
            link_path.unlink(missing_ok=True)
            link_path.hardlink_to(log_path)


if __name__ == "__main__":
    sys.excepthook = lambda _, error, __: print_redacted_traceback(error)
    main(*sys.argv[1:])
