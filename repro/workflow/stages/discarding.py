"""Deletes a forced job's samples, features or scores, with the results derived from them."""

from collections.abc import Callable
from itertools import product

from repro.core.types import Cell
from repro.storage.shards import ShardStore
from repro.workflow.planning import state, stores
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan


def discard_samples(plan: Plan, job: Job) -> None:
    _discard_shards(plan, job, stores.get_sample_store)
    discard_features(plan, job)


def discard_features(plan: Plan, job: Job) -> None:
    _discard_shards(plan, job, stores.get_feature_store)
    discard_scores(plan, job)


def discard_scores(plan: Plan, job: Job) -> None:
    seeds, sample_counts = [job.seed], [plan.config.sampling.n]
    if job.rule == "screen":
        seeds, sample_counts = [*plan.seeds], [*plan.config.sampling.screening_rounds]
    for cell, seed, n in product(job.cells, seeds, sample_counts):
        if path := stores.find_score_path(plan, job.model_name, cell, seed, n):
            path.unlink()


def _discard_shards(
    plan: Plan, job: Job, get_store: Callable[[Plan, str, Cell, int], ShardStore]
) -> None:
    if stores.has_model(plan, job.model_name):
        for cell in state.list_active_cells(plan, job):
            for _, path in get_store(plan, job.model_name, cell, job.seed).list_shards(job.rows):
                path.unlink()
