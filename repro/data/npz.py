"""Image `.npz` files."""

from dataclasses import replace
from pathlib import Path

from repro.data.image_arrays import open_image_arrays
from repro.data.images import Images
from repro.data.options import DEFAULT_OPTIONS, ReadOptions
from repro.storage.npz import read_npz_record, write_array


def write_images(path: Path, images: Images, label: str) -> None:
    write_array(
        path, "images", images.count, images.iterate_batches(label), {"official": images.official}
    )


def open_npz(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> Images:
    images = open_image_arrays([path], options)
    return replace(images, official=read_npz_record(path).get("official", ""))
