"""The built-in profile `ethos-u`: TOSA with integers alone, as Arm's compiler Vela takes it."""

from __future__ import annotations

import dataclasses

from exporter import ir
from exporter._support.settings import choice
from exporter.errors import Refusal, UnsupportedError
from exporter.passes import Pass
from exporter.passes.legalize import refusal_of

from . import Tosa

_CONFIGURATIONS = {55: (128, 32, 64, 256), 65: (256, 512), 85: (128, 256, 512, 1024, 2048)}
ACCELERATOR = choice(
    "accelerator", [f"ethos-u{kind}-{macs}" for kind, sizes in _CONFIGURATIONS.items() for macs in sizes]
)
_ADVICE = (
    'An Ethos-U computes on integers alone. Export with --quantize int8 (quantize="int8"), or quantise these '
    "parts of the model, or leave them to the processor."
)


class EthosU(Tosa):
    name = "ethos-u"
    limits = dataclasses.replace(Tosa.limits, takes_levels=True)
    declared_options = (ACCELERATOR,)

    def early_passes(self) -> list[Pass]:
        return [*super().early_passes(), Pass("refuse-floats", _refuse_floats)]


def _refuse_floats(graph: ir.Graph) -> ir.Graph:
    floats = [
        node for node in graph.walk() if any(value.dtype.is_float for value in (*node.inputs, *node.outputs))
    ]
    computing = [node for node in floats if node.inputs and not node.is_a("quantize", "dequantize")]
    computing = [node for node in computing if not node.has(ir.Trait.VIEW)]
    refusals = [refusal_of(node, "it computes in float") for node in computing or floats]
    refusals += [
        Refusal("a result", "it is float", value.name)
        for value in graph.outputs
        if value.dtype.is_float and not value.node
    ]
    if refusals:
        raise UnsupportedError.listing(refusals, _ADVICE)
    return graph


TARGET = EthosU()
