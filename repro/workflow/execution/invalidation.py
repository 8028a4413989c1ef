"""Deletes job outputs that are corrupt, stale or forced, so that their jobs run again."""

import shutil
from collections.abc import Collection

from repro.storage.files import read_optional_record
from repro.workflow.planning.paths import FAILURES_DIRECTORY, SCORES_DIRECTORY
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.state import has_failure, list_pending_jobs
from repro.workflow.stages.restart import cancel_restarts
from repro.workflow.stages.stage import get_stage


def invalidate_stale_outputs(plan: Plan) -> None:
    shutil.rmtree(plan.work / FAILURES_DIRECTORY, ignore_errors=True)
    cancel_restarts(plan)
    for path in (plan.work / SCORES_DIRECTORY).glob("*.json"):
        if not read_optional_record(path):
            path.unlink()
    _delete_invalid_records(plan)
    # Large files are checked only if a job is about to read them.
    if pending_jobs := list_pending_jobs(plan):
        used_outputs = {path for job in pending_jobs for path in (job.output, *job.input_paths)}
        for output, job in plan.jobs.items():
            if output in used_outputs or not output.endswith(".json"):
                get_stage(job.rule).discard_corrupt(plan, job)
        _delete_invalid_records(plan)


def invalidate_forced_outputs(plan: Plan, forced_outputs: Collection[str]) -> None:
    """Delete the results of the forced jobs, and the outputs of all jobs downstream of them."""
    for output in forced_outputs:
        get_stage(plan.jobs[output].rule).discard_results(plan, plan.jobs[output])
    deleted_outputs = set(forced_outputs)
    for output, job in plan.jobs.items():
        if output in deleted_outputs or deleted_outputs.intersection(job.input_paths):
            deleted_outputs.add(output)
            (plan.work / output).unlink(missing_ok=True)
    _delete_invalid_records(plan)


def _delete_invalid_records(plan: Plan) -> None:
    for job in plan.jobs.values():
        path = plan.work / job.output
        if path.suffix != ".json" or not path.exists():
            continue
        record = read_optional_record(path)
        if not (
            record
            and not has_failure(record)
            and all((plan.work / name).exists() for name in record.get("files", []))
            and get_stage(job.rule).is_valid(plan, job, record)
        ):
            path.unlink()
