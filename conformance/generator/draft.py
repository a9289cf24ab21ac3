"""What an operator's rule draws from: attributes, further operands and layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from .choices import Below, Chooser
from .data import HELPERS
from .margins import FINE_ERROR, LARGEST_MAGNITUDE, Unfit
from .parts import FLOATS, SYMBOLS, Leaf, Move, Recipe, Shape, kind_of
from .traits import OperatorSpec
from .values import ANY, Domain, Value

# What a model file imports or defines.
NAMESPACE = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan}
NAMESPACE |= {helper.__name__: helper for helper in HELPERS}

_DIFFERENTIATED = {"forward": (), "gradients": ("input", "parameter"), "train": ("parameter",)}
_TIES = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 1.5, -2.5, 2.5, 3.0, -3.0, 6.0)
_NONFINITE = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 3.0)


class Code(str):
    """Source text that is passed as an argument as it stands."""

    def __repr__(self) -> str:
        return str(self)


def format_arguments(arguments: Sequence[Any]) -> str:
    keywords = arguments[-1] if arguments and isinstance(arguments[-1], dict) else None
    positional = arguments if keywords is None else arguments[:-1]
    return ", ".join(
        [*map(repr, positional), *(f"{key}={value!r}" for key, value in (keywords or {}).items())]
    )


def usable(value: Value, operator: OperatorSpec, recipe: Recipe, domain: Domain) -> bool:
    """Whether the operator can take this value's elements, whatever their shape."""
    traits = operator.traits
    if traits.sharp and value.error > FINE_ERROR:
        return False
    if value.kind == "f":
        return recipe.profile == "nonfinite" or domain.covers(value)
    return domain.covers(value) and (
        traits.exact or Domain(-LARGEST_MAGNITUDE, LARGEST_MAGNITUDE).covers(value)
    )


