"""The difference between the FIDs of two cells, with its standard error and confidence interval."""

import math
from dataclasses import dataclass

import numpy as np

from repro.verification.verdict import Range, Row

_CONFIDENCE = 0.9
_MIN_INFLUENCE_BLOCKS = 16  # fewer blocks give an unreliable standard deviation
_ROUNDING_ERROR = 1e-6  # relative; equal samples have no standard error that would absorb it


@dataclass(frozen=True)
class Difference:
    value: float
    standard_error: float | None = None  # None if a cell lacks one
    degrees_of_freedom: float = math.inf
    is_paired: bool = False

    @property
    def interval(self) -> Range | None:
        """The 90% confidence interval, from Student's t distribution."""
        if self.standard_error is None:
            return None
        from scipy.special import stdtrit

        quantile = float(stdtrit(self.degrees_of_freedom, (1 + _CONFIDENCE) / 2))
        margin = quantile * self.standard_error
        return self.value - margin, self.value + margin

    def __str__(self) -> str:
        if not (interval := self.interval):
            return f"{self.value:+.3g}"
        return f"{self.value:+.3g}, 90% interval {interval[0]:+.3g} to {interval[1]:+.3g}"


def compute_difference(a: Row, b: Row) -> Difference:
    """Return `b.fid - a.fid`. Both cells must have a FID, and the same sample count.

    The errors of cells that share their noise are correlated, so the standard error then comes
    from the differences between their blocks of `influences`.
    """
    assert a.fid is not None and b.fid is not None
    value = 0.0 if math.isclose(a.fid, b.fid, rel_tol=_ROUNDING_ERROR) else b.fid - a.fid
    if a.influences and b.influences and not find_pairing_obstacle(a, b):
        blocks = np.subtract(b.influences, a.influences)
        standard_error = float(blocks.std(ddof=1)) / math.sqrt(len(blocks))
        return Difference(value, standard_error, len(blocks) - 1, is_paired=True)
    if not (has_standard_error(a) and has_standard_error(b)):
        return Difference(value)
    standard_error = math.hypot(a.standard_error or 0, b.standard_error or 0)
    return Difference(value, standard_error, max(1, a.n - 1))


def compute_full_sample_difference(a: Row, b: Row) -> Difference | None:
    """Return `b - a` at 50,000 samples, or None if a cell has no measurement or estimate there."""
    values, standard_errors = [], []
    for row in (a, b):
        if not (fid_range := row.get_full_sample_range()):
            return None
        values.append(fid_range[0])
        standard_errors.append((row.full_sample_estimate or row).standard_error or 0)
    has_interval = all(row.full_sample_estimate or has_standard_error(row) for row in (a, b))
    return Difference(values[1] - values[0], math.hypot(*standard_errors) if has_interval else None)


def find_pairing_obstacle(a: Row, b: Row) -> str | None:
    """Return why two cells of equal sample count cannot be paired, or None if they can."""
    if source := a.sample_source or b.sample_source:
        return f"{source} was not sampled here"
    # A paired interval can be narrower than the effect of the reference, which it does not cover.
    if have_different_reference_hashes(a, b):
        return "the references have different hashes"
    if a.seed != b.seed:
        if a.seed is None or b.seed is None:
            return "one seed is not recorded"
        return f"the seeds differ ({a.seed} and {b.seed})"
    if (a.seeds or 1) != (b.seeds or 1):
        return f"the numbers of seeds differ ({a.seeds or 1} and {b.seeds or 1})"
    influences_a, influences_b = a.influences or (), b.influences or ()
    has_blocks = len(influences_a) == len(influences_b) >= _MIN_INFLUENCE_BLOCKS
    if not (has_blocks and np.isfinite([influences_a, influences_b]).all()):
        return f"the cells lack {_MIN_INFLUENCE_BLOCKS} or more matching blocks of influences"
    return None


def have_different_reference_hashes(a: Row, b: Row) -> bool:
    return len({a.reference_sha256, b.reference_sha256} - {None}) > 1


def has_standard_error(row: Row) -> bool:
    return row.standard_error is not None and math.isfinite(row.standard_error)
