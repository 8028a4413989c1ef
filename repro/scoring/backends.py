"""The candidate backends of Inception, and the short scoring job that compares them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from repro.acceleration.device import describe_device, get_default_device, measure_seconds
from repro.acceleration.isolation import Worker
from repro.acceleration.selection import (
    EXACT_BACKEND,
    Backend,
    NoBackendError,
    TrialRunner,
    select_backend,
)
from repro.data.images import split_range
from repro.scoring.inception import Inception, compute_stock_features, load_stock_network
from repro.scoring.statistics import compute_frechet_distance, compute_statistics
from repro.storage.files import hash_file

CANDIDATES = (
    (Backend("triton", "float16"), Backend("triton", "float32")),
    (Backend("eager", "float16"), Backend("eager", "tf32"), EXACT_BACKEND),
)
MAX_FID_SHIFT = 0.02
_MIN_TRIAL_IMAGES = 20_000  # fewer images take less time in float32 than the trials do


@dataclass(frozen=True)
class ScoringWorkload:
    """Measures the FID between noisy and clean synthetic images.

    The clean set's features always come from the stock network, as a statistics file's do. The
    noise makes that FID as large as the worst cell's, where rounding error is largest.
    """

    weights: Path
    image_count: int = 1024
    max_error: float = MAX_FID_SHIFT

    def compute_reference(self) -> tuple[np.ndarray, float]:
        images = np.concatenate([self._create_images(noise) for noise in (0, 30)])
        clean, noisy = np.split(
            compute_stock_features(self.weights, images, get_default_device()), 2
        )
        return clean, _compute_fid(noisy, clean)

    def measure(self, backend: Backend, reference: tuple[np.ndarray, float]) -> tuple[float, float]:
        network, images = Inception(self.weights, backend), self._create_images(30)
        batches = [images[rows] for rows in split_range(0, len(images), network.batch_size)]
        list(network.features(batches[:1]))  # compiles, and prepares the layers
        features, seconds = measure_seconds(lambda: np.concatenate([*network.features(batches)]))
        (clean, expected_fid), is_finite = reference, np.isfinite(features).all()
        shift = abs(_compute_fid(features, clean) - expected_fid) if is_finite else np.nan
        return shift, len(images) / seconds

    def _create_images(self, noise_level: int) -> np.ndarray:
        generator = np.random.default_rng(noise_level)
        sides = generator.integers(2, 12, self.image_count)
        coarse = (generator.integers(0, 256, (side, side, 3), np.uint8) for side in sides)
        smooth = np.stack([np.asarray(Image.fromarray(x).resize((32, 32))) for x in coarse])
        noisy = smooth + noise_level * generator.standard_normal(smooth.shape)
        return noisy.clip(0, 255).astype(np.uint8)


def _compute_fid(a: np.ndarray, b: np.ndarray) -> float:
    return compute_frechet_distance(*(compute_statistics(x.__getitem__, len(x)) for x in (a, b)))


def choose_inception_backend(weights: Path, precision: str, image_count: int | None) -> Backend:
    """`precision` is "auto" or the precision to use. `image_count` is None if it is unknown."""
    device = get_default_device()
    if device.type != "cuda":
        return EXACT_BACKEND
    fallback = Backend("eager", precision.replace("auto", "float32"))
    if image_count is not None and image_count < _MIN_TRIAL_IMAGES:
        return fallback
    load_stock_network(weights)  # an invalid file is an input error, not a failed trial
    candidates = [[b for b in group if precision in ("auto", b.precision)] for group in CANDIDATES]
    with Worker() as worker:
        cache_key = hash_file(weights), describe_device(device)
        runner = TrialRunner(ScoringWorkload(weights.resolve()), worker, cache_key)
        try:
            return select_backend(runner, candidates)
        except NoBackendError:
            return fallback
