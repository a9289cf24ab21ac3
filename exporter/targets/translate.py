"""The passes that take an optimised graph to nodes that a target supports."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from exporter import ir, passes
from exporter.errors import Refusal
from exporter.ir import Trait
from exporter.passes import Pass, checks, fallbacks, limits
from exporter.passes.checks.departures import SIGN_OF_NAN
from exporter.passes.legalize import refusal_of, refuse
from exporter.passes.quantization import storage
from exporter.passes.rewrite import Rewritten, Rule
from exporter.passes.shorthands import expand_shorthands
from exporter.passes.weights import bind_weights, fold_weights

from .base import Target


def legalization(
    target: Target,
    keep: Collection[str] = (),
    expand: Collection[str] = (),
    failures: list[checks.Failure] | None = None,
    embedded: Mapping[str, np.ndarray] | None = None,
) -> list[Pass]:
    """`keep` and `expand` name composites that the user wants whole, or never whole.

    If checks remain, the graph gains a last result, and `failures` is filled with what its values mean.
    `embedded` has the values of the inputs that the module will hold.
    """
    found = [] if failures is None else failures
    steps, allowed, narrowed = _Legalizer(target, keep, expand), target.limits, target.limits.narrowed
    floats = {wide: narrow for wide, narrow in narrowed.items() if wide.is_float}

    def when(is_needed: object, name: str, run: Callable[[ir.Graph], ir.Graph]) -> list[Pass]:
        return [Pass(name, run)] if is_needed else []

    return [
        *when(not allowed.dynamic_sizes, "refuse-dynamic-sizes", steps.refuse_dynamic_sizes),
        *when(
            target.folds_weights, "bind-weights", lambda graph: bind_weights(graph, embedded or {}, allowed)
        ),
        *when(not target.folds_weights, "float8-as-bytes", steps.float8_as_bytes),
        Pass("expand-shorthands", lambda graph: expand_shorthands(graph, steps.supports)),
        # These come before padding, whose filler may overflow or be NaN.
        *when(
            allowed.integer_bits < 64,
            "check-overflow",
            lambda graph: checks.check_overflow(graph, allowed, target.name),
        ),
        Pass("check-nan-signs", steps.check_nan_signs),
        *when(not target.has_data_dependent_sizes, "pad-to-bounds", _pad_to_bounds),
        *target.early_passes(),
        *when(target.folds_weights, "fold-weights", lambda graph: fold_weights(graph, allowed)),
        *when(target.folds_weights, "float8-as-bytes", steps.float8_as_bytes),
        Pass("make-safe", lambda graph: checks.make_safe(graph, allowed)),
        Pass("adapt-entry", lambda graph: limits.adapt_entry(graph, allowed)),
        *when(allowed.dtypes != frozenset(ir.DType), "refuse-missing-dtypes", steps.refuse_missing_dtypes),
        *when(
            narrowed,
            "prepare-narrowing",
            lambda graph: limits.prepare_narrowing(graph, narrowed, target.name),
        ),
        *when(not allowed.wraps_sums, "wrap-sums", lambda graph: checks.wrap_sums(graph, allowed)),
        # Floats are narrowed first, so that expansions aim for the precision that the target has.
        *when(floats, "narrow-floats", lambda graph: limits.narrow(graph, floats)),
        Pass("sharpen-quotients", steps.sharpen),
        # Any pass up to here may add checks. Their result is legalised like the rest of the graph.
        Pass("gather-checks", lambda graph: checks.gather_checks(graph, allowed, found)),
        Pass("legalize", lambda graph: steps.legalize(graph, steps.supports, steps.alternative)),
        Pass("optimize-legal", lambda graph: passes.optimize(graph, steps.supports)),
        *when(allowed.channels_last, "channels-last", steps.to_channels_last),
        *when(allowed.limits_ranks, "limit-ranks", steps.limit_ranks),
        *when(allowed.limits_ranks, "join-reshapes", limits.join_reshapes),
        # Integers are narrowed last, since expansions count in int64.
        *when(narrowed, "narrow", lambda graph: limits.narrow(graph, narrowed)),
        Pass("verify", _verified),
    ]


def unrolling(most_nodes: int) -> Pass:
    """An early pass that unrolls each loop of a fixed length which gives at most this many nodes."""

    def unroll(graph: ir.Graph) -> ir.Graph:
        unrolled = fallbacks.unroll_short_loops(graph, most_nodes)
        return graph if unrolled is graph else checks.prove_checks(passes.optimize(unrolled))

    return Pass("unroll-short-loops", unroll)


def _pad_to_bounds(graph: ir.Graph) -> ir.Graph:
    return passes.optimize(passes.pad_to_bounds(graph)) if graph.scope.unknown_symbols() else graph


def _verified(graph: ir.Graph) -> ir.Graph:
    ir.verify(graph)
    return graph


@dataclass
class _Legalizer:
    """The passes that consult the target, its limits and the user's choice of composites."""

    target: Target
    keep: Collection[str]
    expand: Collection[str]

    def _is_empty(self, node: ir.Node) -> bool:
        return not self.target.limits.empty_tensors and limits.has_empty_tensor(node)

    def supports(self, node: ir.Node) -> bool:
        target, allowed, name = self.target, self.target.limits, node.op.name
        if name in self.expand or self._is_empty(node):
            return False
        if not allowed.empty_tensors and node.is_a("constant") and 0 in node.output.shape:
            return True  # Nothing will use an empty constant.
        if node.has(Trait.CHANNELS_LAST):
            return True  # The node was supported in its first layout.
        if allowed.narrowed:
            node = limits.as_narrowed(node, allowed.narrowed)
            if node.is_a("convert") and node.inputs[0].dtype is node.output.dtype:
                return True
        return (target.supports(node) or (name in self.keep and target.wraps_composites)) and all(
            value.dtype in allowed.dtypes for value in (*node.inputs, *node.outputs)
        )

    def alternative(self, node: ir.Node) -> Rewritten:
        if self._is_empty(node):
            return limits.without_empty_tensors(node)
        result = self.target.rewrite(node)
        if result is None and node.is_a("put") and not self.supports(_as_scatter(node)):
            x, indices, updates = node.inputs  # One index for each slice is far cheaper.
            return fallbacks.write(x, indices, updates, **node.attrs)
        return result

    def legalize(self, graph: ir.Graph, supports: Callable[[ir.Node], bool], alternative: Rule) -> ir.Graph:
        target = self.target

        def why_not(node: ir.Node) -> str:
            return target.why_not(limits.as_narrowed(node, target.limits.narrowed))

        return passes.legalize(graph, target.name, supports, alternative, fallbacks.LAST_RESORTS, why_not)

    def float8_as_bytes(self, graph: ir.Graph) -> ir.Graph:
        return storage.float8_as_bytes(graph, self.supports)

    def check_nan_signs(self, graph: ir.Graph) -> ir.Graph:
        if not any(node.is_a("stored_sign") for node in graph.walk()):
            return graph
        if self.supports(_sample("bitcast")) and SIGN_OF_NAN.applies():
            return graph
        return checks.check_nan_signs(graph, self.target.name)

    def sharpen(self, graph: ir.Graph) -> ir.Graph:
        lacking = [name for name in ("div", "sqrt") if not self.supports(_sample(name))]
        return fallbacks.sharpen(graph, lacking) if lacking else graph

    def to_channels_last(self, graph: ir.Graph) -> ir.Graph:
        moved = limits.to_channels_last(graph)
        return graph if moved is graph else passes.optimize(moved, self.supports)

    def limit_ranks(self, graph: ir.Graph) -> ir.Graph:
        allowed = self.target.limits
        if all(limits.ranks_fit(node, allowed) for node in graph.walk()):
            return graph
        return self.legalize(
            graph,
            lambda node: limits.ranks_fit(node, allowed) and self.supports(node),
            lambda node: limits.at_other_ranks(node) if self.supports(node) else self.alternative(node),
        )

    def refuse_dynamic_sizes(self, graph: ir.Graph) -> ir.Graph:
        limits.refuse_dynamic_sizes(graph, self.target.name)
        return graph

    def refuse_missing_dtypes(self, graph: ir.Graph) -> ir.Graph:
        _refuse_missing_dtypes(graph, self.target)
        return graph


@functools.cache
def _sample(name: str) -> ir.Node:
    """An elementwise node on float32 arguments."""
    types = [ir.TensorType((2,), ir.DType.F32)] * (1 + (name == "div"))
    attrs = {"dtype": ir.DType.I32} if name == "bitcast" else {}
    return ir.build(functools.partial(ir.OPS[name], **attrs), types, ir.Scope()).nodes[0]


def _as_scatter(put: ir.Node) -> ir.Node:
    x, indices, updates = (value.type for value in put.inputs)
    types = [x, ir.TensorType(updates.shape, indices.dtype), updates]
    return ir.build(functools.partial(ir.scatter, **put.attrs), types).nodes[0]


def _refuse_missing_dtypes(graph: ir.Graph, target: Target) -> None:
    held = {*target.limits.dtypes, *target.limits.narrowed}
    if held == set(ir.DType):
        return
    refusals = [
        Refusal(value.dtype.value, f"{target.name} has no {value.dtype.value}", value.name)
        for value in graph.inputs
        if value.dtype not in held
    ]
    refusals += [
        refusal_of(value.node, f"{target.name} has no {value.dtype.value}")
        for value in graph.outputs
        if value.dtype not in held and value.node
    ]
    if refusals:
        raise refuse(refusals)
