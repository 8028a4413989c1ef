"""Reads and writes image files, such as PNG and JPEG, in a directory or a zip."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import check_unpacked_size
from repro.data.arrays import StoredArray, concatenate_rows
from repro.data.decoding import (
    FORMATS,
    count_frames,
    decode_rgb,
    decode_upright,
    get_transposition,
    get_upright_size,
    open_header,
)
from repro.data.images import Images
from repro.data.listing import Listing
from repro.storage.files import write_atomically

EXTENSIONS = tuple(f".{name.lower()}" for name in (*FORMATS, "JPG", "JFIF", "PGM", "TIF"))
# Smaller images spend their time in Python, where threads only contend for the GIL.
_MIN_PARALLEL_PIXELS = 96**2


def list_image_names(listing: Listing) -> list[str]:
    return [name for name in listing.names if name.lower().endswith(EXTENSIONS)]


def open_image_files(
    listing: Listing,
    names: list[str],
    transform: Callable[[Image.Image], Image.Image] | None = None,
    frames: str | None = None,
) -> Images:
    """Decode `names` as upright RGB images of one size.

    `transform` replaces the EXIF orientation and the size check. A multi-frame file is rejected
    unless `frames` is "all" or "first".
    """
    if not names:
        raise InputError(f"{listing.root} contains no images ({', '.join(FORMATS)})")
    if frames == "all":
        arrays = [_open_frames(listing, name) for name in names]
        count, read_rows = concatenate_rows(arrays)
        return Images(count, arrays[0].shape[1:], read_rows, listing.list_paths(names))

    def open_file(name: str) -> Image.Image:
        with wrap_read_errors(listing.root / name, "remove or replace it"):
            image = open_header(listing.read(name))
            if not frames and (frame_count := count_frames(image)) > 1:
                raise InputError(
                    f"{listing.root / name} has {frame_count:,} pages or frames; convert it with "
                    "`prepare --frames all` or `prepare --frames first`"
                )
            return image

    def decode(name: str, size: tuple[int, int] | None = None) -> Image.Image:
        image = open_file(name)
        with wrap_read_errors(listing.root / name, "remove or replace it"):
            return (
                transform(decode_rgb(image)) if transform else decode_upright(image, size, names[0])
            )

    first_image = decode(names[0])

    def read_pixels(index: int) -> np.ndarray:
        return np.asarray(decode(names[index], first_image.size))

    def read(indices: Sequence[int]) -> np.ndarray:
        if not transform and math.prod(first_image.size) < _MIN_PARALLEL_PIXELS:
            return np.stack([*map(read_pixels, indices)])
        with ThreadPoolExecutor() as pool:
            return np.stack([*pool.map(read_pixels, indices)])

    def scan_orientations() -> bool:
        # Unlike any(), a set opens every file, so each multi-frame file is rejected.
        return {get_transposition(open_file(name)) for name in names} != {None}

    shape, scan = (
        (first_image.height, first_image.width, 3),
        None if transform else scan_orientations,
    )
    return Images(len(names), shape, read, listing.list_paths(names), scan_orientations=scan)


def _open_frames(listing: Listing, name: str) -> StoredArray:
    with wrap_read_errors(listing.root / name, "remove or replace it"):
        image = open_header(content := listing.read(name))
        size = get_upright_size(image)
        shape = (count_frames(image), size[1], size[0], 3)
        check_unpacked_size(math.prod(shape), len(content))

    def load_frames() -> np.ndarray:
        frames = islice(ImageSequence.Iterator(open_header(listing.read(name))), shape[0])
        return np.stack([np.asarray(decode_upright(f, size, "its first frame")) for f in frames])

    return StoredArray(listing.root / name, name, shape, np.dtype(np.uint8), load_frames)


def _convert_to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        raise InputError(f"{directory} is not an empty directory; choose another output directory")


def write_pngs(directory: Path, count: int, batches: Iterable[np.ndarray]) -> None:
    digit_count = max(6, len(str(count - 1)))
    # An existing directory may be a symlink, a mount point or the working directory, so the files
    # are moved into it instead of replacing it.
    target = directory / ".images" if directory.exists() else directory
    with write_atomically(target) as partial_path:
        partial_path.mkdir()
        for index, image in enumerate(image for batch in batches for image in batch):
            _convert_to_pil(image).save(partial_path / f"{index:0{digit_count}}.png")
    if target != directory:
        for file in sorted(target.iterdir()):
            file.rename(directory / file.name)
        target.rmdir()


def write_image_grid(path: Path, rows: Sequence[np.ndarray]) -> None:
    """Write a PNG with one row per batch of images. Images under 32 pixels high are upscaled."""
    padded = np.pad(np.stack(rows), [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=128)
    scale = max(1, 32 // rows[0].shape[1])
    grid = np.vstack([np.hstack(row) for row in padded]).repeat(scale, 0).repeat(scale, 1)
    with write_atomically(path) as partial_path:
        _convert_to_pil(grid).save(partial_path)
