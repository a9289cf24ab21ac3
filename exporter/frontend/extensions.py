"""Users' own rules for operators. A rule holds for the rest of the process, and wins over a built-in one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from exporter.errors import UsageError
from exporter.frontend import torch_private
from exporter.frontend.signatures import Operator
from exporter.ir import Inexpressible

F = TypeVar("F", bound=Callable[..., object])

_DEEPEST_RECURSION = 16

# For each operator, the latest of its decomposition and the name of its custom call.
USER_RULES: dict[Any, Callable[..., Any] | str] = {}


def _overloads(op: Operator) -> list[Any]:
    op = torch_private.operator_of(op)
    if isinstance(op, torch_private.OpOverloadPacket):
        found = [getattr(op, name) for name in op.overloads()]
    elif isinstance(op, torch_private.OpOverload):
        found = [op]
    else:
        raise UsageError(
            f"{op!r} is not an operator; pass one such as torch.ops.aten.gelu, "
            "or the result of torch.library.custom_op"
        )
    if not (
        functional := [overload for overload in found if not torch_private.schema_of(overload).is_mutable]
    ):
        raise UsageError(f"{op} writes to its arguments; a rule is for an operator that returns new tensors")
    return functional


def register_decomposition(op: Operator) -> Callable[[F], F]:
    """Return a decorator that registers a function as the decomposition of `op`.

    The function takes the arguments of `op` and computes its results with other PyTorch operators, which
    are lowered in turn. It may return NotImplemented to leave a call to the built-in rule. The registration
    lasts for the process, wins over the built-in rule, and replaces an earlier registration for `op`.

    Args:
        op: An operator such as `torch.ops.aten.gelu`, which stands for all its overloads, one overload
            such as `torch.ops.aten.gelu.default`, or the result of `torch.library.custom_op`.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        UsageError: `op` is not an operator, or writes to its arguments.
    """
    overloads = _overloads(op)

    def register(function: F) -> F:
        if not callable(function):
            raise UsageError(f"the decomposition of {op} must be a function, not {function!r}")
        USER_RULES.update(dict.fromkeys(overloads, function))
        return function

    return register


def user_composites() -> dict[Any, Callable[..., Any]]:
    """The decompositions that replace PyTorch's own for operators that it decomposes before tracing."""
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


def register_custom_call(op: Operator, name: str) -> None:
    """Export `op` as one custom call, for a runtime that has its own kernel.

    The registration lasts for the process, wins over the built-in rule, and replaces an earlier
    registration for `op`.

    Args:
        op: An operator, one of its overloads, or the result of `torch.library.custom_op`.
        name: The target name of the `stablehlo.custom_call`. In ONNX, "domain::Type" names the node.

    Raises:
        UsageError: `name` is not valid, or `op` is not an operator, writes to its arguments, or is
            decomposed by PyTorch before it can be traced.
    """
    if not isinstance(name, str) or not name.rstrip(":.") or name != name.rstrip(":."):
        raise UsageError(f"{name!r} cannot be the name of a custom call")
    overloads = [overload for overload in _overloads(op) if not torch_private.is_implicit_composite(overload)]
    if not overloads:
        raise UsageError(
            f"PyTorch takes {op} apart before it can be traced, so it cannot be kept whole; "
            "wrap it in a torch.library.custom_op"
        )
    USER_RULES.update(dict.fromkeys(overloads, name))
