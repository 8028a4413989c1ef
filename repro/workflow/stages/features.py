"""The features stage: extracts the features of the samples of one sample job."""

from repro.workflow.planning import state, stores
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.cells import CellPipeline
from repro.workflow.stages.discarding import discard_features
from repro.workflow.stages.extractor import count_features
from repro.workflow.stages.stage import Cost, Stage


def extract_features(plan: Plan, job: Job) -> None:
    pipeline, cells = CellPipeline(plan, job.model_name), state.list_unscored_cells(plan, job)
    pipeline.extract_features(cells, job.seed, plan.config.sampling.n, job.rows)
    manifests.write_shard_manifest(plan, job, stores.get_feature_store)


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    model_name, cells = job.model_name, state.list_unscored_cells(plan, job)
    image_count = len(cells) * len(job.rows)
    for cell in cells if stores.has_model(plan, model_name) else ():
        store = stores.get_feature_store(plan, model_name, cell, job.seed)
        image_count -= store.count_stored(job.rows)
    work_bytes = 4 * image_count * count_features(plan, model_name)
    return Cost(extracted_images=image_count, work_bytes=work_bytes)


STAGE = Stage(
    extract_features,
    manifests.is_shard_manifest_valid,
    _estimate_cost,
    discard_results=discard_features,
    uses_gpu=True,
)
