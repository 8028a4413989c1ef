"""Observes the source files that custom code loads, and bypasses their cached bytecode."""

import hashlib
import inspect
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from repro.storage.files import make_absolute

_LIBRARY_DIRECTORIES = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
_IMPORT_MODULES = (
    "importlib",
    "_frozen_importlib",
    "_frozen_importlib_external",
    "pkgutil",
    "runpy",
)


def is_library_path(path: Path) -> bool:
    """Return whether `path` is in the standard library, an installed package or ddim-repro."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))


@contextmanager
def track_imports(tracked_paths: set[Path], on_load: Callable[[Path, str], None]) -> Iterator[None]:
    """Call `on_load` with the path and SHA-256 of each tracked file, before it is executed.

    A file outside the libraries is added to `tracked_paths` when a tracked file imports it. Python
    validates bytecode only by the size and mtime of its source, so tracked files are recompiled.
    The loader class is patched because a meta path finder would miss `spec_from_file_location`.
    """
    original_get_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, module_name: str) -> CodeType | None:
        path = make_absolute(loader.path)
        if not is_library_path(path) and _find_importer() in tracked_paths:
            tracked_paths.add(path)
        if path not in tracked_paths:
            return original_get_code(loader, module_name)
        source = path.read_bytes()
        on_load(path, hashlib.sha256(source).hexdigest())
        return compile(source, path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        SourceFileLoader.get_code = original_get_code  # type: ignore[method-assign]


def _find_importer() -> Path | None:
    """Return the file of the innermost caller outside this module and the import system."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module_name = frame.f_globals.get("__name__", "")
        if module_name != __name__ and module_name.partition(".")[0] not in _IMPORT_MODULES:
            return make_absolute(frame.f_code.co_filename)
    return None
