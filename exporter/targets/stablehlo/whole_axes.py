"""Keeps XLA from splitting the axes of an operation that its partitioner gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from iree.compiler import ir as mlir

from exporter.departures import Reproducer, WorkAround, for_xla
from exporter.targets.mlir import ModuleBuilder

SPLIT_WINDOWS = for_xla(
    "split-windows",
    "XLA's partitioner gets some convolutions and pools wrong that are split in space or across groups.",
    "An `sdy.sharding_constraint` that keeps the spatial axes whole, and with groups the channels too.",
    "on a mesh, a convolution or a pool that is split in space or across groups may be wrong on XLA",
    reproducer=Reproducer(
        "stablehlo",
        "nn.Conv1d(1, 1, 2, bias=False)",
        "torch.randn(1, 1, 4)",
        export={"mesh": {"a": 2, "b": 2}, "sharding": dict.fromkeys(("input", "weight"), (None, None, "a"))},
    ),
)
SPLIT_EXTREMES = for_xla(
    "split-extremes",
    "XLA's all-reduce on the CPU loses NaN in a maximum or a minimum.",
    "An `sdy.sharding_constraint` that keeps the reduced axes whole on each device.",
    "on a mesh, `amax` and `amin` along a split axis may miss a NaN on XLA",
    reproducer=Reproducer(
        "stablehlo",
        "lambda x: x.amax(0)",
        "tensor([[nan, 1.0], [1.0, nan]])",
        export={"mesh": {"a": 2}, "sharding": {"x": ("a", None)}},
    ),
)
SPLIT_SLICES = for_xla(
    "split-slices",
    "XLA's partitioner takes the wrong element in some slices of a split axis, and aborts on others.",
    "An `sdy.sharding_constraint` that keeps the sliced axes whole on each device.",
    "on a mesh, a slice of a split axis may be wrong on XLA",
    reproducer=Reproducer(
        "stablehlo",
        "lambda x: x.sum(1)[1::4]",
        "torch.randn(3, 2)",
        export={"mesh": {"a": 2, "b": 3}, "sharding": {"x": ("b", "a")}},
    ),
)


# For each operand, and then for the result: the axes that stay whole. Empty if XLA may split as it likes.
Axes = Sequence[Collection[int]]


def _slice(operation: mlir.Operation) -> Axes:
    sizes = zip(operation.operands[0].type.shape, operation.results[0].type.shape, strict=True)
    return [[axis for axis, (whole, part) in enumerate(sizes) if whole != part]]


def _convolution(operation: mlir.Operation) -> Axes:
    """One in groups is split only along its batch."""
    rank, attributes = operation.results[0].type.rank, operation.attributes
    features, batches = (attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    if features == batches == 1:
        return [range(2, rank)] * 3
    first = int(batches == 1 and "<[b," in str(attributes["dimension_numbers"]))
    return [range(first, rank), range(rank), range(first, rank)]


def _pool(operation: mlir.Operation) -> Axes:
    """An axis stays whole if a window reads, skips or pads along it."""
    before, after = operation.operands[0].type.shape, operation.results[0].type.shape
    window = list(operation.attributes["window_dimensions"])
    axes = [axis for axis, size in enumerate(window) if size > 1 or before[axis] != after[axis]]
    return [axes, (), axes] if len(operation.results) == 1 else []


def _reduction(operation: mlir.Operation) -> Axes:
    combiner = operation.regions[0].blocks[0].operations[0]
    is_extreme = combiner.operation.name in ("stablehlo.maximum", "stablehlo.minimum")
    is_float = isinstance(operation.results[0].type.element_type, mlir.FloatType)
    return [list(operation.attributes["dimensions"])] * (is_extreme and is_float)


RULES: dict[str, tuple[WorkAround, Callable[[mlir.Operation], Axes]]] = {
    "stablehlo.convolution": (SPLIT_WINDOWS, _convolution),
    "stablehlo.reduce_window": (SPLIT_WINDOWS, _pool),
    "stablehlo.reduce": (SPLIT_EXTREMES, _reduction),
    "stablehlo.slice": (SPLIT_SLICES, _slice),
}


def keep_axes_whole(builder: ModuleBuilder) -> None:
    found: list[mlir.Operation] = []

    def visit(operation: mlir.Operation) -> mlir.WalkResult:
        if operation.name in RULES:
            found.append(operation)
        return mlir.WalkResult.ADVANCE

    builder.module.operation.walk(visit)
    for operation in found:
        workaround, axes_of = RULES[operation.name]
        if not any(axes := axes_of(operation)) or not workaround.applies():
            continue
        count = len(operation.operands)
        for place, own in enumerate(axes[:count]):
            with mlir.InsertionPoint(operation):
                operation.operands[place] = _constrained(builder, operation.operands[place], own)
        for result, own in zip(operation.results, axes[count:], strict=False):
            with mlir.InsertionPoint.after(operation):
                whole = _constrained(builder, result, own)
            result.replace_all_uses_except(whole, whole.owner.operation)


def _constrained(builder: ModuleBuilder, value: mlir.Value, axes: Collection[int]) -> mlir.Value:
    """The other axes stay open, for XLA to choose."""
    listed = ", ".join("{}" if axis in axes else "{?}" for axis in range(value.type.rank))
    sharding = {"sharding": builder.parse(f"#sdy.sharding<@mesh, [{listed}]>")}
    return mlir.Operation.create("sdy.sharding_constraint", [value.type], [value], sharding).result
