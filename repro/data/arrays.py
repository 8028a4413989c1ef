"""Arrays in `.npz`, `.npy` and PyTorch files, whose rows are read on demand."""

import math
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.lib import format as npy

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import check_unpacked_size
from repro.storage.archives import open_zip
from repro.storage.npy import get_member_offset, read_header

NUMPY_SUFFIXES, TORCH_SUFFIXES = (".npz", ".npy"), (".pt", ".pth", ".safetensors")

RowReader = Callable[[Sequence[int]], np.ndarray]


@dataclass(frozen=True)
class StoredArray:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    # Returns a memory map if the storage allows one, and otherwise decodes the entire array.
    load: Callable[[], np.ndarray]
    verify: Callable[[], None] = lambda: None  # raises InputError if a checksum is wrong

    def __str__(self) -> str:
        element_type = "pickled objects" if self.dtype.hasobject else self.dtype
        return f"{self.name} ({element_type}, shape {self.shape})"


def is_array_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in NUMPY_SUFFIXES + TORCH_SUFFIXES


def list_arrays(path: Path) -> dict[str, StoredArray]:
    """Return the arrays in `path` by name. An unnamed array is `arr_0`, as in `numpy.savez`."""
    list_file = {".npz": _list_npz, ".npy": _list_npy}.get(path.suffix.lower(), _list_tensors)
    return {array.name: array for array in list_file(path)}


def wrap_array(values: Any, name: str) -> StoredArray:
    """Wrap a NumPy array or a tensor on any device. Error messages refer to it by `name`."""
    with wrap_read_errors(name):
        array = np.asarray(values) if isinstance(values, np.ndarray) else _convert_tensor(values)
    return StoredArray(Path(name), name, array.shape, array.dtype, lambda: array)


def select_array(
    arrays: dict[str, StoredArray],
    is_candidate: Callable[[StoredArray], bool],
    default_names: Sequence[str],
    key: str | None,
) -> StoredArray | None:
    """Return the array `key`, the only candidate, or the candidate with a default name."""
    if key in arrays:
        return arrays[key] if is_candidate(arrays[key]) else None
    candidates = {name: array for name, array in arrays.items() if is_candidate(array)}
    if len(candidates) <= 1:
        return next(iter(candidates.values()), None)
    for name in [key] if key else default_names:
        if name in candidates:
            return candidates[name]
    raise InputError(
        f"{next(iter(arrays.values())).path} has no array named {key or default_names[0]!r}, and "
        f"several candidates, {list(candidates)[:6]}; select one with `--key` of `prepare` or `fid`"
    )


def describe_arrays(arrays: dict[str, StoredArray]) -> str:
    return ", ".join(map(str, list(arrays.values())[:6])) or "no arrays"


def concatenate_rows(arrays: Sequence[StoredArray]) -> tuple[int, RowReader]:
    """Return the total row count and a reader. At most one decoded array stays in memory."""
    first = arrays[0]
    for array in arrays:
        array.verify()
        if array.shape[1:] != first.shape[1:]:
            raise InputError(
                f"{array.path} has rows of shape {array.shape[1:]}, but {first.path} has "
                f"{first.shape[1:]}; select matching files with `--include` of `prepare` or `fid`"
            )
    starts = np.cumsum([0, *(array.shape[0] for array in arrays)])
    load_array = lru_cache(maxsize=1)(lambda index: arrays[index].load())

    def read_part(array_index: int, indices: list[int]) -> np.ndarray:
        with wrap_read_errors(arrays[array_index].path):
            values = load_array(array_index)
        if isinstance(values, np.memmap):  # a cached map would keep every page resident
            load_array.cache_clear()
        return np.ascontiguousarray(values[np.array(indices) - starts[array_index]])

    def read_rows(indices: Sequence[int]) -> np.ndarray:
        groups = groupby(indices, lambda index: int(starts.searchsorted(index, "right")) - 1)
        parts = [read_part(array_index, list(group)) for array_index, group in groups]
        return np.concatenate(parts) if parts else np.empty((0, *first.shape[1:]), first.dtype)

    return int(starts[-1]), read_rows


def _list_npy(path: Path) -> list[StoredArray]:
    with wrap_read_errors(path, "it must be a complete .npy file"), path.open("rb") as file:
        shape, _, dtype = read_header(file, path.stat().st_size)
    return [StoredArray(path, "arr_0", shape, dtype, partial(np.load, path, mmap_mode="r"))]


def _list_npz(path: Path) -> list[StoredArray]:
    with wrap_read_errors(path, "it must be a complete .npz file"), open_zip(path) as archive:
        entries = (entry for entry in archive.infolist() if entry.filename.endswith(".npy"))
        return [_open_member(path, archive, entry) for entry in entries]


def _open_member(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> StoredArray:
    with archive.open(entry) as member:
        shape, is_fortran_order, dtype = read_header(member, entry.file_size)
        header_size = member.tell()

    def verify() -> None:
        with wrap_read_errors(path), open_zip(path) as archive, archive.open(entry) as member:
            while member.read(1 << 24):  # zipfile compares the CRC at the end of the member
                pass

    def load() -> np.ndarray:
        if dtype.hasobject:
            raise ValueError(f"{entry.filename} is pickled")
        if entry.compress_type == zipfile.ZIP_STORED:
            offset = get_member_offset(path, entry) + header_size
            return np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran_order else "C")
        if entry.file_size > psutil.virtual_memory().available:
            raise ValueError("it does not fit in memory; save it with numpy.savez")
        with open_zip(path) as archive, archive.open(entry) as member:
            return np.asarray(npy.read_array(member))

    return StoredArray(path, entry.filename.removesuffix(".npy"), shape, dtype, load, verify)


def _list_tensors(path: Path) -> list[StoredArray]:
    def load(name: str) -> np.ndarray:
        return _load_tensor_arrays(path)[name]

    return [
        StoredArray(path, name, values.shape, values.dtype, partial(load, name))
        for name, values in _load_tensor_arrays(path).items()
    ]


def _load_tensor_arrays(path: Path) -> dict[str, np.ndarray]:
    """Convert a tensor, a list of batches or of images, or a dict or tuple of either."""
    import torch

    from repro.storage.tensors import load_tensors

    def split_batches(value: Any) -> list[torch.Tensor]:
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, torch.Tensor) for part in parts):
            return []
        batches = [part[None] if parts is value and part.ndim in (1, 3) else part for part in parts]
        return batches if len({(batch.ndim, batch.shape[1:]) for batch in batches}) == 1 else []

    content = load_tensors(path)
    with wrap_read_errors(path):
        if not isinstance(content, dict):
            is_sequence = isinstance(content, list | tuple) and not split_batches(content)
            content = {f"arr_{i}": v for i, v in enumerate(content if is_sequence else [content])}
        arrays, byte_count = {}, 0
        for name, value in content.items():
            batches = split_batches(value)
            # Expanded or repeated tensors take no space in the file.
            byte_count += sum(math.prod(batch.shape) * batch.itemsize + 1 for batch in batches)
            check_unpacked_size(byte_count, path.stat().st_size)
            if batches:
                tensor = torch.cat(batches) if len(batches) > 1 else batches[0]
                arrays[str(name)] = _convert_tensor(tensor)
        return arrays


def _convert_tensor(tensor: Any) -> np.ndarray:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a NumPy array or a tensor, not {type(tensor).__name__}")
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
