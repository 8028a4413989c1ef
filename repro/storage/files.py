"""Atomic writes, hashes, stored records and the user's cache."""

import csv
import errno
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from repro.core.errors import InputError, UnsupportedFormatError, wrap_read_errors
from repro.core.limits import read_limited_bytes
from repro.core.progress import create_progress_bar
from repro.core.types import Record

FORMAT_VERSION = 1
FORMAT_COLUMN = "table_format"  # the CSV column that stores FORMAT_VERSION
CACHE_VARIABLE = "DDIM_REPRO_CACHE"
PARTIAL_PREFIX = ".partial-"  # the name prefix of a file that is still being written


def get_cache_directory() -> Path:
    configured_directory = os.environ.get(CACHE_VARIABLE)
    return (
        make_absolute(configured_directory)
        if configured_directory
        else platformdirs.user_cache_path("ddim-repro")
    )


def make_absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - pathlib raises on ~nobody


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success."""
    target = Path(os.path.abspath(target))  # noqa: PTH100 - also gives "." a name
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}-{target.name}")
    try:
        yield partial_path
        if partial_path.is_file():
            sync_file(partial_path)
        partial_path.replace(target)
    finally:
        remove_path(partial_path)


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def remove_path(path: Path) -> None:
    """Delete the file or directory `path` if it exists."""
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    with write_atomically(target) as partial_path:
        shutil.copyfile(source, partial_path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")


def add_format_version(record: Record) -> Record:
    return {"format": FORMAT_VERSION, **record}


def remove_format_version(record: Record, name: object) -> Record:
    require_known_format(record["format"], name)
    return {key: value for key, value in record.items() if key != "format"}


def require_known_format(version: float, name: object) -> None:
    if version > FORMAT_VERSION:
        raise UnsupportedFormatError(
            f"{name} is in format {version:g}; upgrade ddim-repro to read it"
        )


def write_record(path: Path, record: Record) -> None:
    write_text(path, json.dumps(add_format_version(record), indent=1, ensure_ascii=False) + "\n")


def memoize_record(path: Path, compute: Callable[[], Record]) -> Record:
    """Return the record cached at `path`. A missing or corrupt one is computed and stored."""
    if not (record := read_optional_record(path)):
        write_record(path, record := compute())
    return record


def write_table(path: Path, rows: Sequence[Record], columns: Sequence[str] = ()) -> None:
    """Write `rows` as a CSV file that starts with `columns`."""
    column_names = dict.fromkeys([*columns, *(name for row in rows for name in row), FORMAT_COLUMN])
    with (
        write_atomically(path) as partial_path,
        partial_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, column_names, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            cells = {name: _escape_formula(value) for name, value in row.items()}
            writer.writerow(cells | {FORMAT_COLUMN: FORMAT_VERSION})


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def read_record(path: Path) -> Record:
    with wrap_read_errors(path):
        return remove_format_version(json.loads(read_limited_bytes(path)), path)


def read_optional_record(path: Path, read: Callable[[Path], Record] = read_record) -> Record:
    """Return an empty record if `path` is missing or corrupt. A later format still raises."""
    try:
        return read(path) if path.is_file() else {}
    except UnsupportedFormatError:
        raise
    except InputError as error:
        # After an I/O error the content may be intact. EINVAL comes from a corrupt zip offset.
        if isinstance(error.__cause__, OSError) and error.__cause__.errno != errno.EINVAL:
            raise
        return {}


def compute_fingerprint(*settings: object) -> str:
    """Return a 12-digit hexadecimal hash of JSON-serializable `settings`."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    with wrap_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def fingerprint_files(paths: Sequence[Path]) -> str:
    """Hash the contents of `paths`. The result is cached until a file's metadata changes."""
    file_stats = [
        (str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in zip(paths, map(Path.stat, paths), strict=True)
    ]
    cache_path = get_cache_directory() / "fingerprints" / compute_fingerprint(file_stats)
    if cache_path.exists() and re.fullmatch(rb"[0-9a-f]{12}", cached := cache_path.read_bytes()):
        return cached.decode()
    with create_progress_bar("fingerprint inputs", len(paths), "file", iterable=paths) as files:
        write_text(cache_path, key := compute_fingerprint([hash_file(path) for path in files]))
    return key
