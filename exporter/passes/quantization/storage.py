"""int4, uint4 and float8 for targets and runtimes that lack them: as bytes, with arithmetic to read them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from exporter import ir
from exporter.ir import DType, TensorType, Trait, Value

from .. import optimize
from ..legalize import refusal_of, refuse
from ..rewrite import Rewritten, copy_nodes, rewrite
from ..stored import STORED, Weight, weight_of
from .finding import argument_behind

_LEAST_PACKED = 64  # Elements.


def nibble_type(*arrays: np.ndarray) -> DType | None:
    """int4 or uint4, if that holds all these int8 or uint8 values."""
    dtype = {"int8": DType.I4, "uint8": DType.U4}.get(arrays[0].dtype.name)
    if dtype is None or arrays[0].size < _LEAST_PACKED:
        return None
    return (
        dtype
        if all(dtype.lowest <= array.min() and array.max() <= dtype.highest for array in arrays)
        else None
    )


def packable_weights(graph: ir.Graph, arrays: Mapping[str, np.ndarray]) -> dict[str, DType]:
    """Of these weights, the levels that fit four bits."""
    levels = (node.inputs[0] for node in graph.nodes if node.is_a("dequantize"))
    sources = (argument_behind(lookup.inputs[0] if (lookup := x.made_by("take")) else x) for x in levels)
    names = {
        source.name for source in sources if source is not None and source.rank and source.shape[-1] % 2 == 0
    }
    return {name: dtype for name in sorted(names & arrays.keys()) if (dtype := nibble_type(arrays[name]))}


def pack_weights(graph: ir.Graph, packed: Mapping[str, DType]) -> ir.Graph:
    """These inputs become bytes that hold two elements each."""
    result, new = ir.Graph(graph.scope), {}
    with ir.building(result):
        for value in graph.inputs:
            if value.name in packed:
                halved = TensorType((*value.shape[:-1], value.shape[-1] // 2), DType.U8)
                new[value] = ir.OPS["unpack"](result.add_input(halved, value.name), dtype=packed[value.name])
            else:
                new[value] = result.add_input(value.type, value.name)
        result.outputs = copy_nodes(graph, new)
    return optimize(rewrite(result, look_up_before_unpacking))


def look_up_before_unpacking(node: ir.Node) -> Rewritten:
    unpack = node.inputs[0].made_by("unpack") if node.is_a("take") else None
    if unpack is None or node.attrs["axis"] == unpack.output.rank - 1:
        return None
    return unpack.op(node.op(unpack.inputs[0], node.inputs[1], **node.attrs), **unpack.attrs)


def float8_as_bytes(graph: ir.Graph, supports: Callable[[ir.Node], bool]) -> ir.Graph:
    """Only a stored weight that the target dequantises by itself stays float8."""
    values = [*graph.inputs, *(value for node in graph.walk() for value in node.outputs)]
    if not any(map(_is_float8, values)):
        return graph
    result = ir.Graph(graph.scope)
    new = {
        value: result.add_input(
            TensorType(value.shape, DType.U8) if _is_float8(value) else value.type, value.name
        )
        for value in graph.inputs
    }
    with ir.building(result) as cursor:
        for node in graph.nodes:
            cursor.origin, operands = node.origin, [new[value] for value in node.inputs]
            if (
                node.is_a("dequantize")
                and _is_float8(x := node.inputs[0])
                and (weight := weight_of(x))
                and supports(node)
            ):
                results = node.op(STORED(weight=weight), *operands[1:])
            elif any(map(_is_float8, (*node.inputs, *node.outputs, *_inner_values(node)))):
                results = _on_bytes(node, operands)
            else:
                results = node.op(*operands, **node.attrs)
            new.update(zip(node.outputs, ir.as_values(results), strict=True))
    result.outputs = [new[value] for value in graph.outputs]
    return optimize(result)


def _is_float8(value: Value) -> bool:
    return value.dtype.is_storage and value.dtype.bits == 8


def _inner_values(node: ir.Node) -> list[Value]:
    return [value for region in node.regions for inner in region.walk() for value in inner.outputs]


def _on_bytes(node: ir.Node, operands: list[Value]) -> Value:
    if weight := weight_of(node.outputs[0]):
        return STORED(weight=Weight(weight.name, weight.array.view(np.uint8)))
    if node.is_a("constant"):
        return ir.constant(node.attrs["value"].view(np.uint8))
    if node.is_a("bitcast"):
        return ir.bitcast(operands[0], DType.U8 if _is_float8(node.output) else node.output.dtype)
    if node.has(Trait.MOVES_DATA) or node.is_a("select"):
        return node.op(*operands, **node.attrs)
    if not node.is_a("convert", "dequantize"):
        raise refuse([refusal_of(node, "float8 is only stored, moved and converted; widen it to compute")])
    x = _decoded(operands[0], node.inputs[0].dtype) if _is_float8(node.inputs[0]) else operands[0]
    if node.is_a("dequantize"):
        assert node.op.expand
        return node.op.expand(x, operands[1])
    dtype = node.output.dtype
    return _encoded(ir.convert(x, DType.F32), dtype) if _is_float8(node.output) else ir.convert(x, dtype)


def _numbers(dtype: DType) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float32)


def _decoded(bits: Value, dtype: DType) -> Value:
    return ir.take(ir.constant(_numbers(dtype)), ir.convert(bits, DType.I32))


def _encoded(x: Value, dtype: DType) -> Value:
    """The nearest number, with ties to even. As in PyTorch, e4m3 saturates, and e5m2 overflows."""
    numbers, size = _numbers(dtype)[:128], ir.abs_(x)
    finite = numbers[np.isfinite(numbers)].astype(np.float64)
    if dtype is DType.F8E5M2:
        finite = np.append(finite, 2 * finite[-1] - finite[-2])  # Where infinity would lie.
    middles = ((finite[:-1] + finite[1:]) / 2).astype(np.float32)
    # The least size of each code: a tie belongs to the even one. A binary search then finds the code.
    least = np.where(np.arange(len(middles)) % 2, middles, np.nextafter(middles, np.float32(np.inf)))
    table = ir.constant(np.concatenate([[0], least, [np.nan] * (127 - len(least))]), DType.F32)
    code = ir.full(x.shape, 0, DType.I32)
    for bit in (64, 32, 16, 8, 4, 2, 1):
        code = ir.select(size >= ir.take(table, code + bit), code + bit, code)
    is_negative = (x < 0) | (ir.eq(x, 0) & (1 / x < 0))
    return ir.convert(ir.select(ir.is_nan(x), 127, ir.select(is_negative, code + 128, code)), DType.U8)
