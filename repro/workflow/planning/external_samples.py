"""Validates the samples of a cell that the run does not generate, and computes their cache key."""

from pathlib import Path

from pydantic import BaseModel

from repro.core.errors import InputError
from repro.data.images import Images
from repro.scoring.fid import fingerprint_set, open_image_set


class ExternalSamples(BaseModel):
    key: str  # a hash of the content
    image_count: int
    shape: tuple[int, ...]
    file_format: str


def open_external_samples(path: Path) -> Images:
    """No data set is named, because samples need neither a crop nor the selection of a split."""
    if not isinstance(images := open_image_set(path), Images):
        raise InputError(f"{path} contains statistics or features, but `samples` needs images")
    return images


def inspect_external_samples(path: Path) -> ExternalSamples:
    images = open_external_samples(path)
    suffixes = {file.suffix.lower().removeprefix(".") for file in images.files}
    return ExternalSamples(
        key=fingerprint_set(images, path),
        image_count=images.count,
        shape=images.shape,
        file_format="jpeg"
        if suffixes & {"jpg", "jpeg"}
        else min(suffixes & {"npz", "png"}, default=""),
    )
