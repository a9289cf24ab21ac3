"""The lowest and the highest value that the elements of an integer or bool tensor can have.

A range holds for every input that has the entry function's types, also for one that fails a check.
"""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Callable, MutableMapping
from typing import NamedTuple

from exporter import ir
from exporter.ir import DType, Size, Trait, Value
from exporter.ir.sizes import at_most, bounds, has_extremes

from .folding import splat_of

# How many operations back from a `select` its condition is taken into account.
_DEEPEST_REFINEMENT = 10


class Range(NamedTuple):
    """Both ends are included. An end may be a symbolic size."""

    low: Size
    high: Size

    @staticmethod
    def of_dtype(dtype: DType) -> Range:
        return Range(int(dtype.lowest), int(dtype.highest))

    def within(self, low: Size, high: Size) -> bool:
        return at_most(low, self.low) and at_most(self.high, high)

    def excludes(self, number: int) -> bool:
        return at_most(number + 1, self.low) or at_most(self.high, number - 1)

    @property
    def numbers(self) -> tuple[float, float]:
        """The ends without symbols. An end is infinite where a size has no limit."""
        return bounds(self.low)[0], bounds(self.high)[1]


_TRUE, _FALSE, _EITHER = Range(1, 1), Range(0, 0), Range(0, 1)
_HUGE = 2**64
_ANY = Range(-_HUGE, _HUGE)


class Ranges:
    """`ranges[value]` is the value's range. Each range is computed when first asked for."""

    def __init__(self, graph: ir.Graph | None = None, bits: int = 64) -> None:
        """With the graph, its regions' inputs get the ranges of their operands, and loop counters theirs.

        `bits` is the width in which the target computes integers exactly. A wider result may be anything.
        """
        self._bits = bits
        self._known: MutableMapping[Value, Range] = {}
        self._is_refined = False
        self._holders = {
            value: (node, region, place)
            for node in (graph.walk() if graph else ())
            for region in node.regions
            for place, value in enumerate(region.inputs)
        }

    def __getitem__(self, value: Value) -> Range:
        known, pending = self._known, [value]
        while pending:  # Not recursive, since a chain of operations may be long.
            last = pending[-1]
            missing = [] if last in known else [x for x in _integer_operands(last) if x not in known]
            pending += missing
            if not missing and pending.pop() not in known:
                found = self.unwrapped(last)
                known[last] = found if _fits(found, last.dtype, self._bits) else Range.of_dtype(last.dtype)
        return known[value]

    def unwrapped(self, value: Value) -> Range:
        """The range that the value's operation would give if its dtype had no limits."""
        if (node := value.node) is None:
            return self._of_input(value)
        rule = _RULES.get(node.op.name)
        if node.has(Trait.INT64_RESULT) and "axis" in node.attrs and value is node.outputs[-1]:
            return Range(0, node.inputs[0].shape[node.attrs["axis"]] - 1)
        if rule is None or not (node.is_a(*_FROM_FLOATS) or all(map(_is_whole, node.inputs))):
            return Range.of_dtype(value.dtype)
        return rule(self, node, *node.inputs)

    def _of_input(self, value: Value) -> Range:
        if value in self._holders:
            node, region, place = self._holders[value]
            if node.is_a("cond"):
                return self[node.inputs[place + 1]]
            if node.is_a("while") and place >= len(node.outputs):
                return self[node.inputs[place]]
            if place == 0 and region is node.attrs.get("body") and (limit := counter_limit(node)) is not None:
                return Range(self[node.inputs[0]].low, self[limit].high - 1)
        return Range.of_dtype(value.dtype)

    def where(self, condition: Value, holds: bool, value: Value) -> Range:
        """The value's range at the elements where the condition is `holds`."""
        test = condition.node
        if self._is_refined or test is None or not test.is_a(*_ORDERINGS) or not _is_whole(test.inputs[0]):
            return self[value]
        swapped, strict = _ORDERINGS[test.op.name]
        lesser, greater = test.inputs[::-1] if swapped == holds else test.inputs
        gap, low, high = int(strict == holds), self[lesser], self[greater]
        refined = Ranges(bits=self._bits)
        changed = {
            lesser: Range(low.low, _tighter(low.high, high.high - gap, upper=True)),
            greater: Range(_tighter(high.low, low.low + gap, upper=False), high.high),
        }
        refined._known, refined._is_refined = ChainMap(changed, self._known), True
        self[value]  # Computes the ranges that the condition leaves unchanged.

        @functools.cache
        def follow(x: Value, depth: int) -> bool:
            """Whether x depends, element by element, on a compared value. If so its range is updated."""
            if x in changed or not depth or x.node is None or not x.node.op.elementwise:
                return x in changed
            if not sum(follow(operand, depth - 1) for operand in dict.fromkeys(x.node.inputs)):
                return False
            if _is_whole(x) and _fits(found := refined.unwrapped(x), x.dtype, self._bits):
                changed[x] = found
            return True

        follow(value, _DEEPEST_REFINEMENT)
        return refined[value]


