"""One rule for each operation that TOSA 1.0 has, and the dtypes that its profiles allow it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import DType, Node
from exporter.passes.fallbacks.angles import LARGE_ANGLES
from exporter.passes.fallbacks.weaker import PLAIN_POW, PLAIN_TANH, RECIPROCAL, SMALL_SIN, WHOLE_TO_INT
from exporter.passes.folding import splat_of
from exporter.targets.mlir import RuleTable
from exporter.targets.rules import Condition

from .departures import INFINITE_EXTREMES, NESTED_BRANCHES, SMALL_TANH
from .emitter import Emitter, Tensor

# The limits of level 8K.
MOST_OPERANDS, LARGEST_BYTES, DEEPEST_NESTING = 64, 2**31 - 1, 6

FLOATS = frozenset({DType.F32, DType.F16, DType.BF16})
NUMBERS = FLOATS | {DType.I32}
_INTEGERS = frozenset({DType.I8, DType.U8, DType.I16, DType.I32})
DTYPES = FLOATS | _INTEGERS | {DType.BOOL}

RULES = RuleTable()


def _direct(
    name: str, operation: str, dtypes: Collection[DType], swapped: bool = False, when: Condition | None = None
) -> None:
    def emit(e: Emitter, node: Node, *operands: Tensor) -> Tensor:
        return e.elementwise(operation, node.output.dtype, *operands[:: -1 if swapped else 1])

    RULES(name, dtypes=dtypes, when=when)(emit)


for _name in ("exp", "log", "rsqrt", "erf", "floor", "ceil"):
    _direct(_name, _name, FLOATS)
for _name in ("add", "sub", "abs", "maximum", "minimum"):
    _direct(_name, _name, NUMBERS)
_direct("logistic", "sigmoid", FLOATS)
_direct("tanh", "tanh", FLOATS, when=lambda node: node.output.dtype.is_half or not SMALL_TANH.applies())
for _name in ("sin", "cos"):
    _direct(_name, _name, FLOATS, when=lambda node: not LARGE_ANGLES.applies())
_direct(RECIPROCAL.name, "reciprocal", FLOATS)
_direct(PLAIN_TANH.name, "tanh", FLOATS)
_direct(SMALL_SIN.name, "sin", FLOATS)
_direct(PLAIN_POW.name, "pow", FLOATS)
_direct(WHOLE_TO_INT.name, "cast", FLOATS)
_direct("div", "intdiv", {DType.I32})
_direct("shift_left", "logical_left_shift", _INTEGERS)
_direct("shift_right_logical", "logical_right_shift", _INTEGERS)
_direct("eq", "equal", NUMBERS)
_direct("gt", "greater", NUMBERS)
_direct("ge", "greater_equal", NUMBERS)
_direct("lt", "greater", NUMBERS, swapped=True)
_direct("le", "greater_equal", NUMBERS, swapped=True)
_direct("select", "select", DTYPES)


def _bitwise(e: Emitter, node: Node, *operands: Tensor) -> Tensor:
    family = "logical" if node.output.dtype is DType.BOOL else "bitwise"
    return e.elementwise(f"{family}_{node.op.name}", node.output.dtype, *operands)


for _name in ("not", "and", "or", "xor"):
    RULES(_name, dtypes=DTYPES)(_bitwise)


@RULES("mul", dtypes=NUMBERS)
def _mul(e: Emitter, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return e.elementwise("mul", a.dtype, a, b, extra=[e.filled(0, DType.I8)])


@RULES("neg", dtypes=NUMBERS)
def _neg(e: Emitter, node: Node, x: Tensor) -> Tensor:
    return e.elementwise("negate", x.dtype, x, extra=[e.filled(0, x.dtype)] * 2)


@RULES("shift_right", dtypes=_INTEGERS - {DType.U8})
def _shift_right(e: Emitter, node: Node, x: Tensor, amount: Tensor) -> Tensor:
    return e.elementwise("arithmetic_right_shift", x.dtype, x, amount, round=e.builder.attribute(False))


def _has_cast(node: Node) -> bool:
    source, result = node.inputs[0].dtype, node.output.dtype
    if source.is_float:
        return result.is_float and DType.F32 in (source, result)
    return not result.is_float or source not in (DType.BOOL, DType.U8)


@RULES("convert", dtypes=DTYPES, when=_has_cast)
@RULES("bitcast", dtypes={DType.I8, DType.U8})
def _convert(e: Emitter, node: Node, x: Tensor, dtype: DType) -> Tensor:
    """TOSA has no unsigned type: uint8 is an i8 that is masked when it grows."""
    if {x.dtype, dtype} == {DType.I8, DType.U8}:
        return dataclasses.replace(x, dtype=dtype)
    result = e.cast(x, dtype)
    if x.dtype is DType.U8 and dtype is not DType.BOOL:
        return e.elementwise("bitwise_and", dtype, result, e.like(result, 255))
    return result


RULES("constant", dtypes=DTYPES)(lambda e, node, value: e.constant(value))
RULES("reshape", dtypes=DTYPES)(lambda e, node, x, shape: e.reshape(x, shape))
RULES("transpose", dtypes=DTYPES)(lambda e, node, x, permutation: e.transpose(x, permutation))


@RULES("broadcast", dtypes=DTYPES)
def _broadcast(e: Emitter, node: Node, x: Tensor, shape: ir.Shape) -> Tensor:
    return x.broadcast(shape)


@RULES("slice", dtypes=DTYPES, when=lambda node: set(node.attrs["steps"]) == {1})
def _slice(e: Emitter, node: Node, x: Tensor, starts: ir.Shape, **_: ir.Attribute) -> Tensor:
    return e.slice(x, starts, node.output.shape)


# The fill of a pad is a compile-time constant.
@RULES(
    "pad",
    dtypes=DTYPES,
    when=lambda node: not any(node.attrs["interior"]) and splat_of(node.inputs[1]) is not None,
)
def _pad(
    e: Emitter, node: Node, x: Tensor, fill: Tensor, low: ir.Shape, high: ir.Shape, **_: ir.Attribute
) -> Tensor:
    amounts = e.sizes([amount for ends in zip(low, high, strict=True) for amount in ends])
    number = splat_of(node.inputs[1])
    assert number is not None
    return e.op("pad", node.output.shape, x.dtype, x, amounts, e.filled(number, x.dtype))


@RULES("concat", dtypes=DTYPES - {DType.I16})
def _concat(e: Emitter, node: Node, *parts: Tensor, axis: int) -> Tensor:
    if len(parts) > MOST_OPERANDS:
        runs = (parts[at : at + MOST_OPERANDS] for at in range(0, len(parts), MOST_OPERANDS))
        return _concat(e, node, *(_concat(e, node, *run, axis=axis) for run in runs), axis=axis)
    shape = ir.replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else e.op("concat", shape, parts[0].dtype, *parts, axis=e.axis(axis))


@RULES("reverse", dtypes=DTYPES)
def _reverse(e: Emitter, node: Node, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        x = e.op("reverse", x.shape, x.dtype, x, axis=e.axis(axis))
    return x


def _reduce(e: Emitter, node: Node, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    def reduced(name: str, x: Tensor) -> Tensor:
        for axis in reversed(axes):
            if x.shape[axis] != 1:
                x = e.op(name, ir.replaced(x.shape, axis, 1), x.dtype, x, axis=e.axis(axis))
        return x

    name = "reduce_product" if node.is_a("reduce_prod") else node.op.name
    result = reduced(name, x)
    if node.is_a("reduce_max", "reduce_min") and x.dtype.is_float and INFINITE_EXTREMES.applies():
        edge = x.dtype.identity(node.op.combine)
        only_edges = reduced("reduce_all", e.elementwise("equal", DType.BOOL, x, e.like(x, edge)))
        result = e.elementwise("select", x.dtype, only_edges, e.like(result, edge), result)
    return e.reshape(result, node.output.shape)


RULES("reduce_sum", dtypes={DType.F32, DType.I32})(_reduce)
RULES("reduce_prod", dtypes={DType.F32})(_reduce)
RULES("reduce_max", dtypes=NUMBERS)(_reduce)
RULES("reduce_min", dtypes=NUMBERS)(_reduce)


@RULES("argmax", dtypes=FLOATS)
def _argmax(e: Emitter, node: Node, x: Tensor, axis: int) -> Tensor:
    return e.op("argmax", node.output.shape, DType.I32, x, axis=e.axis(axis))


def _gather_rows(e: Emitter, table: Tensor, places: Tensor) -> Tensor:
    """[batch, rows, width] at [batch, count]."""
    return e.op("gather", (*places.shape, table.shape[2]), table.dtype, table, places)


@RULES("take", dtypes=DTYPES - {DType.BOOL})
def _take(e: Emitter, node: Node, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    before, count = ir.product(x.shape[:axis]), ir.product(indices.shape)
    table = e.reshape(x, (before, x.shape[axis], ir.product(x.shape[axis + 1 :])))
    places = e.reshape(indices, (1, count)).broadcast((before, count))
    return e.reshape(_gather_rows(e, table, places), node.output.shape)


@RULES("gather", dtypes=DTYPES - {DType.BOOL})
def _gather(e: Emitter, node: Node, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    before, after = ir.product(x.shape[:axis]), ir.product(x.shape[axis + 1 :])
    table, places = (
        e.transpose(e.reshape(tensor, (before, tensor.shape[axis], after)), (0, 2, 1))
        for tensor in (x, indices)
    )
    rows = before * after
    found = _gather_rows(
        e, e.reshape(table, (rows, x.shape[axis], 1)), e.reshape(places, (rows, places.shape[2]))
    )
    return e.reshape(e.transpose(e.reshape(found, places.shape), (0, 2, 1)), node.output.shape)


@RULES("put", dtypes=DTYPES - {DType.BOOL}, when=lambda node: node.has(ir.Trait.FILLS_ROW))
def _fill_row(e: Emitter, node: Node, x: Tensor, index: Tensor, row: Tensor, **_: ir.Attribute) -> Tensor:
    """A single index cannot repeat, so `scatter` is defined."""
    width = ir.product(x.shape[1:])
    table = e.reshape(x, (1, x.shape[0], width))
    filled = e.op(
        "scatter", table.shape, x.dtype, table, e.reshape(index, (1, 1)), e.reshape(row, (1, 1, width))
    )
    return e.reshape(filled, x.shape)


@RULES("matmul", dtypes=FLOATS)
def _matmul(e: Emitter, node: Node, *operands: Tensor) -> Tensor:
    left, right = (
        e.reshape(operand, (ir.product(operand.shape[:-2]), *operand.shape[-2:])) for operand in operands
    )
    zero = e.filled(0, left.dtype)
    product = e.op("matmul", (*left.shape[:2], right.shape[2]), DType.F32, left, right, zero, zero)
    return e.reshape(e.cast(product, left.dtype), node.output.shape)


def nesting(node: Node) -> int:
    """How many branches and loops lie in one another, this node included."""
    inner = (nesting(other) for region in node.regions for other in region.nodes)
    return 1 + max(inner, default=0) if node.regions else 0


def _fits_a_region(node: Node) -> bool:
    return max(len(node.inputs), len(node.outputs)) <= MOST_OPERANDS and nesting(node) <= DEEPEST_NESTING


def _region(e: Emitter, region: mlir.Region, graph: ir.Graph, passed_on: int | None = None) -> None:
    """A region uses no outer value. It also yields its arguments from `passed_on` on."""
    if passed_on is not None:
        graph = dataclasses.replace(graph, outputs=[*graph.outputs, *graph.inputs[passed_on:]])
    with e.builder.block(region, [e.builder.type_of(value) for value in graph.inputs]) as arguments:
        e.builder.operation("tosa.yield", [], Emitter(e.builder, e.rules).graph(graph, arguments))


def _stays_a_branch(node: Node) -> bool:
    inner = {other.op.name for region in node.regions for other in region.walk() if other.regions}
    return _fits_a_region(node) and not (inner == {"cond"} and NESTED_BRANCHES.applies())


@RULES("cond", dtypes=DTYPES, when=_stays_a_branch)
def _cond(e: Emitter, node: Node, *operands: Tensor, then: ir.Graph, otherwise: ir.Graph) -> list[Tensor]:
    types = [e.builder.type_of(value) for value in node.outputs]
    operation = e.builder.operation("tosa.cond_if", types, [*map(e.value, operands)], regions=2)
    _region(e, operation.regions[0], then)
    _region(e, operation.regions[1], otherwise)
    return [
        Tensor.of(result, value.dtype) for result, value in zip(operation.results, node.outputs, strict=True)
    ]


@RULES("while", dtypes=DTYPES, when=_fits_a_region)
def _while(e: Emitter, node: Node, *operands: Tensor, test: ir.Graph, body: ir.Graph) -> list[Tensor]:
    values = [*map(e.value, operands)]
    operation = e.builder.operation("tosa.while_loop", [value.type for value in values], values, regions=2)
    _region(e, operation.regions[0], test)
    _region(e, operation.regions[1], body, len(node.outputs))
    return [
        Tensor.of(result, value.dtype) for result, value in zip(operation.results, node.outputs, strict=False)
    ]
