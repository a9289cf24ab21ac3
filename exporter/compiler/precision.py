"""The request to compute in a half type, and which operators it leaves out."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection
from dataclasses import dataclass

from exporter import ir
from exporter.artifact.manifest import Role
from exporter.errors import UsageError
from exporter.frontend.capture import Captured
from exporter.passes.precision import to_precision

from .options import ExportOptions


def operator_name(aten: str) -> str:
    """The short name that an operator shares with its gradient: "softmax" for aten._softmax.default."""
    name = aten.split(".")[1] if "." in aten else aten
    return name.strip("_").removeprefix("native_").partition("_backward")[0].partition("_legit")[0]


def _matches(entry: str, origin: ir.Origin) -> bool:
    parts = origin.module.split(".")
    paths = (".".join(parts[: length + 1]) for length in range(len(parts)))
    if origin.module and any(fnmatch.fnmatchcase(path, entry) for path in paths):
        return True
    place, _, operator = entry.rpartition(":")
    return operator_name(operator) == operator_name(origin.aten) and (not place or _matches(place, origin))


@dataclass(frozen=True)
class Precision:
    """Each of `keep_f32` is a module's path (a glob will do), an operator's name, or "path:operator"."""

    dtype: ir.DType
    keep_f32: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: ExportOptions) -> Precision | None:
        return cls(ir.DType(options.half_dtype), tuple(options.keep_f32)) if options.half_dtype else None

    def exempts(self, origin: ir.Origin) -> bool:
        return origin.full_precision or any(_matches(entry, origin) for entry in self.keep_f32)

    def used_by(self, origins: Collection[ir.Origin]) -> list[str]:
        """The entries of `keep_f32` that match one of the origins."""
        return [entry for entry in self.keep_f32 if any(_matches(entry, origin) for origin in origins)]

    def apply(self, graph: ir.Graph, captured: Captured) -> ir.Graph:
        if unused := set(self.keep_f32).difference(self.used_by(aten_origins(captured))):
            raise UsageError(
                f"keep_f32 names {min(unused)!r}, but the model runs no module or operator of that name"
            )
        verdicts = {origin: self.exempts(origin) for origin in {node.origin for node in graph.nodes}}
        statistics = {slot.name for slot in captured.inputs if slot.role == Role.BUFFER}
        updated = statistics & {slot.of for slot in captured.outputs if slot.role == Role.UPDATE}
        return to_precision(graph, self.dtype, verdicts.__getitem__, updated)


def aten_origins(captured: Captured) -> set[ir.Origin]:
    nodes = (node for node in captured.graph.nodes if "origin" in node.meta)
    return {ir.Origin(module=node.meta["origin"].module, aten=str(node.target)) for node in nodes}
