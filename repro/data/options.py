"""The options of `prepare` and `fid` that resolve an ambiguous source."""

from dataclasses import dataclass
from pathlib import Path

PIXEL_RANGES = {"unit": (0, 1), "signed": (-1, 1), "byte": (0, 255)}
LAYOUTS = ("NHWC", "NCHW", "NHW", "HWC", "CHW")


@dataclass(frozen=True)
class ReadOptions:
    """None means that the value is inferred, and that an ambiguous source is rejected."""

    key: str | None = None  # the name of the array to read
    layout: str | None = None  # one of LAYOUTS
    pixel_range: str | None = None  # a key of PIXEL_RANGES; uint8 arrays ignore it
    frames: str | None = None  # "all" or "first", for multi-frame image files
    include: str | None = None  # a glob pattern for the relative paths in a directory or zip
    excluded_path: Path | None = None  # the command's output, if it is inside the source


DEFAULT_OPTIONS = ReadOptions()
