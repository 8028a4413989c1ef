"""Statistics and per-image features that other tools saved in `.npz`, `.npy` or `.pt` files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_FEATURES
from repro.data.arrays import RowReader, StoredArray, concatenate_rows, list_arrays, select_array
from repro.data.image_arrays import is_image_array
from repro.scoring.statistics import (
    Statistics,
    compute_statistics,
    convert_statistics,
    has_statistics,
)

_FEATURE_NAMES = ("pool_3", "features", "feats", "activations")


@dataclass(frozen=True)
class FeatureSet(Statistics):
    """The statistics of stored features, which also allow an estimate for a larger count."""

    read: RowReader = field(kw_only=True)
    files: Sequence[Path] = field(kw_only=True)

    @property
    def count(self) -> int:
        return self.n or 0


def open_feature_files(paths: Sequence[Path], key: str | None) -> Statistics | None:
    """Return the statistics in `paths`, or None if the files have images or no features."""
    files = [list_arrays(path) for path in paths]
    if len(files) == 1 and key not in files[0] and has_statistics(files[0]):
        return convert_statistics(files[0], paths[0])
    for arrays in files:
        if any(map(is_image_array, [arrays[key]] if key in arrays else arrays.values())):
            return None

    def is_feature_array(array: StoredArray) -> bool:
        shape = array.shape
        is_matrix = len(shape) == 2 or shape[2:] == (1, 1)
        is_named = array.name in (key, *_FEATURE_NAMES)
        # An unnamed square matrix may be a covariance.
        return is_matrix and array.dtype.kind == "f" and (is_named or shape[0] != shape[1])

    selected = (select_array(arrays, is_feature_array, _FEATURE_NAMES, key) for arrays in files)
    shards = [_flatten_features(array) for array in selected if array]
    if not shards:
        return None
    count, read_rows = concatenate_rows(shards)
    if count < 2:
        raise InputError(f"{shards[0].path} has {count} feature rows; a covariance needs 2")

    def read_features(indices: Sequence[int]) -> np.ndarray:
        if not np.isfinite(features := read_rows(indices)).all():
            raise InputError(f"{shards[0].path} has features that are not finite")
        return features.astype(np.float64)

    statistics = compute_statistics(read_features, count)
    return FeatureSet(**vars(statistics), read=read_features, files=[s.path for s in shards])


def _flatten_features(array: StoredArray) -> StoredArray:
    shape = (array.shape[0], math.prod(array.shape[1:]))
    with wrap_read_errors(array.path):
        if not 0 < shape[1] <= MAX_FEATURES:
            raise ValueError(
                f"it has {shape[1]:,} features per row, expected 1 to {MAX_FEATURES:,}"
            )
    return replace(array, shape=shape, load=lambda: array.load().reshape(shape))
