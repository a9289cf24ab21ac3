"""Hypothesis' engine, driven one example at a time. The only module that uses Hypothesis' internal names.

`@given` runs a whole test from one seed, and shrinks without a limit on calls. Here each example has a seed
of its own, so that a run can be split in any way, and each call costs a compilation.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.control import BuildContext
from hypothesis.errors import StopTest
from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.internal.conjecture.engine import ConjectureRunner, RunIsComplete
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.internal.conjecture.shrinker import sort_key
from hypothesis.internal.escalation import InterestingOrigin

Example = TypeVar("Example")
Choice = int | bool

_SETTINGS = hypothesis.settings(
    hypothesis.settings.get_profile("default"),
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.shrink],
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)
_FAILURE = InterestingOrigin.from_exception(AssertionError())


class Enough(Exception):
    """Raised by a predicate, to end the shrinking."""


class _WithoutConstants(HypothesisProvider):
    """Hypothesis likes the constants in the source of imported modules, which differ between processes."""

    def _maybe_draw_constant(self, *_: Any, **__: Any) -> None:
        return None


def _draw(data: ConjectureData, strategy: st.SearchStrategy[Example]) -> Example:
    with BuildContext(data, wrapped_test=_draw):
        return data.draw(strategy)


def generate(strategy: st.SearchStrategy[Example], source: random.Random) -> Example | None:
    """None if the example grows past what Hypothesis allows."""
    with contextlib.suppress(StopTest):
        return _draw(ConjectureData(random=source, provider=_WithoutConstants), strategy)
    return None


def generate_with_choices(
    strategy: st.SearchStrategy[Example], source: random.Random
) -> tuple[Example, list[Choice]]:
    """For a strategy whose examples are small. `shrink` starts from the choices."""
    data = ConjectureData(random=source, provider=_WithoutConstants)
    return _draw(data, strategy), list(data.choices)  # type: ignore[arg-type]


def shrink(
    strategy: st.SearchStrategy[Example], choices: Sequence[Choice], fails: Callable[[Example], bool]
) -> None:
    """Tries ever smaller examples, starting from these choices. `fails` must keep the best one."""

    def test(data: ConjectureData) -> None:
        example, best = _draw(data, strategy), runner.interesting_test_cases.get(_FAILURE)
        # Some passes try a larger example on the way, which is not worth a compilation.
        if (best is None or sort_key(data.nodes) < sort_key(best.nodes)) and fails(example):
            data.mark_interesting(_FAILURE)

    runner = ConjectureRunner(test, settings=_SETTINGS, random=random.Random(0), ignore_limits=True)
    runner.provider = _WithoutConstants
    with contextlib.suppress(Enough, RunIsComplete):
        runner.cached_test_function(choices)
        if failing := runner.interesting_test_cases.get(_FAILURE):
            runner.shrink(failing, lambda data: getattr(data, "interesting_origin", None) == _FAILURE)
