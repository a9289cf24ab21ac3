"""One rule for each operation that is left after `forms`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import DType, Node, Shape
from exporter.ir.ops.windows import Padding, Steps
from exporter.targets.mlir import REDUCTIONS, RuleTable

from .composites import Decomposition
from .emitter import Emitter
from .forms import CROP

RULES = RuleTable()

_SAME_NAME = (
    "abs add and atan2 ceil convert floor log logistic maximum minimum not or rsqrt select shift_left "
    "shift_right_logical sqrt tan tanh xor"
)
_ELEMENTWISE = {name: name for name in _SAME_NAME.split()} | {
    "barrier": "optimization_barrier",
    "bitcast": "bitcast_convert",
    "cos": "cosine",
    "div": "divide",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "mul": "multiply",
    "neg": "negate",
    "plain_power": "power",
    "rem": "remainder",
    "round": "round_nearest_even",
    "shift_right": "shift_right_arithmetic",
    "sin": "sine",
    "sub": "subtract",
}


@RULES(*_ELEMENTWISE)
def _elementwise(e: Emitter, node: Node, *operands: mlir.Value, **_: ir.Attribute) -> mlir.Value:
    return e.op(_ELEMENTWISE[node.op.name], node.output, *operands)


@RULES("eq", "ne", "lt", "le", "gt", "ge")
def _compare(e: Emitter, node: Node, left: mlir.Value, right: mlir.Value) -> mlir.Value:
    return e.compare(node.op.name.upper(), node.output, left, right)


RULES["constant"] = lambda e, node, value: e.constant(value)
RULES["update_slice"] = lambda e, node, *operands, result: e.op(
    "dynamic_update_slice", node.output, *operands
)
RULES["size"] = lambda e, node, size: e.size(size)
RULES["iota"] = lambda e, node, length, dtype: e.iota((length,), 0, dtype)


@RULES("splat")
def _splat(e: Emitter, node: Node, value: np.ndarray, result: ir.TensorType) -> mlir.Value:
    return e.op("constant", node.output, value=e.builder.dense(value, result.shape))


@RULES("reshape")
def _reshape(e: Emitter, node: Node, x: mlir.Value, shape: Shape) -> mlir.Value:
    if ir.is_static(shape):
        return e.op("reshape", node.output, x)
    return e.op("dynamic_reshape", node.output, x, e.sizes(shape))


@RULES("broadcast_in_dim")
def _broadcast(
    e: Emitter, node: Node, x: mlir.Value, axes: tuple[int, ...], result: ir.TensorType
) -> mlir.Value:
    dimensions = e.builder.integers(axes)
    if result.is_static:
        return e.op("broadcast_in_dim", node.output, x, broadcast_dimensions=dimensions)
    shape = e.sizes(result.shape)
    return e.op("dynamic_broadcast_in_dim", node.output, x, shape, broadcast_dimensions=dimensions)


@RULES("transpose")
def _transpose(e: Emitter, node: Node, x: mlir.Value, permutation: tuple[int, ...]) -> mlir.Value:
    return e.op("transpose", node.output, x, permutation=e.builder.integers(permutation))


@RULES("reverse")
def _reverse(e: Emitter, node: Node, x: mlir.Value, axes: tuple[int, ...]) -> mlir.Value:
    return e.op("reverse", node.output, x, dimensions=e.builder.integers(axes))


@RULES("concat")
def _concat(e: Emitter, node: Node, *parts: mlir.Value, axis: int) -> mlir.Value:
    return e.op("concatenate", node.output, *parts, dimension=e.builder.integer(axis))


@RULES("slice")
def _slice(e: Emitter, node: Node, x: mlir.Value, starts: Shape, limits: Shape, steps: Shape) -> mlir.Value:
    bounds = {"start_indices": starts, "limit_indices": limits, "strides": steps}
    return e.op(
        "slice", node.output, x, **{name: e.builder.integers(sizes) for name, sizes in bounds.items()}
    )


@RULES("pad", CROP.name)
def _pad(
    e: Emitter, node: Node, *operands: mlir.Value, low: Shape, high: Shape, interior: Shape, **_: ir.Attribute
) -> mlir.Value:
    amounts = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    if not ir.is_static((*low, *high)):
        return e.op("dynamic_pad", node.output, *operands, *map(e.sizes, amounts.values()))
    return e.op("pad", node.output, *operands, **{k: e.builder.integers(v) for k, v in amounts.items()})


@RULES(*REDUCTIONS)
def _reduce(e: Emitter, node: Node, x: mlir.Value, axes: tuple[int, ...]) -> mlir.Value:
    combine = node.op.combine
    start = e.identity(combine, node.output.dtype)
    return e.combining("reduce", node, combine, x, start, dimensions=e.builder.integers(axes))


def _unless_all(e: Emitter, default: int, **steps: Steps) -> dict[str, mlir.Attribute]:
    return {name: e.builder.integers(amounts) for name, amounts in steps.items() if set(amounts) != {default}}


def _padding(e: Emitter, padding: Padding) -> dict[str, mlir.Attribute]:
    return {"padding": e.builder.dense(np.array(padding, np.int64))} if any(map(any, padding)) else {}


@RULES("reduce_window")
def _reduce_window(
    e: Emitter,
    node: Node,
    x: mlir.Value,
    combine: str,
    window: Steps,
    strides: Steps,
    dilations: Steps,
    **rest: ir.Attribute,
) -> mlir.Value:
    attributes = _unless_all(e, 1, window_strides=strides, window_dilations=dilations)
    attributes.update(_padding(e, rest["padding"]), window_dimensions=e.builder.integers(window))
    return e.combining(
        "reduce_window", node, combine, x, e.identity(combine, node.output.dtype), **attributes
    )


def _numbers(e: Emitter, kind: str, **fields: int | Sequence[int]) -> mlir.Attribute:
    listed = (
        f"{name} = {entry if isinstance(entry, int) else list(entry)}"
        for name, entry in fields.items()
        if entry != ()
    )
    return e.builder.parse(f"#stablehlo.{kind}<{', '.join(listed)}>")


def _precision(e: Emitter, node: Node) -> dict[str, mlir.Attribute]:
    """By default a TPU rounds float32 operands to bfloat16, and a GPU to TF32."""
    if node.inputs[0].dtype is not DType.F32:
        return {}
    return {
        "precision_config": e.builder.parse("[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]")
    }


@RULES("dot_general")
def _dot_general(
    e: Emitter,
    node: Node,
    left: mlir.Value,
    right: mlir.Value,
    batch: tuple[tuple[int, ...], tuple[int, ...]],
    contracting: tuple[tuple[int, ...], tuple[int, ...]],
    **_: ir.Attribute,
) -> mlir.Value:
    numbers = _numbers(
        e,
        "dot",
        lhs_batching_dimensions=batch[0],
        rhs_batching_dimensions=batch[1],
        lhs_contracting_dimensions=contracting[0],
        rhs_contracting_dimensions=contracting[1],
    )
    return e.op("dot_general", node.output, left, right, dot_dimension_numbers=numbers, **_precision(e, node))


@RULES("convolution")
def _convolution(
    e: Emitter,
    node: Node,
    *operands: mlir.Value,
    layouts: tuple[str, str],
    padding: Padding,
    steps: dict[str, Steps],
    groups: tuple[int, int],
    **_: ir.Attribute,
) -> mlir.Value:
    spatial = ", ".join(map(str, range(len(padding))))
    left, right, result = (f"[{layout}, {spatial}]" for layout in (*layouts, "b, f"))
    attributes = {
        "dimension_numbers": e.builder.parse(f"#stablehlo.conv<{left}x{right}->{result}>"),
        "feature_group_count": e.builder.integer(groups[0]),
        "batch_group_count": e.builder.integer(groups[1]),
        **_unless_all(e, 1, **steps),
        **_precision(e, node),
    }
    if ir.is_static(amounts := sum(padding, ())):
        return e.op("convolution", node.output, *operands, **attributes, **_padding(e, padding))
    pairs = e.op("reshape", e.builder.tensor((len(padding), 2), DType.I64), e.sizes(amounts))
    return e.op("dynamic_conv", node.output, *operands, pairs, **attributes)


@RULES("take", "gather")
def _gather(e: Emitter, node: Node, x: mlir.Value, indices: mlir.Value, axis: int) -> mlir.Value:
    source, index = node.inputs
    others = tuple(other for other in range(source.rank) if other != axis)
    ones = tuple(ir.smin(size, 1) for size in source.shape)
    if node.is_a("take"):
        sizes = ir.replaced(source.shape, axis, ones[axis])
        layout = {"offset_dims": tuple(other if other < axis else other + index.rank - 1 for other in others)}
    else:
        sizes, layout = ones, {"operand_batching_dims": others, "start_indices_batching_dims": others}
    numbers = _numbers(
        e,
        "gather",
        **layout,
        collapsed_slice_dims=[axis],
        start_index_map=[axis],
        index_vector_dim=index.rank,
    )
    if ir.is_static(sizes):
        slices = e.builder.integers(sizes)
        return e.op("gather", node.output, x, indices, dimension_numbers=numbers, slice_sizes=slices)
    return e.op("dynamic_gather", node.output, x, indices, e.sizes(sizes), dimension_numbers=numbers)


@RULES("put", "scatter")
def _scatter(e: Emitter, node: Node, *operands: mlir.Value, axis: int, combine: str) -> mlir.Value:
    others = tuple(other for other in range(node.output.rank) if other != axis)
    keys = ["input_batching_dims", "scatter_indices_batching_dims"]
    numbers = _numbers(
        e,
        "scatter",
        **dict.fromkeys(["update_window_dims"] if node.is_a("put") else keys, others),
        inserted_window_dims=[axis],
        scatter_dims_to_operand_dims=[axis],
        index_vector_dim=node.inputs[1].rank,
    )
    return e.combining("scatter", node, combine, *operands, scatter_dimension_numbers=numbers)


@RULES("sort")
def _sort(e: Emitter, node: Node, x: mlir.Value, axis: int, descending: bool) -> list[mlir.Value]:
    builder, dtype = e.builder, node.inputs[0].dtype
    operands = [x, e.iota(node.inputs[0].shape, axis, DType.I64)]
    attributes = {"dimension": builder.integer(axis), "is_stable": builder.attribute(True)}
    operation = builder.operation(
        "stablehlo.sort", [operand.type for operand in operands], operands, attributes, 1
    )
    key, position, flag = (builder.tensor((), element) for element in (dtype, DType.I64, DType.BOOL))
    with builder.block(operation.regions[0], [key, key, position, position]) as arguments:
        low, high = arguments[1::-1] if descending else arguments[:2]
        before = e.compare("LT", flag, low, high)
        if dtype.is_float:  # NaN goes above every number.
            only_high = e.op("and", flag, e.compare("EQ", flag, low, low), e.compare("NE", flag, high, high))
            before = e.op("or", flag, before, only_high)
        e.end(before)
    return list(operation.results)


@RULES("cond")
def _cond(
    e: Emitter, node: Node, flag: mlir.Value, *operands: mlir.Value, then: ir.Graph, otherwise: ir.Graph
) -> list[mlir.Value]:
    types = [e.builder.type_of(value) for value in node.outputs]
    operation = e.builder.operation("stablehlo.if", types, [flag], regions=2)
    for region, graph in zip(operation.regions, (then, otherwise), strict=True):
        with e.block(region):
            e.end(*e.graph(graph, operands))
    return list(operation.results)


@RULES("while")
def _while(e: Emitter, node: Node, *operands: mlir.Value, test: ir.Graph, body: ir.Graph) -> list[mlir.Value]:
    carried, fixed = operands[: len(node.outputs)], operands[len(node.outputs) :]
    types = [value.type for value in carried]
    operation = e.builder.operation("stablehlo.while", types, carried, regions=2)
    for region, graph in zip(operation.regions, (test, body), strict=True):
        with e.block(region, types) as arguments:
            e.end(*e.graph(graph, [*arguments, *fixed]))
    return list(operation.results)


@RULES("custom_call")
def _custom_call(
    e: Emitter,
    node: Node,
    *operands: mlir.Value,
    name: str,
    results: tuple[ir.TensorType, ...],
    config: tuple[tuple[str, object], ...],
) -> list[mlir.Value]:
    builder = e.builder
    attributes = {
        "call_target_name": builder.string(name),
        "backend_config": builder.attribute(dict(config)),
        "api_version": builder.integer(4, "i32"),  # The typed interface, whose configuration is a dictionary.
    }
    if not all(type.is_static for type in results):
        places = np.arange(len(results), dtype=np.int64) + len(operands)
        attributes["indices_of_shape_operands"] = builder.dense(places)
        operands += tuple(e.sizes(type.shape) for type in results)
    types = [builder.type_of(value) for value in node.outputs]
    return list(builder.operation("stablehlo.custom_call", types, operands, attributes).results)


@RULES("composite")
def _composite(
    e: Emitter,
    node: Node,
    *operands: mlir.Value,
    name: str,
    config: dict[str, ir.Attribute],
    decomposition: Decomposition,
    **_: ir.Attribute,
) -> list[mlir.Value]:
    builder, graph = e.builder, decomposition.graph
    operands += tuple(e.size(graph.scope[symbol]) for symbol in decomposition.symbols)
    key = (decomposition, *(value.type for value in operands))
    symbol_name = f"{name}_{len(e.functions)}"

    def body(arguments: list[mlir.Value]) -> list[mlir.Value]:
        inner, count = Emitter(builder, RULES, e.functions), len(graph.inputs)
        inner.bind_sizes(graph.inputs, arguments[:count])
        for symbol, value in zip(decomposition.symbols, arguments[count:], strict=True):
            inner.bind_symbol(symbol, value)
        results = inner.graph(graph, arguments[:count])
        e.functions[key] = symbol_name, [value.type for value in results]
        return results

    if key not in e.functions:
        e.functions[key] = None  # Holds the number while inner composites take theirs.
        builder.function(symbol_name, key[1:], body)
    emitted = e.functions[key]
    assert emitted is not None
    function, types = emitted
    attributes = {
        "name": builder.string(f"exporter.{name}"),
        "composite_attributes": builder.attribute(config),
        "decomposition": builder.parse(f"@{function}"),
    }
    return list(builder.operation("stablehlo.composite", types, operands, attributes).results)
