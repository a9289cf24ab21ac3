"""Makes a failing case small, with few checks: each one costs an export and a compilation.

Any edit of a recipe builds a valid model, because a step whose operand has gone gets a new input of the
same type. So steps are removed from anywhere, and sizes and attributes are lowered one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance.generator import Avoid, Case, Move, Recipe, rebuild

MOST_CHECKS = 80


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
        self._tried = {(case.recipe.mode, case.source, case.training)}

    def _attempt(self, recipe: Recipe) -> bool:
        if self.checks_left <= 0 or recipe == self.case.recipe:
            return False
        candidate = rebuild(recipe, self.avoid)
        if (
            candidate is None
            or (key := (candidate.recipe.mode, candidate.source, candidate.training)) in self._tried
        ):
            return False
        self._tried.add(key)
        self.checks_left -= 1
        if not self.fails(candidate):
            return False
        self.case = candidate
        return True

    def _keep(self, moves: list[Move]) -> bool:
        return self._attempt(replace(self.case.recipe, moves=tuple(moves)))

    def remove_steps(self) -> Case:
        # Most faults are of one operator, and a model of one operator is the cheapest to check.
        if not any(self._keep([move]) for move in self.case.recipe.moves):
            while self._remove_each() and self.checks_left > 0:
                pass
        return self.case

    def _remove_each(self) -> bool:
        removed = False
        for label in [move.label for move in reversed(self.case.recipe.moves)]:
            moves = self.case.recipe.moves
            gone = next((move for move in moves if move.label == label), None)
            if gone is None:
                continue
            rest = [move for move in moves if move is not gone]
            results = self.case.steps[moves.index(gone)].results
            bypassing = [
                replace(move, operand=gone.operand) if move.operand in results else move for move in rest
            ]
            removed |= self._keep(rest) or self._keep(bypassing)
        return removed

    def simplify_setting(self) -> Case:
        """Take away what the failure does not need: gradients, dynamic sizes, special values, rare dtypes."""
        self._attempt(replace(self.case.recipe, other_sizes=()))
        self._attempt(replace(self.case.recipe, mode="forward"))
        if self.case.training:
            self._attempt(replace(self.case.recipe, mode="gradients"))
        for position in range(len(self.case.recipe.training) if self.case.training else 0):
            choices = self.case.recipe.training
            self._attempt(
                replace(self.case.recipe, training=(*choices[:position], 0, *choices[position + 1 :]))
            )
        self._attempt(replace(self.case.recipe, profile="plain"))
        if "float32" in self.case.recipe.dtypes:
            self._keep([replace(move, dtype="float32") for move in self.case.recipe.moves])
        return self.case

    def simplify_steps(self) -> Case:
        improved = True
        while improved and self.checks_left > 0:
            improved = False
            for position in range(len(self.case.recipe.moves)):
                for edits in (_smaller_shapes, _simpler_choices):
                    while self._edit(position, edits):
                        improved = True
        return self.case

    def _edit(self, position: int, edits: Callable[[Move], Iterator[Move]]) -> bool:
        moves = list(self.case.recipe.moves)
        if position >= len(moves):
            return False
        return any(
            self._keep([*moves[:position], edited, *moves[position + 1 :]])
            for edited in edits(moves[position])
        )

    def shrink(self) -> Case:
        self.remove_steps()
        self.simplify_setting()
        return self.simplify_steps()


def _smaller_shapes(move: Move) -> Iterator[Move]:
    if move.operand is not None:
        return
    shape = move.shape
    for cap in (1, 2, 3):
        yield replace(move, shape=tuple(min(size, cap) for size in shape))
    for axis in range(len(shape)):
        yield replace(move, shape=shape[:axis] + shape[axis + 1 :])
    for axis, size in enumerate(shape):
        for smaller in sorted({1, 2, size // 2}):
            if 0 < smaller < size:
                yield replace(move, shape=(*shape[:axis], smaller, *shape[axis + 1 :]))


def _simpler_choices(move: Move) -> Iterator[Move]:
    yield replace(move, exposed=False, choices=())
    yield replace(move, exposed=False)
    for position, choice in enumerate(move.choices):
        if choice:
            yield replace(move, choices=(*move.choices[:position], 0, *move.choices[position + 1 :]))
