"""A target under a profile.

A profile names the target's own operations, as they are in the text. To learn which of them a node needs,
the node is emitted alone. The finished module is then held to the profile as a whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

import msgspec
import numpy as np

from exporter import ir
from exporter.artifact.contents import Content, read_content
from exporter.departures import Departure, unrecorded
from exporter.errors import Refusal, UnsupportedError, UsageError
from exporter.ir import DType, Trait
from exporter.modules import COMPUTE_NOTHING, Operation, operations
from exporter.modules.specifications import is_operation
from exporter.passes import Pass, run_passes
from exporter.passes.limits import to_channels_last
from exporter.passes.rewrite import Rewritten
from exporter.passes.stored import STORED, weight_of
from exporter.targets.base import Entry, Target

from .file import Profile

# These operations often emit nothing, depending on their users, so only the finished module judges them.
_JUDGED_IN_PLACE = ir.op_names("constant", "broadcast", "reshape")
_INHERITED = (
    "module_file", "text_file", "embeds_weights", "folds_weights", "inlines_levels", "largest_weight_level",
    "shards", "wraps_composites", "has_data_dependent_sizes", "declared_options", "options",
)  # fmt: skip
_KNOWN_DTYPES = {name: dtype for dtype in DType for name in (dtype.value, repr(dtype))}


class Restricted(Target):
    def __init__(self, base: Target, profile: Profile) -> None:
        self._unconfigured, self._profile = base, profile
        base = base.with_options(profile.target_options) if profile.target_options else base
        self._base, self.name, self.format = base, profile.name, base.format
        for name in _INHERITED:
            setattr(self, name, getattr(base, name))
        self._allowed = None if profile.ops is None else self._operations(profile, profile.ops)
        self._forbidden = self._operations(profile, profile.forbidden_ops)
        self._dtypes_of = {
            full_name: {dtype.value for dtype in _dtypes_named(profile, dtypes)}
            for name, dtypes in profile.op_dtypes.items()
            for full_name in self._operations(profile, (name,))
        }
        ranks = [rank for rank in (base.limits.max_rank, profile.max_rank) if rank is not None]
        self.limits = dataclasses.replace(
            base.limits,
            dtypes=base.limits.dtypes & _dtypes(profile),
            max_rank=min(ranks, default=None),
            dynamic_sizes=base.limits.dynamic_sizes and profile.dynamic_sizes,
        )
        self._obstacles: dict[Hashable, str] = {}

    def _operations(self, profile: Profile, names: tuple[str, ...]) -> frozenset[str]:
        """The target's own dialect may be left out of a name."""
        is_mlir, dialect = self.module_file.endswith(".mlir"), self.format.rpartition("-")[2]
        full = {name: f"{dialect}.{name}" if is_mlir and "." not in name else name for name in names}
        if unknown := [name for name in names if not is_operation(self.module_file, full[name])]:
            raise UsageError(f"{profile.path}: {self.format} has no operation {unknown[0]!r}")
        return frozenset(full.values())

    def with_options(self, given: Mapping[str, object]) -> Target:
        merged = {**self._profile.target_options, **given}
        return Restricted(self._unconfigured, msgspec.structs.replace(self._profile, target_options=merged))

    def lacks_for(self, departure: Departure) -> str:
        dtypes = {dtype.value: dtype in self.limits.dtypes for dtype in DType}
        needed = departure.needs.get(self.format, ())
        return next((name for name in needed if not dtypes.get(name, self._has(name))), "")

    def _has(self, name: str) -> bool:
        is_listed = self._allowed is None or name in self._allowed or name in COMPUTE_NOTHING
        return is_listed and name not in self._forbidden

    def early_passes(self) -> list[Pass]:
        return self._base.early_passes()

    def late_passes(self, keep: frozenset[str]) -> list[Pass]:
        return self._base.late_passes(keep)

    def supports(self, node: ir.Node) -> bool:
        if node.has(Trait.NARROWED) and DType.I64 in self._base.limits.dtypes:
            return False  # Narrowed to give int32 positions, where the target's own operation gives int64.
        return self._base.supports(node) and not self._obstacle(node)

    def rewrite(self, node: ir.Node) -> Rewritten:
        return self._base.rewrite(node)

    def why_not(self, node: ir.Node) -> str:
        lacking = self._base.supports(node) and self._obstacle(node)
        return f"{self.name} has no {lacking}" if lacking else self._base.why_not(node)

    def notices(self, graph: ir.Graph) -> list[str]:
        return [f"restricted by the profile {self.name}", *self._base.notices(graph)]

    def emit(self, entry: Entry) -> dict[str, Content]:
        files = self._base.emit(entry)
        refusals = [
            Refusal(operation.name, f"{self.name} has no {lacking}", operation.place or "an unknown line")
            for operation in self._listed(files)
            if (lacking := self._lacking(operation))
        ]
        if refusals:
            raise UnsupportedError.listing(
                refusals, "Widen the profile, or rewrite these lines of the model with other operators."
            )
        return files

    def _listed(self, files: Mapping[str, Content]) -> list[Operation]:
        return operations(self.module_file, read_content(files[self.module_file]))

    def _lacking(self, operation: Operation, any_rank: bool = False) -> str:
        name, limits = operation.name, self.limits
        if not self._has(name):
            return name
        if (data := operation.data) and data.dtype not in self._dtypes_of.get(name, [data.dtype]):
            return f"{name} for {data.dtype}"
        for result in operation.results:
            rank, dtype = result.rank or 0, _KNOWN_DTYPES.get(result.dtype)
            if dtype is DType.I64 and self.module_file.endswith(".onnx"):  # ONNX's sizes are int64.
                dtype = None
            if dtype is DType.I8 and DType.U8 in limits.dtypes:  # Some dialects have one type for both.
                dtype = DType.U8
            # A target's own i8 constants, such as TOSA's shifts, are part of their operations.
            if dtype is not None and dtype not in limits.dtypes and not (name == "tosa.const" and rank == 1):
                return f"{dtype.value}, which its {name} would give"
            if not any_rank and limits.max_rank is not None and rank > limits.max_rank:
                return f"rank {rank}, which its {name} would give"
        return ""

    def _obstacle(self, node: ir.Node) -> str:
        """What the node's translation uses that the profile lacks."""
        if node.op.name in _JUDGED_IN_PLACE or node.op is STORED:
            return ""
        if not all(self._base.supports(inner) for region in node.regions for inner in region.walk()):
            return ""  # The inner node has been refused, and cannot be emitted.
        constants = [_small_constant(value) for value in node.inputs]
        operands = [
            (value.type, None if c is None else c.tobytes(), bool(weight_of(value)))
            for value, c in zip(node.inputs, constants, strict=True)
        ]
        key = (
            node.op,
            tuple(operands),
            tuple(attr if attr in node.regions else repr(attr) for attr in node.attrs.values()),
        )
        if key not in self._obstacles:
            any_rank = not all(self.limits.allows_rank(value.rank) for value in (*node.inputs, *node.outputs))
            found = (self._lacking(operation, any_rank) for operation in self._emitted_alone(node, constants))
            self._obstacles[key] = next(filter(None, found), "")
        return self._obstacles[key]

    def _emitted_alone(self, node: ir.Node, constants: list[np.ndarray | None]) -> list[Operation]:
        graph = ir.Graph(_scope_of(node))

        def stand_in(value: ir.Value, number: np.ndarray | None) -> ir.Value:
            if weight := weight_of(value):
                return STORED(weight=weight)
            if number is not None:
                return ir.constant(number)
            return graph.add_input(value.type, f"x{len(graph.inputs)}")

        with ir.building(graph):
            graph.outputs = ir.as_values(node.op(*map(stand_in, node.inputs, constants), **node.attrs))
        graph = to_channels_last(graph) if self.limits.channels_last else graph
        try:
            with unrecorded():
                graph = run_passes(self._base.late_passes(frozenset()), graph)
                names = [f"y{at}" for at in range(len(graph.outputs))]
                return self._listed(self._base.emit(Entry(graph, names)))
        except ir.IRError:  # The node needs a size from another tensor, or has a rank that will change.
            return []


def _small_constant(value: ir.Value) -> np.ndarray | None:
    node = value.made_by("constant")
    return node.attrs["value"].astype(value.dtype.numpy) if node and value.rank == 0 else None


def _scope_of(node: ir.Node) -> ir.Scope:
    sizes = (size for value in (*node.inputs, *node.outputs) for size in value.shape)
    return next((size.scope for size in sizes if isinstance(size, ir.SymSize)), ir.Scope())


def _dtypes(profile: Profile) -> frozenset[DType]:
    """Comparisons give bool, so it is always there."""
    return frozenset(
        DType if profile.dtypes is None else [DType.BOOL, *_dtypes_named(profile, profile.dtypes)]
    )


def _dtypes_named(profile: Profile, names: tuple[str, ...]) -> list[DType]:
    if unknown := [name for name in names if name not in _KNOWN_DTYPES]:
        listed = ", ".join(dtype.value for dtype in DType)
        raise UsageError(f"{profile.path}: unknown dtype {unknown[0]!r}; the dtypes are {listed}")
    return [_KNOWN_DTYPES[name] for name in names]
