"""Estimates the FID of n samples from a smaller sample. docs/estimates.md has the derivation.

A small sample biases FID upward through the trace of its matrix square root. With λ the eigenvalues
of that matrix and df(t) = Σ λ / (λ + t), the trace is (2/π) ∫ √t d df. Random matrix theory gives
the t at which a sample of another size has the same df, and therefore that sample's trace.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from repro.core.errors import InputError, wrap_read_errors
from repro.core.types import PAPER_SAMPLES
from repro.scoring.statistics import FrechetDecomposition, validate_statistics

MIN_SAMPLES = 500
COLUMNS = ("estimate", "estimate_low", "estimate_high")

_Z_SCORE = NormalDist().inv_cdf(0.95)  # of a two-sided 90% confidence interval
# The standard error of the bias correction, as a fraction of it, in and outside the sample's span.
_IN_SPAN_ERROR, _OUT_OF_SPAN_ERROR = 0.01, 0.03
_MAX_DUPLICATE_FRACTION = 0.005
_LOG_STEP = 0.25
_RIDGES = np.exp(np.arange(-32, 16, _LOG_STEP))  # t, in units of the largest eigenvalue


class DuplicateSamplesError(InputError):
    """The samples contain duplicates, whose rate in a larger sample cannot be predicted."""


@dataclass(frozen=True)
class Estimate:
    """An estimated FID and its 90% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def standard_error(self) -> float:
        return max(self.high - self.value, self.value - self.low) / _Z_SCORE

    def columns(self) -> dict[str, float]:
        return dict(zip(COLUMNS, (self.value, self.low, self.high), strict=True))

    def __str__(self) -> str:
        return f"≈{self.value:.2f} ± {self.standard_error * _Z_SCORE:.2f}"


def estimate_fid(
    features: ArrayLike, mu: ArrayLike, sigma: ArrayLike, n: int = PAPER_SAMPLES
) -> Estimate:
    """Predict the FID of n samples against (mu, sigma), from the features of independent ones.

    `features` has one row per sample. The same arguments always give the same estimate.
    """
    reference = validate_statistics(mu, sigma, "the reference")
    with wrap_read_errors("the features", "pass them as one NumPy array"):
        x = np.asarray(features)
    if x.dtype.kind not in "fiu" or x.ndim != 2 or x.shape[1] != len(reference.mu):
        raise InputError(
            f"features must be numbers of shape (samples, {len(reference.mu)}), "
            f"not {x.dtype} of shape {x.shape}"
        )
    require_sample_count(len(x), n)
    if not np.isfinite(x).all():
        raise InputError("some features are not finite")
    if len(x) > n:
        x = x[np.random.default_rng(0).permutation(len(x))[: int(n)]]
    return extrapolate_fid(
        FrechetDecomposition(lambda r: x[r.start : r.stop], len(x), reference), int(n)
    )


def require_sample_count(sample_count: int, n: int) -> None:
    if not (isinstance(n, int | float | np.number) and n >= MIN_SAMPLES and n % 1 == 0):
        raise InputError(f"n must be an integer of at least {MIN_SAMPLES}, not {n!r}")
    if sample_count < MIN_SAMPLES:
        raise InputError(f"an estimate needs at least {MIN_SAMPLES} samples, not {sample_count}")


def extrapolate_fid(decomposition: FrechetDecomposition, n: int) -> Estimate:
    m = decomposition.count
    if (duplicate_count := _count_duplicates(decomposition)) > _MAX_DUPLICATE_FRACTION * m:
        raise DuplicateSamplesError(
            f"{duplicate_count:,} of {m:,} samples are duplicates, as when workers share a seed; "
            "an estimate needs independent samples"
        )
    in_span_gain, out_of_span_gain, root_effects = _compute_trace_gain(decomposition, n)
    mean_bias = decomposition.statistics.sigma.trace() * (1 / m - 1 / n)  # this term is exact
    value = decomposition.spectral_distance - mean_bias - 2 * (in_span_gain + out_of_span_gain)
    effects = decomposition.compute_non_root_effects() - 2 * root_effects
    standard_error = math.hypot(
        effects.std(ddof=1) / math.sqrt(m),
        2 * (_IN_SPAN_ERROR * in_span_gain + _OUT_OF_SPAN_ERROR * out_of_span_gain),
    )
    half_width = _Z_SCORE * standard_error
    value = max(0.0, float(value))
    return Estimate(value, max(0.0, value - half_width), value + half_width)


def _count_duplicates(decomposition: FrechetDecomposition) -> int:
    """Count samples equal up to rounding, which are adjacent when sorted by a random projection."""
    directions = np.random.default_rng(0).normal(size=(len(decomposition.statistics.mu), 8))
    x = np.concatenate([rows @ directions for rows in decomposition.iterate_centered_features()])
    gaps = np.abs(np.diff(x[x[:, 0].argsort()], axis=0)).max(axis=1)
    return int((gaps <= 1e-5 * x.std()).sum())


