"""Makes a failing case small, with few checks: each one costs an export and a compilation.

Any edit of a recipe builds a valid model, because a step whose operand has gone gets a new input of the
same type. So Hypothesis' shrinker gets a strategy that draws the edits, and starts from the unedited recipe.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from conformance.generator import FORMS, MODES, Avoid, Case, Move, Recipe, engine, rebuild

MOST_CHECKS = 80
# Candidates that repeat a model cost no check, but each is built.
_BUILDS_PER_CHECK = 6

# Gives a number from 0, the simplest, up to its argument, which leaves that part of the recipe as it is.
UpTo = Callable[[int], int]


class Shrinker:
    def __init__(
        self,
        case: Case,
        fails: Callable[[Case], bool],
        avoid: Avoid | None = None,
        most_checks: int = MOST_CHECKS,
    ) -> None:
        self.case = case
        self.fails = fails
        self.avoid = avoid
        self.checks_left = most_checks
        self._builds_left = _BUILDS_PER_CHECK * most_checks
        self._built: dict[Recipe, Case | None] = {case.recipe: case}
        self._verdicts = {_identity(case): True}

    def _attempt(self, recipe: Recipe) -> bool:
        if recipe not in self._built and self._builds_left > 0:
            self._builds_left -= 1
            self._built[recipe] = rebuild(recipe, self.avoid)
        if (candidate := self._built.get(recipe)) is None:
            return False
        if (key := _identity(candidate)) not in self._verdicts and self.checks_left > 0:
            self.checks_left -= 1
            self._verdicts[key] = self.fails(candidate)
            self.case = candidate if self._verdicts[key] else self.case
        return self._verdicts.get(key, False)

    def _keep(self, moves: list[Move]) -> bool:
        return self._attempt(replace(self.case.recipe, moves=tuple(moves)))

    def remove_steps(self, suspects: Collection[int] = ()) -> Case:
        """A first pass. `suspects` are the labels of the moves that are thought to fail by themselves."""
        self._keep([move for move in self.case.recipe.moves if move.label in suspects])
        # Most faults are of one operator, and a model of one operator is the cheapest to check.
        if not any(self._keep([move]) for move in self.case.recipe.moves):
            for label in [move.label for move in reversed(self.case.recipe.moves)]:
                self._keep([move for move in self.case.recipe.moves if move.label != label])
        return self.case

    def simplify(self) -> Case:
        def fails(recipe: Recipe) -> bool:
            if self.checks_left <= 0 or self._builds_left <= 0:
                raise engine.Enough
            return self._attempt(recipe)

        start, choices = self.case.recipe, list[int]()

        def unedited(most: int) -> int:
            choices.extend([most] * bool(most))
            return most

        _edited(start, unedited, lambda part: part(unedited))
        engine.shrink(_edits(start), choices, fails)
        return self.case

    def shrink(self, suspects: Collection[int] = ()) -> Case:
        self.remove_steps(suspects)
        return self.simplify()


def _identity(case: Case) -> tuple[object, ...]:
    return case.recipe.mode, case.recipe.form, case.source, case.training


def _up_to(draw: st.DrawFn) -> UpTo:
    return lambda most: draw(st.integers(0, most)) if most else 0


@st.composite
def _span(draw: st.DrawFn, part: Callable[[UpTo], object]) -> object:
    """The shrinker tries to zero the draws of a span together."""
    return part(_up_to(draw))


@st.composite
def _edits(draw: st.DrawFn, recipe: Recipe) -> Recipe:
    return _edited(recipe, _up_to(draw), lambda part: draw(_span(part)))


def _edited(recipe: Recipe, up_to: UpTo, together: Callable[[Callable[[UpTo], Any]], Any]) -> Recipe:
    """Every draw is made whatever the earlier ones gave, so that each keeps its meaning."""

    def lowered(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(together(lambda inner: tuple(map(inner, numbers))))

    kept = [len(recipe.moves) == 1 or up_to(1) for _ in recipe.moves]
    simplest_dtype = "float32" if "float32" in recipe.dtypes else None
    edited = replace(
        recipe,
        other_sizes=recipe.other_sizes * up_to(int(bool(recipe.other_sizes))),
        mode=MODES[up_to(MODES.index(recipe.mode))],
        profile=recipe.profile if up_to(int(recipe.profile != "plain")) else "plain",
        form=FORMS[up_to(FORMS.index(recipe.form))],
        training=lowered(recipe.training),
    )
    moves, bypasses = [], dict[int | None, str | None]()
    for move, is_kept in zip(recipe.moves, kept, strict=True):
        # A step whose operand has gone takes that step's own operand, or else a new input.
        operand = bypasses.get(move.maker, move.operand)
        bypasses |= {} if is_kept else {move.label: operand}
        simpler = replace(
            move,
            operand=operand if up_to(int(move.operand is not None)) else None,
            dtype=move.dtype
            if up_to(int(move.dtype != simplest_dtype)) or not simplest_dtype
            else simplest_dtype,
            exposed=bool(up_to(int(move.exposed))),
            shape=together(functools.partial(_smaller_shape, move.shape)),
            choices=lowered(move.choices),
        )
        moves += [simpler] * is_kept
    return replace(edited, moves=tuple(moves))


def _smaller_shape(shape: tuple[int, ...], up_to: UpTo) -> tuple[int, ...]:
    """0 drops an axis. An empty axis counts as larger than one of size 1."""
    drawn = [(size, up_to(size or 2)) for size in shape]
    return tuple(number if size or number == 1 else 0 for size, number in drawn if number)
