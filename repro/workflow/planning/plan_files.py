"""Reads and writes the plans in `work/plans/`."""

from pathlib import Path

from repro.core.errors import InputError, wrap_read_errors
from repro.core.types import Record
from repro.storage.files import compute_fingerprint, read_record, write_record
from repro.workflow.planning.graph import build_job_graph
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.redaction import strip_urls

LATEST_PLAN = "latest-plan"  # a file in `work/` that contains the name of a file in `plans/`


def write_plan(plan: Plan) -> Path:
    """Store the plan without the credentials of its URLs."""
    content = strip_urls(plan.model_dump(mode="json"))
    path = plan.work / "plans" / f"{compute_fingerprint(content)}.json"
    write_record(path, content)
    return path


def read_plan(path: Path, dataset_overrides: dict[str, Record] | None = None) -> Plan:
    plan = Plan.model_validate(read_record(path))
    datasets = plan.config.datasets
    for dataset_name, overrides in (dataset_overrides or {}).items():
        datasets[dataset_name] = datasets[dataset_name].model_copy(update=overrides)
    plan.jobs = build_job_graph(plan)
    return plan


def read_latest_plan(output_directory: Path) -> Plan:
    """Return the plan of the last run in `output_directory`, which may have been moved."""
    if not (pointer := output_directory / "work" / LATEST_PLAN).is_file():
        raise InputError(f"no run has started in {output_directory} with this release")
    with wrap_read_errors(pointer):
        plan = read_plan(pointer.with_name("plans") / Path(pointer.read_text()).name)
    return relocate_plan(plan, output_directory)


def relocate_plan(plan: Plan, output_directory: Path) -> Plan:
    config = plan.config.model_copy(update={"out": str(output_directory)})
    return plan.model_copy(update={"config": config})
