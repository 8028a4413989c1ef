"""The mean and covariance of features, and the Fréchet distance between two such pairs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_FEATURES
from repro.core.types import INCEPTION_FEATURES, PAPER_SAMPLES
from repro.data.arrays import StoredArray, list_arrays
from repro.data.images import split_range
from repro.storage.files import write_atomically

_ROWS_PER_BATCH = 2048
_MAX_CACHED_FRACTIONS = 2**25  # 256 MB: 16,384 samples of Inception features


@dataclass(frozen=True)
class Statistics:
    mu: np.ndarray
    sigma: np.ndarray
    n: int | None = None  # the sample count, which files from other tools omit


def compute_statistics(read: Callable[[range], np.ndarray], n: int) -> Statistics:
    """Return the statistics of the first `n` rows, accumulated in float64 in constant memory."""
    origin = read(range(1))[0].astype(np.float64)  # shifting by a sample avoids cancellation
    total, products = np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
    for rows in split_range(0, n, _ROWS_PER_BATCH):
        features = read(rows) - origin
        total += features.sum(axis=0)
        products += features.T @ features
    if not np.isfinite(products).all():
        raise InputError("some features are not finite; check the Inception weights")
    return Statistics(origin + total / n, (products - np.outer(total, total) / n) / (n - 1), n)


def compute_frechet_distance(a: Statistics, b: Statistics) -> float:
    """Return the distance from the samples `a` to the reference `b`.

    For 50,000 or more samples of Inception features, this is torch-fidelity's value.
    """
    _check_feature_counts(a, b)
    if _is_full_size_fid(a):
        return _compute_torch_fidelity_fid(a, b)
    smaller, larger = sorted((a, b), key=lambda statistics: statistics.n or math.inf)
    product, _, _ = _symmetrize_product(smaller.sigma, larger.sigma)
    return _compute_spectral_distance(a, b, np.linalg.eigvalsh(product))


def _check_feature_counts(a: Statistics, b: Statistics) -> None:
    if a.mu.shape != b.mu.shape:
        raise InputError(f"cannot compare statistics of {len(a.mu)} and {len(b.mu)} features")


def _is_full_size_fid(samples: Statistics) -> bool:
    return len(samples.mu) == INCEPTION_FEATURES and (samples.n or 0) >= PAPER_SAMPLES


def _compute_torch_fidelity_fid(a: Statistics, b: Statistics) -> float:
    from torch_fidelity import metric_fid  # imports torch

    metrics = metric_fid.fid_statistics_to_metric(vars(a), vars(b), verbose=False)
    return max(0.0, float(metrics[metric_fid.KEY_METRIC_FID]))


def _symmetrize_product(
    sigma_a: np.ndarray, sigma_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Lᵀ Σ_b L, the factor L of Σ_a = L Lᵀ, and the rows of L that form a triangle.

    Lᵀ Σ_b L has the nonzero eigenvalues of Σ_a Σ_b. It is symmetric, and its size is the rank of
    Σ_a, so its eigenvalues take much less time than torch-fidelity's general solver.
    """
    from scipy.linalg.lapack import dpstrf  # Cholesky factorization with pivoting

    triangle, pivots, rank, _ = dpstrf(sigma_a, lower=True)
    factor = np.tril(triangle)[np.argsort(pivots), :rank]
    return factor.T @ sigma_b @ factor, factor, pivots[:rank] - 1


def _compute_spectral_distance(a: Statistics, b: Statistics, eigenvalues: np.ndarray) -> float:
    """Return the Fréchet distance, given the `eigenvalues` of Σ_a Σ_b."""
    root_trace = np.sqrt(eigenvalues.clip(0)).sum()
    distance = np.square(a.mu - b.mu).sum() + a.sigma.trace() + b.sigma.trace() - 2 * root_trace
    return max(0.0, float(distance))  # rounding can make it negative for equal sets


