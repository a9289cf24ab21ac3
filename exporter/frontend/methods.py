"""A method of a module, which is traced and checked like the module itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from exporter.errors import UsageError


class Method:
    """Calls `function`, while tensors go by their paths in `module`, or in one of the `held` objects."""

    def __init__(
        self, function: Callable[..., Any], module: torch.nn.Module, held: Mapping[str, object] | None = None
    ) -> None:
        self.function, self.module, self.held = function, module, dict(held or {})

    @classmethod
    def named(cls, module: torch.nn.Module, name: str) -> Method:
        """`forward` is called through the module, so that the module's hooks run."""
        if not isinstance(module, torch.nn.Module):
            raise UsageError(
                f"entries are the methods of a torch.nn.Module, not of a {type(module).__name__}"
            )
        if not (isinstance(name, str) and name.isidentifier() and callable(getattr(module, name, None))):
            raise UsageError(f"{type(module).__name__} has no method {name!r}")
        return cls(module if name == "forward" else getattr(module, name), module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        is_module = isinstance(self.function, torch.nn.Module)
        return inspect.signature(self.function.forward if is_module else self.function)  # type: ignore[attr-defined]


def module_of(model: object) -> torch.nn.Module | None:
    """The module that owns the model's parameters. A plain function has none."""
    owner = model.module if isinstance(model, Method) else model
    return owner if isinstance(owner, torch.nn.Module) else None


def named_roots(model: object) -> list[tuple[str, object]]:
    """Where a walk over the model's objects starts, so that they get the names that the user knows."""
    if isinstance(model, Method):
        return [("", model.module), *model.held.items(), ("", model.function)]
    return [("", model)]
