"""Decides which top-level files of a run are stale, and what each of them was made from."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from repro.storage.files import read_optional_record
from repro.storage.outputs import list_published_names, remove_outputs, replace_outputs
from repro.workflow.planning import state
from repro.workflow.planning.directory import (
    TABLE2_NAME,
    TABLE_NAMES,
    list_report_names,
    list_report_stage_names,
)
from repro.workflow.planning.jobs import MODEL_RULES
from repro.workflow.planning.plan import Plan


def _list_output_names(plan: Plan) -> list[str]:
    """Return the files of this plan, and those that earlier plans wrote for other data sets."""
    names = [*TABLE_NAMES, *list_report_stage_names(plan.config.datasets)]
    return list(dict.fromkeys([*names, *list_published_names(plan.out)]))


def remove_stale_outputs(plan: Plan) -> None:
    """Call it before any job starts, so that a killed run leaves no result of other settings."""
    pending_rules = {job.rule for job in state.list_pending_jobs(plan)}
    if "report" not in pending_rules:
        return
    current_names = [] if "table" in pending_rules else [*TABLE_NAMES]
    if plan.config.table2.n and "table2" not in pending_rules:
        current_names.append(TABLE2_NAME)
    remove_outputs(plan.out, [n for n in _list_output_names(plan) if n not in current_names])


def publish_outputs(plan: Plan, names: Sequence[str]) -> AbstractContextManager[None]:
    """Every write to a top-level file of a run belongs in this context."""
    rules = (*MODEL_RULES, "screen", "fid", "external")
    # The next run deletes a record that has a failure, in order to retry its cells.
    records = [
        job.output
        for job in plan.jobs.values()
        if job.rule in rules and not state.has_failure(read_optional_record(plan.work / job.output))
    ]
    paths = [*records, "reconstructions", "figures", "curves"]
    return replace_outputs(plan.out, names, [p for p in paths if (plan.work / p).exists()])


def regenerate_report(output_directory: Path) -> Path:
    """Run `write_report` outside a run, without overwriting a file that it cannot remake."""
    from repro.reporting.report import write_report

    dataset_names = read_optional_record(output_directory / "run.json").get("datasets", ())
    with replace_outputs(output_directory, list_report_names(dataset_names)):
        return write_report(output_directory)
