"""Stores rows of samples or features in shards, so that jobs can resume and run in parallel.

As a `rows` argument, an integer n means `range(n)`.
"""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from repro.core.errors import ReproError
from repro.core.types import Record
from repro.storage.archives import is_corrupt
from repro.storage.files import read_optional_record
from repro.storage.npz import read_array, read_npz_record, write_array

# Pending rows are written as a shard when they reach either limit.
SHARD_SECONDS = 60
SHARD_BYTES = 32 << 20

Rows = range | int


@dataclass(frozen=True)
class ShardStore:
    directory: Path
    array: str  # the name of the array in each shard

    def list_shards(self, rows: Rows) -> list[tuple[range, Path]]:
        """Return (row range, path) for each shard that overlaps `rows`, in row order."""
        matches = (re.fullmatch(r"(\d+)-(\d+)\.npz", p.name) for p in self.directory.glob("*.npz"))
        shards = [(range(int(m[1]), int(m[2])), self.directory / m[0]) for m in matches if m]
        overlapping = [
            shard for shard in shards if intersect_ranges(shard[0], _convert_to_range(rows))
        ]
        return sorted(overlapping, key=lambda shard: shard[0].start)

    def find_missing(self, rows: Rows) -> list[range]:
        rows, gaps = _convert_to_range(rows), []
        next_row = rows.start
        for shard_rows, _ in self.list_shards(rows):
            gaps.append(range(next_row, shard_rows.start))
            next_row = max(next_row, shard_rows.stop)
        return list(filter(None, [*gaps, range(next_row, rows.stop)]))

    def count_stored(self, rows: Rows) -> int:
        return len(_convert_to_range(rows)) - sum(map(len, self.find_missing(rows)))

    def discard_corrupt(self, rows: Rows) -> None:
        """Delete the corrupt shards that overlap `rows`, so that their rows are recomputed."""
        for _, path in self.list_shards(rows):
            if not is_valid_shard(path):
                print(f"{path} is corrupt and will be recomputed", file=sys.stderr)
                path.unlink(missing_ok=True)

    def extend(
        self,
        rows: Rows,
        compute_batches: Callable[[range], Iterable[np.ndarray]],
        get_record: Callable[[], Record],
    ) -> None:
        """Store the missing `rows`, which `compute_batches` yields for each missing range."""
        for gap in self.find_missing(rows):
            start_time, start, stop, batches = time.monotonic(), gap.start, gap.start, []
            for batch in compute_batches(gap):
                batches.append(batch)
                stop, seconds = stop + len(batch), time.monotonic() - start_time
                is_full = seconds >= SHARD_SECONDS or len(batches) * batch.nbytes >= SHARD_BYTES
                if is_full or stop == gap.stop:
                    path = self.directory / f"{start:07}-{stop:07}.npz"
                    record = get_record() | {"seconds": seconds}
                    write_array(path, self.array, stop - start, batches, record)
                    start_time, start, batches = start_time + seconds, stop, []

    def create_reader(self, rows: Rows) -> Callable[[range], np.ndarray]:
        """Return a function that reads a subrange of `rows`. It caches the last shard read."""
        files = self.list_shards(rows)
        if self.find_missing(rows):
            raise ReproError(f"shards are missing from {self.directory}; rerun to recompute them")
        cache: dict[Path, np.ndarray] = {}

        def read_parts(requested_rows: range) -> Iterator[np.ndarray]:
            for shard_rows, path in files:
                if part := intersect_ranges(shard_rows, requested_rows):
                    if path not in cache:
                        cache.clear()
                        cache[path] = read_array(path, self.array, sys.maxsize)
                    if (row_count := len(cache[path])) != len(shard_rows):
                        raise ReproError(
                            f"shard {path} has {row_count} rows, expected {len(shard_rows)}; "
                            "delete it and rerun"
                        )
                    yield cache[path][part.start - shard_rows.start : part.stop - shard_rows.start]
                    requested_rows = range(part.stop, requested_rows.stop)

        return lambda requested_rows: np.concatenate(list(read_parts(requested_rows)))

    def summarize(self, n: int) -> Record:
        """Return the total seconds, devices, backends and mean NFE of the first `n` rows."""
        all_records = ((rows, _read_shard_record(path)) for rows, path in self.list_shards(n))
        records = [(rows, record) for rows, record in all_records if record]
        seconds = sum(r["seconds"] * min(1, (n - rows.start) / len(rows)) for rows, r in records)
        timed_row_count = sum(len(intersect_ranges(rows, range(n))) for rows, _ in records)
        seconds *= n / max(1, timed_row_count)  # extrapolates to rows without a record
        devices = {f"{r['device']}, torch {r['torch']}" for _, r in records if "device" in r}
        summary = {"seconds": round(seconds, 3), "device": "; ".join(sorted(devices))}
        if backends := {r["backend"] for _, r in records if "backend" in r}:
            summary["backend"] = "; ".join(sorted(backends))
        if nfe_values := [r["evaluations"] for _, r in records if "evaluations" in r]:
            summary["evaluations"] = round(sum(nfe_values) / len(nfe_values), 2)
        return summary


def intersect_ranges(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def is_valid_shard(shard: Path) -> bool:
    return not is_corrupt(shard) and bool(_read_shard_record(shard))


def _read_shard_record(shard: Path) -> Record:
    """Return an empty record if the zip comment is corrupt. No checksum covers the comment."""
    record = read_optional_record(shard, read_npz_record)
    return record if "seconds" in record else {}


def _convert_to_range(rows: Rows) -> range:
    return rows if isinstance(rows, range) else range(rows)
