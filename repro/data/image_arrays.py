"""Converts stored arrays of any axis order and pixel range to uint8 N×H×W×C images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import require_image_size
from repro.data.arrays import (
    RowReader,
    StoredArray,
    concatenate_rows,
    describe_arrays,
    list_arrays,
    select_array,
)
from repro.data.images import BYTES_PER_BATCH, Images, split_range
from repro.data.options import DEFAULT_OPTIONS, LAYOUTS, PIXEL_RANGES, ReadOptions


def is_image_array(array: StoredArray) -> bool:
    is_pooled_features = array.dtype.kind == "f" and array.shape[2:] == (1, 1)
    return len(array.shape) >= 3 and array.dtype.kind in "uif" and not is_pooled_features


def find_image_arrays(paths: Sequence[Path], key: str | None = None) -> list[StoredArray]:
    """Return the image array of each file that has one."""
    arrays = (select_array(list_arrays(path), is_image_array, ["images"], key) for path in paths)
    return [array for array in arrays if array]


def open_image_arrays(paths: Sequence[Path], options: ReadOptions = DEFAULT_OPTIONS) -> Images:
    """Concatenate the images of `paths`. Files without images, such as labels, are skipped."""
    arrays = find_image_arrays(paths, options.key)
    if not arrays:
        raise InputError(
            f"{paths[0]} has no N×H×W×C array of uint8 or float pixels; it has "
            f"{describe_arrays(list_arrays(paths[0]))}"
        )
    return convert_image_arrays(arrays, options)


def convert_image_arrays(arrays: Sequence[StoredArray], options: ReadOptions) -> Images:
    """Concatenate `arrays`, each of which satisfies `is_image_array`."""
    first = arrays[0]
    for array in arrays:
        if (array.name, array.dtype) != (first.name, first.dtype):
            raise InputError(
                f"{array.path} has {array.name} ({array.dtype}), but {first.path} has {first.name} "
                f"({first.dtype}); select one set of shards with `--include` of `prepare` or `fid`"
            )
    arrays = [_transpose_to_nhwc(array, options.layout) for array in arrays]
    count, read_rows = concatenate_rows(arrays)
    if not count:
        raise InputError(f"{first.path} contains no images")
    images = Images(count, arrays[0].shape[1:], read_rows, [array.path for array in arrays])
    if first.dtype == np.uint8:
        return images
    return replace(images, read=_create_quantizer(images, options.pixel_range))


def _infer_layout(array: StoredArray) -> str | None:
    shape = array.shape
    layouts = []
    if len(shape) == 4:
        layouts = [name for name in ("NHWC", "NCHW") if shape[name.index("C")] in (1, 3)]
    elif len(shape) == 3 and shape[2] > 4:  # with 3 or 4 it could be one H×W×C image
        layouts = ["NHW", "CHW"] if shape[0] == 3 else ["NHW"]
    # The documented image file is a uint8 .npz with the channels last.
    is_native = array.path.suffix.lower() == ".npz" and array.dtype == np.uint8
    return layouts[0] if len(layouts) == 1 or (layouts and is_native) else None


def _transpose_to_nhwc(array: StoredArray, requested_layout: str | None) -> StoredArray:
    def matches_shape(layout: str) -> bool:
        channel_count = dict(zip(layout, array.shape, strict=False)).get("C", 1)
        return len(layout) == len(array.shape) and channel_count in (1, 3)

    is_applicable = requested_layout and matches_shape(requested_layout)
    layout = requested_layout if is_applicable else _infer_layout(array)
    if not layout:
        choices = " or ".join(filter(matches_shape, LAYOUTS))
        raise InputError(
            f"{array.path} has the shape {array.shape}, expected N×H×W×C or N×C×H×W with C 1 or 3"
            + (f"; give its axes as {choices} with `prepare --layout`" if choices else "")
        )
    sizes = dict(zip(layout, array.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in "NHWC")
    with wrap_read_errors(array.path):
        require_image_size(shape[1], shape[2])
    if 0 in shape[1:]:
        raise InputError(f"{array.path} contains no images")
    axes = [layout.index(axis) for axis in "NHWC" if axis in layout]
    return replace(array, shape=shape, load=lambda: array.load().transpose(axes).reshape(shape))


def _infer_pixel_range(minimum: float, maximum: float) -> str | None:
    """Unclamped samples overshoot, so a slightly negative value does not imply [−1, 1]."""
    if -1.5 <= minimum < -0.25 and maximum <= 1.5:
        return "signed"
    return "byte" if minimum >= 0 and 32 < maximum <= 255 else None


def _create_quantizer(images: Images, requested_range: str | None) -> RowReader:
    """Scan all values for their range, and return a reader that rounds them to uint8."""
    path, minimum, maximum = images.files[0], math.inf, -math.inf
    for indices in split_range(0, images.count, max(1, BYTES_PER_BATCH // math.prod(images.shape))):
        values = images.read(indices)
        if not np.isfinite(values).all():
            raise InputError(f"{path} has pixel values that are not finite")
        minimum, maximum = min(minimum, float(values.min())), max(maximum, float(values.max()))
    inferred_range = _infer_pixel_range(minimum, maximum)
    observation = f"{path} has {values.dtype} pixels from {minimum:.4g} to {maximum:.4g}"
    if not (pixel_range := requested_range or inferred_range):
        choices = ", ".join(f"{name} {list(bounds)}" for name, bounds in PIXEL_RANGES.items())
        raise InputError(
            f"{observation}, so their range is ambiguous; convert them to uint8 with "
            f"`prepare --pixel-range`, which takes {choices}"
        )
    if inferred_range not in (None, pixel_range):
        raise InputError(f"{observation}, which contradicts --pixel-range {pixel_range}")
    low, high = PIXEL_RANGES[pixel_range]

    def read_pixels(indices: Sequence[int]) -> np.ndarray:
        scaled = (images.read(indices).astype(np.float32) - low) * (255 / (high - low))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)

    return read_pixels
