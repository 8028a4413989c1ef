"""CelebA's training split, cropped and resized as the DDIM authors did."""

import re
from dataclasses import replace
from pathlib import Path

from PIL import Image

from repro.core.datasets import BUILT_IN_SIZES
from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import read_limited_bytes
from repro.data.image_files import list_image_names, open_image_files
from repro.data.images import Images
from repro.data.listing import Listing, list_files
from repro.storage.downloads import Download, reject_web_page

DOWNLOAD = Download(
    "https://drive.google.com/uc?id=0B7EVK8r0v71pZjFTYXZWM3FlRnM",
    "img_align_celeba.zip",
    "md5:00d2c5bc6d35e252742224ab0c1e8fcb",
)
COUNT, SHAPE = BUILT_IN_SIZES["celeba"]

_ALIGNED_SIZE = (178, 218)
_CROP_BOX = (25, 57, 153, 185)  # left, top, right, bottom; the authors' crop is off-center
_PARTITION_FILES = ("list_eval_partition.txt", "list_eval_partition.csv")


def open_celeba(path: Path) -> Images:
    """Open the official zip, torchvision's directory, or Kaggle's zip or directory."""
    reject_web_page(source := _locate_aligned_images(path))
    listing = list_files(source)
    paths_by_name = {name.rpartition("/")[2].lower(): name for name in list_image_names(listing)}
    official_names = [f"{number:06}.jpg" for number in range(1, COUNT + 1)]
    partition = _find_partition(listing)
    training_names = _parse_training_split(*partition) if partition else official_names
    if missing := [name for name in training_names if name not in paths_by_name]:
        raise InputError(
            f"{path} lacks {len(missing):,} of CelebA's {len(training_names):,} training images, "
            f"such as {missing[0]}; get {DOWNLOAD.name} from {DOWNLOAD.url}, or provide other "
            "images as an .npz from `ddim-repro prepare`"
        )
    images = open_image_files(
        listing, [paths_by_name[name] for name in training_names], _crop_and_resize
    )
    files = list(images.files)
    if partition and partition[0].is_file():
        files.append(partition[0])
    return replace(
        images, files=files, official="celeba" if training_names == official_names else ""
    )


def has_images(directory: Path) -> bool:
    """Return whether `directory` has CelebA's image directory or zip under its official name."""
    return _locate_aligned_images(directory) != directory


def _locate_aligned_images(path: Path) -> Path:
    """CelebA's other image directories use the same file names as the aligned images."""
    candidates = (
        directory / name
        for directory in (path, path / "celeba")
        for name in ("img_align_celeba", DOWNLOAD.name)
    )
    return next((candidate for candidate in candidates if candidate.exists()), path)


def _find_partition(listing: Listing) -> tuple[Path, bytes] | None:
    """Return the path and content of the file that assigns images to splits.

    It is in `listing`, in its parent directory, or one level higher in Kaggle's layout.
    """
    for name in listing.names:
        if name.endswith(_PARTITION_FILES):
            with wrap_read_errors(listing.root / name):
                return listing.root / name, listing.read(name)
    for directory in listing.root.absolute().parents[:2]:
        for name in _PARTITION_FILES:
            if (directory / name).is_file():
                reject_web_page(directory / name)
                with wrap_read_errors(directory / name):
                    return directory / name, read_limited_bytes(directory / name)
    return None


def _parse_training_split(path: Path, content: bytes) -> list[str]:
    rows = re.findall(rb"\b(\d+\.jpg)\W+0\b", content.lower())
    if not rows:
        raise InputError(f"{path} lists no training image, as in '000001.jpg 0'; download it again")
    return sorted({name.decode() for name in rows})


def _crop_and_resize(image: Image.Image) -> Image.Image:
    if image.size != _ALIGNED_SIZE:
        raise ValueError(f"it is {image.width}×{image.height}, expected aligned CelebA's 178×218")
    return image.crop(_CROP_BOX).resize(SHAPE[:2], Image.Resampling.BILINEAR)
