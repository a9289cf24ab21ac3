"""What this target lacks for quantised models."""

from __future__ import annotations

from exporter import ir
from exporter.errors import UnsupportedError
from exporter.passes.legalize import refusal_of
from exporter.passes.quantization.finding import argument_behind

_ADVICE = (
    "TPU-MLIR makes int8 from a float module and a calibration table, which this target does not write. "
    "Export the float model, and quantise it with TPU-MLIR's run_calibration and model_deploy."
)


def refuse_int8_layers(graph: ir.Graph) -> ir.Graph:
    """Fake quantisation, and weights that are only widened, are float arithmetic and stay."""
    rounding = [node for node in graph.walk() if node.is_a("quantize")]
    widened = (node.inputs[0] for node in graph.walk() if node.is_a("dequantize"))
    if rounding and any(argument_behind(levels) is not None for levels in widened):
        reason = "the top dialect has no int8 layers"
        raise UnsupportedError.listing([refusal_of(node, reason) for node in rounding], _ADVICE)
    return graph
