"""The interface of a stage. The module `repro.workflow.stages.RULE` defines it as `STAGE`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from repro.core.types import Record
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan


@dataclass(frozen=True)
class Cost:
    training_steps: int = 0
    evaluations: int = 0  # of the denoising network
    extracted_images: int = 0
    work_bytes: float = 0
    cache_bytes: float = 0


@dataclass(frozen=True)
class Stage:
    """Planning imports every stage, so a stage imports torch and pandas inside its functions."""

    # Does the work, and writes the job's output last.
    run: Callable[[Plan, Job], None]
    # Returns whether the job's existing output record can be reused.
    is_valid: Callable[[Plan, Job, Record], bool] = lambda plan, job, record: True
    # Returns the cost of the job's remaining work.
    estimate_cost: Callable[[Plan, Job], Cost] = lambda plan, job: Cost()
    # Deletes corrupt arrays. It is called for the pending jobs and for the jobs of their inputs.
    discard_corrupt: Callable[[Plan, Job], None] = lambda plan, job: None
    # Deletes the intermediate results from which `run` would resume, for `--forcerun`.
    discard_results: Callable[[Plan, Job], None] = lambda plan, job: None
    uses_gpu: bool = False
    is_preflight: bool = False  # it fetches or validates an input
    waits_for_preflight: bool = False  # it starts after all preflight jobs have succeeded


def get_stage(rule: str) -> Stage:
    stage: Stage = import_module(f"repro.workflow.stages.{rule}").STAGE
    return stage


def run_job(plan: Plan, job: Job) -> None:
    get_stage(job.rule).run(plan, job)
