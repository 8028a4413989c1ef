"""CIFAR-10's images, from either official archive or its extracted directory."""

import codecs
import gzip
import hashlib
import io
import pickle
import pickletools
import tarfile
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from repro.core.datasets import BUILT_IN_SIZES
from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_UNCHECKED_ARCHIVE_BYTES, read_limited_bytes, require_size
from repro.data.images import Images, wrap_pixels
from repro.storage.downloads import Download

DOWNLOAD = Download(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "cifar-10-binary.tar.gz",
    "md5:c32a1d4ab5d03f1284b67883e8d87530",
)
COUNT, SHAPE = BUILT_IN_SIZES["cifar10"]
TEST_SET = "cifar10 test"
# The official splits, by the SHA-256 of their N×H×W×C pixels.
OFFICIAL = {
    "47af8b02cfcfb6cdf3dbbd1969ad7f1b70f4413f6f80f437b020ee4e5bc8304a": "cifar10",
    "f9b1e2130bab680db56eb06d886f7f1ad0f1183907ceff4659d1735c890f5b04": TEST_SET,
}

_IMAGE_BYTES = 3072
_MAX_BATCH_BYTES = 64 << 20  # an official batch has 31 MB
_MAX_MEMBERS = 1000  # an official archive has 9
_MAX_OPCODES = 500_000  # an official pickle has 60,000
_TRAINING_BATCHES, _TEST_BATCHES = (
    [f"data_batch_{number}" for number in range(1, 6)],
    ["test_batch"],
)


def contains_cifar10(path: Path) -> bool:
    if path.is_dir():
        return bool(_list_batch_files(path, _TRAINING_BATCHES + _TEST_BATCHES))
    return path.name.lower().endswith((".tar.gz", ".tgz", ".tar"))


def has_batches_in_subdirectory(path: Path) -> bool:
    return path.is_dir() and any(
        f.parent != path for f in _list_batch_files(path, _TRAINING_BATCHES + _TEST_BATCHES)
    )


def open_cifar10(path: Path, test: bool = False) -> Images:
    batch_names = _TEST_BATCHES if test else _TRAINING_BATCHES
    files = _list_batch_files(path, batch_names) if path.is_dir() else [path]
    with wrap_read_errors(path, f"download it again from {DOWNLOAD.url}"):
        contents = (
            {file.name: read_limited_bytes(file, _MAX_BATCH_BYTES) for file in files}
            if path.is_dir()
            else _read_tar_members(path, batch_names)
        )
    batches = []
    for stem in batch_names:
        name = next((name for name in (f"{stem}.bin", stem) if name in contents), "")
        if not name:
            raise InputError(f"{path} lacks CIFAR-10's {stem}; get it from {DOWNLOAD.url}")
        with wrap_read_errors(f"{name} in {path}", f"download it again from {DOWNLOAD.url}"):
            parse_batch = _parse_binary_batch if name.endswith(".bin") else _parse_pickled_batch
            batches.append(parse_batch(contents[name]))
    if len({len(batch) for batch in batches}) > 1 or not len(batches[0]):
        raise InputError(f"a batch in {path} is truncated; download it again from {DOWNLOAD.url}")
    nchw_pixels = np.concatenate(batches).reshape(-1, 3, 32, 32)
    pixels = np.ascontiguousarray(nchw_pixels.transpose(0, 2, 3, 1))
    return wrap_pixels(pixels, files, OFFICIAL.get(hashlib.sha256(pixels.data).hexdigest(), ""))


def _list_batch_files(directory: Path, batch_names: list[str]) -> list[Path]:
    """List the batch files in `directory`, or in the subdirectory that an archive extracts to."""
    for candidate in (
        directory,
        directory / "cifar-10-batches-bin",
        directory / "cifar-10-batches-py",
    ):
        if files := [
            f
            for f in sorted(candidate.glob("*_batch*"))
            if f.name.removesuffix(".bin") in batch_names
        ]:
            return files
    return []


def _read_tar_members(path: Path, batch_names: list[str]) -> dict[str, bytes]:
    with path.open("rb") as file:
        stream = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        # Reading to the end of the stream verifies gzip's checksum.
        content = stream.read(MAX_UNCHECKED_ARCHIVE_BYTES + 1)
    require_size(len(content), MAX_UNCHECKED_ARCHIVE_BYTES)
    contents = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        for member in islice(archive, _MAX_MEMBERS):
            name = Path(member.name).name
            if name.removesuffix(".bin") in batch_names and member.isfile():
                require_size(member.size, _MAX_BATCH_BYTES)
                contents[name] = content[member.offset_data : member.offset_data + member.size]
    return contents


def _parse_binary_batch(data: bytes) -> np.ndarray:
    if len(data) % (1 + _IMAGE_BYTES):
        raise ValueError("it is truncated")
    return np.frombuffer(data, np.uint8).reshape(-1, 1 + _IMAGE_BYTES)[:, 1:]  # drops the label


class _NumpyStub:
    """Replaces each NumPy callable in a pickle, and only stores its arguments or state."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: Any) -> None:
        self.parts = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            return _NumpyStub
        if (module, name) == ("_codecs", "encode"):  # Python 3's encoding of bytes in protocol 2
            return lambda text, _encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it would run {module}.{name}, which no official batch does")


def _parse_pickled_batch(data: bytes) -> np.ndarray:
    # The unpickler would allocate as much memory as a length or memo index in the file requests.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > _MAX_OPCODES or (
            opcode.name.endswith("PUT") and int(str(argument)) > _MAX_OPCODES
        ):
            raise ValueError("it is not a batch of images")
    batch = _RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load()
    array = batch.get(b"data") or batch["data"]
    (buffer,) = (part for part in array.parts if isinstance(part, bytes | bytearray))
    return np.frombuffer(buffer, np.uint8).reshape(-1, _IMAGE_BYTES)
