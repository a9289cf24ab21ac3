"""Work as plain data, so that the same items can be sharded, resumed or sent to another machine.

A suite is a module with two functions. Both are called in worker processes.

    def plan(job: Job) -> Iterable[Item]
    def run(item: Item, context: Context) -> Iterable[Result]

A plan depends on the job alone, and may be endless. An item's results depend on the job and the item alone.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from conformance._support.stored import through_json
from conformance.expectations import Expectations
from conformance.results import Result, Verdict
from exporter.errors import ExportError, UsageError
from exporter.runtimes import runtimes_for
from exporter.runtimes.base import Runtime
from exporter.runtimes.command import CommandRuntime
from exporter.runtimes.isolated import IsolatedRuntime
from exporter.targets import format_of

SUITES = {
    "fuzz": "conformance.suites.fuzz.suite",
    "ops": "conformance.suites.ops.suite",
    "models": "conformance.suites.models.suite",
    "replay": "conformance.suites.corpus.suite",
}
GENERATING_SUITES = ("fuzz", "ops", "models")  # Those that export models, and so need PyTorch.
MODES = ("forward", "gradients", "train")
DEFAULT_TIMEOUT = 60.0
DEFAULT_MEMORY_LIMIT = 4 << 30


class JobError(ExportError):
    """A job cannot go on: it cannot be planned, or its runtime cannot start."""


@dataclass(frozen=True)
class Job:
    """One suite on one target and runtime."""

    suite: str  # A key of SUITES, or the name of a module.
    target: str = "stablehlo"
    runtime: str | None = None  # None: the target's default.
    runtime_command: str | None = None
    runtime_options: Mapping[str, str] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()  # Empty: the suite's default.
    modes: tuple[str, ...] = ()  # Empty: the suite's default. A suite leaves out a mode that it lacks.
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # The suite's own, as JSON. All are optional.
    timeout: float = DEFAULT_TIMEOUT  # Seconds for one compilation or run.
    memory_limit: int = DEFAULT_MEMORY_LIMIT  # Bytes.
    expectations: Expectations = field(default_factory=Expectations)
    optional: bool = False  # Whether the run may do without this job if its runtime cannot start.
    freeze: bool = False  # Whether each case that passes is returned with its files, for a corpus.

    @functools.cached_property
    def format(self) -> str:
        """The target that a profile or a vendor's subclass writes, which chooses the runtimes."""
        try:
            return format_of(self.target)
        except ExportError:  # `check_job` says why. A report may also be read where the target is missing.
            return self.target

    @property
    def runtime_name(self) -> str:
        if self.runtime_command:
            return CommandRuntime(self.runtime_command).name
        return self.runtime or next(iter(runtimes_for(self.format)), self.format)

    @property
    def runtime_arguments(self) -> tuple[str, ...]:
        """The flags that choose this target and runtime, for a reproducer's command."""
        if self.runtime_command:
            return ("--target", self.target, "--runtime-command", self.runtime_command)
        return ("--target", self.target, "--runtime", self.runtime_name)

    def __str__(self) -> str:
        dtypes = f" ({', '.join(self.dtypes)})" if self.dtypes else ""
        return f"{self.suite} on {self.target}/{self.runtime_name}{dtypes}"

    def to_json(self) -> dict[str, Any]:
        """All but the expectations, which a run stores once."""
        return dict(
            through_json({k: v for k, v in vars(self).items() if k not in ("expectations", "format")})
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any], expectations: Expectations) -> Job:
        values: dict[str, Any] = {**data, "dtypes": tuple(data["dtypes"]), "modes": tuple(data["modes"])}
        return cls(**values, expectations=expectations)


def check_job(job: Job) -> None:
    """Refuse now what is plainly wrong, before any worker is started."""
    if job.runtime and job.runtime_command:
        raise UsageError("give a runtime or a runtime command, not both")
    if job.runtime_command:
        CommandRuntime(job.runtime_command)
    if not job.optional:
        format_of(job.target)
    if unknown := set(job.modes) - set(MODES):
        raise UsageError(f"unknown mode {min(unknown)!r}; use {', '.join(MODES)}")


@dataclass(frozen=True)
class Item:
    """The unit that is sharded, stored and resumed. It should take seconds at most when all passes."""

    name: str  # Unique in its job.
    data: Mapping[str, Any] = field(default_factory=dict)  # JSON.
    # The files that it reads, relative to a folder. On another machine, `folder` is a copy that has them.
    folder: str = ""
    files: tuple[str, ...] = ()


class Suite(Protocol):
    def plan(self, job: Job) -> Iterable[Item]: ...

    def run(self, item: Item, context: Context) -> Iterable[Result]: ...


def get_suite(name: str) -> Suite:
    return cast(Suite, importlib.import_module(SUITES.get(name, name)))


class Context:
    """What a suite runs its items with. One serves many items, so its runtimes stay warm."""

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
        self.runtime = runtime or self._isolate_job_runtime()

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
                self.job, target=target, runtime=None, runtime_command=None, runtime_options={}
            )
            self._others[target] = Context(job, on_begin=self._on_begin)
        return self._others[target]

    def result(self, case: str, verdict: Verdict, **fields: Any) -> Result:
        """A result with the job's suite, target and runtime filled in."""
        return Result(self.job.suite, case, verdict, self.job.target, self.runtime_name, **fields)

    def begin(self, case: str, **fields: Any) -> None:
        """Say which case is about to run: it gets the verdict if this worker dies or hangs.

        Each call restarts the worker's clock, so call it for every attempt while shrinking too.
        """
        self._on_begin(self.result(case, Verdict.CRASH, **fields))

    def judged(self, case: Any, outcome: Any) -> None:
        """The oracle calls this with each case that it has judged."""

    def avoids(self, operator: str, **facts: Any) -> bool:
        """Whether a listed fault covers this use of an operator, so that a generator should steer clear."""
        scope = {"suite": self.job.suite, "target": self.job.format, "runtime": self.runtime_name}
        return self.job.expectations.covers({**scope, **facts, "operator": operator})

    def close(self) -> None:
        for runtime in self._isolated.values():
            runtime.close()
        for context in self._others.values():
            context.close()


def run_here(job: Job, runtime: Runtime | None = None) -> Iterator[Result]:
    """Run a job in this process. A `runtime` that is given is used as it is, without isolation."""
    suite, context = get_suite(job.suite), Context(job, runtime)
    try:
        for item in suite.plan(job):
            yield from suite.run(item, context)
    finally:
        context.close()
