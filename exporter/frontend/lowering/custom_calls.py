"""An operator that the user wants whole, as a custom call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from exporter import ir

from .pairs import Complex, packed


def _is_operand(item: Any) -> bool:
    return isinstance(item, (ir.Value, Complex, ir.SymSize))


def _plain(item: Any) -> Any:
    if isinstance(item, (list, tuple)):
        return tuple(map(_plain, item))
    if isinstance(item, complex):
        return item.real, item.imag
    return item.value if isinstance(item, ir.DType) else item if isinstance(item, (int, float)) else str(item)


def custom_call(
    name: str, arguments: Mapping[str, Any], results: list[ir.TensorType]
) -> tuple[ir.Value, ...]:
    """Tensors, and numbers known only at run time, are operands in order. The rest are attributes."""
    operands: list[ir.Value] = []
    config = {}
    for key, argument in arguments.items():
        items = argument if isinstance(argument, list) else [argument]
        if any(map(_is_operand, items)):
            given = [item for item in items if item is not None]
            operands += [
                packed(item) if isinstance(item, (ir.Value, Complex)) else ir.constant(item) for item in given
            ]
        elif argument is not None:
            config[key] = _plain(argument)
    return ir.custom_call(name, operands, results, config)
