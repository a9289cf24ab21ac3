"""Reads `dynamic_shapes`, and gives the inputs symbolic sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from exporter.artifact.trees import child_path
from exporter.errors import UsageError
from exporter.frontend import torch_private
from exporter.frontend.structure import Tree, unique_name
from exporter.ir import Origin, Scope, Size

from .size_arguments import as_size

# With more dynamic sizes than this, they are tried one at a time and all together, not in every combination.
_MOST_COMBINED = 3


@dataclass(frozen=True)
class Sizes:
    """How a further trace departs from the example's sizes."""

    # The axes that are not symbolic, for a trace at size 0 or 1.
    pinned: Mapping[str, int] = field(default_factory=dict)
    # The sizes that decide the guards, for a trace of another path.
    examples: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class IfPossible:
    """In `dynamic_shapes`, a named size that the model is allowed to fix."""

    name: str


@dataclass
class Axis:
    """One dynamic size, as the user asked for it."""

    name: str
    given: int  # The size in the example.
    low: int = 0
    high: int | None = None
    may_be_fixed: bool = False
    symbol: Any = None  # The SymInt, once made.
    fixed_at: Origin | None = None
    other_example: int | None = None
    # Whether the user's range has 0 in it by name, and whether the model then runs at that size.
    asks_for_zero: bool = False
    runs_at_zero: bool = False

    @property
    def example(self) -> int:
        """Tracing would take a size of 0 or 1 to be fixed."""
        return self.other_example or max(self.given, 2)

    @property
    def is_symbolic(self) -> bool:
        return isinstance(self.symbol, torch.SymInt)

    @property
    def is_fixed(self) -> bool:
        """Whether the user allows one size only."""
        return self.low == self.high

    def admits(self, size: int) -> bool:
        return self.low <= size and (self.high is None or size <= self.high)

    def declared_in(self, scope: Scope) -> Size:
        low = max(self.low, 0 if self.runs_at_zero else min(self.given, 1))
        return scope.declare(
            self.name, example=self.example, low=low, high=self.high and max(self.high, self.example)
        )