def _compute_trace_gain(
    decomposition: FrechetDecomposition, n: int
) -> tuple[float, float, np.ndarray]:
    """Return the increase of the root's trace at n samples, in and outside the sample's span.

    The third value is n times what each sample would add to the trace of n other samples.
    """
    m, eigenvalues = decomposition.count, decomposition.eigenvalues[:, None]
    if not eigenvalues.any():  # no direction in common with the reference
        return 0.0, 0.0, np.zeros(m)
    t = eigenvalues.max() * _RIDGES
    shrinkage, complement = eigenvalues / (eigenvalues + t), t / (eigenvalues + t)
    df = shrinkage.sum(axis=0)
    odds = _compute_leverage_odds(decomposition, shrinkage, complement)
    scale = _solve_odds_scale(df, odds, n)
    root_n = np.sqrt(t * (m - 1) / (n - 1) / scale)
    in_span_gain = (
        2 / np.pi * _LOG_STEP * ((root_n - np.sqrt(t)) * (shrinkage * complement).sum(axis=0)).sum()
    )
    varying_indices = np.flatnonzero(decomposition.statistics.sigma.diagonal() > 0)
    out_of_span_gain = _extrapolate_beyond_rank(
        decomposition.reference.sigma[np.ix_(varying_indices, varying_indices)], df[0], root_n[0], n
    )

    log_increments = np.log1p(scale * odds)
    quadrature_weights = np.gradient(np.log(root_n)) * root_n
    quadrature_weights[0] = quadrature_weights[0] / 2 + root_n[0]
    in_span_effects = (n - 1) / np.pi * log_increments @ quadrature_weights
    out_of_span_effects = out_of_span_gain / 2 * log_increments[:, 0] / log_increments[:, 0].mean()
    return in_span_gain, out_of_span_gain, in_span_effects + out_of_span_effects


def _compute_leverage_odds(
    decomposition: FrechetDecomposition, shrinkage: np.ndarray, complement: np.ndarray
) -> np.ndarray:
    """Return h / (1 − h) for each sample's leverage h at each t, which measures tail weight."""
    m, parts = decomposition.count, []
    for fractions in decomposition.iterate_eigenvalue_fractions():
        # 1 − h is summed term by term, because the subtraction cancels at low rank.
        residual = (1 - 1 / m - fractions.sum(axis=1, keepdims=True)).clip(0)
        residual[residual < 1e-7] = 0
        parts.append(fractions @ shrinkage / (fractions @ complement + residual))
    return np.concatenate(parts)


def _solve_odds_scale(df: np.ndarray, odds: np.ndarray, n: int) -> np.ndarray:
    """Solve for the factor on `odds` at which n leverages sum to `df`, by Newton's method."""
    scale = np.zeros(len(df))
    for _ in range(100):
        one_minus_h = 1 / (1 + scale * odds)
        slope = (odds * one_minus_h**2).mean(axis=0)
        step = (df / (n - 1) - (scale * odds * one_minus_h).mean(axis=0)) / slope
        scale += step
        if (step <= 1e-9 * scale).all():
            break
    return scale


def _extrapolate_beyond_rank(sigma: np.ndarray, df: float, root_t: float, n: int) -> float:
    """Return the trace beyond the sample's rank, extrapolating df(t) with the reference's curve."""
    if df > len(sigma) - 1:
        return 0.0
    eigenvalues = (
        _compute_eigenvalues(sigma.tobytes(), sigma.dtype, len(sigma)).clip(0)[:, None] ** 2
    )
    kappa = eigenvalues.max() * np.exp(np.arange(-40, 16, 0.05))
    reference_df = (eigenvalues / (eigenvalues + kappa)).sum(axis=0)
    roots = np.sqrt(kappa * (1 - reference_df / (n - 1)).clip(0))
    is_beyond_rank = reference_df > df
    start_root = np.interp(df, reference_df[::-1], roots[::-1])
    if not (is_beyond_rank.any() and start_root):
        return 0.0
    area = -np.trapezoid([*roots[is_beyond_rank], start_root], [*reference_df[is_beyond_rank], df])
    return float(2 / np.pi * root_t / start_root * area)


@lru_cache(maxsize=1)
def _compute_eigenvalues(matrix: bytes, dtype: np.dtype, size: int) -> np.ndarray:
    """The cache key is the content of the reference's covariance, which all cells share."""
    return np.linalg.eigvalsh(np.frombuffer(matrix, dtype).reshape(size, size))
