"""The generator as Hypothesis strategies."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import hypothesis
from hypothesis import strategies as st

from .builder import Avoid
from .case import Case
from .choices import Below
from .parts import DTYPES, PROFILES
from .plan import DEFAULT_MODES, Plan, Space


@functools.cache
def _numbers_below(bound: int) -> st.SearchStrategy[int]:
    return st.integers(0, bound - 1)


def _below(draw: st.DrawFn) -> Below:
    return lambda bound: draw(_numbers_below(bound))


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
