"""A failure in the target's own terms. Imports no PyTorch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from conformance.results import UPSTREAM_FOLDER, Reproducer, Result, Verdict
from exporter.artifact.contents import Artifact
from exporter.debugging.reduction import (
    MOST_TRIALS,
    Engines,
    Launch,
    Trial,
    error_text,
    find_reference,
    reduce_failure,
    upstream_files,
)
from exporter.runtimes.base import Runtime

from .work import Context

# Each trial of a hang takes a whole timeout.
_MOST_TRIALS = {Verdict.TIMEOUT: 12}


@dataclass(frozen=True)
class Cause:
    """The module that fails. It is reduced only if a second runtime gets it right."""

    trial: Trial | None = None

    @property
    def operators(self) -> tuple[str, ...]:
        return self.trial.operators if self.trial else ()

    @property
    def group(self) -> str:
        if not self.trial or not self.operators:
            return ""
        error = error_text(self.trial.error) if self.trial.error and self.trial.raised else ""
        return ": ".join(filter(None, [" ".join(self.operators), error]))

    def explain(self, result: Result, context: Context) -> Result:
        """The result with the reduced module's operators and verdict, and the upstream folder."""
        if not (trial := self.trial):
            return result
        launch = Launch(context.runtime_name, context.job.runtime_command, context.runtime_options)
        files = {f"{UPSTREAM_FOLDER}/{name}": data for name, data in upstream_files(trial, launch).items()}
        reproducer = result.reproducer or Reproducer()
        reproducer = dataclasses.replace(reproducer, files={**reproducer.files, **files})
        if not trial.nodes:
            return dataclasses.replace(result, reproducer=reproducer)
        verdict = Verdict.of_error(trial.error) if trial.error else Verdict.WRONG
        whole = f"{trial.detail}\nthe whole module gives {result.verdict}: " * (verdict is not result.verdict)
        return dataclasses.replace(
            result,
            verdict=verdict,
            detail=whole + result.detail,
            blame="runtime",
            group=self.group,
            target_operators=trial.operators,
            target_facts=trial.facts,
            reproducer=reproducer,
        )


def find_cause(
    artifact: Artifact, verdict: Verdict, judge_on: Callable[[Runtime], Verdict], context: Context
) -> Cause:
    """`judge_on` makes the failing case's calls on another runtime."""

    def passes_on(runtime: Runtime) -> bool:
        context.restart_clock()
        return judge_on(runtime) is Verdict.PASS

    if not (
        found := find_reference(context.job.format, context.runtime_name, passes_on, context.other_runtime)
    ):
        return Cause()
    reference, calls = found
    engines = Engines(context.runtime, context.runtime_options, reference, context.restart_clock)
    return Cause(reduce_failure(artifact, calls, engines, _MOST_TRIALS.get(verdict, MOST_TRIALS)))
