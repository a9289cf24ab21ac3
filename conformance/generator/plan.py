"""Draws a case: its profile, its subset of operators, and then step after step."""

from __future__ import annotations

import fnmatch
import functools
import math
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from exporter.errors import UsageError

from .builder import Avoid, Builder, Limits, NotAdmitted, takes
from .case import Case
from .choices import Below, Chooser
from .declare import Operator
from .margins import Unfit
from .operators import BLOCKS, FALLIBLE, OPERATORS
from .parts import ALL_PROFILES, DTYPES, INVALID, MODES, PROFILES, SYMBOLS, Move, Recipe, Shape, kind_of
from .training import CHOICE_BOUND, TRAINING_CHOICES
from .values import Value

_WEIGHTS = {"float32": 22, "float64": 2, "float16": 2, "bfloat16": 2, "int64": 4, "int32": 2}
_ATTEMPTS, _LINK_ATTEMPTS = 3, 5
_SHARP_REPEATS = 6
_LENGTH_REPEATS = 8
_SHARES = {"plain": 16, "ties": 3, "nonfinite": 1, INVALID: 4, "gradients": 6, "forward": 1, "train": 2}
DEFAULT_MODES = ("gradients", "forward")


@dataclass(frozen=True)
class Space:
    """The models to draw from."""

    ops: tuple[str, ...] = ()  # Names, families or patterns with *. Empty means all.
    dtypes: tuple[str, ...] = DTYPES
    profiles: tuple[str, ...] = PROFILES
    max_operators: int = 12
    modes: tuple[str, ...] = DEFAULT_MODES
    dynamic: bool | None = None  # None leaves it to the draw: few cases are dynamic.
    format: str = "stablehlo"  # The target whose operators the examples are aimed at.
    synonyms: bool = False  # Whether some examples have them.

    def __post_init__(self) -> None:
        for what, known in (("dtype", DTYPES), ("profile", ALL_PROFILES), ("mode", MODES)):
            given = getattr(self, f"{what}s")
            if unknown := [name for name in given if name not in known] or ([] if given else [""]):
                raise UsageError(f"unknown {what} {unknown[0]!r}; the {what}s are {', '.join(known)}")
        if self.max_operators < 1:
            raise UsageError("a model needs at least one operator")
        if not any(map(self.operators, self.profiles)):
            raise UsageError("none of the chosen operators takes the chosen dtypes and profiles")

    def operators(self, profile: str) -> list[Operator]:
        return _operators(self.ops, self.dtypes, profile)


def _matching(patterns: Iterable[str]) -> list[Operator]:
    chosen = set()
    for pattern in patterns:
        found = {
            key
            for key, operator in OPERATORS.items()
            for name in (operator.name, operator.name.rpartition(".")[2], operator.traits.family)
            if fnmatch.fnmatchcase(name, pattern.removeprefix("torch.").removeprefix("F."))
        }
        if not found:
            raise UsageError(f"no operator or family matches {pattern!r}; `fuzz --list-ops` lists them")
        chosen |= found
    return [operator for key, operator in OPERATORS.items() if key in chosen]


@functools.cache
def _operators(patterns: tuple[str, ...], dtypes: tuple[str, ...], profile: str) -> list[Operator]:
    operators = [
        operator
        for operator in _matching(patterns or "*")
        if any(takes(operator, dtype, kind_of(dtype)) for dtype in dtypes)
        and (operator.traits.nonfinite or profile != "nonfinite")
        and (operator.traits.family != INVALID or profile == INVALID)
    ]
    return operators if profile != INVALID or any(each.key in FALLIBLE for each in operators) else []


def favoured(space: Space, profile: str) -> list[Operator]:
    """Ties and NaN matter most to the operators that compare or round, so those profiles repeat them."""
    operators = space.operators(profile)
    return (
        operators
        + [operator for operator in operators if operator.traits.sharp and profile in ("ties", "nonfinite")]
        * _SHARP_REPEATS
    )


def _weighted(dtypes: Iterable[str]) -> list[str]:
    return [dtype for dtype in dtypes for _ in range(_WEIGHTS.get(dtype, 1))]


@dataclass(frozen=True)
class Aim:
    """What one example should have. A part that the space rules out is left to the draw."""

    profile: str | None = None
    mode: str | None = None
    operators: tuple[str, ...] = ()  # Keys. They are placed among the steps that are drawn freely.
    # In each chain, an operator of each stage takes the result of the stage before.
    chains: tuple[tuple[tuple[str, ...], ...], ...] = ()
    form: str = "exact"


