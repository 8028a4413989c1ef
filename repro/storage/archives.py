"""Size limits and integrity checks for zip files, including `.npz` files and checkpoints."""

import errno
import zipfile
import zlib
from pathlib import Path

from repro.core.limits import check_unpacked_size


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open `path`. Raise ValueError if its compression method or ratio is unsafe."""
    archive = zipfile.ZipFile(path)
    entries = archive.infolist()
    try:
        # Python decompresses the other methods without a bound on memory.
        if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
            raise ValueError("it uses a compression method other than Deflate")
        check_unpacked_size(sum(entry.file_size for entry in entries), path.stat().st_size)
    except ValueError:
        archive.close()
        raise
    return archive


def is_corrupt(path: Path) -> bool:
    """Check a zip that ddim-repro wrote. An I/O error propagates, as the file may be intact."""
    try:
        with open_zip(path) as archive:
            return not archive.namelist() or archive.testzip() is not None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        return True
    except OSError as error:
        if error.errno == errno.EINVAL:  # a corrupt offset caused a negative seek
            return True
        raise
