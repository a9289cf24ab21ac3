"""Writes the manifest of a lowered graph."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Sequence

from exporter import ir
from exporter.artifact.manifest import FailureSpec, Role, SymbolSpec, TensorSpec
from exporter.errors import UnsupportedError
from exporter.frontend.capture import Slot
from exporter.frontend.structure import unique_name
from exporter.frontend.tensors import dtype_name
from exporter.ir import Trait
from exporter.ir.sizes import Guard, Term, to_json
from exporter.passes.checks import Failure
from exporter.passes.folding import splat_of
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
    ranges: dict[str, tuple[Term, Term]],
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
            value_range=ranges.get(slot.name) if slot.role == Role.INPUT and real.numel != 0 else None,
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


def index_ranges(graph: ir.Graph) -> dict[str, tuple[Term, Term]]:
    """The valid values of each input that is used whole as an index.

    PyTorch raises on an index out of range, but a runtime may read another element, so calls are checked.
    """
    ranges: dict[str, tuple[ir.Size, ir.Size]] = {}
    for node in graph.nodes:
        if node.has(Trait.INDEXED):
            size = node.inputs[0].shape[node.attrs["axis"]]
            source, wraps = _index_source(node.inputs[1], size)
            if source.name and ir.sizes.example(size) is not None:
                low, high = -size if wraps else 0, size - 1
                known_low, known_high = ranges.get(source.name, (low, high))
                ranges[source.name] = ir.smax(low, known_low), ir.smin(high, known_high)
    return {name: (to_json(low), to_json(high)) for name, (low, high) in ranges.items()}


def _index_source(index: ir.Value, size: ir.Size) -> tuple[ir.Value, bool]:
    """Where the index's elements come from, and whether negative ones count from the end."""
    wraps = False
    while (node := index.node) is not None:
        widens = node.is_a("convert") and node.inputs[0].dtype.is_integer and index.dtype is ir.DType.I64
        if widens or (node.has(Trait.VIEW) and not node.is_a("slice")):
            index = node.inputs[0]
        elif node.is_a("select") and not wraps and _wraps_negatives(node, size):
            index, wraps = node.inputs[2], True
        else:
            break
    return index, wraps


def _wraps_negatives(select: ir.Node, size: ir.Size) -> bool:
    test, shifted, index = select.inputs[0].made_by("lt"), select.inputs[1].made_by("add"), select.inputs[2]
    return bool(
        test
        and shifted
        and test.inputs[0] is shifted.inputs[0] is index
        and (splat_of(test.inputs[1]), splat_of(shifted.inputs[1])) == (0, size)
    )
