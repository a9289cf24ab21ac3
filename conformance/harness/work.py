"""What a suite is, and the context that it runs its items in.

A suite is a module with two functions. Both are called in worker processes.

    def plan(job: Job) -> Iterable[Item]
    def run(item: Item, context: Context) -> Iterable[Result]

A plan depends on the job alone, and may be endless. An item's verdicts depend on the job and the item alone.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

from conformance.jobs import Item, Job
from conformance.results import Result, Verdict
from exporter.runtimes.base import Runtime
from exporter.runtimes.command import CommandRuntime
from exporter.runtimes.isolated import IsolatedRuntime
from exporter.runtimes.precision import with_precision

SUITES = {
    "fuzz": "conformance.suites.fuzz.suite",
    "ops": "conformance.suites.ops.suite",
    "models": "conformance.suites.models.suite",
    "sequences": "conformance.suites.sequences.suite",
    "probe": "conformance.suites.probe.suite",
    "replay": "conformance.suites.corpus.suite",
}


class Suite(Protocol):
    def plan(self, job: Job) -> Iterable[Item]: ...

    def run(self, item: Item, context: Context) -> Iterable[Result]: ...


def get_suite(name: str) -> Suite:
    return cast(Suite, importlib.import_module(SUITES.get(name, name)))


class Context:
    """What a suite runs its items with. A context serves many items, so its runtimes stay warm."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime | None = None,
        on_begin: Callable[[Result], None] = lambda result: None,
    ) -> None:
        self.job = job
        self.runtime_name = runtime.name if runtime else job.runtime_name
        self.runtime_options = {"threads": "1", **job.runtime_options}
        self._on_begin = on_begin
        self._isolated: dict[str, IsolatedRuntime] = {}
        self._others: dict[str, Context] = {}
        self._begun: Result | None = None
        self.untold_runtime = runtime or self._isolate_job_runtime()  # Without the job's precision.
        self.runtime = with_precision(self.untold_runtime, job.runtime_precision)
        self.known_kinds: set[tuple[str, ...]] = set()  # Of the failures that have been shrunk here.

    def _isolate_job_runtime(self) -> Runtime:
        if not self.job.runtime_command:
            return self.other_runtime(self.runtime_name)
        return self._isolate(
            "command", CommandRuntime(self.job.runtime_command, timeout=2 * self.job.timeout)
        )

    def other_runtime(self, name: str) -> Runtime:
        """A runtime for the job's target by name, in its own warm process."""
        return self._isolated.get(name) or self._isolate(name, name)

    def _isolate(self, name: str, runtime: Runtime | str) -> Runtime:
        job = self.job
        self._isolated[name] = IsolatedRuntime(
            runtime, target=job.format, timeout=job.timeout, memory_limit=job.memory_limit
        )
        return self._isolated[name]

    def for_target(self, target: str) -> Context:
        """The context of the same job on another target, with that target's default runtime."""
        if target == self.job.target:
            return self
        if target not in self._others:
            job = dataclasses.replace(
                self.job,
                target=target,
                runtime=None,
                runtime_command=None,
                runtime_options={},
                runtime_precision=None,
                target_options={},
            )
            self._others[target] = Context(job, on_begin=self._on_begin)
        return self._others[target]

    def result(self, case: str, verdict: Verdict, **fields: Any) -> Result:
        """A result with the job's suite, target and runtime filled in."""
        return Result(self.job.suite, case, verdict, self.job.target, self.runtime_name, **fields)

    def begin(self, case: str, **fields: Any) -> None:
        """Name the case that is about to run, which gets the verdict if this worker dies or hangs.

        Each call restarts the worker's clock, so repeat the call for every attempt while shrinking too.
        """
        self._begun = self.result(case, Verdict.CRASH, **fields)
        self._on_begin(self._begun)

    def restart_clock(self) -> None:
        """For further runs of the case that began last."""
        if self._begun:
            self._on_begin(self._begun)

    def judged(self, case: Any, outcome: Any) -> None:
        """A hook that gets each `oracle.Case` and its `oracle.Outcome`. Their module needs PyTorch."""

    def avoids(self, operator: str, **facts: Any) -> bool:
        """Whether a listed fault covers this use of an operator, so that a generator should steer clear."""
        scope = {"suite": self.job.suite, "target": self.job.format, "runtime": self.runtime_name}
        return self.job.expectations.covers({**scope, **facts, "operator": operator})

    def close(self) -> None:
        for runtime in self._isolated.values():
            runtime.close()
        for context in self._others.values():
            context.close()
