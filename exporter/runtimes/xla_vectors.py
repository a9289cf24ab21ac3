"""Shares each product of one row with a weight among the cores, which is most of a decoding step.

XLA's CPU back end runs such a product on one thread, but gives a batch of them to a threaded library.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from .refinement import Module, main_function

_LEAST_ELEMENTS = 1 << 16
_BATCHED = (
    "#stablehlo.dot<lhs_batching_dimensions = [0], rhs_batching_dimensions = [0], "
    "lhs_contracting_dimensions = [2], rhs_contracting_dimensions = [2]>"
)


def split_vector_products(module: Module, fixed: Collection[int]) -> None:
    """Works in place, on the products that contract the last axis of one of the `fixed` arguments."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    arguments = main_function(module).regions[0].blocks[0].arguments
    products = [
        use.owner.operation
        for place in fixed
        for use in arguments[place].uses
        if use.owner.name == "stablehlo.dot_general" and use.operand_number == 1
    ]
    with module.context, ir.Location.unknown():
        for product in products:
            row, weight = product.operands
            numbers = stablehlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])
            if weight.type.rank != 2 or numbers.rhs_contracting_dimensions != [1]:
                continue
            (outer, inner), dtype = weight.type.shape, weight.type.element_type
            if math.prod(row.type.shape) != inner or outer % 2 or outer * inner < _LEAST_ELEMENTS:
                continue
            with ir.InsertionPoint(product):
                flat = stablehlo.reshape(ir.RankedTensorType.get([inner], dtype), row)
                rows = stablehlo.broadcast_in_dim(ir.RankedTensorType.get([2, 1, inner], dtype), flat, [2])
                halves = stablehlo.reshape(ir.RankedTensorType.get([2, outer // 2, inner], dtype), weight)
                split = ir.RankedTensorType.get([2, 1, outer // 2], product.result.type.element_type)
                parts = stablehlo.dot_general(split, rows, halves, ir.Attribute.parse(_BATCHED))
                product.result.replace_all_uses_with(stablehlo.reshape(product.result.type, parts))
            product.erase()
