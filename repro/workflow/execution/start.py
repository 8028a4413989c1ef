"""The start-up sequence, which the launcher and the Snakefile share."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from repro.core.errors import InputError
from repro.storage.files import write_text
from repro.workflow.execution.cost_estimate import print_cost_estimate
from repro.workflow.execution.dry_run import mirror_run, unlink_stale_targets
from repro.workflow.execution.environment import PLAN_VARIABLE, publish_plan
from repro.workflow.execution.invalidation import (
    invalidate_forced_outputs,
    invalidate_stale_outputs,
)
from repro.workflow.execution.options import Options
from repro.workflow.execution.run_lock import acquire_run_lock
from repro.workflow.planning.migrations import redact_stored_plans
from repro.workflow.planning.paths import get_output_path
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.plan_files import LATEST_PLAN
from repro.workflow.stages.publishing import remove_stale_outputs


@contextmanager
def open_run(
    plan: Plan, options: Options, role: str, forced_outputs: Collection[str] = ()
) -> Iterator[tuple[Plan, dict[str, str]]]:
    """Yield the plan to execute and the environment variables of its jobs.

    For a dry run or an inspection, that plan belongs to a temporary mirror of the run, and the
    caller prints the cost estimate.
    """
    if forced_outputs and options.job_skipping_options:
        raise InputError(
            f"{options.job_skipping_options[0]} cannot be combined with --force, --forcerun or "
            "--forceall, because those delete results that would then not be recomputed"
        )
    if options.is_dry_run or options.is_inspection:
        with mirror_run(plan) as mirror:
            _invalidate_outputs(mirror, forced_outputs)
            unlink_stale_targets(mirror)
            yield mirror, publish_plan(mirror)
    elif options.is_export:
        if not get_output_path(plan, "report").exists():
            raise InputError(f"{plan.out} has no finished run with these settings; run it first")
        yield plan, publish_plan(plan)
    else:
        (plan.work / "plans").mkdir(parents=True, exist_ok=True)  # marks `work/` as a run's
        with acquire_run_lock(plan.work, role) as lock_environment:
            yield plan, start_run(plan, forced_outputs) | lock_environment


def start_run(plan: Plan, forced_outputs: Collection[str] = ()) -> dict[str, str]:
    """Prepare the locked output directory, and return the environment variables of the jobs."""
    _invalidate_outputs(plan, forced_outputs)
    environment = publish_plan(plan)
    print_cost_estimate(plan)
    remove_stale_outputs(plan)
    write_text(plan.work / LATEST_PLAN, Path(environment[PLAN_VARIABLE]).name)
    redact_stored_plans(plan.work)
    return environment


def _invalidate_outputs(plan: Plan, forced_outputs: Collection[str]) -> None:
    invalidate_stale_outputs(plan)
    if forced_outputs:
        invalidate_forced_outputs(plan, forced_outputs)
