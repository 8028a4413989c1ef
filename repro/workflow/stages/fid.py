"""The fid stage: scores a job's cells at one seed."""

from itertools import product

from repro.core.progress import create_progress_bar
from repro.core.types import Record
from repro.storage.files import write_record
from repro.workflow.planning import migrations, state, stores
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.cells import CellPipeline
from repro.workflow.stages.discarding import discard_scores
from repro.workflow.stages.stage import Stage


def score_cells(plan: Plan, job: Job) -> None:
    pipeline, cells = CellPipeline(plan, job.model_name), state.list_active_cells(plan, job)
    with create_progress_bar(job.description, len(cells), "cell", iterable=cells) as bar:
        scores = [pipeline.score_cell(cell, job.seed, plan.config.sampling.n) for cell in bar]
    write_record(plan.work / job.output, {"cells": scores, **pipeline.read_provenance()})


def _is_valid(plan: Plan, job: Job, record: Record) -> bool:
    has_cells = state.collect_cells(record["cells"]).issuperset(state.list_active_cells(plan, job))
    if not (has_cells and manifests.matches_model_and_precision(plan, job, record)):
        return False
    return not (migrations.is_legacy_score_record(record) and _can_rescore(plan, job))


def _can_rescore(plan: Plan, job: Job) -> bool:
    return stores.has_model(plan, job.model_name) and not any(
        get_store(plan, job.model_name, cell, job.seed).find_missing(plan.config.sampling.n)
        for get_store, cell in product(
            (stores.get_sample_store, stores.get_feature_store), job.cells
        )
    )


def _discard_corrupt(plan: Plan, job: Job) -> None:
    """Check the features before the job starts, because it has no GPU to extract them again."""
    if stores.has_model(plan, job.model_name) and not (plan.work / job.output).exists():
        for cell in state.list_unscored_cells(plan, job):
            store = stores.get_feature_store(plan, job.model_name, cell, job.seed)
            store.discard_corrupt(plan.config.sampling.n)


STAGE = Stage(
    score_cells, _is_valid, discard_corrupt=_discard_corrupt, discard_results=discard_scores
)
