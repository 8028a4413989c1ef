"""KID (Bińkowski et al., 2018), by torch-fidelity and with its defaults."""

import numpy as np

from repro.core.types import Record

_MAX_SUBSET_SIZE = 1000

COLUMNS = ("kid", "kid_spread")


def compute_kid(features: np.ndarray, reference: np.ndarray) -> Record:
    """Return KID's mean and standard deviation over 100 subsets of up to 1,000 rows."""
    import torch
    from torch_fidelity.metric_kid import kid_features_to_metric

    subset_size = min(_MAX_SUBSET_SIZE, len(features), len(reference))
    tensors = map(torch.from_numpy, (features, reference))
    metrics = kid_features_to_metric(*tensors, kid_subset_size=subset_size, verbose=False)
    mean, standard_deviation = metrics.values()
    return dict(zip(COLUMNS, (mean, standard_deviation), strict=True))