class Plan:
    """A case in the making. All the draws for one step are made by one call of `extend`."""

    def __init__(
        self,
        below: Below,
        space: Space,
        avoid: Avoid | None = None,
        limits: Limits | None = None,
        aim: Aim = Aim(),
    ) -> None:
        draw = Chooser(below)
        self.space = space
        profiles = [name for name in space.profiles if space.operators(name)]
        profile = draw.pick(*(name for name in profiles for _ in range(_SHARES[name])))
        mode = draw.pick(*(name for name in space.modes for _ in range(_SHARES[name])))
        profile = aim.profile if aim.profile in profiles and profile != INVALID else profile
        mode = aim.mode if aim.mode in space.modes else mode
        if profile == "nonfinite" and "forward" in space.modes:
            mode = "forward"
        elif profile == "nonfinite" or (mode == "train" and profile != INVALID):
            profile = profiles[0]
        training = tuple(draw.below(CHOICE_BOUND) for _ in range(TRAINING_CHOICES * (mode == "train")))
        dynamic = draw.one_in(3 if profile == INVALID else 16)
        dynamic = dynamic if space.dynamic is None else space.dynamic
        sizes = ((draw.pick(3, 2, 4, 1), draw.pick(5, 2, 13)), (draw.pick(8, 10, 13), draw.pick(4, 6, 16)))
        recipe = Recipe(
            mode,
            profile,
            space.dtypes,
            sizes * dynamic,
            (),
            training,
            aim.form if profile == "plain" else "exact",
        )
        self.builder = Builder(recipe, avoid, limits)
        floats = [dtype for dtype in space.dtypes if kind_of(dtype) == "f"]
        self.main_dtype = draw.pick(*_weighted(floats or space.dtypes))
        if aim.form != "exact" and "float32" in floats and not draw.one_in(8):
            self.main_dtype = "float32"  # Compilers fuse most in this type, and only it has synonyms.
        self.operators = self._subset(favoured(space, profile), draw.below(4), draw.below(2**16))
        self.fallible = [
            each for each in space.operators(profile) if profile == INVALID and each.key in FALLIBLE
        ]
        if recipe.other_sizes:  # Only a dynamic case can have a call that is too long.
            self.fallible += [
                each for each in self.fallible if each.key.endswith(":positions")
            ] * _LENGTH_REPEATS
        self._allowed = allowed = {operator.key for operator in space.operators(profile)}
        blocks = [[[key for key in stage if key in allowed] for stage in block] for block in BLOCKS]
        self.blocks = [block for block in blocks if all(block)]

    @staticmethod
    def _subset(operators: list[Operator], focus: int, seed: int) -> list[Operator]:
        """All operators, a few families, or a handful: few operators meet each other more often."""
        generator = random.Random(seed)
        if focus == 2:
            families = {operator.traits.family for operator in generator.choices(operators, k=3)}
            return [operator for operator in operators if operator.traits.family in families]
        return generator.choices(operators, k=5) if focus == 3 else operators

    @property
    def room(self) -> int:
        return self.space.max_operators - len(self.builder.steps)

    def extend(self, below: Below) -> None:
        """Add one operator, or one block of them."""
        draw = Chooser(below)
        if self.fallible and draw.one_in(3):
            self._add(draw, draw.pick(*self.fallible), None)
            return
        way = draw.below(24)
        if way == 23 and self.blocks:
            x = None
            for stage in draw.pick(*self.blocks)[: self.room]:
                operator = OPERATORS[draw.pick(*stage)]
                x = self._add(draw, operator, x if x and self.builder.fits(operator, x) else None)
            return
        # Mostly an operand comes first, and then an operator that fits it. Were that the only way, the
        # operators that ask much of their operand would hardly ever be drawn.
        x = self._operand(draw, self.builder.pool) if way < 12 else None
        fitting = [operator for operator in self.operators if self.builder.fits(operator, x)] if x else []
        self._add(draw, draw.pick(*fitting or self.operators), x if fitting else None)

    def place(self, below: Below, key: str) -> None:
        """Add this operator, if the space has it."""
        if key in self._allowed and self.room:
            self._add(Chooser(below), OPERATORS[key], None)

    def chain(self, below: Below, stages: Sequence[Sequence[str]]) -> None:
        """Add an operator of each stage, on the result of the one before wherever that can be drawn."""
        draw, x = Chooser(below), None
        remaining = [[OPERATORS[key] for key in stage if key in self._allowed] for stage in stages]
        remaining = [stage for stage in remaining if stage][: self.room]
        while remaining:
            x = self._link(draw, remaining.pop(0), x, remaining)

    def _link(
        self, draw: Chooser, stage: list[Operator], x: Value | None, later: list[list[Operator]]
    ) -> Value | None:
        fitting = [operator for operator in stage if x and self.builder.fits(operator, x)]
        for attempt in range(_LINK_ATTEMPTS):
            operator, seed = draw.pick(*fitting or stage), draw.below(900)
            if x and fitting:
                operand, dtype, shape = x.name, x.dtype, x.shape
            else:
                ranks = set(operator.traits.ranks)
                for each in later:
                    ranks = ranks & {rank for follower in each for rank in follower.traits.ranks} or ranks
                operand, shape = None, self._shape(draw, operator, ranks - {0} or ranks, least=2)
                is_float = takes(operator, self.main_dtype, kind_of(self.main_dtype))
                dtype = self.main_dtype if is_float else self._dtype(draw, operator)
            move = Move(len(self.builder.steps), operator.key, operand, dtype, shape, seed)
            followers = later[0] if later and attempt < _LINK_ATTEMPTS - 1 else ()
            try:
                return self.builder.add(move, draw.below, followers)[0]
            except NotAdmitted:
                return x
            except Unfit:
                continue
        return None

    def finish(self) -> Case | None:
        """None if there is no step, or no gradient or invalid call where the mode or profile asks for one."""
        case = self.builder.finish() if self.builder.steps else None
        if case and case.recipe.profile == INVALID and not case.has_invalid_calls:
            return None
        return case if case and case.recipe.mode in self.space.modes else None

    def _operand(self, draw: Chooser, values: list[Value]) -> Value | None:
        """Recent results come first, to make models deep. Truth values and single numbers come last."""
        leaves = {leaf.name for leaf in self.builder.leaves}
        ranked = values[::-1]
        ranked.sort(key=lambda value: (value.name in leaves, value.kind == "b" or value.numel < 2))
        age = draw.pick(0, 0, 0, 0, 1, 1, 2, 3, 5)
        return ranked[age % len(ranked)] if ranked else None

    def _add(self, draw: Chooser, operator: Operator, x: Value | None) -> Value | None:
        """Apply the operator to x, or else to another value or a new input. Gives the first result."""
        for attempt in range(_ATTEMPTS):
            exposed, seed = draw.one_in(6), draw.below(900)
            if attempt == _ATTEMPTS - 1:
                x = None
            elif x is None and not draw.one_in(4):
                x = self._operand(
                    draw, [value for value in self.builder.pool if self.builder.fits(operator, value)]
                )
            dtype, shape = (
                (x.dtype, x.shape) if x else (self._dtype(draw, operator), self._shape(draw, operator))
            )
            move = Move(
                len(self.builder.steps), operator.key, x.name if x else None, dtype, shape, seed, exposed
            )
            try:
                return self.builder.add(move, draw.below)[0]
            except NotAdmitted:
                break
            except Unfit:
                continue
        return None

    def _dtype(self, draw: Chooser, operator: Operator) -> str:
        taken = [dtype for dtype in self.space.dtypes if takes(operator, dtype, kind_of(dtype))]
        others = [dtype for dtype in taken if kind_of(dtype) != "f"]
        if draw.one_in(4) and others:
            return draw.pick(*_weighted(others))
        return self.main_dtype if self.main_dtype in taken else draw.pick(*_weighted(taken))

    def _shape(self, draw: Chooser, operator: Operator, ranks: Collection[int] = (), least: int = 0) -> Shape:
        ranks, least = ranks or operator.traits.ranks, max(least, operator.traits.least)
        rank = draw.pick(
            *(count for count in (0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5) if count in ranks)
        )
        shape = [max(draw.pick(1, 2, 2, 3, 3, 4, 4, 5, 6), least) for _ in range(rank)]
        if shape and draw.one_in(6):
            shape[draw.below(rank)] = draw.pick(8, 9, 16, 17, 33, *[0, 0] * (least == 0))
        while math.prod(shape) > 400 and max(shape) > max(least, 2):
            shape[shape.index(max(shape))] -= 1 + (max(shape) - 1 in SYMBOLS)
        if shape and self.builder.recipe.other_sizes:
            first, second = SYMBOLS
            shape[draw.pick(0, 0, draw.below(rank))] = first
            if draw.one_in(4):
                shape[-1] = second
        return tuple(shape)
