"""Lists the files of a directory or a zip by relative path, excluding hidden files."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_IMAGE_FILE_BYTES, read_limited_bytes, require_size
from repro.storage.archives import open_zip


@dataclass(frozen=True)
class Listing:
    root: Path
    names: list[str]  # sorted
    read: Callable[[str], bytes]

    def list_paths(self, names: list[str]) -> list[Path]:
        """Return the files on disk that contain `names`."""
        return [self.root / name for name in names] if self.root.is_dir() else [self.root]

    def select(self, pattern: str) -> "Listing":
        """Return the files whose relative path matches the glob `pattern`."""
        if not (names := [name for name in self.names if fnmatchcase(name, pattern)]):
            raise InputError(f"no file in {self.root} matches --include {pattern}")
        return replace(self, names=names)


def list_single_file(path: Path) -> Listing:
    return Listing(
        path.parent, [path.name], lambda _: read_limited_bytes(path, MAX_IMAGE_FILE_BYTES)
    )


def list_files(root: Path) -> Listing:
    if root.is_dir():
        return Listing(
            root,
            _walk_directory(root),
            lambda name: read_limited_bytes(root / name, MAX_IMAGE_FILE_BYTES),
        )
    with wrap_read_errors(root, "it must be a directory or a complete zip file"):
        archive = open_zip(root)
    names = {
        entry.filename
        for entry in archive.infolist()
        if not entry.is_dir() and not any(map(_is_hidden_file, entry.filename.split("/")))
    }

    def read(name: str) -> bytes:
        entry = archive.getinfo(name)
        require_size(entry.file_size, MAX_IMAGE_FILE_BYTES)
        with archive.open(entry) as member:
            return member.read(entry.file_size + 1)  # the size bounds the decompression

    return Listing(root, sorted(names), read)


def _is_hidden_file(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith(".") and name != ".")


def _walk_directory(root: Path) -> list[str]:
    """List files recursively. Follow symlinks, but visit each file or directory only once."""
    names: list[str] = []
    visited = {str(root.resolve())}
    pending = [(str(root.resolve()), "")]
    while pending:
        directory, prefix = pending.pop(0)
        for entry in sorted(
            os.scandir(directory), key=lambda entry: (entry.is_symlink(), entry.name)
        ):
            real_path = os.path.realpath(entry) if entry.is_symlink() else entry.path
            if _is_hidden_file(entry.name) or real_path in visited:
                continue
            visited.add(real_path)
            if entry.is_dir():
                pending.append((real_path, f"{prefix}{entry.name}/"))
            else:
                names.append(prefix + entry.name)
    return sorted(names)
