"""Checks series of calls on generated stateful modules. The options are `examples`, `first` and `shrink`."""

from __future__ import annotations

import dataclasses
import itertools
import random
import time
from collections.abc import Iterator
from typing import Any

from conformance.generator import engine
from conformance.generator.stateful import RESET, Series, series
from conformance.harness import oracle
from conformance.harness.entry_cases import EntriesCase, cause_in_entries
from conformance.harness.work import Context
from conformance.jobs import Item, Job
from conformance.results import Reproducer, Result, Verdict
from exporter.frontend.capture.entries import examples_of
from exporter.frontend.sandbox import sandbox

from . import DEFAULT_EXAMPLES

_MOST_SIMPLIFICATIONS = 60  # Each is an export and a compilation.
_MOST_SUBSERIES = 64


def plan(job: Job) -> Iterator[Item]:
    first, count = job.options.get("first", 0), job.options.get("examples", DEFAULT_EXAMPLES)
    for number in itertools.islice(itertools.count(first), count):
        yield Item(f"series {job.seed}:{number}", {"number": number})


def case_of(drawn: Series) -> EntriesCase:
    names: dict[str, Any] = {}
    with sandbox():
        exec(compile(drawn.source, "model.py", "exec"), names)
    examples = examples_of(names["model"], names["example_entries"], None)
    return EntriesCase(names["model"], (), examples=examples, series=names["example_calls"])


def run(item: Item, context: Context) -> Iterator[Result]:
    job, started = context.job, time.perf_counter()
    context.begin(item.name, mode="forward")
    drawn, choices = engine.generate_with_choices(
        series(), random.Random(f"{job.seed}:{item.data['number']}")
    )
    case = case_of(drawn)
    outcome = oracle.judge(case, context)
    if outcome.verdict.is_failure and job.options.get("shrink", True):
        shrinker = _Shrinker(drawn, case, outcome, context)
        shrinker.shrink(choices)
        drawn, case, outcome = shrinker.best
    result = context.result(
        item.name, outcome.verdict, mode="forward", operators=drawn.operators, ran=outcome.ran,
        detail=outcome.detail, group=outcome.cause,
    )  # fmt: skip
    if outcome.verdict.is_failure:
        reproducer = Reproducer(drawn.source, ("export-mlir", "{folder}/model.py", *job.export_arguments))
        detail = f"in a series of {len(drawn.calls)} call{'s' * (len(drawn.calls) != 1)}: {result.detail}"
        result = dataclasses.replace(result, reproducer=reproducer, detail=detail)
        result = cause_in_entries(case, outcome, context).explain(result, context)
    yield dataclasses.replace(result, seconds=time.perf_counter() - started)


class _Shrinker:
    """`best` is the series with the fewest calls, and then the simplest, that gets the same verdict."""

    def __init__(self, drawn: Series, case: EntriesCase, outcome: oracle.Outcome, context: Context) -> None:
        self.best, self._context = (drawn, case, outcome), context
        self._verdict: Verdict = outcome.verdict
        self._tried = {drawn.source: True}

    def shrink(self, choices: list[engine.Choice]) -> None:
        def fails(drawn: Series) -> bool:
            if len(self._tried) > _MOST_SIMPLIFICATIONS:
                raise engine.Enough
            return self._fails(drawn)

        engine.shrink(series(), choices, fails)
        self._shorten()

    def _shorten(self) -> None:
        """Drops single calls while that works, and then tries every shorter series, from the shortest on."""
        while any(map(self._fails, self._with_calls(len(self.best[0].calls) - 1))):
            pass
        shorter = (
            each for count in range(1, len(self.best[0].calls) - 1) for each in self._with_calls(count)
        )
        any(map(self._fails, itertools.islice(shorter, _MOST_SUBSERIES)))

    def _with_calls(self, count: int) -> Iterator[Series]:
        drawn = self.best[0]
        subseries = dict.fromkeys(itertools.combinations(drawn.calls, count))
        return (drawn.with_calls(calls) for calls in subseries if set(calls) - {RESET})

    def _fails(self, drawn: Series) -> bool:
        if drawn.source not in self._tried:
            context, case = self._context, case_of(drawn)
            context.restart_clock()
            outcome = oracle.judge_on(
                case, context.job.export_options, context.runtime, context.runtime_options
            )
            self._tried[drawn.source] = outcome.verdict is self._verdict
            if self._tried[drawn.source] and len(drawn.calls) <= len(self.best[0].calls):
                self.best = drawn, case, outcome
        return self._tried[drawn.source]
