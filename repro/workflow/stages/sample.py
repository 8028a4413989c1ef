"""The sample stage: generates one index range of the samples of a job's cells."""

import math

from repro.workflow.planning import state, stores
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.cells import CellPipeline
from repro.workflow.stages.discarding import discard_samples
from repro.workflow.stages.stage import Cost, Stage


def generate_samples(plan: Plan, job: Job) -> None:
    pipeline, cells = CellPipeline(plan, job.model_name), state.list_unscored_cells(plan, job)
    pipeline.generate_samples(cells, job.seed, plan.config.sampling.n, job.rows)
    manifests.write_shard_manifest(plan, job, stores.get_sample_store)


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    model_name, image_count, evaluation_count = job.model_name, 0, 0
    for cell in state.list_unscored_cells(plan, job):
        missing_count = len(job.rows)
        if stores.has_model(plan, model_name):
            rows = state.find_required_rows(plan, model_name, cell, job.seed, job.rows)
            store = stores.get_sample_store(plan, model_name, cell, job.seed)
            missing_count = len(rows) - store.count_stored(rows)
        image_count += missing_count
        evaluation_count += missing_count * plan.get_nfe(model_name, cell)
    image_bytes = math.prod(plan.inputs[model_name].sample_shape)
    return Cost(evaluations=evaluation_count, work_bytes=image_count * image_bytes)


STAGE = Stage(
    generate_samples,
    manifests.is_shard_manifest_valid,
    _estimate_cost,
    discard_results=discard_samples,
    uses_gpu=True,
    waits_for_preflight=True,
)
