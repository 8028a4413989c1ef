"""Identifies whether a reference is the training set that the paper scored against."""

import numpy as np

from repro.core.datasets import BUILT_IN_SIZES
from repro.core.types import INCEPTION_FEATURES, Reference
from repro.scoring.statistics import Statistics

# The mean of the first 16 Inception features over CIFAR-10's training set. It recognises that set
# in any order and any file format. Leaving out 1,000 of the images moves a mean by about 2e-4.
_CIFAR10_MEANS = [
    *(0.10106, 0.24369, 0.29903, 0.14598, 0.44858, 0.16113, 0.37439, 0.19845),
    *(0.28030, 0.15606, 0.29872, 0.54998, 0.71813, 0.25662, 0.17023, 0.38530),
]
_MEAN_TOLERANCE = 1e-4

# The correlations between those 16 features, in thousandths, as the rows of the upper triangle.
# Their sampling noise identifies the images: the test set differs by 0.011 RMS, and the training
# set under pytorch-fid's resize by about 0.004. docs/inputs.md describes the measurement.
_CIFAR10_CORRELATIONS = [
    *(75, -28, 70, 235, 161, 26, -70, 101, 117, -71, -9, -47, 198, 27, 64),
    *(14, 106, 213, 3, 95, 30, 202, 112, -21, -36, -37, 232, -10, 89, 171),
    *(12, -123, 155, 25, 67, 29, 124, -83, 194, 108, 20, -117, 104, -88, 81),
    *(41, 138, 53, 169, -32, 102, 63, 33, 5, 282, 1, -36, 210, -31, -102),
    *(-173, 229, 558, 48, 200, -24, 23, 47, -14, -79, -40, 141, 309, 94, 489),
    *(125, 109, 86, 54, 25, 146, 33, 15, 24, 160, 35, 318, 72, 29, 28),
    *(-114, 67, 14, 187, -78, 13, 182, -20, 115, -64, 198, -73, 10, 91, -84),
    *(-110, 103, -199, -230, -28, 23, -157, -25, -79, 195, -18, 71, 120, 190, 100),
]
_CORRELATION_TOLERANCE = 0.007
# The largest change of the 16 means. pytorch-fid's resize gives about 0.011, and a large subset
# of the training set under torch-fidelity's resize stays below the lower bound.
_MIN_RESIZE_SHIFT, _MAX_RESIZE_SHIFT = 0.003, 0.03

_UNKNOWN_ORIGIN = "unknown"
ORIGIN_DESCRIPTIONS = {
    Reference.TRAINING_SET: "CIFAR-10's training set under the paper's resize, torch-fidelity's.",
    Reference.OTHER_RESIZE: (
        "CIFAR-10's training set under another resize, such as pytorch-fid's. The paper and "
        "ddim-repro resize as torch-fidelity does, so this FID is not comparable with the paper's."
    ),
    _UNKNOWN_ORIGIN: (
        "cannot tell how these statistics were made. The FID is valid only if both sides used the "
        "same Inception weights and resize; ddim-repro uses torch-fidelity's."
    ),
}


def identify_reference(dataset_name: str, statistics: Statistics, official: str = "") -> Reference:
    """Classify a reference. `official` is `Images.official` if it was computed from images."""
    if official == dataset_name:
        return Reference.TRAINING_SET
    if len(statistics.mu) != INCEPTION_FEATURES:
        return Reference.OTHER
    if np.abs(statistics.mu[:16] - _CIFAR10_MEANS).max() < _MEAN_TOLERANCE:
        return Reference.TRAINING_SET if dataset_name == "cifar10" else Reference.OTHER
    if _is_resized_cifar10(statistics):
        return Reference.OTHER_RESIZE if dataset_name == "cifar10" else Reference.OTHER
    # CelebA's feature means are unknown, so only a wrong image count excludes a file.
    if dataset_name == "celeba" and statistics.n in (None, BUILT_IN_SIZES["celeba"][0]):
        return Reference.UNVERIFIED
    return Reference.OTHER


def describe_origin(statistics: Statistics) -> str:
    """Return the key of ORIGIN_DESCRIPTIONS that applies to `statistics`."""
    origin = identify_reference("cifar10", statistics)
    return origin if origin in ORIGIN_DESCRIPTIONS else _UNKNOWN_ORIGIN


def _is_resized_cifar10(statistics: Statistics) -> bool:
    covariance = statistics.sigma[:16, :16]
    if statistics.n not in (None, BUILT_IN_SIZES["cifar10"][0]) or covariance.diagonal().min() <= 0:
        return False
    deviations = np.sqrt(covariance.diagonal())
    correlations = (covariance / np.outer(deviations, deviations))[np.triu_indices(16, 1)]
    rms_error = np.sqrt(np.mean((correlations - np.divide(_CIFAR10_CORRELATIONS, 1000)) ** 2))
    shift = np.abs(statistics.mu[:16] - _CIFAR10_MEANS).max()
    return bool(
        rms_error < _CORRELATION_TOLERANCE and _MIN_RESIZE_SHIFT < shift < _MAX_RESIZE_SHIFT
    )
