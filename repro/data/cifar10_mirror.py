"""Downloads CIFAR-10 from its official host or from the Hugging Face hub, with equal results.

The hub stores the images in another order. Training batches, Table 2's subset and the cache keys
all depend on the order, so the official one is restored and then verified by its SHA-256.
"""

import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_UNCHECKED_ARCHIVE_BYTES, require_size
from repro.data import cifar10
from repro.data.images import Images, wrap_pixels
from repro.storage.downloads import Download

HUB_REPOSITORY = "uoft-cs/cifar10"
# Stores `rank_images(pixels)` of the official "train" and "test" splits, and no pixels.
RANKS_PATH = Path(__file__).with_name("cifar10_ranks.npz")


def fetch_cifar10(split: str = "train") -> Images:
    """Return the "train" or "test" images from the first source that works, cached ones first."""
    readers: dict[Download, Callable[[Path], Images]] = {
        cifar10.DOWNLOAD: lambda path: cifar10.open_cifar10(path, test=split == "test"),
        get_mirror_download(split): lambda path: _read_mirror(path, split),
    }
    errors = []
    for download in sorted(readers, key=lambda download: not download.path.exists()):
        try:
            return readers[download](download.fetch())
        except InputError as error:
            errors.append(str(error))
    raise InputError(f"no source provided CIFAR-10: {'. Also, '.join(errors)}")


def get_mirror_download(split: str) -> Download:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    name = f"{split}-00000-of-00001.parquet"
    url = f"{endpoint}/datasets/{HUB_REPOSITORY}/resolve/main/plain_text/{name}"
    return Download(url, name, signatures=(b"PAR1",), is_immutable=True)


def rank_images(pixels: np.ndarray) -> np.ndarray:
    """Return the rank of each image by the SHA-256 of its pixels."""
    digests = [hashlib.sha256(image.tobytes()).hexdigest() for image in pixels]
    return np.argsort(np.argsort(digests, kind="stable")).astype(np.uint16)


def _read_mirror(path: Path, split: str) -> Images:
    with np.load(RANKS_PATH) as ranks:
        official_ranks = ranks[split]
    with wrap_read_errors(path, "delete it and run the command again"):
        pixels = _decode_parquet(path, len(official_ranks))
        pixels = pixels[np.argsort(rank_images(pixels))[official_ranks]]
        official = cifar10.OFFICIAL.get(hashlib.sha256(pixels.data).hexdigest())
        if official != {"train": "cifar10", "test": cifar10.TEST_SET}[split]:
            raise ValueError(f"its images differ from CIFAR-10's {split} split")
    return wrap_pixels(pixels, [path], str(official))


def _decode_parquet(path: Path, image_count: int) -> np.ndarray:
    from pyarrow import parquet

    pixels = np.empty((image_count, *cifar10.SHAPE), np.uint8)
    with parquet.ParquetFile(path) as file:
        metadata = file.metadata
        if metadata.num_rows != image_count:
            raise ValueError(f"it has {metadata.num_rows:,} rows, expected {image_count:,}")
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        require_size(
            sum(group.total_byte_size for group in row_groups), MAX_UNCHECKED_ARCHIVE_BYTES
        )
        batches = file.iter_batches(batch_size=100, columns=["img"])
        rows = (row for batch in batches for row in batch["img"].to_pylist())
        for index, row in enumerate(rows):
            image = Image.open(io.BytesIO(row["bytes"]), formats=["PNG"])
            if image.size != cifar10.SHAPE[:2]:
                raise ValueError(f"image {index} is {image.width}×{image.height}, expected 32×32")
            pixels[index] = np.asarray(image.convert("RGB"))
    return pixels
