"""Decides how a program's quantised weights are held, and says so in its manifest."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from exporter import ir
from exporter.artifact.manifest import TensorSpec
from exporter.passes import Pass
from exporter.passes.quantization import boundary, finding, storage
from exporter.targets.base import Target


class Levels:
    """`fixed` has the weights that no call changes. The graph is the optimised one."""

    def __init__(self, graph: ir.Graph, target: Target, fixed: Mapping[str, np.ndarray]) -> None:
        self._graph, self._target, self._fixed = graph, target, fixed
        self.is_quantized = finding.is_quantized(graph)
        self.needless: set[str] = set()
        if self.is_quantized:  # PT2E leaves the float weights in the model, unused.
            used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
            unused = fixed.keys() & {value.name for value in graph.inputs if value not in used}
            self._zeros = {name: fixed[name] for name in finding.vanishing_zero_points(graph, fixed)}
            self.needless = unused | self._zeros.keys()
        self.wants_constants = target.inlines_levels and any(node.is_a("quantize") for node in graph.nodes)
        self._packed: dict[str, ir.DType] = {}
        self._boundary: boundary.Boundary = {}

    def passes(self, embedded: Mapping[str, np.ndarray]) -> list[Pass]:
        if not self.is_quantized:
            return []
        target, limits = self._target, self._target.limits
        inlined = embedded if self.wants_constants else self._zeros
        found = [Pass("inline-levels", lambda graph: finding.inline_weights(graph, inlined))]
        if ir.DType.U8 in limits.dtypes and ir.DType.U8 not in limits.passed_as:
            held = {*inlined, *(embedded if target.folds_weights else ())}
            loose = {
                name: x for name, x in self._fixed.items() if name not in held and limits.allows_rank(x.ndim)
            }
            self._packed = storage.packable_weights(self._graph, loose)
            found.append(Pass("pack-levels", lambda graph: storage.pack_weights(graph, self._packed)))
        if limits.takes_levels:
            found.append(Pass("take-levels", lambda graph: boundary.take_levels(graph, self._boundary)))
        return found

    def described(self, spec: TensorSpec, key: str | int) -> TensorSpec:
        """A spec of the legal graph. The key is an input's name, or an output's position."""
        if key in self._packed:
            return dataclasses.replace(spec, packed=self._packed[spec.name].value, reshaped_from=None)
        if (logical := spec.logical_dtype) and logical.startswith("float8"):
            return dataclasses.replace(spec, packed=logical)
        return dataclasses.replace(spec, quantization=self._boundary[key]) if key in self._boundary else spec
