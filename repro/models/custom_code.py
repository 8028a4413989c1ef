"""A custom sampler or model, `module:function`, and the cache key of its source files.

`find` imports nothing, so it finds only the modules that import statements name in the function's
directory. Jobs add every other source file that the function loads to a dependency record, with the
digest from its first load. A file that differs from that digest changes the key.
"""

import ast
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field

from repro.core.errors import SamplingError, wrap_custom_errors
from repro.core.types import reject_python_path
from repro.models.imports import is_library_path, track_imports
from repro.storage.files import compute_fingerprint, hash_file, read_optional_record, write_record


class CustomFunction(BaseModel):
    # The aliases are the keys in stored plans.
    model_config = ConfigDict(serialize_by_alias=True)

    name: str
    import_directory: str = Field(alias="folder")
    working_directory: str = Field(alias="start")  # relative paths are resolved against it
    key: str
    base_key: str = ""  # excludes the dependency record, and is that record's file name
    digests: dict[str, str | None] = {}  # by path in `import_directory`; None if missing

    @classmethod
    def find(cls, name: str, work_directory: Path | None = None) -> Self:
        """Search the current directory, and then Python's path."""
        reject_python_path(name)
        directory = _find_import_root(name.partition(":")[0].partition(".")[0])
        digests, external_modules = _scan_imports(name.partition(":")[0], directory)
        base_key = compute_fingerprint(name, digests, *sorted(external_modules.items()))
        # The results under a corrupt record cannot be verified, so its key is never reused.
        initial_digests = {}
        while work_directory and (path := _get_record_path(work_directory, base_key)).exists():
            if "digests" in read_optional_record(path):
                initial_digests = _read_initial_digests(path)
                break
            base_key = compute_fingerprint(base_key)
        current_digests = {file: _hash_optional_file(directory / file) for file in initial_digests}
        changed_digests = {
            file: digest
            for file, digest in current_digests.items()
            if digest != initial_digests[file]
        }
        return cls(
            name=name,
            folder=str(directory),
            start=str(Path.cwd()),
            key=compute_fingerprint(base_key, changed_digests) if changed_digests else base_key,
            base_key=base_key,
            digests={**digests, **current_digests},
        )

    def find_missing_module(self) -> str | None:
        """Return the name of the function's top-level module if it does not exist."""
        name = self.name.partition(":")[0].partition(".")[0]
        if name in sys.modules or PathFinder.find_spec(name, [self.import_directory]):
            return None
        return None if find_spec(name) else name

    def hash_source(self, work_directory: Path) -> str:
        """Return a hash of all known source files, which is the same in every run directory."""
        initial_digests = _read_initial_digests(_get_record_path(work_directory, self.base_key))
        digests = [
            self.digests.get(file, digest) for file, digest in sorted(initial_digests.items())
        ]
        return compute_fingerprint(self.base_key, digests) if digests else self.key

    def load(self, work_directory: Path | None = None) -> "LoadedFunction":
        """Without `work_directory`, no dependency record is written."""
        directory = Path(self.import_directory)

        def verify_digest(file: str, digest: str | None, expected: str | None) -> None:
            if digest != expected:
                raise SamplingError(f"{Path(file).name} was edited after the run began; run again")

        def register_source(path: Path, digest: str) -> None:
            file = Path(os.path.relpath(path, directory)).as_posix()
            if file in self.digests:
                verify_digest(file, digest, self.digests[file])
            elif work_directory:
                record_path = _get_record_path(work_directory, self.base_key)
                with FileLock(record_path.with_suffix(".lock")):
                    initial_digests = _read_initial_digests(record_path)
                    verify_digest(file, digest, initial_digests.setdefault(file, digest))
                    write_record(record_path, {"digests": initial_digests})

        for file, expected in self.digests.items():
            verify_digest(file, _hash_optional_file(directory / file), expected)
        module_name, _, function_name = self.name.partition(":")
        if self.import_directory not in sys.path:
            sys.path.insert(0, self.import_directory)
        invalidate_caches()
        tracked_paths = {Path(__file__), *(directory / file for file in self.digests)}

        @contextmanager
        def activate() -> Iterator[None]:
            with chdir(self.working_directory), track_imports(tracked_paths, register_source):
                yield

        with wrap_custom_errors(self.name, "cannot be imported"), activate():
            return LoadedFunction(getattr(import_module(module_name), function_name), activate)


@dataclass(frozen=True)
class LoadedFunction:
    function: Callable[..., Any]
    # Sets the working directory and tracks imports, for the function or an object that it returned.
    activate: Callable[[], AbstractContextManager[None]]

    def list_required_parameters(self) -> list[str]:
        try:
            parameters = inspect.signature(self.function, follow_wrapped=False).parameters.values()
        except (TypeError, ValueError):  # it is not callable, or it is a built-in function
            return []
        return [
            parameter.name
            for parameter in parameters
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with self.activate():
            return self.function(*arguments, **options)


def _get_record_path(work_directory: Path, base_key: str) -> Path:
    return work_directory / "samplers" / f"{base_key}.json"


def _read_initial_digests(record_path: Path) -> dict[str, str]:
    return dict(read_optional_record(record_path).get("digests", {}))


def _hash_optional_file(path: Path) -> str | None:
    return hash_file(path) if path.is_file() else None


def _find_import_root(top_level_name: str) -> Path:
    if not PathFinder.find_spec(top_level_name, [str(Path.cwd())]):
        with suppress(ValueError):
            spec = find_spec(top_level_name)
            locations = spec and [*(spec.submodule_search_locations or ()), spec.origin]
            if locations and locations[0]:
                return Path(locations[0]).parent
    return Path.cwd()


def _scan_imports(
    module_name: str, directory: Path
) -> tuple[dict[str, str], dict[str, str | None]]:
    """Follow the import statements of `module_name` within `directory`.

    Return the digests of those files, and of the top-level modules that are neither in `directory`
    nor installed. Such a module has None if it is not on Python's path before the code runs.
    """
    libraries = {"repro", *(packages_distributions() if is_library_path(directory) else ())}
    libraries.discard(module_name.partition(".")[0])
    digests, top_level_names, pending = {}, set(), [module_name]
    while pending:
        parts = pending.pop().split(".")
        if parts[0] in libraries:
            continue
        top_level_names.add(parts[0])
        for depth in range(1, len(parts) + 1):
            base = directory.joinpath(*parts[:depth])
            for path in filter(Path.is_file, (base / "__init__.py", base.with_suffix(".py"))):
                relative_path = path.relative_to(directory)
                if relative_path.as_posix() not in digests:
                    digests[relative_path.as_posix()] = hash_file(path)
                    pending += _list_imports(path, ".".join(relative_path.parent.parts))
    external_modules: dict[str, str | None] = {}
    for name in top_level_names - sys.stdlib_module_names:
        if not PathFinder.find_spec(name, [str(directory)]):
            spec = PathFinder.find_spec(name)
            if spec is None or spec.origin is None:
                external_modules[name] = None
            elif not is_library_path(Path(spec.origin)):
                external_modules[name] = _hash_optional_file(Path(spec.origin))
    return digests, external_modules


def _list_imports(path: Path, package: str) -> Iterator[str]:
    with suppress(SyntaxError, ValueError, ImportError):  # the job reports it on import
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    source = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{source}.{alias.name}" for alias in node.names)
