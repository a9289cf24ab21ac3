"""Generated models as Hypothesis strategies, for use in your own tests. See docs/how-to/fuzzing.md."""

from __future__ import annotations

from collections.abc import Mapping

import hypothesis

from exporter.runtimes import RuntimeSpec, get_runtime
from exporter.runtimes.precision import with_precision
from exporter.targets import get_target

from .generator import Case
from .generator.strategies import cases
from .harness import oracle
from .results import Verdict
from .suites.fuzz.judging import as_refusal, prepare

__all__ = ["Case", "assert_conforms", "cases"]


def assert_conforms(
    case: Case,
    target: str = "stablehlo",
    runtime: RuntimeSpec = None,
    options: Mapping[str, str] | None = None,
    *,
    runtime_precision: str | None = None,
) -> None:
    """Export the case, run it in this process, and compare it with eager PyTorch.

    A case that is refused at export or cannot be judged is rejected, so Hypothesis does not count it.
    """
    __tracebackhide__ = True
    prepared = prepare(case)
    runtime = with_precision(get_runtime(runtime, get_target(target).format), runtime_precision)
    outcome = as_refusal(prepared, oracle.judge_on(prepared, target, runtime, options))
    if outcome.verdict.is_failure:
        raise AssertionError(f"{outcome.verdict}: {outcome.report or outcome.detail}") from outcome.error
    hypothesis.event(outcome.verdict.value)
    hypothesis.assume(outcome.verdict is Verdict.PASS)
