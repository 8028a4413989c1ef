"""The `.npz` files that ddim-repro writes: one array, streamed, with a record of its origin."""

import json
import math
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from repro.core.errors import InputError, wrap_read_errors
from repro.core.types import Record
from repro.storage.archives import open_zip
from repro.storage.files import add_format_version, remove_format_version, write_atomically
from repro.storage.npy import read_header

# The record is stored as the zip comment, so that other programs see only the arrays.
_RECORD_PREFIX = b"ddim-repro "


def write_array(
    path: Path, name: str, row_count: int, batches: Iterable[np.ndarray], record: Record
) -> None:
    """Write `count` rows, which arrive in batches, as the only array of an `.npz` file."""
    with write_atomically(path) as partial_path, zipfile.ZipFile(partial_path, "w") as archive:
        with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
            for index, batch in enumerate(batches):
                if index == 0:
                    header = {"descr": batch.dtype.str, "fortran_order": False}
                    npy.write_array_header_1_0(
                        member, header | {"shape": (row_count, *batch.shape[1:])}
                    )
                member.write(batch.tobytes())
        archive.comment = _RECORD_PREFIX + json.dumps(add_format_version(record)).encode()


def read_npz_record(path: Path) -> Record:
    """Return the provenance record of `path`, which is empty if ddim-repro did not write it."""
    with wrap_read_errors(path), open_zip(path) as archive:
        if not archive.comment.startswith(_RECORD_PREFIX):
            return {}
        return remove_format_version(json.loads(archive.comment.removeprefix(_RECORD_PREFIX)), path)


def require_replaceable(path: Path) -> None:
    """Raise InputError if `path` exists and ddim-repro did not write it."""
    if path.exists() and not (zipfile.is_zipfile(path) and read_npz_record(path)):
        raise InputError(f"{path} exists and ddim-repro did not write it; move it or choose --out")


def read_array(path: Path, name: str, max_size: int) -> np.ndarray:
    """Load the numeric array `name`. Raise InputError if it has over `max_size` elements."""
    with wrap_read_errors(path), open_zip(path) as archive:
        entry = archive.getinfo(f"{name}.npy")
        with archive.open(entry) as member:
            shape, _, dtype = read_header(member, entry.file_size)
            if math.prod(shape) > max_size or dtype.kind not in "biuf":
                raise ValueError(f"its {name} is not an array of up to {max_size:,} numbers")
            member.seek(0)
            return np.asarray(npy.read_array(member))
