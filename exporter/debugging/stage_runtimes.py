"""Runs the stages before the text as if they were runtimes, to find the first one that goes wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exporter import ir, passes
from exporter.artifact import padding
from exporter.artifact.call_checks import check_call
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import CALLER_ROLES, Role
from exporter.artifact.storage import from_stored, to_stored
from exporter.compiler.stages import Stages
from exporter.errors import InvalidValue, RuntimeFailure
from exporter.frontend.capture.replay import replay
from exporter.frontend.tensors import to_array, to_tensor
from exporter.runtimes.base import Executable, Runtime

STAGES = ("fx", "lowered", "optimized", "legal")


class _Stage(Runtime, Executable):
    def __init__(self, stages: Stages, name: str) -> None:
        self.name = name
        self._stages = stages

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        return self

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        stages, manifest = self._stages, self._stages.artifact.manifest
        arrays = {spec.name: array for spec, array in zip(manifest.inputs, arguments, strict=True)}
        given = {spec.name: arrays[spec.name] for spec in manifest.inputs if spec.role in CALLER_ROLES}
        sizes = check_call(manifest.signature, given)
        if self.name == "legal":
            specs = [spec for spec in stages.manifest_of(stages.legal).inputs if spec.name in stages.embedded]
            arrays |= {spec.name: to_stored(spec, stages.embedded[spec.name]) for spec in specs}
        else:
            arrays = {
                **stages.embedded,
                **{spec.name: from_stored(spec, arrays[spec.name]) for spec in manifest.inputs},
            }
        try:
            if self.name == "fx":
                logical = {
                    spec.name: spec.logical_dtype for spec in stages.manifest_of(stages.lowered).inputs
                }
                tensors = [to_tensor(np.array(arrays[name]), dtype) for name, dtype in logical.items()]
                results = [to_array(result) for result in replay(stages.captured, tensors, sizes)]
                if stages.reported_sizes:  # Only the IR has names for these.
                    results += self._interpret("lowered", arrays, sizes)[len(results) :]
            else:
                results = self._interpret(self.name, arrays, sizes)
        except ir.CheckFailure as failure:
            raise InvalidValue(f"{failure}, at {failure.place}") from failure
        except (ir.IRError, ir.Inexpressible, LookupError, ValueError, RuntimeError) as error:
            raise RuntimeFailure(f"the {self.name} graph does not run: {error}") from error
        if self.name != "legal":  # The earlier stages raise where a check fails.
            results += [
                np.zeros(spec.static_shape, spec.numpy_dtype)
                for spec in manifest.signature.with_role(Role.CHECK)
            ]
        pairs = zip(manifest.outputs, results, strict=True)
        return [
            padding.pad(spec, result if self.name == "legal" else to_stored(spec, result), sizes)
            for spec, result in pairs
        ]

    def _interpret(
        self, stage: str, arrays: Mapping[str, np.ndarray], sizes: Mapping[str, int]
    ) -> list[np.ndarray]:
        graph = getattr(self._stages, stage)
        graph = graph if stage == "legal" else passes.report_sizes(graph, self._stages.reported_sizes)
        return ir.interpret(graph, [arrays[value.name] for value in graph.inputs], sizes)


def stage_runtime(stages: Stages, name: str) -> Runtime:
    """For `stages.artifact`. The name is one of STAGES."""
    return _Stage(stages, name)
