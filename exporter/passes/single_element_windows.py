"""Windows that skip elements of their operand, which IREE gets wrong."""

from __future__ import annotations

from exporter import ir
from exporter.departures import Reproducer, for_iree

from .rewrite import Rewritten, rewrite_nodes

SINGLE_ELEMENT_WINDOWS = for_iree(
    "single-element-windows",
    "For strided windows of one element, IREE computes the operand without the gaps between them.",
    "A strided slice.",
    "a strided pool or depthwise convolution with a window of one element is wrong on IREE",
    reproducer=Reproducer(
        "linalg",
        "lambda x: (nn.functional.avg_pool2d(y := x.round(decimals=1), 1, (1, 2)), y.exp().sum())",
        "torch.randn(1, 1, 5, 7)",
    ),
)
SINGLE_WINDOWS = for_iree(
    "single-windows",
    "IREE cannot compile a convolution or a pool whose only window along an axis leaves elements over.",
    "Negative padding, which cuts off the elements that no window reaches.",
    "IREE fails on a convolution or a pool with one window along an axis",
    reproducer=Reproducer("stablehlo", "nn.Conv2d(2, 2, 3, stride=3)", "torch.randn(1, 2, 4, 4)"),
)


def slice_single_element_windows(graph: ir.Graph) -> ir.Graph:
    chosen = {node for node in graph.walk() if _skips_elements(node) and SINGLE_ELEMENT_WINDOWS.applies()}
    return rewrite_nodes(graph, chosen, lambda _, node: _sliced(node, *node.inputs))


def _skips_elements(node: ir.Node) -> bool:
    if not node.is_a("conv", "max_pool", "avg_pool", "max_pool_indices"):
        return False
    window = node.inputs[1].shape[1:] if node.is_a("conv") else node.attrs["window"]
    return set(window) == {1} and max(node.attrs["strides"]) > 1 and 0 not in node.output.shape


def _window_starts(node: ir.Node, x: ir.Value, fill: ir.Operand) -> ir.Value:
    x = ir.pad_spatial(x, node.attrs["padding"], fill)
    for axis, stride in enumerate(node.attrs["strides"], 2):
        x = ir.slice_axis(x, axis, 0, (node.output.shape[axis] - 1) * stride + 1, stride)
    return x


def _sliced(node: ir.Node, x: ir.Value, *weights: ir.Value) -> Rewritten:
    if node.is_a("conv"):
        return ir.conv(_window_starts(node, x, 0), *weights, groups=node.attrs["groups"])
    if node.is_a("max_pool_indices"):
        places = ir.reshape(ir.iota(ir.product(x.shape[2:])), (1, 1, *x.shape[2:]))
        return ir.broadcast(_window_starts(node, places, -1), node.output.shape)
    return _window_starts(node, x, x.dtype.lowest if node.is_a("max_pool") else 0)
