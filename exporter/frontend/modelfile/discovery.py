"""Finds the model among the names that a file defines."""

from __future__ import annotations

import functools
import inspect
import reprlib
import types
from collections.abc import Mapping
from typing import Any

import torch

from exporter.errors import ModelError, UsageError

from .scope import users_code


def find_model(module: types.ModuleType, file: str, name: str | None) -> Any:
    """A module, a function of tensors or an ExportedProgram. `name` is what follows the colon."""
    name = name or _default_name(module, file)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        choices = ", ".join([*_instances(module), *_classes(module)]) or "no module"
        raise UsageError(f"{file} has no {name!r}; it defines {choices}") from None
    if isinstance(found, type):
        found = _instantiate(found, module, file)
    elif _may_be_factory(found):
        found = _call_factory(found, name)
    if not _is_model(found):
        raise UsageError(f"{name} in {file} must be a module or a function, not {type(found).__name__}")
    return found


def accepts(function: Any, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def is_function(thing: Any) -> bool:
    return callable(thing) and not isinstance(thing, (type, torch.nn.Module))


def made(module: types.ModuleType, name: str) -> Any:
    """The value of a name, which a function of no arguments may make. None if it is not defined."""
    value: Any = vars(module).get(name)
    if is_function(value) and accepts(value):
        with users_code(f"{name}()"):
            return value()
    return value


def _is_model(thing: Any) -> bool:
    return callable(thing) or isinstance(thing, torch.export.ExportedProgram)


def _classes(module: types.ModuleType) -> dict[str, type]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, torch.nn.Module)
        if value.__module__ == module.__name__ and value.__name__ == name
    }


def _instances(module: types.ModuleType) -> dict[str, torch.nn.Module]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, torch.nn.Module) and name != "loss_fn"
        if type(value).__module__ != torch.nn.MSELoss.__module__
    }


def _default_name(module: types.ModuleType, file: str) -> str:
    names, classes, instances = vars(module), _classes(module), _instances(module)
    if "model" in names and not isinstance(names["model"], types.ModuleType):
        return "model"
    if isinstance(names.get("Model"), type) and "get_inputs" in names:
        return "Model"
    if len(classes) == 1:
        # The file's own instance may have been given weights, or wrapped in a larger model.
        (only,) = classes.values()
        instances = {
            name: instance
            for name, instance in instances.items()
            if any(type(m) is only for m in instance.modules())
        }
    candidates = list(instances or classes) if len(classes) <= 1 else [*instances, *classes]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise UsageError(
            f"{file} defines no `model`, and could mean any of {', '.join(candidates)}. "
            f"Name one, as in {file}:{(list(instances) or candidates)[-1]}"
        )
    raise UsageError(
        f"{file} defines no `model` and no module class. Define `model` and `example_inputs` "
        f"outside any `__main__` guard, or name a function, as in {file}:build"
    )


def _instantiate(cls: type, module: types.ModuleType, file: str) -> Any:
    given = made(module, "get_init_inputs")
    forms: list[tuple[Any, Any]] = []
    if isinstance(given, Mapping):
        forms.append(((), given))
    elif isinstance(given, (list, tuple)):
        if len(given) == 2 and isinstance(given[0], (list, tuple)) and isinstance(given[1], Mapping):
            forms.append((given[0], given[1]))
        forms.append((given, {}))
    elif given is not None:
        forms.append(((given,), {}))
    if not forms or (cls.__name__ != "Model" and "Model" in vars(module)):
        forms.append(((), {}))
    for args, kwargs in forms:
        if accepts(cls, *args, **kwargs):
            with users_code(f"creating {cls.__name__}"):
                return cls(*args, **kwargs)
    if given is not None:
        raise UsageError(
            f"get_init_inputs() gives {reprlib.repr(given)}, which {_signature(cls)} does not take"
        )
    raise UsageError(
        f"{_signature(cls)} needs arguments. "
        f"In {file}, define `model = {cls.__name__}(...)` or get_init_inputs()"
    )


def _signature(cls: type) -> str:
    return f"{cls.__name__}{inspect.signature(cls)}"


def _may_be_factory(thing: Any) -> bool:
    if not is_function(thing) or not accepts(thing):
        return False
    return all(
        parameter.kind is not parameter.VAR_POSITIONAL
        for parameter in inspect.signature(thing).parameters.values()
    )


def _call_factory(function: Any, name: str) -> Any:
    """The model that the function builds. A function that builds no model is itself the model."""
    defaults = [parameter.default for parameter in inspect.signature(function).parameters.values()]
    may_take_tensors = bool(defaults) and all(
        default is None or default is inspect.Parameter.empty for default in defaults[:1]
    )
    try:
        with users_code(f"{name}()"):
            result = function()
    except ModelError as error:
        if may_take_tensors and isinstance(error.__cause__, (TypeError, AttributeError, KeyError)):
            return function
        raise
    parts = result if isinstance(result, (tuple, list)) else [result]
    if result is None and not may_take_tensors:
        raise UsageError(f"{name}() returned nothing; it must return the model")
    return result if any(map(_is_model, parts)) else function