@dataclass
class DynamicSizes:
    """The dynamic axes of one trace."""

    shape_env: Any
    pinned: Mapping[str, int] = field(default_factory=dict)
    examples: Mapping[str, int] = field(default_factory=dict)
    axes: dict[str, Axis] = field(default_factory=dict)
    # The name of an axis for each of PyTorch's symbols.
    names: dict[Any, str] = field(default_factory=dict)
    # The guards that the model's own Python has branched on, by their place among all the guards.
    branches: dict[int, Origin] = field(default_factory=dict)
    _roots: dict[str, Any] = field(default_factory=dict)

    # Like `names`, but as it is before `settle`.
    symbol_names: dict[Any, str] = field(default_factory=dict)

    @property
    def example(self) -> dict[str, int]:
        return {name: self.pinned.get(name, axis.example) for name, axis in self.axes.items()}

    @property
    def conditions(self) -> list[Any]:
        """What the model's own branches have found of the sizes."""
        return [self.shape_env.guards[place].expr for place in self.branches]

    def holds(self, guard: Any, sizes: Mapping[str, int]) -> bool:
        try:
            return (
                guard.xreplace(
                    {symbol: sympy.Integer(sizes[name]) for symbol, name in self.symbol_names.items()}
                )
                == sympy.true
            )
        except (ZeroDivisionError, AssertionError):  # PyTorch asserts that a modulus is positive.
            return False

    def takes_path(self, sizes: Mapping[str, int]) -> bool:
        is_pinned = all(sizes[name] == size for name, size in self.pinned.items())
        return is_pinned and all(self.holds(guard, sizes) for guard in self.conditions)

    def shape_at(self, fake: torch.Tensor, sizes: Mapping[str, int]) -> list[int]:
        """An input's shape, as the user has declared it."""
        known = {symbol: sympy.Integer(sizes[name]) for symbol, name in self.symbol_names.items()}
        return [
            int(size if type(size) is int else torch_private.expression_as_made(size).xreplace(known))
            for size in fake.shape
        ]

    def note_branch(self, origin: Origin) -> None:
        self.branches[len(self.shape_env.guards) - 1] = origin

    def watch(self, origin: Callable[[], Origin]) -> None:
        def note(symbol: Any, value: Any) -> None:
            if symbol in self.names and value.is_number:
                axis = self.axes[self.names[symbol]]
                axis.fixed_at = axis.fixed_at or origin()

        self.shape_env.on_replacement = note

    def settle(self) -> None:
        """Ends the trace. Of the axes that it found to be equal, the first lends its name to them all."""
        self.shape_env.on_replacement = None
        for symbol, name in reversed(list(self.names.items())):
            if (equal := self.shape_env.replace(symbol)) in self.names:
                self.names[equal] = name

    def shapes(
        self, tensors: dict[str, torch.Tensor], tree: Tree, dynamic_shapes: Any
    ) -> dict[str, list[Any]]:
        """The shape of each tensor that has a dynamic axis. A dynamic int joins the tensors and the tree."""
        labels = dict(tree["items"]).get(tree.get("labels"))
        if labels and isinstance(dynamic_shapes, (list, tuple)) and len(dynamic_shapes) < len(tree["items"]):
            tree = {**tree, "items": [item for item in tree["items"] if item[1] is not labels]}
        specs = dict(_specs_by_tensor(tree, dynamic_shapes, tensors))
        requests = [
            (name, *request)
            for name, spec in specs.items()
            for request in _axes_of(name, tensors[name].dim(), spec)
        ]
        # Unless the user says otherwise, labels may vary where an input of the same size does.
        varying = {(axis, tensors[name].shape[axis]) for name, axis, _ in requests}
        for name in _tensor_names(labels or {}):
            alike = varying.intersection(enumerate(tensors[name].shape)) if name not in specs else ()
            requests += [(name, axis, torch.export.Dim.AUTO) for axis, _ in sorted(alike)]
        shapes: dict[str, list[Any]] = {}
        for name, axis, dim in sorted(
            requests, key=lambda request: isinstance(request[2], torch_private.DerivedDim)
        ):
            shape = shapes.setdefault(name, list(tensors[name].shape))
            shape[axis] = self._size(dim, shape[axis], f"{name}.size({axis})")
        return shapes

    def _size(self, dim: Any, given: int, place: str) -> Any:
        if isinstance(dim, torch_private.DerivedDim):
            return self._derived_size(dim, given, place)
        if isinstance(dim, IfPossible):
            return self._declare(Axis(dim.name, given, may_be_fixed=True), place)
        if isinstance(dim, str):
            return self._declare(Axis(dim, given), place)
        if isinstance(dim, torch.export.Dim):
            return self._declare(
                Axis(dim.__name__, given, dim.min, _finite(dim.max), asks_for_zero=dim.min == 0), place
            )
        if isinstance(dim, torch_private.DimHint):
            if dim.type.name == "STATIC":
                return given
            name = unique_name(
                "".join(letter if letter.isalnum() else "_" for letter in place).rstrip("_"), self.axes
            )
            return self._declare(
                Axis(
                    name,
                    given,
                    dim.min or 0,
                    _finite(dim.max),
                    dim.type.name == "AUTO",
                    asks_for_zero=dim.min == 0,
                ),
                place,
            )
        if isinstance(dim, int) and dim == given:
            return given
        raise UsageError(
            f"dynamic_shapes gives {dim!r} for {place}, which is {given}; use a Dim, a name or None"
        )

    def _derived_size(self, dim: Any, given: int, place: str) -> Any:
        offset, scale = int(dim.fn(0)), int(dim.fn(1) - dim.fn(0))
        root = dim.root.__name__
        if (given - offset) % scale or (root in self.axes and dim.fn(self.axes[root].given) != given):
            raise UsageError(f"{place} is {given}, which does not fit {dim.__name__}")
        if root in self._roots:
            return self._roots[root] * scale + offset
        # Every symbol must be the size of an axis, so this one stands for the derived size.
        name = unique_name(f"{root}_derived", self.axes)
        size = self._declare(Axis(name, given, dim.min, _finite(dim.max)), place)
        torch_private.assume((size - offset) % scale == 0)
        self._roots[root] = (size - offset) // scale
        return size

    def _declare(self, wanted: Axis, place: str) -> Any:
        if not wanted.name.isidentifier():
            raise UsageError(f"{wanted.name!r} cannot name a size; use letters, digits and underscores")
        axis = self.axes.setdefault(wanted.name, wanted)
        if axis.given != wanted.given:
            raise UsageError(
                f"{axis.name} is {axis.given} in one example input, but {place} is {wanted.given}"
            )
        if axis.given < axis.low or (axis.high is not None and axis.given > axis.high):
            raise UsageError(f"{place} is {axis.given}, outside the range of {axis.name}")
        if axis.symbol is None:
            if axis.name in self.pinned:
                axis.symbol = self.pinned[axis.name]
            else:
                axis.other_example = self.examples.get(axis.name)
                axis.symbol = torch_private.new_size_symbol(self.shape_env, axis.name, axis.example)
                self.names[axis.symbol.node.expr] = self.symbol_names[axis.symbol.node.expr] = axis.name
                torch_private.assume(axis.symbol >= axis.low)
                torch_private.assume(axis.high is None or axis.symbol <= max(axis.high, 2))
            self._roots[axis.name] = axis.symbol
        return axis.symbol

    def fixed_axes(self) -> list[Axis]:
        """The axes that tracing found to have one possible size."""
        traced = [axis for axis in self.axes.values() if axis.is_symbolic]
        return [axis for axis in traced if axis.symbol.node.expr.is_number and not axis.is_fixed]

    def free_axes(self) -> Collection[Axis]:
        """The axes that are still independent symbols."""
        return [
            self.axes[name] for symbol, name in self.names.items() if self.shape_env.replace(symbol) == symbol
        ]

    def evaluate(self, number: Any, sizes: Mapping[str, int]) -> Any:
        """A symbolic number at the given sizes. What depends on data has no value, and gives None."""
        values = {symbol: sympy.Integer(sizes[name]) for symbol, name in self.names.items() if name in sizes}
        result = number.node.expr.xreplace(values)
        return None if result.free_symbols else number.node.pytype(result)


