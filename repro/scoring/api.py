"""`repro.compute_fid`: the `fid` command as a function that also takes arrays and tensors."""

import os
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, get_args

import numpy as np

from repro.core.errors import InputError
from repro.core.types import INCEPTION_2015, InceptionPrecision, Reference
from repro.data.arrays import wrap_array
from repro.data.options import LAYOUTS, PIXEL_RANGES, ReadOptions
from repro.scoring.fid import Location, compute_fid_between
from repro.scoring.reference import ORIGIN_DESCRIPTIONS

if TYPE_CHECKING:
    from torch import Tensor

ImageInput: TypeAlias = "np.ndarray | Tensor | str | os.PathLike[str]"

# An option of the `fid` command, as the readers' error messages spell it.
_OPTION_PATTERN = re.compile(r"[ `]--(key|layout|pixel-range|frames|include|allow-different-sizes)")


def compute_fid(
    images: ImageInput,
    reference: ImageInput,
    *,
    inception_weights: str | os.PathLike[str] | None = None,
    precision: str = "auto",
    key: str | None = None,
    layout: str | None = None,
    pixel_range: str | None = None,
    frames: str | None = None,
    include: str | None = None,
    allow_different_sizes: bool = False,
) -> float:
    """Return the FID of `images` against `reference`, as `ddim-repro fid` computes it.

    Each is an N×H×W×C or N×C×H×W array or tensor, or the path of images, features or statistics.
    The keyword arguments are the command's options. Features are cached by pixel content.
    """
    _check_choice("precision", precision, *get_args(InceptionPrecision))
    _check_choice("layout", layout, None, *LAYOUTS)
    _check_choice("pixel_range", pixel_range, None, *PIXEL_RANGES)
    _check_choice("frames", frames, None, "all", "first")
    weights = (
        None if inception_weights is None else _parse_path(inception_weights, "inception_weights")
    )
    try:
        result = compute_fid_between(
            _locate_input(images, "images"),
            _locate_input(reference, "reference"),
            weights,
            precision=precision,
            options=ReadOptions(key, layout, pixel_range, frames, include),
            allow_different_sizes=allow_different_sizes,
        )
    except InputError as error:
        if match := _OPTION_PATTERN.search(str(error)):
            argument = match[1].replace("-", "_")
            error.args = (f"{error}; in compute_fid, --{match[1]} is the argument `{argument}`",)
        raise
    for path, origin in result["statistics_origins"].items():
        if origin == Reference.OTHER_RESIZE:
            warnings.warn(f"{path}: {ORIGIN_DESCRIPTIONS[origin]}", stacklevel=2)
    if result["inception"] not in (None, INCEPTION_2015):
        warnings.warn(f"{weights} is not the 2015 Inception network", stacklevel=2)
    return float(result["fid"])


def _check_choice(name: str, value: object, *choices: str | None) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {[*filter(None, choices)]}, not {value!r}")


def _locate_input(value: ImageInput, name: str) -> Location:
    is_path = isinstance(value, str | os.PathLike)
    return _parse_path(value, name) if is_path else wrap_array(value, name)


def _parse_path(value: object, name: str) -> Path:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise InputError(f"{name} must be a non-empty path, not {value!r:.40}")
    return Path(os.path.expanduser(value))  # noqa: PTH111 - Path raises for an unknown user
