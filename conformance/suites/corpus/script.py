"""Turns a module into a script that runs where this project is not installed."""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
from types import ModuleType

_OUR_PACKAGES = ("exporter", "conformance")
_AVAILABLE = {*sys.stdlib_module_names, "numpy"}


def standalone_source(module: ModuleType) -> str:
    """The module's source, with the source of each of our modules that it imports in place of the import.

    Raises ImportError if the script would need more than the standard library and NumPy.
    """
    source = _spliced(module, set(), is_main=True)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = ["." * node.level + (node.module or "")]
        else:
            continue
        if any(name.partition(".")[0] not in _AVAILABLE for name in names):
            raise ImportError(f"{module.__name__} cannot stand alone: it needs `{ast.unparse(node)}`")
    return source


def _spliced(module: ModuleType, included: set[ModuleType], is_main: bool = False) -> str:
    source = inspect.getsource(module)
    lines, pieces, position = source.split("\n"), [], 0
    for node in ast.parse(source).body:
        if not isinstance(node, ast.ImportFrom):
            continue
        if node.module == "__future__" and not is_main:
            replacement = ""
        elif imported := _our_module(node, module):
            is_new = imported not in included
            included.add(imported)
            replacement = _spliced(imported, included).strip() if is_new else ""
        else:
            continue
        pieces += [*lines[position : node.lineno - 1], replacement]
        position = node.end_lineno or node.lineno
    return "\n".join([*pieces, *lines[position:]])


def _our_module(node: ast.ImportFrom, importer: ModuleType) -> ModuleType | None:
    """The module whose source can stand in for the import: the import must take plain names, unrenamed."""
    name = "." * node.level + (node.module or "")
    if not node.level and name.partition(".")[0] not in _OUR_PACKAGES:
        return None
    module = importlib.import_module(name, importer.__package__)
    return None if hasattr(module, "__path__") or any(alias.asname for alias in node.names) else module