class Draft(Chooser):
    """One step in the making. Nothing reaches the model until the step has been run and kept."""

    def __init__(
        self, below: Below, move: Move, operator: OperatorSpec, recipe: Recipe, pool: list[Value]
    ) -> None:
        super().__init__(below)
        self.move, self.operator, self.recipe, self.pool = move, operator, recipe, pool
        self.leaves: list[Leaf] = []
        self.values: dict[str, Value] = {}
        self.layers: dict[str, torch.nn.Module] = {}
        self.constants: set[str] = set()
        self.mutated: set[str] = set()
        self.lines: list[str] = []
        self.keywords: dict[str, Any] = {}
        self.overrun = 0
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"_{self.move.label}_{self._names}"

    def axis(self, x: Value, extra: int = 0) -> int:
        rank = max(x.rank + extra, 1)
        return self.pick(*range(rank), *range(-1, -rank - 1, -1))

    def axes(self, x: Value) -> tuple[int, ...]:
        chosen = self.shuffled(range(max(x.rank, 1)))[: self.pick(1, 1, 2, 3)]
        return tuple(axis - max(x.rank, 1) for axis in chosen) if self.one_in(3) else tuple(chosen)

    def extent(self, x: Value, axis: int) -> int | Code:
        """An axis' size, written so that it holds at every dynamic size."""
        return Code(f"{x}.shape[{axis}]") if x.varies(axis) else x.shape[axis]

    def extents(self, x: Value) -> tuple[int | Code, ...]:
        return tuple(self.extent(x, axis) for axis in range(x.rank))

    def scalar(self, x: Value) -> float:
        """A nonzero number that the operand's dtype can hold."""
        if x.kind == "f":
            return self.pick(2.0, 1, 0.5, -1.5, 3, 0.3, -1)
        return True if x.kind == "b" else self.pick(2, 1, 3, *[-2, -1] * (x.dtype != "uint8"))

    def dtype(self, kinds: str = "fib") -> str:
        return self.pick(
            *[dtype for dtype in self.recipe.dtypes if kind_of(dtype) in kinds] or [self.move.dtype]
        )

    def let(self, expression: str) -> Code:
        """Name an intermediate result."""
        name = self.new_name()
        self.lines.append(f"{name} = {expression}")
        return Code(name)

    def tensor(self, shape: Sequence[int], dtype: str | None = None, domain: Domain = ANY) -> Value:
        """An operand of this type: an earlier value if there is one, or a new input, parameter or buffer."""
        dtype = dtype or self.move.dtype
        reuse, role, fill = self.below(4), self.pick("input", "input", "parameter", "buffer"), self.below(12)
        earlier = [
            value
            for value in reversed(self.pool)
            if (value.shape, value.dtype) == (tuple(shape), dtype)
            and usable(value, self.operator, self.recipe, domain)
        ]
        if reuse and earlier:
            chosen = earlier[(reuse - 1) % len(earlier)]
            if reuse == 1 or chosen.name != self.move.operand:
                return chosen
        return self.fresh(shape, dtype, domain, role, fill)

    def like(self, x: Value, domain: Domain = ANY) -> Value:
        return self.tensor(x.shape, x.dtype, domain)

    def weight(self, *shape: int) -> Value:
        return self.fresh(shape, self.move.dtype, ANY, self.pick("input", "parameter", "parameter"), 0)

    def maybe_weight(self, *shape: int) -> Value | None:
        return self.weight(*shape) if self.flag() else None

    def narrower(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        dropped, ones = self.pick(0, 0, 0, 1, 2, 5), self.pick(0, 0, 0, 0, 1, 2, 3, 5)
        return tuple(1 if ones >> axis & 1 else size for axis, size in enumerate(shape[dropped:]))

    def partner(self, x: Value, domain: Domain = ANY) -> Value:
        """An operand that broadcasts with x, now and then of another dtype."""
        shape, other = self.narrower(x.shape), self.dtype(self.operator.traits.kinds.replace("b", "") or "b")
        if self.one_in(8):
            shape = (2, *(3 if size == 1 else size for size in x.shape))[x.rank > 3 :]
        return self.tensor(shape, other if self.one_in(8) else x.dtype, domain)

    def mask(self, shape: Shape) -> Value:
        return self.tensor(self.narrower(shape), "bool")

    def index(self, shape: Sequence[int], below: int, low: int = 0) -> Value:
        """Indices, which may repeat."""
        below, low = self.at_every_size(below, low)
        return self._leaf("integers", shape, (low, below - 1), "int64", self.pick("input", "input", "buffer"))

    def at_every_size(self, below: int, low: int) -> tuple[int, int]:
        """The bounds of indices into an axis, narrowed to its smallest size if the axis is dynamic."""
        if self.recipe.other_sizes and below in SYMBOLS:
            below = min(below, *(sizes[list(SYMBOLS).index(below)] for sizes in self.recipe.other_sizes))
            low = max(low, -below)
        return below, low

    def spoil(self, value: Value, *elements: float, everywhere: bool = False) -> Value:
        """Give a new input an invalid call for each of the elements. No later step uses that input."""
        self.constants.add(value.name)
        place = "slice(None)" if everywhere else self.pick("0", "-1")
        spoils = tuple((place, element) for element in elements if value.numel)
        self.leaves = [
            dataclasses.replace(leaf, spoils=spoils) if leaf.name == value.name else leaf
            for leaf in self.leaves
        ]
        return value

    def distinct_index(self, shape: Sequence[int], axis: int, below: int) -> Value:
        return self._leaf("distinct", shape, (axis % len(shape), below), "int64", "input")

    def among(self, shape: Sequence[int], values: Sequence[float], dtype: str) -> Value:
        """Labels, such as the signs that a loss takes."""
        labels = self._leaf("among", shape, (list(values),), dtype, "input", trainable=False)
        labels.is_label = True
        return labels

    def fixed(self, shape: Sequence[int], domain: Domain = ANY, role: str = "buffer") -> Value:
        """A new tensor that takes no gradient."""
        helper, arguments = self._distribution(self.move.dtype, domain, 0)
        return self._leaf(helper, shape, arguments, self.move.dtype, role, trainable=False)

    def state(self, shape: Sequence[int], domain: Domain = ANY, role: str = "buffer") -> Value:
        """A new tensor that the step updates in place."""
        value = self.fixed(shape, domain, role)
        self.mutated.add(value.name)
        return value

    def layer(self, path: str, *arguments: Any, modes: bool = False) -> Code:
        """A new layer with seeded weights. With `modes`, it may be in evaluation mode."""
        name = self.new_name()
        source = f"{path}({format_arguments(arguments)})"
        try:
            with torch.random.fork_rng(devices=[]):
                layer = eval(source, dict(NAMESPACE))
        except (ValueError, AssertionError) as error:
            raise Unfit(f"eager refuses the layer: {error}") from error
        wrapper = "{}"
        if layer.state_dict():
            wrapper = f"seeded({{}}, seed={self._seed()})"
            if self.move.dtype in FLOATS[1:]:
                wrapper += f".to(torch.{self.move.dtype})"
        wrapper += ".eval()" * (modes and not self.flag())
        self.layers[name] = eval(wrapper.format("layer"), {**NAMESPACE, "layer": layer})
        self.leaves.append(Leaf(name, "layer", wrapper.format(source)))
        return Code(name)

    def fresh(self, shape: Sequence[int], dtype: str, domain: Domain, role: str, fill: int) -> Value:
        helper, arguments = self._distribution(dtype, domain, fill)
        return self._leaf(helper, shape, arguments, dtype, role)

    def _distribution(self, dtype: str, domain: Domain, fill: int) -> tuple[str, tuple[Any, ...]]:
        if dtype == "bool":
            return "among", ([True] if domain.gap or domain.low > 0 else [False, True],)
        if dtype not in FLOATS:
            reach = (4, 4, 9, 2, 100, 4)[fill % 6]
            if fill == 11 and self.operator.traits.exact:
                reach = min(torch.iinfo(getattr(torch, dtype)).max, 2**40)
            low: float = math.ceil(max(domain.low, 0 if dtype == "uint8" else -reach))
            high: float = math.floor(min(domain.high, reach))
            if domain.gap:
                return "among", ([number for number in (1, 2, 3, 5, -1, -2, -3) if low <= number <= high],)
            return "integers", (low, high)
        if self.recipe.profile == "nonfinite":
            return "among", (list(_NONFINITE[fill % 4 :]),)
        ties = [tie for tie in _TIES if domain.holds(tie)]
        if self.recipe.profile == "ties" and len(ties) > 1:
            return "among", (ties[: (3, 5, 12)[fill % 3]],)
        if domain == ANY:
            return "normal", ((1.0, 1.0, 3.0, 1.0, 0.3, 1.0, 0.02, 1.0, 3.0, 1.0, 8.0, 1.0)[fill],)
        low, high = max(domain.low, -3.0), min(domain.high, max(domain.low, 0) + 3.0)
        if domain.gap:
            low, high = (low, -0.3) if fill % 2 else (0.3, high)
        return "uniform", (low, high)

    def _seed(self) -> int:
        return self.move.seed + 10 * self.move.label + self._names

    def _leaf(
        self,
        helper: str,
        shape: Sequence[int],
        arguments: tuple[Any, ...],
        dtype: str,
        role: str,
        trainable: bool = True,
    ) -> Value:
        if math.prod(shape) > 8192 or min(shape, default=0) < 0:
            raise Unfit("no such operand")
        name = self.new_name()
        dynamic = self.recipe.other_sizes and helper != "distinct"
        symbols = {axis: SYMBOLS[size] for axis, size in enumerate(shape) if dynamic and size in SYMBOLS}
        sizes = tuple(Code(symbols.get(axis, size)) for axis, size in enumerate(shape))
        source = f"{helper}({format_arguments((sizes, *arguments, {'seed': self._seed()}))})"
        environments = [
            dict(zip(SYMBOLS.values(), environment_sizes, strict=True))
            for environment_sizes in (SYMBOLS, *self.recipe.other_sizes)
        ]
        try:
            drawn = [eval(source, NAMESPACE, environment) for environment in environments]
        except RuntimeError as error:
            raise Unfit(f"no such operand: {error}") from error
        tensors = [tensor.to(getattr(torch, dtype)) for tensor in drawn]
        source += f".to(torch.{dtype})" * (drawn[0].dtype != tensors[0].dtype)
        role = "input" if symbols or (role == "parameter" and dtype not in FLOATS) else role
        flows = role in _DIFFERENTIATED[self.recipe.mode] and trainable and dtype in FLOATS
        if role == "parameter":
            source = f"nn.Parameter({source})"
        elif flows:
            source += ".requires_grad_()"
        if not trainable:
            self.constants.add(name)
        self.leaves.append(Leaf(name, role, source, tuple(symbols.items())))
        self.values[name] = Value(name, [(tensor, tensor, tensor) for tensor in tensors], flows)
        return self.values[name]
