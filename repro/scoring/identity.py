"""Recognises the 2015 Inception network by its features, whichever file contains its weights."""

from pathlib import Path

import numpy as np

from repro.core.types import INCEPTION_2015

PROBE_FEATURES = Path(__file__).with_name("probe_features.npy")
# The relative error of an image's features. float32 rounding gives 1e-6, and weights that were
# saved in float16 give 1e-3.
_MAX_ERROR = 1e-4


def create_probe_images() -> np.ndarray:
    """Return four fixed uint8 images, from smooth gradients to fine texture."""
    y, x, channel = np.indices((32, 32, 3))
    patterns = [
        3 * x + 4 * y + 15 * channel,
        255 * ((x // 4 + y // (5 + channel)) % 2),
        (x - 12) ** 2 + (1 + channel) * (y - 18) ** 2,
        (x * x * 31 + y * 57 + channel * 101) * (x + 3 * y + 7),
    ]
    return (np.stack(patterns) % 256).astype(np.uint8)


def identify_network(probe_features: np.ndarray) -> str:
    """Name the network that gave `probe_features` for `create_probe_images()`."""
    expected = np.load(PROBE_FEATURES)
    errors = np.linalg.norm(probe_features - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return INCEPTION_2015 if (errors < _MAX_ERROR).all() else "other"
