"""The distance of a set of samples, with its standard error and its estimate at 50,000 samples."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from repro.core.types import PAPER_SAMPLES, Record
from repro.scoring.estimate import MIN_SAMPLES, DuplicateSamplesError, extrapolate_fid
from repro.scoring.statistics import FrechetDecomposition, Statistics

_INFLUENCE_BLOCKS = 32  # for the paired comparison of two cells


def measure_distance(
    read_features: Callable[[range], np.ndarray], n: int, reference: Statistics, metric: str
) -> Record:
    """Return `n`, `fid`, `standard_error`, `influences`, and the columns of any estimate."""
    decomposition = FrechetDecomposition(read_features, n, reference)
    influences = decomposition.compute_influences()
    blocks = np.array_split(influences, min(n, _INFLUENCE_BLOCKS))
    score = {
        "n": n,
        "fid": decomposition.distance,
        "standard_error": influences.std(ddof=1) / math.sqrt(n),
        "influences": [block.mean() for block in blocks],
    }
    if metric == "inception" and MIN_SAMPLES <= n < PAPER_SAMPLES:
        with suppress(DuplicateSamplesError):  # the score then has no estimate
            score |= extrapolate_fid(decomposition, PAPER_SAMPLES).columns()
    return score
