"""Restart requests, for forced jobs that can locate their intermediate results only at run time."""

import shutil
from pathlib import Path

from repro.storage.files import remove_path, write_text
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan

_REQUESTS_DIRECTORY = "restarts"


def request_restart(plan: Plan, job: Job) -> None:
    write_text(_get_request_path(plan, job), "")


def delete_if_restarted(plan: Plan, job: Job, *paths: Path) -> None:
    """Delete `paths` once per request, so that a retry of the job resumes."""
    if (request_path := _get_request_path(plan, job)).exists():
        for path in (*paths, request_path):
            remove_path(path)


def cancel_restarts(plan: Plan) -> None:
    shutil.rmtree(plan.work / _REQUESTS_DIRECTORY, ignore_errors=True)


def _get_request_path(plan: Plan, job: Job) -> Path:
    return plan.work / _REQUESTS_DIRECTORY / job.rule / job.name
