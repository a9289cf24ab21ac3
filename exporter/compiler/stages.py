"""The stages from a captured graph to an artifact. Each is computed when first asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from exporter import ir, passes
from exporter._support.progress import announce
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import CALLER_ROLES, Manifest, Role
from exporter.artifact.storage import to_stored
from exporter.compiler import describe, size_limits
from exporter.compiler.float64 import refuse_own_float64
from exporter.compiler.levels import Levels
from exporter.compiler.precision import Precision
from exporter.compiler.sharding import require_matches, sharded
from exporter.compiler.small_sizes import SizeRanges, admit_small_sizes
from exporter.compiler.weights import Weights
from exporter.departures import DEPARTURES, Choices
from exporter.errors import UsageError
from exporter.frontend import lowering
from exporter.frontend.capture import Captured
from exporter.passes import Pass, PassRun, checks, run_passes
from exporter.passes.caches import keep_caches_in_place
from exporter.passes.float64 import remove_float64
from exporter.passes.halves import has_halves
from exporter.passes.quantization.finding import find_dequantization, rounds_to_levels
from exporter.targets import TargetSpec, get_target
from exporter.targets.base import Entry
from exporter.targets.translate import legalization

from .options import ExportOptions

# MLIR holds embedded weights as hexadecimal text, in several copies while it is printed and parsed.
LARGEST_EMBEDDING_BYTES = 512 << 20


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Building graphs makes many small objects and little garbage, so collections only cost time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Stages:
    """`shared_state` is given for one of several entries, and names the weights that any of them updates."""

    def __init__(
        self, captured: Captured, options: ExportOptions, shared_state: frozenset[str] | None = None
    ) -> None:
        self.captured, self.options, self.shared_state = captured, options, shared_state
        self.target = options.resolved_target
        self.precision = Precision.of(options)
        self.shared_files: dict[str, Any] | None = None if shared_state is None else {}
        self.is_part = shared_state is not None  # Of a program, whose other parts a pattern may be meant for.
        # The passes that have run so far, in order.
        self.pass_log: list[PassRun] = []
        # In words, where the dynamic sizes are narrower than the user asked for. The manifest fills this in.
        self.size_limits: list[str] = []
        # What each value of the check result means. Legalisation fills this in.
        self._failures: list[checks.Failure] = []
        # For each departure that a profile cannot afford, what the profile lacks.
        lacking = {name: self.target.lacks_for(departure) for name, departure in DEPARTURES.items()}
        self._unaffordable = {name: what for name, what in lacking.items() if what}
        self.choices = Choices(options.plain, frozenset({*options.without, *self._unaffordable}))

    def for_target(self, target: TargetSpec) -> Stages:
        """The same model for another target, sharing the stages that do not depend on one."""
        whole: dict[str, Any] = {} if get_target(target).shards else {"mesh": None, "sharding": None}
        return self.with_options(dataclasses.replace(self.options, target=target, **whole))

    def with_options(self, options: ExportOptions) -> Stages:
        """The same model under options of the same precision, sharing the stages before legalisation."""
        other = Stages(self.captured, options, self.shared_state)
        for name in ("lowering", "optimized", "size_ranges", "weights"):
            setattr(other, name, getattr(self, name))
        return other

    @cached_property
    def lowering(self) -> lowering.Lowered:
        announce("lowering to the IR")
        return lowering.lower(self.captured)

    @property
    def lowered(self) -> ir.Graph:
        return self.lowering.graph

    def _optimizations(self) -> list[Pass]:
        precision = self.precision
        halving = (
            [Pass("half-precision", lambda graph: precision.apply(graph, self.captured))] if precision else []
        )
        finding = Pass("find-dequantization", lambda graph: find_dequantization(graph, self._read_only))
        return [*halving, *passes.OPTIMIZATIONS, finding, passes.PROVE_CHECKS]

    def _float64_passes(self) -> list[Pass]:
        own = self.captured.own_float64
        if ir.DType.F64 not in self.target.limits.narrowed:
            return [] if own.inputs or own.lines else [Pass("remove-float64", remove_float64)]
        if self.options.narrows_float64:
            return []
        return [
            Pass("refuse-float64", lambda graph: refuse_own_float64(graph, self.captured, self.target.name))
        ]

    def _argument_checks(self, graph: ir.Graph) -> dict[ir.Node, list[checks.Demand]]:
        """The checks that the manifest states, so that the module has no result for them."""
        updated = self.captured.updated.union(self.shared_state or ())
        slots = self.captured.inputs
        weights = {
            slot.name: self.weights.arrays.get(slot.name)
            for slot in slots
            if slot.role not in CALLER_ROLES and slot.name not in updated
        }
        return checks.argument_checks(
            graph, {slot.name for slot in slots if slot.role == Role.INPUT}, weights
        )

    def _without_argument_checks(self, graph: ir.Graph) -> ir.Graph:
        clamps = not self.target.limits.checks_indices
        return checks.drop_checks(graph, self._argument_checks(graph), clamps)

    def _legalization(self) -> list[Pass]:
        embedded = self.embedded if self.target.folds_weights else None
        return [
            Pass("leave-checks-to-caller", self._without_argument_checks),
            *self._float64_passes(),
            *self.levels.passes(self.embedded),
            *([Pass("caches", keep_caches_in_place)] if self.shared_state else []),
            Pass("report-sizes", lambda graph: passes.report_sizes(graph, self.reported_sizes)),
            *legalization(self.target, self.options.keep, self.options.expand, self._failures, embedded),
        ]

    def _late_passes(self) -> list[Pass]:
        return self.target.late_passes(frozenset(self.options.keep))

    @property
    def pipeline(self) -> list[Pass]:
        """Every pass between the lowered graph and the one that the target prints."""
        return [*self._optimizations(), *self._legalization(), *self._late_passes()]

    def after(self, name: str) -> ir.Graph:
        """The graph after the pass with this name. Later passes do not run, so they cannot refuse."""
        with self.choices.in_force():
            return run_passes(passes.passes_through(self.pipeline, name), self.lowered)

    @cached_property
    def optimized(self) -> ir.Graph:
        return run_passes(self._optimizations(), self.lowered, self.pass_log)

    @cached_property
    def reported_sizes(self) -> list[str]:
        """The data-dependent sizes that follow the model's own results."""
        return passes.sizes_to_report(self.optimized, padded=not self.target.has_data_dependent_sizes)

    @cached_property
    def legal(self) -> ir.Graph:
        """Only nodes that the target supports. The interpreter can still run this graph."""
        optimized = self.optimized
        with self.choices.in_force():
            return run_passes(self._legalization(), optimized, self.pass_log)

    @cached_property
    def final(self) -> ir.Graph:
        """What the target prints: the legal graph in the target's own forms."""
        with self.choices.in_force():
            return run_passes(self._late_passes(), self.legal, self.pass_log)

    @cached_property
    def size_ranges(self) -> SizeRanges:
        optimized = self.optimized  # Proving checks may lower the limits of sizes.
        return admit_small_sizes(
            self.captured, passes.optimize(self.lowered) if self.precision else optimized
        )

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.captured.inputs)

    @cached_property
    def _read_only(self) -> dict[str, None]:
        # A gradient or an update names its input, which must then be an argument.
        named = {slot.of for slot in self.captured.outputs}.union(self.shared_state or ())
        fixed = [slot.name for slot in self.captured.inputs if slot.role not in (*CALLER_ROLES, Role.STATE)]
        return {name: None for name in fixed if name not in named}

    @cached_property
    def levels(self) -> Levels:
        fixed = {name: self.weights.arrays[name] for name in self._read_only if self.weights.complete}
        return Levels(self.optimized, self.target, fixed)

    def _embeds_by_default(self) -> bool:
        if self.captured.kind != "forward" or not self.weights.complete:
            return False
        if self.shared_state is not None:
            # One copy serves all the entries, but an engine's integer kernels need weights in the module.
            return self.target.folds_weights and self.levels.is_quantized
        return self.target.embeds_weights or self.levels.wants_constants

    @cached_property
    def embedded(self) -> dict[str, np.ndarray]:
        """The read-only weights that go into the module."""
        if not (self._embeds_by_default() or self.options.embed_weights):
            return {name: self.weights.arrays[name] for name in self.levels.needless}
        if not self.weights.complete:
            raise UsageError("weights on the meta device have no values to embed")
        chosen = {name: self.weights.arrays[name] for name in self._read_only}
        total = sum(array.nbytes for array in chosen.values())
        if total > LARGEST_EMBEDDING_BYTES and not self.target.embeds_weights:
            raise UsageError(
                f"the weights take {total >> 20} MB, and at most {LARGEST_EMBEDDING_BYTES >> 20} MB "
                "can be embedded in text; without embedding they are stored in weights.safetensors"
            )
        return chosen

    def manifest_of(self, graph: ir.Graph) -> Manifest:
        captured = self.captured
        ranges = self.size_ranges
        guards = [*(guard for guard in graph.scope.guards if guard not in ranges.needless), *ranges.guards]
        symbols, guards = size_limits.solved(ranges.symbols, guards)
        self.size_limits = size_limits.in_words(symbols, guards, captured.sizes.axes)
        real = self.optimized
        left_to_caller = self._argument_checks(real)
        inputs = tuple(
            describe.with_layout(describe.with_value_checks(spec, left_to_caller), self.lowering.layouts)
            for spec in describe.tensor_specs(captured.inputs, graph.inputs, real.inputs)
        )
        outputs = describe.tensor_specs(captured.outputs, graph.outputs[: len(real.outputs)], real.outputs)
        if graph is not real and graph is not self.lowered:
            inputs = tuple(self.levels.described(spec, spec.name) for spec in inputs)
            outputs = tuple(self.levels.described(spec, place) for place, spec in enumerate(outputs))
            sizes = graph.outputs[len(real.outputs) :][: len(self.reported_sizes)]
            outputs += describe.size_specs(self.reported_sizes, sizes, inputs + outputs)
            if self._failures:
                outputs += (describe.check_spec(graph.outputs[-1], self._failures, inputs + outputs),)
            guards = [*guards, *describe.assumptions(graph.scope, self.reported_sizes)]
        notes = [*self.size_limits, *describe.narrowing_notices(self.target, real, inputs + outputs)]
        notes += self.target.notices(graph)
        return Manifest(
            target=self.target.format,
            kind=captured.kind,
            module=self.target.module_file,
            inputs=inputs,
            outputs=outputs,
            arguments=captured.arguments,
            results=captured.results,
            symbols=(*symbols, *describe.data_dependent_symbols(graph.scope)),
            guards=tuple(guards),
            training=captured.training,
            branches=tuple(
                dict.fromkeys(place for path in captured.paths or [captured] for place in path.branches)
            ),
            path_sizes=tuple(path.sizes.example for path in captured.paths),
            precision=self.precision.dtype.value if self.precision else None,
            options=self.options.to_json(),
            versions=describe.versions(),
            format_version=3 if any(spec.packed or spec.quantization for spec in inputs + outputs) else 1,
            notices=(*dict.fromkeys(captured.notices), *notes),
        )

    def _sharded(self, manifest: Manifest) -> Manifest:
        if (mesh := self.options.mesh) is None:
            return manifest
        if (wish := self.options.sharding) is None:
            raise UsageError('a mesh needs a sharding, such as sharding="fsdp" or --sharding fsdp')
        if dynamic := [spec.name for spec in manifest.inputs if not spec.is_static]:
            raise UsageError(f"{dynamic[0]} has a dynamic size, and XLA partitions only for fixed ones")
        if self.options.embed_weights:
            raise UsageError("embedded weights cannot be split over a mesh; leave out embed_weights")
        if not self.is_part:
            require_matches(wish, [manifest])
        styles = {slot.name: slot.parallel_style for slot in self.captured.inputs if slot.parallel_style}
        return sharded(manifest, mesh, wish, styles)

    @cached_property
    def artifact(self) -> Artifact:
        with collector_paused():
            embedded, outputs = self.embedded, self.captured.outputs
            updates = {
                index: slot.of
                for index, slot in enumerate(outputs)
                if slot.role == Role.UPDATE and slot.of in self.weights.arrays
            }
            # The ranges of sizes are found on ordinary IR, and the manifest needs the guards of every pass.
            legal, _, final = self.legal, self.size_ranges, self.final
            manifest = self._sharded(self.manifest_of(legal))
            stored = {
                spec.name: to_stored(spec, self.weights.arrays[spec.name])
                for spec in manifest.inputs
                if spec.name in self.weights.arrays
            }
            embedded = {name: stored[name] for name in embedded}
            entry = Entry(
                final,
                [spec.name for spec in manifest.outputs],
                embedded,
                updates,
                frozenset(self.options.keep),
                shared_files=self.shared_files,
                mesh=manifest.mesh,
                shardings={spec.name: spec.sharding for spec in manifest.inputs + manifest.outputs},
            )
            announce(f"writing {self.target.name}")
            with final.scope.frozen(), self.choices.in_force():
                files = self.target.emit(entry)
        inputs = tuple(spec for spec in manifest.inputs if spec.name not in embedded)
        arrays = {spec.name: stored[spec.name] for spec in inputs if spec.name in stored}
        text_file = self.target.text_file if self.target.text_file in files else None
        return Artifact(
            dataclasses.replace(
                describe.with_departures(manifest, self.choices, self.target.name, self._unaffordable),
                inputs=inputs,
                text_file=text_file,
                half_arithmetic=has_halves(legal),
                rounds_to_levels=rounds_to_levels(self.optimized),
            ),
            files,
            arrays if self.weights.complete else {},
        )