def counter_limit(loop: ir.Node) -> Value | None:
    """For a loop that counts its first operand up by one: the value that the count stays below."""
    test, body = loop.attrs["test"], loop.attrs["body"]
    below, step = test.outputs[0].made_by("lt"), body.outputs[0].made_by("add") if body.outputs else None
    if not (below and step and below.inputs[0] is test.inputs[0] and step.inputs[0] is body.inputs[0]):
        return None
    limit = below.inputs[1]
    is_fixed = limit.node.has(Trait.SOURCE) if limit.node else test.inputs.index(limit) >= len(body.outputs)
    return limit if is_fixed and _is_whole(limit) and splat_of(step.inputs[1]) == 1 else None


def _is_whole(value: Value) -> bool:
    return not value.dtype.is_float


def _integer_operands(value: Value) -> list[Value]:
    node = value.node
    return list(filter(_is_whole, node.inputs)) if node and node.op.name in _RULES else []


def _fits(found: Range, dtype: DType, bits: int) -> bool:
    """A size without a limit is taken to fit 32 bits, since tensors of that size exist."""
    limit = 1 << (bits - 1)
    ends = [end for size in found for end in bounds(size) if dtype.bits < 32 or not math.isinf(end)]
    return all(dtype.lowest <= end <= dtype.highest and -limit <= end < limit for end in ends)


def _as_int(number: float) -> int:
    return int(max(min(number, _HUGE), -_HUGE))


def _numeric(found: Range) -> tuple[int, int]:
    low, high = found.numbers
    return _as_int(low), _as_int(high)


def _extreme(a: Size, b: Size, greater: bool) -> Size | None:
    """None where the expression would nest minima and maxima, which could grow without end."""
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) == greater else a
    return None if has_extremes(a) or has_extremes(b) else (ir.smax if greater else ir.smin)(a, b)


def _tighter(a: Size, b: Size, upper: bool) -> Size:
    found = _extreme(a, b, greater=not upper)
    return (b if has_extremes(a) else a) if found is None else found


def _looser(a: Size, b: Size, upper: bool) -> Size:
    found = _extreme(a, b, greater=upper)
    return _as_int((max if upper else min)(*bounds(a), *bounds(b))) if found is None else found


def _hull(first: Range, *others: Range) -> Range:
    for other in others:
        first = Range(_looser(first.low, other.low, upper=False), _looser(first.high, other.high, upper=True))
    return first


def _maximum(a: Range, b: Range) -> Range:
    return Range(_tighter(a.low, b.low, upper=False), _looser(a.high, b.high, upper=True))


def _minimum(a: Range, b: Range) -> Range:
    return Range(_looser(a.low, b.low, upper=False), _tighter(a.high, b.high, upper=True))


def _add(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high)


def _neg(a: Range) -> Range:
    return Range(-a.high, -a.low)


def _mul(a: Range, b: Range) -> Range:
    if at_most(0, a.low) and at_most(0, b.low):
        return Range(a.low * b.low, a.high * b.high)
    for fixed, other in ((a, b), (b, a)):
        if isinstance(factor := fixed.low, int) and factor == fixed.high:
            return Range(*(other.low * factor, other.high * factor)[:: 1 if factor >= 0 else -1])
    corners = [x * y for x in _numeric(a) for y in _numeric(b)]
    return Range(min(corners), max(corners))


