"""Groups cheap cells into one job, and splits the samples of expensive cells among jobs."""

import math
from itertools import pairwise

from repro.core.types import Cell
from repro.workflow.planning.plan import Plan

# Importing torch takes seconds, so a job has up to this many network evaluations.
EVALUATIONS_PER_JOB = 5_000_000
# Ranges start at a multiple of the batch size, so an image has the same rounding in any split.
_DEFAULT_BATCH_SIZE = 512


def group_cells(plan: Plan, model_name: str, sample_count: int) -> list[tuple[Cell, ...]]:
    """Each custom sampler has separate groups, because it may crash its process."""
    groups: list[list[Cell]] = []
    for custom_sampler in (None, *plan.samplers.values()):
        group_nfe = math.inf
        for cell in plan.config.grid.list_cells():
            if custom_sampler is plan.get_custom_sampler(cell):
                nfe = plan.get_nfe(model_name, cell)
                if (group_nfe := group_nfe + nfe) * sample_count > EVALUATIONS_PER_JOB:
                    group_nfe = nfe
                    groups.append([])
                groups[-1].append(cell)
    return list(map(tuple, groups))


def split_samples(plan: Plan, model_name: str, cells: tuple[Cell, ...]) -> list[range]:
    """Return equally many index ranges per worker, each of at least one batch."""
    n, batch_size = plan.config.sampling.n, plan.config.sampling.batch_size or _DEFAULT_BATCH_SIZE
    evaluation_count = n * sum(plan.get_nfe(model_name, cell) for cell in cells)
    job_count = plan.workers * math.ceil(evaluation_count / (plan.workers * EVALUATIONS_PER_JOB))
    batch_count = math.ceil(n / batch_size)
    boundaries = {
        min(n, batch_size * (batch_count * index // job_count)) for index in range(job_count + 1)
    }
    return [range(*pair) for pair in pairwise(sorted(boundaries))]
