"""Writes the manifest of a lowered graph."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
from collections.abc import Mapping, Sequence

from exporter import ir
from exporter.artifact.manifest import FailureSpec, Manifest, Role, SymbolSpec, TensorSpec, ValueCheck
from exporter.departures import Choices, ExactnessRule, WorkAround
from exporter.errors import UnsupportedError
from exporter.frontend.capture import Slot
from exporter.frontend.lowering.layouts import Layout
from exporter.frontend.structure import unique_name
from exporter.frontend.tensors import dtype_name
from exporter.ir.sizes import Guard, to_json
from exporter.passes.checks import Demand, Failure
from exporter.targets.base import Target


@functools.cache
def versions() -> dict[str, str]:
    found = {}
    for package in ("export-mlir", "torch"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # Run from a checkout.
            found[package] = "unknown"
    return found


def tensor_specs(
    slots: Sequence[Slot],
    values: Sequence[ir.Value],
    unpadded: Sequence[ir.Value],
) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            slot.name,
            slot.role,
            value.dtype.value,
            tuple(map(to_json, value.shape)),
            of=slot.of,
            logical_dtype=None if (logical := dtype_name(slot.fake.dtype)) == value.dtype.value else logical,
            logical_shape=tuple(map(to_json, real.shape)) if _is_padded(value, real) else None,
            reshaped_from=_reshaped_from(slot.name, value, real),
            rebinds=slot.rebinds,
            aliases=slot.aliases,
        )
        for slot, value, real in zip(slots, values, unpadded, strict=True)
    )


def _reshaped_from(name: str, stored: ir.Value, real: ir.Value) -> tuple[int, ...] | None:
    if real.type.is_static:
        return None if stored.shape == real.shape else tuple(map(int, real.shape))
    if stored.rank != real.rank:
        raise UnsupportedError(f"the target does not support the rank of {name}, which is {real.type}")
    return None


def narrowing_notices(target: Target, graph: ir.Graph, specs: Sequence[TensorSpec]) -> list[str]:
    """A notice for each dtype that the graph uses and the target narrows."""
    if not target.limits.narrowed:
        return []
    used = {value.dtype for node in graph.walk() for value in node.outputs} | {
        value.dtype for value in graph.inputs
    }
    notices = []
    for wide, narrow in target.limits.narrowed.items():
        logical = (wide.value, "complex128" if wide.is_float else "")
        names = [spec.name for spec in specs if spec.logical_dtype in logical and spec.role != Role.UPDATE]
        listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        effect = "precision is lost" if wide.is_float else "a call with a result past its range is refused"
        if wide in used:
            notice = f"{target.name} narrows {wide.value} to {narrow.value}, so {effect}"
            notices.append(notice + f"; stored narrowed: {listed}" * bool(names))
    return notices


def with_departures(
    manifest: Manifest, choices: Choices, target: str, unaffordable: Mapping[str, str]
) -> Manifest:
    """`unaffordable` says, for the departures that a profile rules out, what the profile lacks."""
    may_differ = {name: departure.differs for name, departure in sorted(choices.forgone.items())}
    notices = [
        f"{target} has no {unaffordable[name]}, so the plain form is written in place of {name}: {differs}"
        for name, differs in may_differ.items()
        if name in unaffordable and not choices.plain
    ]
    return dataclasses.replace(
        manifest,
        workarounds=choices.applied_of(WorkAround),
        exactness_rules=choices.applied_of(ExactnessRule),
        may_differ=may_differ,
        notices=(*manifest.notices, *notices),
    )


def _is_padded(stored: ir.Value, real: ir.Value) -> bool:
    return _depends_on_data(real) and not _depends_on_data(stored)


def _depends_on_data(value: ir.Value) -> bool:
    return any(ir.sizes.example(size) is None for size in value.shape)


def size_specs(
    names: Sequence[str], values: Sequence[ir.Value], others: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    taken = {spec.name for spec in others}
    return tuple(
        TensorSpec(
            unique_name(f"size.{name}", taken),
            Role.SIZE,
            value.dtype.value,
            tuple(map(to_json, value.shape)),
            of=name,
            logical_dtype=None if value.dtype is ir.DType.I64 else "int64",
            reshaped_from=() if value.shape else None,
        )
        for name, value in zip(names, values, strict=True)
    )


def check_spec(value: ir.Value, failures: Sequence[Failure], others: Sequence[TensorSpec]) -> TensorSpec:
    return TensorSpec(
        unique_name("check", {spec.name for spec in others}),
        Role.CHECK,
        value.dtype.value,
        tuple(map(to_json, value.shape)),
        failures=tuple(FailureSpec(*failure) for failure in failures),
    )


def assumptions(scope: ir.Scope, reported: Sequence[str]) -> list[Guard]:
    """The scope's assumptions about reported sizes, as guards. Its other assumptions follow from these."""
    hidden = scope.unknown_symbols().difference(reported)
    return [
        [comparison, *map(to_json, sides)]
        for comparison, *sides in scope.assumptions
        if all(hidden.isdisjoint(ir.sizes.symbols_of(side)) for side in sides)
    ]


def data_dependent_symbols(scope: ir.Scope) -> list[SymbolSpec]:
    return [
        SymbolSpec(
            symbol.name,
            symbol.low,
            symbol.high if isinstance(symbol.high, int) else None,
            data_dependent=True,
        )
        for symbol in scope.symbols.values()
        if symbol.example is None
    ]


def with_layout(spec: TensorSpec, layouts: Mapping[str, Layout]) -> TensorSpec:
    if (layout := layouts.get(spec.name)) is None:
        return spec
    offset = None if layout.offset is None else to_json(layout.offset)
    return dataclasses.replace(spec, strides=tuple(map(to_json, layout.strides)), storage_offset=offset)


def with_value_checks(spec: TensorSpec, checks: Mapping[ir.Node, Sequence[Demand]]) -> TensorSpec:
    """The argument's spec with the checks that its caller makes. Equal checks keep the first one's line."""
    places: dict[Demand, str] = {}
    for node, demands in checks.items():
        for demand in demands:
            if demand.value.name == spec.name:
                places.setdefault(demand, str(node.origin))
    listed = tuple(
        ValueCheck(
            to_json(demand.low),
            to_json(demand.high),
            place,
            demand.also,
            tuple((to_json(start), to_json(stop), step) for start, stop, step in demand.part or ()) or None,
        )
        for demand, place in places.items()
    )
    # A reader that knows only `value_range` applies it to every element, with no exceptions.
    plain = [demand for demand in places if not (demand.also or demand.part) and spec.role == Role.INPUT]
    if plain:
        low = functools.reduce(ir.smax, (demand.low for demand in plain))
        high = functools.reduce(ir.smin, (demand.high for demand in plain))
        spec = dataclasses.replace(spec, value_range=(to_json(low), to_json(high)))
    return dataclasses.replace(spec, value_checks=listed) if listed else spec
