"""Users' own rules for operators. A rule holds for the rest of the process, and wins over a built-in one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from exporter.errors import UsageError
from exporter.frontend import torch_private
from exporter.ir import Inexpressible

F = TypeVar("F", bound=Callable[..., Any])

_DEEPEST_RECURSION = 16

# For each operator, the latest of its decomposition and the name of its custom call.
USER_RULES: dict[Any, Callable[..., Any] | str] = {}


def _overloads(op: Any) -> list[Any]:
    op = torch_private.operator_of(op)
    if isinstance(op, torch_private.OpOverloadPacket):
        found = [getattr(op, name) for name in op.overloads()]
    elif isinstance(op, torch_private.OpOverload):
        found = [op]
    else:
        raise UsageError(
            f"{op!r} is not an operator; give one such as torch.ops.aten.gelu, "
            "or the result of torch.library.custom_op"
        )
    if not (functional := [it for it in found if not torch_private.schema_of(it).is_mutable]):
        raise UsageError(f"{op} writes to its arguments; a rule is for an operator that returns new tensors")
    return functional


def register_decomposition(op: Any) -> Callable[[F], F]:
    """A decorator for a function that computes `op` with other operators, from the same arguments.

    The operators that it uses are lowered in turn. It may return NotImplemented to leave a call to the
    built-in rule. Without an overload's name, `op` stands for all its overloads.
    """
    overloads = _overloads(op)

    def register(function: F) -> F:
        if not callable(function):
            raise UsageError(f"the decomposition of {op} must be a function, not {function!r}")
        USER_RULES.update(dict.fromkeys(overloads, function))
        return function

    return register


def user_composites() -> dict[Any, Callable[..., Any]]:
    """The decompositions of operators that PyTorch takes apart before tracing, to be used for that."""
    running: list[Any] = []

    def kernel(op: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if running.count(op) > _DEEPEST_RECURSION:
            raise Inexpressible(
                f"the decompositions form a cycle: {' -> '.join(map(str, [*dict.fromkeys(running), op]))}"
            )
        running.append(op)
        try:
            result = function(*args, **kwargs)
        finally:
            running.pop()
        return torch_private.take_apart(op, *args, **kwargs) if result is NotImplemented else result

    return {
        op: functools.partial(kernel, op, function)
        for op, function in USER_RULES.items()
        if callable(function) and torch_private.is_implicit_composite(op)
    }


def register_custom_call(op: Any, name: str) -> None:
    """Keep `op` whole, for a runtime that has its own kernel.

    It becomes a `stablehlo.custom_call` of that name. In ONNX, "domain::Type" names the node.
    """
    if not isinstance(name, str) or not name.rstrip(":.") or name != name.rstrip(":."):
        raise UsageError(f"{name!r} cannot be the name of a custom call")
    overloads = [it for it in _overloads(op) if not torch_private.is_implicit_composite(it)]
    if not overloads:
        raise UsageError(
            f"PyTorch takes {op} apart before it can be traced, so it cannot be kept whole; "
            "wrap it in a torch.library.custom_op"
        )
    USER_RULES.update(dict.fromkeys(overloads, name))
