"""Keeps XLA from subtracting a rounded maximum from a product that it has not rounded."""

from __future__ import annotations

import math

from exporter import ir
from exporter.departures import Reproducer, for_xla
from exporter.ir import Trait, Value
from exporter.passes.rewrite import Rewritten, rewrite_nodes

ROUNDED_PRODUCTS = for_xla(
    "rounded-products",
    "XLA on the CPU computes a product again inside a later subtraction, as one fused multiply-add. A "
    "product less its own maximum is then not 0, and the `exp` in a softmax of large scores overflows.",
    "A `select` on NaN behind such a product, which changes no value but has XLA round it.",
    "softmax and `logsumexp` of scaled scores past about 1e9 are NaN or infinite on XLA",
    needs={"stablehlo": ["stablehlo.compare", "stablehlo.select"]},
    reproducer=Reproducer(
        "stablehlo",
        "lambda x: (x * 0.3).softmax(-1)",
        "torch.linspace(-1e12, 1e12, 512).reshape(32, 16)",
        only="on a processor with fused multiply-add",
    ),
)
# These both find a maximum and subtract it, where they are kept whole.
_SHIFTING = ("softmax", "log_softmax")


def round_products(graph: ir.Graph) -> ir.Graph:
    # For each value that holds a product's elements, up to their sign: the multiplication.
    products: dict[Value, ir.Node] = {}
    compared, subtracted = set[ir.Node](), set[ir.Node]()
    for node in graph.walk():
        sources = [products[value] for value in node.inputs if value in products]
        if node.is_a("mul") and node.output.dtype.is_float:
            products[node.output] = node
        elif sources and (node.has(Trait.VIEW) or node.is_a("neg")):
            products[node.output] = sources[0]
        if node.is_a("reduce_max", "reduce_min", *_SHIFTING):
            compared.update(sources)
        if node.is_a("sub", *_SHIFTING):
            subtracted.update(sources)
    chosen = compared & subtracted
    return rewrite_nodes(graph, chosen, _rounded) if chosen and ROUNDED_PRODUCTS.applies() else graph


def _rounded(_: ir.Node, node: ir.Node) -> Rewritten:
    product = ir.mul(*node.inputs)
    return ir.select(ir.is_nan(product), math.nan, product)
