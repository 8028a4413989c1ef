"""Writes the seeded inputs of `commands.py`. `python inputs.py NAME JSON` runs one function."""

import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from repro.core.types import INCEPTION_FEATURES

_DISTINCT_IMAGES = 10_000
_BLOCK_ROWS = 500
_CELEBA_IMAGES = 202_599


def write_model(path, side, channels, groups):
    from repro.benchmarking.seeded import create_seeded_model
    from repro.core.architectures import build_unet_config
    from repro.models.store import save_model

    config = build_unet_config((side, side, 3), channels, groups=groups)
    save_model(create_seeded_model(config), Path(path))
    Path(path, "provenance.json").unlink()


def write_images(path, n):
    """Files after the first 10,000 are hard links, which take no further disk space."""
    generator = np.random.default_rng(0)
    Path(path).mkdir()
    for index in range(n):
        file = Path(path, f"{index}.png")
        if index < _DISTINCT_IMAGES:
            Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(file)
        else:
            file.hardlink_to(file.with_stem(str(index % _DISTINCT_IMAGES)))


def write_celeba(path):
    """Write a zip in CelebA's layout, which repeats 100 smooth random JPEGs."""
    generator, contents = np.random.default_rng(0), []
    for _ in range(100):
        image = Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8))
        image.resize((178, 218), Image.Resampling.BICUBIC).save(content := io.BytesIO(), "JPEG")
        contents.append(content.getvalue())
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(1, _CELEBA_IMAGES + 1):
            archive.writestr(f"img_align_celeba/{number:06}.jpg", contents[number % len(contents)])


def write_features(path, n):
    generator = np.random.default_rng(n)
    features = np.lib.format.open_memmap(path, "w+", np.float32, (n, INCEPTION_FEATURES))
    for start in range(0, n, _BLOCK_ROWS):
        generator.random(dtype=np.float32, out=features[start : start + _BLOCK_ROWS])
    features.flush()


def write_statistics(path):
    features = np.random.default_rng(0).random((2 * INCEPTION_FEATURES, INCEPTION_FEATURES))
    np.savez(path, mu=features.mean(axis=0), sigma=np.cov(features.T))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
