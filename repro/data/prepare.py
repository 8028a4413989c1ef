"""`ddim-repro prepare`: converts any image source to one `.npz` file."""

from dataclasses import replace
from pathlib import Path

from repro.core.errors import InputError
from repro.data.images import Images
from repro.data.npz import write_images
from repro.data.options import DEFAULT_OPTIONS, ReadOptions
from repro.data.sources import DOWNLOADS, open_built_in, open_images
from repro.storage.npz import require_replaceable


def prepare_images(
    source: Path,
    dataset_name: str | None,
    output_path: Path,
    options: ReadOptions = DEFAULT_OPTIONS,
) -> Images:
    """Write `source` to `output_path`. Download it if it is a data set name and not a path."""
    if output_path.suffix.lower() != ".npz":
        raise InputError(f"--out must end in .npz, but is {output_path}")
    if source.resolve() == output_path.resolve():
        raise InputError(f"{output_path} is the source itself; choose another --out")
    require_replaceable(output_path)
    is_download = source.name in DOWNLOADS and source == Path(source.name) and not source.exists()
    options = replace(options, excluded_path=output_path.resolve())
    images = (
        open_built_in(source.name) if is_download else open_images(source, dataset_name, options)
    )
    write_images(output_path, images, "prepare")
    return images
