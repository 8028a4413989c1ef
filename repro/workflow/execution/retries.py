"""Renews Snakemake's fixed number of retries, which a long training on a cluster can exceed."""

from collections.abc import Callable

from repro.workflow.planning import state
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.state import read_training_progress


def repeat_while_training_advances(plan: Plan, run_snakemake: Callable[[], int]) -> int:
    """Return the exit status of the first call that succeeds or advances no unfinished training."""
    while True:
        previous_steps = _get_saved_steps(plan)
        exit_status = run_snakemake()
        saved_steps = _get_saved_steps(plan)
        has_advanced = any(step > previous_steps.get(name, 0) for name, step in saved_steps.items())
        if not (exit_status and plan.on_cluster and has_advanced):
            return exit_status
        print("Training has advanced but used all its retries; resubmitting it.", flush=True)


def _get_saved_steps(plan: Plan) -> dict[str, int]:
    """Return the step of the latest checkpoint of each unfinished training, by data set."""
    dataset_names = [
        job.dataset_name for job in state.list_pending_jobs(plan) if job.rule == "train"
    ]
    return {name: read_training_progress(plan, name).get("step", 0) for name in dataset_names}
