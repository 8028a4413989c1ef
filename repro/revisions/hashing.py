"""Hashes definitions together with all that they reference in the package, without importing it."""

import ast
import copy
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from importlib.util import resolve_name
from pathlib import Path

from repro.core.errors import ReproError, wrap_read_errors
from repro.revisions.syntax import Normalizer, is_ignored_statement
from repro.storage.files import compute_fingerprint

_MODULE_BODY = "<module>"  # the name for top-level statements that define nothing
_Queue = list[tuple[str, str]]  # of module names and the names of definitions in them


class _Module:
    def __init__(self, path: Path, package: str) -> None:
        with wrap_read_errors(path):
            tree = ast.parse(path.read_bytes())
        self.imports = dict(_list_imports(tree.body, package))
        self.definitions: dict[str, list[ast.stmt]] = {}
        for statement in tree.body:
            if not is_ignored_statement(statement):
                for name in _list_defined_names(statement) or [_MODULE_BODY]:
                    self.definitions.setdefault(name, []).append(statement)


class SourceHasher:
    """Hashes the `repro` package under `root_directory`.

    References to `excluded_names`, which are modules or definitions, are not followed.
    """

    def __init__(self, root_directory: Path, excluded_names: Collection[str]) -> None:
        self._root_directory = root_directory
        self._excluded_prefixes = tuple(f"{name}." for name in excluded_names)
        self._modules: dict[str, _Module | None] = {}

    def hash_definitions(self, entry_points: Sequence[str]) -> str:
        """An entry point is `module:name` or `module:Class.method`."""
        queue: _Queue = []
        for entry_point in entry_points:
            self._enqueue(queue, *entry_point.split(":"))
        trees = []
        for module_name, name in queue:  # normalizing a definition appends its references
            if not (statements := self._list_statements(module_name, name)):
                raise ReproError(f"{module_name} does not define {name}; update ENTRY_POINTS")
            normalizer = Normalizer(partial(self._resolve_name, queue, module_name))
            trees.append(normalizer.normalize([*map(_remove_name, statements)], {}))
        return compute_fingerprint(trees)

    def _enqueue(self, queue: _Queue, module_name: str, name: str) -> str:
        """Return the definition's index in `queue`, which stands for its name in the hash."""
        if (module_name, name) not in queue:
            queue.append((module_name, name))
            if self._list_statements(module_name, _MODULE_BODY):
                self._enqueue(queue, module_name, _MODULE_BODY)
        return f"#{queue.index((module_name, name))}"

    def _resolve_name(self, queue: _Queue, module_name: str, parts: list[str]) -> str:
        module = self._get_module(module_name)
        if parts[0] in module.definitions:
            if f"{module_name}.{parts[0]}." in self._excluded_prefixes:
                return f"{module_name}.{parts[0]}"
            return ".".join([self._enqueue(queue, module_name, parts[0]), *parts[1:]])
        dotted_name = ".".join([module.imports.get(parts[0], parts[0]), *parts[1:]])
        parts = dotted_name.split(".")
        if parts[0] != "repro" or f"{dotted_name}.".startswith(self._excluded_prefixes):
            return dotted_name
        for length in range(len(parts), 0, -1):
            source_name, attributes = ".".join(parts[:length]), parts[length:]
            if not (source := self._find_module(source_name)):
                continue
            if attributes and attributes[0] in source.definitions | source.imports:
                return self._resolve_name(queue, source_name, attributes)
            if not attributes or _MODULE_BODY in source.definitions:  # any of it may be used
                return " ".join(self._enqueue(queue, source_name, n) for n in source.definitions)
            break
        raise ReproError(f"cannot find the source of {dotted_name}, which {module_name} uses")

    def _list_statements(self, module_name: str, name: str) -> list[ast.stmt]:
        class_name, _, method_name = name.partition(".")
        statements = self._get_module(module_name).definitions.get(class_name, [])
        if not method_name:
            return statements
        members = (member for node in statements for member in getattr(node, "body", ()))
        return [member for member in members if method_name in _list_defined_names(member)]

    def _get_module(self, name: str) -> _Module:
        if not (module := self._find_module(name)):
            raise ReproError(f"the source file of {name} is missing from {self._root_directory}")
        return module

    def _find_module(self, name: str) -> _Module | None:
        if name not in self._modules:
            base = self._root_directory.joinpath(*name.split("."))
            candidates = {
                base / "__init__.py": name,
                base.with_suffix(".py"): name.rpartition(".")[0],
            }
            modules = (_Module(*item) for item in candidates.items() if _has_file(item[0]))
            self._modules[name] = next(modules, None)
        return self._modules[name]


def _has_file(path: Path) -> bool:
    """Compare the name exactly, also on a case-insensitive file system."""
    return path.is_file() and path in path.parent.iterdir()


def _list_imports(statements: list[ast.stmt], package: str) -> Iterator[tuple[str, str]]:
    """Yield each imported name and the dotted name that it is bound to, at any nesting level."""
    for node in statements:
        if isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((a.asname or a.name, f"{source}.{a.name}") for a in node.names)
        else:
            for field in ("body", "orelse", "handlers", "finalbody", "cases"):
                yield from _list_imports(getattr(node, field, []), package)


def _remove_name(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        statement = copy.copy(statement)
        statement.name = ""
    return statement


def _list_defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [node.id for node in names if isinstance(node.ctx, ast.Store)]
    return []
