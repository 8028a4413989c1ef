"""Reads the header of a standalone `.npy` file or of a zip member."""

import io
import math
import struct
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy


def read_header(file: IO[bytes], file_size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return (shape, is_fortran_order, dtype), and seek to the data.

    NumPy would read a header of any length, and allocate whatever memory it declares.
    The caller must not load an array whose dtype has objects: its data is a pickle.
    """
    prefix = io.BytesIO(file.read(1 << 14))
    is_version_1 = npy.read_magic(prefix) == (1, 0)
    parse = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = parse(prefix)
    if not dtype.hasobject and file_size != prefix.tell() + math.prod(shape) * dtype.itemsize:
        raise ValueError("it is corrupt: its size does not match its header")
    file.seek(prefix.tell())
    return shape, is_fortran_order, dtype


def get_member_offset(path: Path, entry: zipfile.ZipInfo) -> int:
    """Return the data offset of `entry`, which follows its 30-byte local header.

    The header's last two fields are the lengths of the name and extra field that come between.
    """
    with path.open("rb") as file:
        file.seek(entry.header_offset + 26)
        return entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
