"""Turns moves into a model, one step at a time."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from .case import Case
from .choices import Below, replaying
from .declare import Operator
from .draft import NAMESPACE, Draft, format_arguments, usable
from .invalid import InvalidDraft
from .margins import Trial, Unfit
from .operators import OPERATORS
from .parts import INVALID, Leaf, Move, Recipe, Step
from .render import PLACEHOLDER
from .training import draw_training
from .values import Value

# Given the facts about a step as keywords, says whether to leave it out.
Avoid = Callable[..., bool]


class Limits(Protocol):
    """What the target can take."""

    def admits_step(self, recipe: Recipe, /) -> bool:
        """Is about the recipe's last move."""

    def admits_model(self, case: Case, /) -> bool:
        """Steps that fit alone may not fit together, as when one value is returned twice."""


class NotAdmitted(Unfit):
    """The target cannot take the step. Asking costs an export, so the operator is not tried again."""


def takes(operator: Operator, dtype: str, kind: str) -> bool:
    return kind in operator.traits.kinds and (operator.traits.half or not dtype.endswith("float16"))


class Builder:
    def __init__(self, recipe: Recipe, avoid: Avoid | None = None, limits: Limits | None = None) -> None:
        self.recipe = dataclasses.replace(recipe, moves=())
        self.avoid, self.limits = avoid, limits
        self.pool: list[Value] = []
        self.moves: list[Move] = []
        self.leaves: list[Leaf] = []
        self.steps: list[Step] = []
        self.parameters = 0

    def fits(self, operator: Operator, value: Value) -> bool:
        traits = operator.traits
        return (
            takes(operator, value.dtype, value.kind)
            and value.dtype in self.recipe.dtypes
            and value.rank in traits.ranks
            and min(value.shape, default=traits.least) >= traits.least
            and usable(value, operator, self.recipe, traits.domain)
        )

    def add(self, move: Move, below: Below, followers: Sequence[Operator] = ()) -> list[Value]:
        """Draw the rest of the step, run it, keep it and give its results. Unfit changes nothing.

        If there are `followers`, one of them must be able to take the first result.
        """
        operator = OPERATORS[move.operator]
        x = next(
            (value for value in self.pool if value.name == move.operand and self.fits(operator, value)), None
        )
        if x is None:
            move = dataclasses.replace(move, operand=None)
        else:
            move = dataclasses.replace(move, dtype=x.dtype, shape=x.shape)
        drafting = InvalidDraft if self.recipe.profile == INVALID else Draft
        draft = drafting(below, move, operator, self.recipe, self.pool)
        fill = draft.below(12)
        if x is None:
            role = "parameter" if self.recipe.mode == "train" and fill % 5 < 3 else "input"
            x = draft.fresh(move.shape, move.dtype, operator.traits.domain, role, fill)
            if not self.fits(operator, x):
                raise Unfit("the operator does not take this operand")
        else:
            draft.new_name()  # The other operands keep their names and seeds if this one becomes an input.
        expression = _expression(draft, operator, x)
        known = {value.name: value for value in self.pool} | draft.values
        if not operator.traits.differentiable and self.recipe.mode != "forward":
            expression = PLACEHOLDER.sub(
                lambda match: match[0] + ".detach()" * (match[0] in known), expression
            )
        mentioned = dict.fromkeys([x.name, *PLACEHOLDER.findall("\n".join([*draft.lines, expression]))])
        operands = [known[name] for name in mentioned if name in known]
        results = self._run(draft, expression, operands)
        names = tuple(value.name for value in results)
        step = Step(
            operator.name,
            (*draft.lines, f"{', '.join(names)} = {expression}"),
            names,
            tuple(value.name for value in operands),
            tuple(value.dtype for value in operands),
            tuple(value.shape for value in operands),
            ", ".join(f"{value.dtype}{list(value.shape)}" for value in results),
            tuple(
                (name, setting) for name, setting in draft.keywords.items() if not isinstance(setting, Value)
            ),
            draft.overrun,
        )
        leaves = [leaf for leaf in draft.leaves if leaf.name in mentioned]
        if self.avoid and self.avoid(**step.facts | self.recipe.facts):
            raise Unfit("the step hits a known fault")
        if followers and not any(self.fits(follower, results[0]) for follower in followers):
            raise Unfit("the next operator cannot take the result")
        move = dataclasses.replace(move, choices=tuple(draft.record))
        if self.limits and not self.limits.admits_step(
            dataclasses.replace(self.recipe, moves=(*self.moves, move))
        ):
            raise NotAdmitted
        self.moves.append(move)
        self.leaves += leaves
        self.parameters += sum(leaf.role == "parameter" for leaf in leaves)
        self.parameters += sum(len(list(layer.parameters())) for layer in draft.layers.values())
        self.steps.append(step)
        self.pool += [
            value for value in operands if value.name in draft.values and value.name not in draft.constants
        ]
        self.pool += results
        return results

    def _run(self, draft: Draft, expression: str, operands: Sequence[Value]) -> list[Value]:
        code = compile("\n".join([*draft.lines, f"result = {expression}"]), "<step>", "exec")

        def function(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            names = dict(draft.layers)
            for value, tensor in zip(operands, tensors, strict=True):
                names[value.name] = tensor.clone() if value.name in draft.mutated else tensor
            exec(code, NAMESPACE, names)
            result = names["result"]
            if isinstance(result, torch.Tensor):
                return [result]
            if len(result) not in range(2, 6):
                raise Unfit("too few or too many results to unpack")
            return result

        trial = Trial(function, draft.operator.traits, self.recipe, draft.move.seed)
        with warnings.catch_warnings(action="ignore"):
            runs = trial.run(operands)
        # Results are numbered apart from the leaves, so that later moves find them whatever is drawn here.
        names = [f"_{draft.move.label}_{100 + position}" for position in range(len(runs))]
        return [Value(*fields, trial.error) for fields in zip(names, runs, trial.flowing, strict=True)]

    def finish(self) -> Case:
        used = {name for step in self.steps for name in step.operands}
        outputs = [
            name
            for move, step in zip(self.moves, self.steps, strict=True)
            for name in step.results
            if move.exposed or name not in used
        ]
        recipe = dataclasses.replace(self.recipe, moves=tuple(self.moves))
        values = {value.name: value for value in self.pool}
        if not any(values[name].flows for name in outputs):
            recipe = dataclasses.replace(recipe, mode="forward")
        if not any(leaf.symbols for leaf in self.leaves):
            recipe = dataclasses.replace(recipe, other_sizes=())
        training = None
        if recipe.mode == "train":
            coarse = any(value.dtype.endswith("float16") for value in self.pool)
            training = draw_training(recipe, [values[name] for name in outputs], self.parameters, coarse)
        return Case(recipe, tuple(self.leaves), tuple(self.steps), tuple(outputs), training)


def _expression(draft: Draft, operator: Operator, x: Value) -> str:
    drawn = operator.rule(draft, x) if operator.rule else () if operator.is_layer else (x,)
    if isinstance(drawn, str):
        return drawn
    keywords = drawn[-1] if drawn and isinstance(drawn[-1], dict) else None
    positional = drawn if keywords is None else drawn[:-1]
    draft.keywords = (keywords or {}) | draft.options(**operator.options)
    arguments = (*positional, draft.keywords)
    if operator.is_layer:
        return f"{draft.layer(operator.path, *arguments, modes='Norm' in operator.path)}({x})"
    if operator.path.startswith("Tensor."):
        return f"{arguments[0]}.{operator.name}({format_arguments(arguments[1:])})"
    return f"torch.{operator.path}({format_arguments(arguments)})".replace("torch.nn.functional.", "F.")


def rebuild(recipe: Recipe, avoid: Avoid | None = None) -> Case | None:
    """The case for an edited recipe, without the moves that no longer fit. None if none does."""
    builder = Builder(recipe, avoid)
    for move in recipe.moves:
        try:
            builder.add(move, replaying(move.choices))
        except Unfit:
            continue
    return builder.finish() if builder.steps else None