def _div(a: Range, b: Range) -> Range:
    if at_most(0, a.low) and at_most(1, b.low):
        return Range(a.low // b.high, a.high // b.low) if ir.is_static(b) else Range(0, a.high)
    if at_most(1, b.low):
        return _hull(a, _FALSE)
    return _hull(a, _neg(a))


def _rem(a: Range, b: Range) -> Range:
    most = _abs(b).high - 1
    return _hull(_FALSE, _minimum(_maximum(a, Range(-most, -most)), Range(most, most)))


def _abs(a: Range) -> Range:
    return a if at_most(0, a.low) else Range(0, _looser(-a.low, a.high, upper=True))


def _and(a: Range, b: Range) -> Range:
    if a == b == _TRUE:
        return _TRUE
    highs = [side.high for side in (a, b) if at_most(0, side.low)]
    return Range(0, _tighter(highs[0], highs[-1], upper=True)) if highs else _ANY


def _bits(a: Range, b: Range) -> Range:
    """A range for `or` and `xor`, which set no bit above their operands' highest."""
    low, high = _numeric(_hull(a, b))
    return Range(0, (1 << high.bit_length()) - 1) if low >= 0 else _ANY


def _or(a: Range, b: Range) -> Range:
    found = _bits(a, b)
    return found if found is _ANY else Range(_tighter(a.low, b.low, upper=False), found.high)


def _shift_left(a: Range, b: Range) -> Range:
    low, high = _numeric(b)
    return _mul(a, Range(1 << low, 1 << high)) if 0 <= low <= high < 64 else _ANY


def _shift_right(a: Range, b: Range) -> Range:
    (low, high), least = _numeric(a), min(max(_numeric(b)[0], 0), 63)
    return Range(min(low >> least, 0), max(high >> least, 0))


def _verdict(always: bool, never: bool) -> Range:
    return _TRUE if always else _FALSE if never else _EITHER


def _lt(a: Range, b: Range) -> Range:
    return _verdict(at_most(a.high + 1, b.low), at_most(b.high, a.low))


def _not(a: Range) -> Range:
    return Range(1 - a.high, 1 - a.low)


def _eq(a: Range, b: Range) -> Range:
    return _verdict(a.low == a.high == b.low == b.high, _TRUE in (_lt(a, b), _lt(b, a)))


_ON_RANGES = ir.OpTable[Callable[..., Range]](
    {
        "sub": lambda a, b: _add(a, _neg(b)),
        "neg": _neg,
        "mul": _mul,
        "div": _div,
        "rem": _rem,
        "abs": _abs,
        "maximum": _maximum,
        "minimum": _minimum,
        "and": _and,
        "or": _or,
        "xor": _bits,
        "shift_left": _shift_left,
        "shift_right": _shift_right,
        "lt": _lt,
        "gt": lambda a, b: _lt(b, a),
        "ge": lambda a, b: _not(_lt(a, b)),
        "le": lambda a, b: _not(_lt(b, a)),
        "eq": _eq,
        "ne": lambda a, b: _not(_eq(a, b)),
        "concat": _hull,
        "pad": _hull,
    }
)
# For each ordering: whether its second operand is the lesser one, and whether the two must differ.
_ORDERINGS = ir.OpTable(lt=(False, True), le=(False, False), gt=(True, True), ge=(True, False))
_FROM_FLOATS = ir.op_names("convert", "max_pool_indices")
_RULES = ir.OpTable[Callable[..., Range]]()
_RULES(*_ON_RANGES)(lambda ranges, node, *xs: _ON_RANGES[node.op.name](*(ranges[x] for x in xs)))
_RULES("reshape", "transpose", "broadcast", "slice", "reverse", "take", "gather", "sort", "top_k")(
    lambda ranges, node, x, *indices: ranges[x]
)
_RULES("size")(lambda ranges, node: Range(node.attrs["size"], node.attrs["size"]))
_RULES("iota")(lambda ranges, node: Range(0, node.attrs["length"] - 1))
_RULES("nonzero")(lambda ranges, node, mask: Range(0, mask.numel - 1))


@_RULES("add")
def _sum(ranges: Ranges, node: ir.Node, a: Value, b: Value) -> Range:
    """`ir.modulo` adds a `select` to the very value that the select's condition tests."""
    choice = b.made_by("select")
    if choice is None or (test := _ordering_in(choice.inputs[0], ranges)) is None:
        return _add(ranges[a], ranges[b])
    sides = zip((True, False), choice.inputs[1:], strict=True)
    return _hull(*(_add(ranges.where(test, holds, a), ranges[addend]) for holds, addend in sides))


def _ordering_in(condition: Value, ranges: Ranges) -> Value | None:
    """`x < 0` for `x != 0 and (x < 0) != False`, which is how `ir.modulo` tests a remainder's sign."""
    if (both := condition.made_by("and")) is None:
        return None
    nonzero, differs = (operand.made_by("ne") for operand in both.inputs)
    negative = differs.inputs[0].made_by("lt") if differs else None
    if not (nonzero and differs and negative and nonzero.inputs[0] is negative.inputs[0]):
        return None
    zeros = (nonzero.inputs[1], differs.inputs[1], negative.inputs[1])
    return negative.output if all(_is_whole(x) and ranges[x] == _FALSE for x in zeros) else None


@_RULES("constant")
def _constant(ranges: Ranges, node: ir.Node) -> Range:
    array = node.attrs["value"]
    return Range(int(array.min()), int(array.max())) if array.size else _FALSE


@_RULES("in_range")
def _in_range(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    low, high = node.attrs["low"], node.attrs["high"]
    return _minimum(_maximum(ranges[x], Range(low, low)), Range(high, high))


@_RULES("not")
def _invert(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    return _not(ranges[x]) if x.dtype is DType.BOOL else _add(_neg(ranges[x]), Range(-1, -1))


@_RULES("convert")
def _convert(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    if node.output.dtype is DType.BOOL:
        return _not(_eq(ranges[x], _FALSE)) if _is_whole(x) else _EITHER
    return ranges[x] if _is_whole(x) else _ANY


@_RULES("select")
def _select(ranges: Ranges, node: ir.Node, condition: Value, chosen: Value, otherwise: Value) -> Range:
    sides = [(True, chosen, _FALSE), (False, otherwise, _TRUE)]
    return _hull(
        *(ranges.where(condition, holds, x) for holds, x, never in sides if ranges[condition] != never)
    )


@_RULES("reduce_max", "reduce_min")
def _reduce_extreme(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    is_filled = all(at_most(1, x.shape[axis]) for axis in node.attrs["axes"])
    identity = int(x.dtype.identity(node.op.combine))
    return ranges[x] if is_filled else _hull(ranges[x], Range(identity, identity))


@_RULES("reduce_sum")
def _reduce_sum(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    count = ir.product(x.shape[axis] for axis in node.attrs["axes"])
    return _mul(ranges[x], Range(count, count))


@_RULES("cumsum")
def _cumsum(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    return _mul(ranges[x], Range(1, x.shape[node.attrs["axis"]]))


@_RULES("put", "scatter")
def _write(ranges: Ranges, node: ir.Node, x: Value, indices: Value, updates: Value) -> Range:
    if node.attrs["combine"] == "add":
        return _add(ranges[x], _mul(ranges[updates], Range(0, updates.shape[node.attrs["axis"]])))
    return _ANY if node.attrs["combine"] == "mul" else _hull(ranges[x], ranges[updates])


@_RULES("max_pool_indices")
def _pool_positions(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    """A dilated window may hold only padding, and then has no position."""
    is_dense = set(node.attrs["dilations"]) == {1} or not any(map(any, node.attrs["padding"]))
    return Range(0, ir.product(x.shape[2:]) - 1) if is_dense else _ANY


@_RULES("integer_matmul", "integer_conv")
def _sums_of_levels(ranges: Ranges, node: ir.Node, x: Value, weight: Value, *bias: Value) -> Range:
    terms = x.shape[-1] if node.is_a("integer_matmul") else ir.product(weight.shape[1:])
    return functools.reduce(_add, (ranges[each] for each in bias), Range(-terms * 255**2, terms * 255**2))


@_RULES("rescale")
def _rescale(ranges: Ranges, node: ir.Node, x: Value) -> Range:
    (before, after), factors = (
        node.attrs["zeros"],
        zip(node.attrs["multipliers"], node.attrs["shifts"], strict=True),
    )
    largest = max(abs(end - before) for end in ranges[x].numbers)
    most = max(int(largest) * multiplier >> shift for multiplier, shift in factors) + 1
    return Range(after - most, after + most)
