"""The check stage: prints the verdicts, and fails if a cell failed."""

from repro.core.errors import ReproError
from repro.storage.files import read_optional_record, write_record
from repro.workflow.planning import paths, state
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.stage import Stage


def check_results(plan: Plan, job: Job) -> None:
    if print_verdicts(plan):
        raise ReproError("a cell failed")
    write_record(plan.work / job.output, {"failure": False})  # an empty record counts as corrupt


def print_verdicts(plan: Plan) -> int:
    """Print the finished tables. Return exit status 1 if a cell failed, and 0 otherwise."""
    from repro.reporting.check import check_table
    from repro.reporting.terminal import print_table2

    has_table = paths.get_output_path(plan, "table").exists()
    exit_status = check_table(plan.out / "table.csv") if has_table else None
    if rows := state.read_table2_rows(plan):
        print_table2(rows)
    records = (read_optional_record(plan.work / job.output) for job in plan.list_jobs("table2"))
    if failure := next((record.get("failure") for record in records), None):
        print(f"Table 2 fails: {failure}")
    return int(exit_status == 1 or bool(failure) or any(row["verdict"] == "fail" for row in rows))


STAGE = Stage(check_results)
