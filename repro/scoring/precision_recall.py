"""Precision and recall (Kynkäänniemi et al., 2019) on pool features, with k = 3.

The distances are torch-fidelity's. Its own reduction either holds entire distance matrices, or
computes four of them for every cell. Here a cell needs two, and holds one block of rows at a time.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from repro.core.errors import InputError
from repro.core.progress import create_progress_bar
from repro.core.types import Record

if TYPE_CHECKING:
    from torch import Tensor

COLUMNS = ("feature_precision", "feature_recall")
MIN_SAMPLES = 4  # a sample and its k = 3 nearest neighbours

_MAX_BLOCK_ROWS = 2048
_MAX_BLOCK_DISTANCES = 2**26  # 256 MB in float32


def compute_radii(features: np.ndarray) -> np.ndarray:
    """Return the distance from each row of `features` to its third nearest neighbour."""
    if len(features) < MIN_SAMPLES:
        raise InputError(
            f"precision and recall need at least {MIN_SAMPLES} images in each set, "
            f"not {len(features)}"
        )
    radii = np.empty(len(features), np.float32)
    for rows, distances in _iterate_distances(features, features, "nearest neighbours"):
        radii[rows] = distances.topk(MIN_SAMPLES, largest=False).values[:, -1].numpy()
    return radii


def compute_precision_recall(
    features: np.ndarray, reference: np.ndarray, reference_radii: np.ndarray | None = None
) -> Record:
    """Return the fraction of each set that lies within the radius of a row of the other set.

    `reference_radii` is `compute_radii(reference)`, which all cells can share.
    """
    if features.shape[1:] != reference.shape[1:]:
        raise InputError(f"cannot compare features of {features.shape} and {reference.shape}")
    radii = compute_radii(features)
    if reference_radii is None:
        reference_radii = compute_radii(reference)
    is_precise, is_recalled = np.zeros(len(features), bool), np.zeros(len(reference), bool)
    for rows, distances in _iterate_distances(reference, features, "precision and recall"):
        is_precise |= (distances.numpy() <= reference_radii[rows, None]).any(axis=0)
        is_recalled[rows] = (distances.numpy() <= radii).any(axis=1)
    return dict(zip(COLUMNS, (float(is_precise.mean()), float(is_recalled.mean())), strict=True))


def _iterate_distances(
    a: np.ndarray, b: np.ndarray, label: str
) -> Iterator[tuple[slice, "Tensor"]]:
    """Yield blocks of rows of `a`, and their distances to every row of `b` as a CPU tensor."""
    import torch
    from torch_fidelity.metric_prc import calc_cdist_part

    from repro.acceleration.device import get_default_device, set_float32_mode

    device = get_default_device()
    columns = torch.as_tensor(b, dtype=torch.float32, device=device)
    row_count = min(_MAX_BLOCK_ROWS, _MAX_BLOCK_DISTANCES // len(b))
    with create_progress_bar(label, len(a)) as progress_bar:
        for start in range(0, len(a), row_count):
            rows = slice(start, start + row_count)
            block = torch.tensor(a[rows], dtype=torch.float32, device=device)
            with set_float32_mode():
                distances = calc_cdist_part(block, columns, _MAX_BLOCK_ROWS)
            yield rows, distances
            progress_bar.update(len(block))
