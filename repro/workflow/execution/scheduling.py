"""The inputs that Snakemake is given for each job, which depend on the run's state."""

from repro.workflow.planning.plan import Plan
from repro.workflow.planning.state import list_pending_jobs
from repro.workflow.stages.stage import get_stage


def list_declared_inputs(plan: Plan) -> dict[str, dict[str, list[str]]]:
    """Return each job's named inputs, by its output.

    A finished job does not depend on deleted files. Otherwise, preparing the images again for
    another metric would also rerun the training.
    """
    pending_jobs = {job.output: job for job in list_pending_jobs(plan)}
    preflight = sorted(o for o, job in pending_jobs.items() if get_stage(job.rule).is_preflight)
    declared_inputs = {}
    for output, job in plan.jobs.items():
        is_finished = output not in pending_jobs and (plan.work / output).exists()
        inputs = {
            name: [path for path in paths if not is_finished or (plan.work / path).exists()]
            for name, paths in job.inputs.items()
        }
        if not is_finished and get_stage(job.rule).waits_for_preflight:
            inputs["preflight"] = [path for path in preflight if path not in job.input_paths]
        declared_inputs[output] = inputs
    return declared_inputs
