"""Samples several cells of one model together, so that they share the first network evaluation."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from repro.core.errors import SamplingError
from repro.core.types import Cell
from repro.data.images import split_range
from repro.sampling.generate import FirstEvaluationCache, SampleGenerator
from repro.storage.shards import ShardStore, intersect_ranges

ROUND_BYTES = 256 << 20  # the maximum size of the cached first evaluations


class SamplingRequest(NamedTuple):
    generator: SampleGenerator
    store: ShardStore
    rows: range


def sample_requests(
    requests: Iterable[SamplingRequest], on_failure: Callable[[Cell, SamplingError], None]
) -> None:
    """Fill each request's store. The generators differ only in their cell.

    A SamplingError is passed to `on_failure`, and the other requests continue.
    """
    groups = defaultdict(list)
    for request in requests:
        generator = request.generator
        groups[generator.timesteps[-1] if generator.is_built_in else generator.cell].append(request)
    for group in groups.values():
        model = group[0].generator.model
        batch_bytes = 4 * math.prod(model.image_shape) * model.batch_size
        rows_per_round = max(1, ROUND_BYTES // batch_bytes) * model.batch_size
        start = min(request.rows.start for request in group)
        stop = max(request.rows.stop for request in group)
        for rows in split_range(start, stop, rows_per_round):
            first_evaluations: FirstEvaluationCache | None = {} if len(group) > 1 else None
            for request in group.copy():
                cached_generator = replace(request.generator, first_evaluations=first_evaluations)
                try:
                    request.store.extend(
                        intersect_ranges(rows, request.rows),
                        cached_generator.generate_batches,
                        cached_generator.build_record,
                    )
                except SamplingError as error:
                    on_failure(cached_generator.cell, error)
                    group.remove(request)
