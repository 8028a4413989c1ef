"""Computes a cell's score from its features. This is the `scores` component of the revisions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from repro.core.types import Record
from repro.scoring import inception_score, kid, precision_recall
from repro.scoring.distance import measure_distance
from repro.scoring.statistics import Statistics

OPTIONAL_METRIC_COLUMNS = (*kid.COLUMNS, *inception_score.COLUMNS, *precision_recall.COLUMNS)


@dataclass(frozen=True)
class ScoringInputs:
    """An optional metric is computed if its input is not None."""

    metric: str
    reference: Statistics
    kid_features: np.ndarray | None  # of the reference
    classifier: np.ndarray | None
    features_and_radii: tuple[np.ndarray, np.ndarray] | None  # of the reference


def compute_score(
    read_features: Callable[[range], np.ndarray], n: int, inputs: ScoringInputs
) -> Record:
    score = measure_distance(read_features, n, inputs.reference, inputs.metric)
    if inputs.kid_features is not None:
        score |= kid.compute_kid(read_features(range(n)), inputs.kid_features)
    if inputs.classifier is not None:
        score |= inception_score.compute_inception_score(read_features, n, inputs.classifier)
    if inputs.features_and_radii:
        features = read_features(range(n))
        score |= precision_recall.compute_precision_recall(features, *inputs.features_and_radii)
    return score
