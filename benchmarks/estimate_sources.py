"""Inception features of CIFAR-10, clean and distorted, for `estimates.py`. Resumable.

python benchmarks/estimate_sources.py cifar-10-batches-bin DIRECTORY [--inception-weights FILE]
"""

import argparse
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from repro.acceleration.memory import retain_freed_memory
from repro.core.progress import create_progress_bar
from repro.data.images import wrap_pixels
from repro.scoring.features import FeatureExtractor
from repro.storage.shards import ShardStore


def apply_blur(images: np.ndarray) -> np.ndarray:
    return gaussian_filter(images.astype(np.float32), (0, 0.8, 0.8, 0)).round().astype(np.uint8)


def add_noise(images: np.ndarray) -> np.ndarray:
    noisy = images + np.random.default_rng(0).normal(0, 25, images.shape)
    return noisy.clip(0, 255).round().astype(np.uint8)


def compress_jpeg(images: np.ndarray) -> np.ndarray:
    def compress_image(image: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=75)
        return np.asarray(Image.open(file))

    return np.stack([compress_image(image) for image in images])


# name: (glob pattern of the batch files, distortion of their images)
IMAGE_SETS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "test": ("test_batch.bin", np.asarray),
    "noise": ("test_batch.bin", add_noise),
    "jpeg": ("test_batch.bin", compress_jpeg),
    "blur": ("test_batch.bin", apply_blur),
    "train": ("data_batch_?.bin", np.asarray),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--inception-weights", type=Path)
    args = parser.parse_args()
    retain_freed_memory()
    extractor = FeatureExtractor("inception", args.inception_weights)
    for name, (pattern, distort) in IMAGE_SETS.items():
        files = sorted(args.batches.glob(pattern))
        rows = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)
        images = wrap_pixels(
            distort(rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy())
        )
        features = ShardStore(args.directory / name, "features")
        with create_progress_bar(
            name, images.count, initial=features.count_stored(images.count)
        ) as bar:
            extractor.extract(images.read, images.count, features, bar)
        np.save(args.directory / f"{name}-labels.npy", rows[:, 0])


if __name__ == "__main__":
    main()
