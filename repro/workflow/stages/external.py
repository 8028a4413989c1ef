"""The external stage: extracts the features of samples from elsewhere, and scores them."""

from pathlib import Path

from repro.core.progress import create_progress_bar
from repro.scoring.fid import fingerprint_set
from repro.storage.files import remove_path, write_record
from repro.storage.shards import ShardStore
from repro.workflow.planning.external_samples import open_external_samples
from repro.workflow.planning.inputs import check_unchanged
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.extractor import count_features, load_extractor
from repro.workflow.stages.scorer import Scorer
from repro.workflow.stages.stage import Cost, Stage


def score_external_samples(plan: Plan, job: Job) -> None:
    """The record does not name its cell, so a new label or a moved file is not scored again."""
    path, store, n = Path(job.sample_source), _get_feature_store(plan, job), len(job.rows)
    store.discard_corrupt(n)
    if store.find_missing(n):
        load_extractor(plan)
        images, planned_key = open_external_samples(path), plan.external_samples[str(path)].key
        check_unchanged(path, planned_key, fingerprint_set(images, path))
        try:
            with create_progress_bar(job.description, n, initial=store.count_stored(n)) as bar:
                plan.extractor.extract(images.read, n, store, bar)
        finally:
            if (current_key := fingerprint_set(images, path)) != planned_key:
                remove_path(store.directory)
        check_unchanged(path, planned_key, current_key)
    scorer = Scorer(plan, job.dataset_name)
    record = {"score": scorer.score_features(store, n, {}), "reference": scorer.reference_columns}
    write_record(plan.work / job.output, record)


def _get_feature_store(plan: Plan, job: Job) -> ShardStore:
    directory = plan.work / "cells" / f"external-{plan.get_external_key(job.sample_source)}"
    return ShardStore(directory / plan.extractor_name, "features")


def _discard_features(plan: Plan, job: Job) -> None:
    for _, path in _get_feature_store(plan, job).list_shards(job.rows):
        path.unlink()


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    image_count = len(job.rows) - _get_feature_store(plan, job).count_stored(job.rows)
    work_bytes = 4 * image_count * count_features(plan, job.dataset_name)
    return Cost(extracted_images=image_count, work_bytes=work_bytes)


STAGE = Stage(
    score_external_samples,
    estimate_cost=_estimate_cost,
    discard_results=_discard_features,
    uses_gpu=True,
)
