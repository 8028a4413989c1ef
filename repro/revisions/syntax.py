"""Normalizes syntax trees, so that edits which cannot change a result leave them equal."""

import ast
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_FUNCTIONS, *_COMPREHENSIONS)
_IGNORED_FIELDS = {"annotation", "returns", "ctx", "kind", "type_comment", "simple", "msg"}
# These calls take only the text of messages.
_MESSAGE_FUNCTIONS = ("print", "repro.core.errors.")

LocalNames = Mapping[str, int]


class Normalizer:
    """Converts a tree to nested lists without docstrings, annotations, imports and messages.

    A local variable becomes its index in the order of binding. `resolve_name` converts every other
    dotted name. Empty fields are omitted, because they differ between Python versions.
    """

    def __init__(self, resolve_name: Callable[[list[str]], str]) -> None:
        self._resolve_name = resolve_name

    def normalize(self, node: Any, local_names: LocalNames) -> object:
        if isinstance(node, list):
            return [
                self.normalize(item, local_names) for item in node if not is_ignored_statement(item)
            ]
        if not isinstance(node, ast.AST):
            return ascii(node)
        if isinstance(node, ast.Name | ast.Attribute) and (parts := _split_dotted_name(node)):
            if parts[0] in local_names:
                return [local_names[parts[0]], *parts[1:]]
            return self._resolve_name(parts)
        if isinstance(node, ast.Raise):
            return "raise"
        if isinstance(node, ast.arg):
            return local_names[node.arg]
        if isinstance(node, ast.Nonlocal):
            return [local_names[name] for name in node.names]
        if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty strings to format specs
            node = ast.JoinedStr([part for part in node.values if getattr(part, "value", 0) != ""])
        if isinstance(node, ast.AnnAssign) and node.value:
            node = ast.Assign([node.target], node.value)
        if isinstance(node, ast.Call):
            function = self.normalize(node.func, local_names)
            if isinstance(function, str) and function.startswith(_MESSAGE_FUNCTIONS):
                return "message"
            return [function, self.normalize([*node.args, *node.keywords], local_names)]
        if isinstance(node, _SCOPES):
            return self._normalize_scope(node, local_names)
        return self._normalize_fields(node, local_names)

    def _normalize_scope(self, node: Any, outer_names: LocalNames) -> object:
        start = max(outer_names.values(), default=-1) + 1
        nonlocal_names = {
            name
            for statement in (node.body if isinstance(node, ast.FunctionDef) else ())
            if isinstance(statement, ast.Nonlocal | ast.Global)
            for name in statement.names
        }
        bound_names = dict.fromkeys(n for n in _list_bindings(node) if n not in nonlocal_names)
        inner_names = {**outer_names, **{n: i for i, n in enumerate(bound_names, start)}}
        # These expressions are evaluated in the enclosing scope.
        if isinstance(node, _FUNCTIONS):
            outer_nodes = [*node.args.defaults, *node.args.kw_defaults]
        else:
            outer_nodes = [node.generators[0].iter]
        return [self.normalize(outer_nodes, outer_names), self._normalize_fields(node, inner_names)]

    def _normalize_fields(self, node: ast.AST, local_names: LocalNames) -> object:
        fields: list[object] = [type(node).__name__]
        for field, value in ast.iter_fields(node):
            if field == "name" and value in local_names:  # a nested function, or `except … as`
                fields.append(local_names[value])
            elif field not in _IGNORED_FIELDS and value is not None and value != []:
                fields += [field, self.normalize(value, local_names)]
        return fields


def is_ignored_statement(node: object) -> bool:
    """Return whether `node` is a docstring, an import or an `if TYPE_CHECKING` block."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    if isinstance(node, ast.If):
        return getattr(node.test, "id", None) == "TYPE_CHECKING"
    return isinstance(node, ast.Import | ast.ImportFrom)


def _split_dotted_name(node: ast.expr) -> list[str]:
    """Return ["a", "b"] for `a.b`, and an empty list if `node` does not begin with a name."""
    if isinstance(node, ast.Attribute) and (parts := _split_dotted_name(node.value)):
        return [*parts, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _list_bindings(node: ast.AST) -> Iterator[str]:
    """Yield the names that are bound in `node`, without those of nested scopes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name):
            if isinstance(child.ctx, ast.Store):
                yield child.id
        elif isinstance(child, ast.arg):
            yield child.arg
        elif not isinstance(child, ast.Raise):
            if isinstance(child, ast.FunctionDef | ast.ExceptHandler) and child.name:
                yield child.name
            if not isinstance(child, (*_SCOPES, ast.ClassDef)):
                yield from _list_bindings(child)