class FrechetDecomposition:
    """The Fréchet distance from features to a reference, and each sample's contribution to it."""

    def __init__(
        self,
        read: Callable[[range], np.ndarray],
        n: int,
        reference: Statistics,
        statistics: Statistics | None = None,  # of the `n` rows, if the caller has them
    ) -> None:
        from scipy.linalg import solve_triangular

        self.count, self.reference = n, reference
        self.statistics = statistics or compute_statistics(read, n)
        _check_feature_counts(self.statistics, reference)
        product, factor, pivots = _symmetrize_product(self.statistics.sigma, reference.sigma)
        eigenvalues, eigenvectors = np.linalg.eigh(product)
        self.eigenvalues = eigenvalues.clip(0)  # of the product of the two covariances
        self.spectral_distance = _compute_spectral_distance(self.statistics, reference, eigenvalues)
        self._read, self._pivots = read, pivots
        self._cached_fractions: list[np.ndarray] = []
        self._whitening = solve_triangular(factor[pivots], eigenvectors, trans="T", lower=True)

    @cached_property
    def distance(self) -> float:
        """The distance to report: torch-fidelity's for 50,000 or more Inception samples."""
        if _is_full_size_fid(self.statistics):
            return _compute_torch_fidelity_fid(self.statistics, self.reference)
        return self.spectral_distance

    def iterate_centered_features(self) -> Iterator[np.ndarray]:
        for rows in split_range(0, self.count, _ROWS_PER_BATCH):
            yield self._read(rows) - self.statistics.mu

    def iterate_eigenvalue_fractions(self) -> Iterator[np.ndarray]:
        """Yield, in batches of samples, the fraction that each contributes to each eigenvalue."""
        batches = (
            np.square(x[:, self._pivots] @ self._whitening) / (self.count - 1)
            for x in self.iterate_centered_features()
        )
        if not self._cached_fractions and self.count * len(self._pivots) <= _MAX_CACHED_FRACTIONS:
            self._cached_fractions = list(batches)  # the influences and the estimate both use them
        return iter(self._cached_fractions or batches)

    def compute_non_root_effects(self) -> np.ndarray:
        """Return each sample's first-order effect on the terms outside the matrix square root."""
        mean_difference = self.statistics.mu - self.reference.mu
        bessel_factor = self.count / (self.count - 1)
        batches = self.iterate_centered_features()
        return np.concatenate(
            [((2 * mean_difference + bessel_factor * x) * x).sum(axis=1) for x in batches]
        )

    def compute_influences(self) -> np.ndarray:
        """Return each sample's first-order effect on the distance.

        The standard error of their mean is the standard error of the distance across seeds.
        """
        roots = np.sqrt(self.eigenvalues) * self.count
        root_effects = [fractions @ roots for fractions in self.iterate_eigenvalue_fractions()]
        effects = self.compute_non_root_effects() - np.concatenate(root_effects)
        return effects - effects.mean()


def has_statistics(arrays: dict[str, StoredArray]) -> bool:
    return "mu" in arrays or "sigma" in arrays or {"mean", "cov"} <= arrays.keys()


def read_statistics(path: Path) -> Statistics:
    return convert_statistics(list_arrays(path), path)


def convert_statistics(arrays: dict[str, StoredArray], path: Path) -> Statistics:
    """Return the statistics among the `arrays` of the file `path`."""

    def load(name: str, max_size: int) -> np.ndarray:
        if name not in arrays:
            raise InputError(f"{path} lacks {name}; a statistics file contains mu and sigma")
        if math.prod(arrays[name].shape) > max_size or arrays[name].dtype.kind not in "biuf":
            raise ValueError(f"{arrays[name]} is not an array of up to {max_size:,} numbers")
        arrays[name].verify()
        return np.array(arrays[name].load())

    mu_name, sigma_name = (
        ("mean", "cov") if "cov" in arrays and "mu" not in arrays else ("mu", "sigma")
    )
    with wrap_read_errors(path):
        mu, sigma = load(mu_name, MAX_FEATURES), load(sigma_name, MAX_FEATURES**2)
        n = int(load("n", 1).item()) if "n" in arrays else None
    return replace(validate_statistics(mu, sigma, path), n=n)


def validate_statistics(mean: ArrayLike, covariance: ArrayLike, name: object) -> Statistics:
    with wrap_read_errors(name):
        mu, sigma = np.asarray(mean, np.float64), np.asarray(covariance, np.float64)
    if mu.ndim != 1 or not mu.size or sigma.shape != (len(mu), len(mu)):
        raise InputError(f"{name}: mu {mu.shape} and sigma {sigma.shape} must be D and D×D")
    if not (np.isfinite(mu).all() and np.isfinite(sigma).all()):
        raise InputError(f"{name} contains values that are not finite")
    if (np.diag(sigma) < -1e-9).any() or not np.allclose(sigma, sigma.T, atol=1e-5):
        raise InputError(f"{name}: sigma is not a covariance matrix")
    return Statistics(mu, sigma)


def write_statistics(path: Path, statistics: Statistics) -> None:
    values = {field.name: getattr(statistics, field.name) for field in fields(Statistics)}
    arrays = {name: value for name, value in values.items() if value is not None}
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        np.savez(file, **arrays)
