"""Products of dequantised operands, as products of their int8 levels that are scaled afterwards."""

from __future__ import annotations

from typing import NamedTuple

from exporter import ir
from exporter.ir import DType, Trait, Value

from .. import Pass, fuse, optimize
from ..folding import splat_of
from ..rewrite import Rewritten, rewrite
from .finding import is_quantized

# A longer sum of products of two bytes could overflow int32.
_LONGEST_SUM = 2**31 // 255**2


class Levels(NamedTuple):
    """int8 levels with one zero point. The scale broadcasts to them."""

    values: Value
    scale: Value
    zero: int


class Product(NamedTuple):
    """What a layer gives, as `sums * scale + bias`. The channels are along `axis`."""

    x: Levels
    weight: Levels
    node: ir.Node

    @property
    def axis(self) -> int:
        return 1 if self.node.is_a("conv") else self.node.output.rank - 1

    @property
    def scale(self) -> Value:
        each = self.weight.scale
        return self.x.scale * (
            ir.reshape(each, ())
            if each.numel == 1
            else ir.along(ir.flatten(each), self.axis, self.node.output.rank)
        )

    @property
    def bias(self) -> Value | None:
        return self.node.inputs[2] if len(self.node.inputs) > 2 else None

    def sums(self) -> Value:
        node, x, weight = self.node, self.x, self.weight
        if node.is_a("conv"):
            return ir.OPS["integer_conv"](x.values, weight.values, zero=x.zero, **node.attrs)
        left, right = x.values, ir.swap_axes(weight.values) if node.attrs.get("transposed") else weight.values
        if node.is_a("linear"):
            left = ir.reshape(left, (ir.product(left.shape[:-1]), left.shape[-1]))
        return ir.reshape(
            ir.OPS["integer_matmul"](left, right, zeros=(x.zero, weight.zero)), node.output.shape
        )


def as_int8(x: Value) -> Value:
    """uint8 levels less 128."""
    if x.dtype is DType.I8:
        return x
    if (node := x.made_by("quantize")) and (zero := splat_of(node.inputs[2])) is not None:
        ends = node.attrs["low"] - 128, node.attrs["high"] - 128
        return ir.quantize(node.inputs[0], node.inputs[1], ir.constant(zero - 128, DType.I8), *ends)
    return ir.convert(ir.convert(x, DType.I32) - 128, DType.I8)


def levels_of(value: Value) -> Levels | None:
    """The levels behind a value that is dequantised, and then at most moved."""
    if (node := value.node) is None:
        return None
    if node.has(Trait.VIEW) and (inner := levels_of(node.inputs[0])) and not inner.scale.rank:
        return inner._replace(values=node.op(inner.values, **node.attrs))
    if not node.is_a("dequantize") or node.inputs[0].dtype not in (DType.I8, DType.U8):
        return None
    x, scale, *point = node.inputs
    if (zero := splat_of(point[0]) if point else 0) is None:
        return None
    scale = ir.reshape(scale, ()) if scale.numel == 1 else scale
    return Levels(as_int8(x), scale, int(zero) - 128 * (x.dtype is DType.U8))


def product_of(node: ir.Node) -> Product | None:
    """For activations with one scale, and weights with one scale or one for each output channel."""
    if not node.is_a("conv", "linear", "matmul") or node.output.dtype is not DType.F32:
        return None
    x, weight = map(levels_of, node.inputs[:2])
    if (
        x is None
        or weight is None
        or x.scale.rank
        or not weight.values.type.is_static
        or not weight.values.numel
    ):
        return None
    shape = weight.values.shape
    channels = 0 if node.is_a("conv") or node.attrs.get("transposed") else len(shape) - 1
    is_by_channel = not weight.scale.rank or weight.scale.shape == ir.replaced(
        (1,) * len(shape), channels, shape[channels]
    )
    terms = shape[-2] if node.is_a("matmul") else weight.values.numel // shape[channels]
    if not is_by_channel or terms > _LONGEST_SUM or (node.is_a("conv") and weight.zero):
        return None
    return Product(x, weight, node)


def multiply_levels(graph: ir.Graph) -> ir.Graph:
    def rule(node: ir.Node) -> Rewritten:
        if (product := product_of(node)) is None:
            return None
        result = ir.convert(product.sums(), DType.F32) * product.scale
        return result if product.bias is None else result + ir.along(product.bias, product.axis, result.rank)

    return optimize(rewrite(fuse(graph), rule)) if is_quantized(graph) else graph


MULTIPLY_LEVELS = Pass("multiply-levels", multiply_levels)
