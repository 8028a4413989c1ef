"""Opens the images of a path or of a built-in data set."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from repro.core.errors import InputError
from repro.data import celeba, cifar10
from repro.data.arrays import NUMPY_SUFFIXES, TORCH_SUFFIXES, is_array_file, list_arrays
from repro.data.cifar10_mirror import fetch_cifar10
from repro.data.image_arrays import is_image_array, open_image_arrays
from repro.data.image_files import EXTENSIONS, list_image_names, open_image_files
from repro.data.images import Images, wrap_pixels
from repro.data.listing import Listing, list_files, list_single_file
from repro.data.npz import open_npz
from repro.data.options import DEFAULT_OPTIONS, ReadOptions
from repro.storage.downloads import reject_web_page

DOWNLOADS = {"cifar10": cifar10.DOWNLOAD, "celeba": celeba.DOWNLOAD}


def open_images(
    path: Path, dataset_name: str | None = None, options: ReadOptions = DEFAULT_OPTIONS
) -> Images:
    """Open an array file, a directory or an archive. For `celeba`, crop its training split."""
    if array_files := list_array_files(path, dataset_name, options):
        is_npz = array_files == [path] and path.suffix.lower() == ".npz"
        return open_npz(path, options) if is_npz else open_image_arrays(array_files, options)
    if dataset_name == "celeba":
        return celeba.open_celeba(path)
    if _is_cifar10(path, dataset_name, options):
        return cifar10.open_cifar10(path)
    if path.is_file() and path.name.lower().endswith(EXTENSIONS):  # such as a TIFF stack
        return open_image_files(list_single_file(path), [path.name], frames=options.frames or "all")
    listing = _list_source(path, options)
    _check_no_shards(listing, len(names := list_image_names(listing)), options)
    return open_image_files(listing, names, frames=options.frames)


def open_test_images(path: Path, dataset_name: str | None = "cifar10") -> Images:
    """Return the test batch of CIFAR-10's files, or all images of any other source."""
    is_cifar10 = path.exists() and _is_cifar10(path, dataset_name, DEFAULT_OPTIONS)
    return cifar10.open_cifar10(path, test=True) if is_cifar10 else open_images(path)


def list_array_files(path: Path, dataset_name: str | None, options: ReadOptions) -> list[Path]:
    """Return `path` if it is an array file, or its shards if it is a directory of array files."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    reject_web_page(path)
    if not path.is_dir():
        return [path] if is_array_file(path) else []
    if _is_cifar10(path, dataset_name, options) or (
        dataset_name == "celeba" and celeba.has_images(path)
    ):
        return []
    listing = _list_source(path, options)
    if list_image_names(listing):
        return []
    # Beside NumPy shards, a PyTorch file is usually a checkpoint.
    return _list_shards(listing, NUMPY_SUFFIXES, options) or _list_shards(
        listing, TORCH_SUFFIXES, options
    )


def _list_source(path: Path, options: ReadOptions) -> Listing:
    listing = list_files(path)
    return listing.select(options.include) if options.include else listing


def _list_shards(listing: Listing, suffixes: tuple[str, ...], options: ReadOptions) -> list[Path]:
    paths = (listing.root / name for name in listing.names if name.lower().endswith(suffixes))
    return [path for path in paths if path.resolve() != options.excluded_path]


def _is_cifar10(path: Path, dataset_name: str | None, options: ReadOptions) -> bool:
    """The parent of the batch directory counts only if it has no images, or is named cifar10."""
    if dataset_name == "cifar10" or not cifar10.has_batches_in_subdirectory(path):
        return cifar10.contains_cifar10(path)
    if options.include or list_image_names(listing := list_files(path)):
        return False
    _check_no_shards(listing, 0, options, "CIFAR-10's batches")
    return True


def _check_no_shards(
    listing: Listing, image_file_count: int, options: ReadOptions, content: str = ""
) -> None:
    """Reject a directory whose arrays have more images than its image files, such as previews."""
    shard_image_count = 0
    for path in _list_shards(listing, NUMPY_SUFFIXES, options):
        with suppress(InputError):  # an unreadable file is skipped like any other non-image
            arrays = filter(is_image_array, list_arrays(path).values())
            shard_image_count += max((a.shape[0] for a in arrays if len(a.shape) == 4), default=0)
        if shard_image_count > image_file_count:
            raise InputError(
                f"{listing.root} has both {content or f'{image_file_count:,} image files'} and "
                f"image arrays, such as {path.name}; name a subdirectory, or select files with "
                f"`prepare --include`, as in --include '*{path.suffix}'"
            )


def open_built_in(dataset_name: str) -> Images:
    if dataset_name == "cifar10":
        return fetch_cifar10()
    if dataset_name in DOWNLOADS:
        return open_images(DOWNLOADS[dataset_name].fetch(), dataset_name)
    from sklearn.datasets import load_digits

    gray_levels = load_digits().images  # 0 … 16
    return wrap_pixels(np.rint(gray_levels * 255 / 16).astype(np.uint8)[..., None])
