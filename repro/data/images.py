"""`Images`, the interface that every image source provides."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from repro.core.progress import create_progress_bar
from repro.storage.files import (
    compute_fingerprint,
    fingerprint_files,
    get_cache_directory,
    memoize_record,
)

BYTES_PER_BATCH = 8 << 20


@dataclass(frozen=True)
class Images:
    """uint8 images of one shape, read on demand so that no set has to fit in memory."""

    count: int
    shape: tuple[int, ...]  # height, width, channels
    read: Callable[[Sequence[int]], np.ndarray]
    files: Sequence[Path] = ()  # every file that determines the pixels
    official: str = ""  # the name of the official split that these images are verified to be
    # For image files: reads every header, and returns whether any has an EXIF rotation or flip.
    scan_orientations: Callable[[], bool] | None = None

    def iterate_batches(self, label: str) -> Iterator[np.ndarray]:
        batch_size = max(1, BYTES_PER_BATCH // int(np.prod(self.shape)))
        with create_progress_bar(label, self.count) as progress_bar:
            for indices in split_range(0, self.count, batch_size):
                yield self.read(indices)
                progress_bar.update(len(indices))

    def digest(self) -> str:
        """Return the SHA-256 of all pixels. This decodes, and so validates, every image."""
        digest = hashlib.sha256()
        for batch in self.iterate_batches("read images"):
            digest.update(batch.tobytes())
        return digest.hexdigest()


def fingerprint_images(images: Images) -> str:
    """Return a cache key for the pixels, without decoding them.

    Releases up to 0.5.1 ignored EXIF orientation, so only the sets that have one get a new key.
    """
    key, scan = fingerprint_files(images.files), images.scan_orientations
    if scan is None:
        return key
    path = get_cache_directory() / "orientations" / f"{key}.json"
    record = memoize_record(path, lambda: {"has_orientation": scan()})
    return compute_fingerprint(key, "EXIF orientation") if record["has_orientation"] else key


def wrap_pixels(pixels: np.ndarray, files: Sequence[Path] = (), official: str = "") -> Images:
    return Images(len(pixels), pixels.shape[1:], lambda indices: pixels[indices], files, official)


def split_range(start: int, stop: int, size: int) -> Iterator[range]:
    """Split `range(start, stop)` into ranges of length `size`. The last may be shorter."""
    return (range(first, min(first + size, stop)) for first in range(start, stop, size))
