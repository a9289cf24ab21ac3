"""Imports a vendor's object by its name."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from exporter.errors import RuntimeUnavailable, UsageError


def import_object(spec: str, kind: str, directory: str) -> Any:
    """`spec` is "package.module:object", and `kind` is what messages call it."""
    module_name, _, attributes = (part.strip() for part in spec.partition(":"))
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise UsageError(f"the {kind} {spec!r} is not of the form package.module:object")
    # A console script lacks the current directory on its path. The vendor's late imports need it too.
    if directory not in sys.path:
        sys.path.append(directory)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise UsageError(f"the {kind} {spec} was not found: no module named {error.name!r}") from None
        raise RuntimeUnavailable(f"the {kind} {spec} cannot start: {error}") from error
    except Exception as error:
        raise RuntimeUnavailable(
            f"the {kind} {spec} cannot start: {type(error).__name__}: {error}"
        ) from error
    try:
        return functools.reduce(getattr, attributes.split("."), module) if attributes else module
    except AttributeError:
        raise UsageError(f"the {kind} {spec} was not found: {module_name} has no {attributes!r}") from None
