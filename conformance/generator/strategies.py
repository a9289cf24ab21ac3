"""The generator as Hypothesis strategies."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterable

import hypothesis
from hypothesis import strategies as st

from exporter.errors import UsageError

from . import engine
from .builder import Avoid, Limits
from .case import Case
from .choices import Below
from .guide import aim_of
from .parts import DTYPES, INVALID, PROFILES
from .plan import DEFAULT_MODES, Aim, Plan, Space

# In a wider range Hypothesis favours small numbers and constants, which would starve most of the operators.
_UNIFORM_BELOW = 100
_ATTEMPTS, _EARLY_ATTEMPTS = 50, 3


@functools.cache
def _numbers_below(bound: int) -> st.SearchStrategy[int]:
    return st.integers(0, bound - 1)


def _below(draw: st.DrawFn) -> Below:
    def below(bound: int) -> int:
        if bound <= _UNIFORM_BELOW:
            return draw(_numbers_below(bound))
        base = math.isqrt(bound - 1) + 1
        return (below(base) * base + below(base)) % bound

    return below


@st.composite
def _steps(draw: st.DrawFn, plan: Plan) -> None:
    """A step, and then the rest. Hypothesis can put a span in its parent's place, which deletes steps."""
    plan.extend(_below(draw))
    if draw(_numbers_below(8)) > 0 and plan.room:
        draw(_steps(plan))


@st.composite
def _cases(draw: st.DrawFn, space: Space, avoid: Avoid | None) -> Case:
    plan = Plan(_below(draw), space, avoid)
    draw(_steps(plan))
    return plan.finish() or hypothesis.reject()


@st.composite
def _aimed_cases(
    draw: st.DrawFn, space: Space, avoid: Avoid | None, limits: Limits | None, aim: Aim
) -> Case | None:
    below = _below(draw)
    plan = Plan(below, space, avoid, limits, aim)
    for stages in aim.chains:
        plan.chain(below, stages)
    shortest = (space.max_operators + 3) // 4
    length = 1 if aim.chains else shortest + below(space.max_operators - shortest + 1)
    waiting = list(aim.operators)
    for _ in range(2 * length + len(waiting)):
        if waiting and below(max(length - len(plan.builder.steps), 1)) < len(waiting):
            plan.place(below, waiting.pop())
        elif len(plan.builder.steps) + len(waiting) < length:
            plan.extend(below)
    return plan.finish()


def aimed_case(
    seed: str, space: Space, aim: Aim, avoid: Avoid | None = None, limits: Limits | None = None
) -> Case:
    """After a few attempts the aim is dropped, and it is enough that each step fits the limits."""
    source = random.Random(seed)
    for attempt in range(_ATTEMPTS):
        is_early = attempt < _EARLY_ATTEMPTS
        case = engine.generate(_aimed_cases(space, avoid, limits, aim if is_early else Aim()), source)
        if case and not (limits and is_early and not limits.admits_model(case)):
            return case
    raise UsageError(
        "every model of the chosen operators, dtypes and modes is invalid, is outside the target's profile "
        "or hits a known fault"
    )


def numbered_case(
    seed: int,
    number: int,
    space: Space | None = None,
    avoid: Avoid | None = None,
    limits: Limits | None = None,
) -> Case:
    """Case `number` of a run. It depends on the arguments alone, so a run can be split in any way."""
    space = space or Space()
    aim = Aim() if space.profiles == (INVALID,) else aim_of(seed, number, space)
    return aimed_case(f"{seed}/{number}", space, aim, avoid, limits)


def cases(
    *,
    ops: Iterable[str] = (),
    dtypes: Iterable[str] = DTYPES,
    profiles: Iterable[str] = PROFILES,
    max_operators: int = 12,
    modes: Iterable[str] = DEFAULT_MODES,
    dynamic: bool | None = None,
    avoid: Avoid | None = None,
) -> st.SearchStrategy[Case]:
    """Valid models whose results do not hang on rounding.

    `ops` holds operator names, families or patterns with *. `modes` may also hold "train", and `profiles`
    "invalid", which adds calls that should raise.
    `avoid(operator, dtype, rank, **other_facts)` says which steps to leave out.
    """
    ops, dtypes, profiles, modes = (
        (names,) if isinstance(names, str) else tuple(names) for names in (ops, dtypes, profiles, modes)
    )
    return _cases(Space(ops, dtypes, profiles, max_operators, modes, dynamic), avoid)
