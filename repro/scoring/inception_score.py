"""Inception Score (Salimans et al., 2016), by torch-fidelity and with its defaults."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from repro.core.errors import InputError
from repro.core.types import INCEPTION_FEATURES, Record
from repro.data.images import split_range

_SPLIT_COUNT, _SHUFFLE_SEED = 10, 2020
COLUMNS = ("inception_score", "inception_score_spread")
MIN_SAMPLES = 2 * _SPLIT_COUNT  # a split of one image always scores 1

_CLASS_COUNT = 1008
_ROWS_PER_BATCH = 2048


def load_classifier(weights: Path) -> np.ndarray:
    """Return the 1008×2048 weight of the last layer in `weights`, without building the network."""
    import torch

    from repro.storage.tensors import load_tensors

    state, shape = load_tensors(weights), (_CLASS_COUNT, INCEPTION_FEATURES)
    weight = state.get("fc.weight") if isinstance(state, dict) else None
    if not isinstance(weight, torch.Tensor) or weight.shape != shape:
        cause = f"it has no fc.weight of shape {shape}"
    elif not weight.isfinite().all():
        cause = "fc.weight is not finite"
    elif (weight == weight[0]).all():  # files that are made for FID alone fill it with zeros
        cause = "fc.weight is the same for every class"
    else:
        return weight.detach().float().numpy()
    raise InputError(
        f"the Inception Score needs a classifier, and {weights} has none: {cause}; "
        "use torch-fidelity's weights, which are the default"
    )


def compute_inception_score(
    read_features: Callable[[range], np.ndarray], n: int, classifier: np.ndarray
) -> Record:
    """Return the mean and standard deviation over 10 shuffled splits of `n` pool features.

    The logits omit the classifier's bias, as torch-fidelity's `logits_unbiased` do.
    """
    import torch
    from torch_fidelity.metric_isc import KEY_METRIC_ISC_MEAN, isc_features_to_metric

    if n < MIN_SAMPLES:
        raise InputError(f"the Inception Score needs at least {MIN_SAMPLES} samples, not {n}")
    batches = split_range(0, n, _ROWS_PER_BATCH)
    logits = np.concatenate([read_features(rows) @ classifier.T for rows in batches])
    # One split per call: torch-fidelity makes several float64 copies of all rows that it is given.
    order = np.random.RandomState(_SHUFFLE_SEED).permutation(n)
    splits = np.split(order, np.arange(1, _SPLIT_COUNT) * n // _SPLIT_COUNT)
    scores = [
        isc_features_to_metric(torch.from_numpy(logits[indices]), splits=1)[KEY_METRIC_ISC_MEAN]
        for indices in splits
    ]
    return dict(zip(COLUMNS, (float(np.mean(scores)), float(np.std(scores))), strict=True))
