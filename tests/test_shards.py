import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from repro.data.images import split_range
from repro.storage import shards

requests = st.tuples(st.integers(1, 30), st.integers(1, 7), st.booleans())


@given(st.lists(requests, min_size=1, max_size=4), st.integers(8, 100))
def test_extend_computes_each_missing_row_once(extend_requests, shard_bytes):
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(shards, "SHARD_BYTES", shard_bytes),
    ):
        store, stored_rows, computed_rows = shards.ShardStore(Path(directory), "rows"), set(), []

        def compute_batches(rows, batch_size):
            computed_rows.extend(rows)
            return map(np.array, split_range(rows.start, rows.stop, batch_size))

        for n, batch_size, deletes_shard in extend_requests:
            computed_rows.clear()
            store.extend(n, partial(compute_batches, batch_size=batch_size), dict)
            assert computed_rows == sorted(set(range(n)) - stored_rows)
            assert store.create_reader(n)(range(n // 2, n)).tolist() == list(range(n // 2, n))
            stored_rows.update(computed_rows)
            if deletes_shard:
                rows, path = store.list_shards(n)[len(store.list_shards(n)) // 2]
                path.unlink()
                stored_rows.difference_update(rows)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6), st.integers(1, 7))
def test_row_ranges_can_be_stored_in_any_order(row_bounds, batch_size):
    with tempfile.TemporaryDirectory() as directory:
        store, computed_rows = shards.ShardStore(Path(directory), "rows"), []

        def compute_batches(rows):
            computed_rows.extend(rows)
            return map(np.array, split_range(rows.start, rows.stop, batch_size))

        for rows in [*(range(*sorted(pair)) for pair in row_bounds), range(30)]:
            store.extend(rows, compute_batches, dict)
            assert store.count_stored(30) == len(computed_rows) == len(set(computed_rows))
            assert not rows or store.create_reader(rows)(rows).tolist() == list(rows)