def corners(small: Mapping[str, Iterable[int]]) -> Iterator[dict[str, int]]:
    """The combinations of small sizes to try, those of the fewest axes first."""
    counts = range(1, len(small) + 1) if len(small) <= _MOST_COMBINED else (1, len(small))
    for count in counts:
        for names in itertools.combinations(small, count):
            for values in itertools.product(*(small[name] for name in names)):
                yield dict(zip(names, values, strict=True))


def _finite(bound: Any) -> int | None:
    return bound if isinstance(bound, int) and bound < 2**62 else None


def _axes_of(name: str, rank: int, spec: Any) -> Iterator[tuple[int, Any]]:
    if not isinstance(spec, (Mapping, list, tuple)) or (not isinstance(spec, Mapping) and len(spec) != rank):
        raise UsageError(f"dynamic_shapes for {name} must map axes to sizes, or list all {rank} axes")
    for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise UsageError(f"dynamic_shapes names axis {axis!r} of {name}, which has {rank} axes")
        if dim is not None:
            yield axis % rank, dim


def _holds_specs(spec: Any) -> bool:
    return any(isinstance(item, (Mapping, list, tuple)) for item in spec)


def _tensor_names(tree: Tree) -> list[str]:
    if "tensor" in tree:
        return [tree["tensor"]]
    return [name for _, child in tree.get("items", ()) for name in _tensor_names(child)]


def _specs_by_tensor(
    tree: Tree, spec: Any, tensors: dict[str, torch.Tensor], path: str = ""
) -> Iterator[tuple[str, Any]]:
    """Walks the arguments and their spec together. A dict may leave items out, or use manifest names."""
    if spec is None:
        return
    if "value" in tree:
        yield from filter(None, [as_size(tree, spec, path, tensors)])
        return
    if "tensor" in tree:
        yield tree["tensor"], spec
        return
    children, place = dict(tree["items"]), path or "the arguments"
    if not isinstance(spec, Mapping):
        keys = list(children)
        if "positional" in tree and isinstance(spec, (list, tuple)) and len(spec) == 1:
            # torch.export takes the specs of `*args` as one tuple.
            nested = isinstance(spec[0], (list, tuple)) and (len(keys) > 1 or _holds_specs(spec[0]))
            spec = spec[0] if nested and "." in keys[0] else spec
        if not isinstance(spec, (list, tuple)) or len(spec) != len(keys):
            raise UsageError(f"dynamic_shapes for {place} must have one entry for each of {keys}")
        spec = dict(zip(keys, spec, strict=True))
    for key, child in spec.items():
        starred = [child_key for child_key in children if str(child_key).startswith(f"{key}.")]
        if key in children:
            yield from _specs_by_tensor(children[key], child, tensors, child_path(path, key))
        elif key in _tensor_names(tree):
            yield key, child
        elif starred:
            yield from _specs_by_tensor(
                {"items": [(name, children[name]) for name in starred]}, child, tensors, path
            )
        else:
            raise UsageError(f"dynamic_shapes names {key!r}, but {place} are {', '.join(map(str, children))}")
