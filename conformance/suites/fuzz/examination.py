"""One case on one runtime: its verdict, and what is learnt if it fails."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any

from conformance.generator import Avoid, Case
from conformance.harness import oracle
from conformance.harness.causes import Cause
from conformance.harness.failing_call import cause_of
from conformance.harness.features import features_of
from conformance.harness.work import Context
from conformance.results import Result, Verdict

from .blame import blame
from .judging import judge, prepare, same_failure
from .reproducer import model_and_command, reproducer
from .shrink import MOST_CHECKS, Shrinker

# Each check of a hang takes a whole timeout.
_MOST_CHECKS = {Verdict.TIMEOUT: 16}


def _describe(case: Case) -> dict[str, Any]:
    dtype = case.steps[0].dtypes[0]
    return {"operators": case.operators, "dtype": dtype, "mode": case.recipe.mode, "facts": case.facts}


class Examination:
    """The constructor checks the case. Shrinking replaces the case by smaller ones that fail alike."""

    def __init__(self, name: str, case: Case, prepared: oracle.Case, context: Context) -> None:
        self.name, self.case, self.prepared, self.context = name, case, prepared, context
        self.outcome = self._judge(case, prepared)

    def _begin(self, case: Case) -> None:
        """Sends the case's source ahead, since nothing else survives if the worker dies."""
        self.context.begin(self.name, reproducer=model_and_command(case, self.context.job), **_describe(case))

    def _judge(self, case: Case, prepared: oracle.Case) -> oracle.Outcome:
        self._begin(case)
        return judge(prepared, self.context)

    def _fails_alike(self, needed: set[str], case: Case) -> bool:
        """A module that lacks one of the `needed` operators of the target is not even compiled."""
        prepared = prepare(case, self.context.job)
        if needed and not needed <= _target_operators(prepared, self.context):
            return False
        outcome = self._judge(case, prepared)
        if alike := same_failure(self.outcome, outcome):
            self.case, self.prepared, self.outcome = case, prepared, outcome
        return alike

    def _shrinker(self, avoid: Avoid | None, needed: Iterable[str] = ()) -> Shrinker:
        fails = functools.partial(self._fails_alike, set(needed))
        return Shrinker(self.case, fails, avoid, _MOST_CHECKS.get(self.outcome.verdict, MOST_CHECKS))

    def remove_steps(self, avoid: Avoid | None) -> None:
        self._shrinker(avoid).remove_steps()

    def blame(self) -> str:
        self._begin(self.case)
        return blame(self.prepared, self.outcome, self.context)

    def result(self, shrink: bool, avoid: Avoid | None) -> Result:
        if shrink and self.outcome.verdict is Verdict.UNSUPPORTED:
            self.remove_steps(avoid)  # So that the model's other operators are not blamed.
        if not self.outcome.verdict.is_failure:
            return self._bare_result()
        cause = cause_of(self.prepared, self.outcome, self.context)
        if cause.operators:
            return self._reduced_result(cause, shrink, avoid)
        if shrink:
            self._shrinker(avoid).shrink()
            cause = cause_of(self.prepared, self.outcome, self.context)
        result = self._failure(cause)
        if cause.operators:
            return result
        blamed = self.blame()
        group = " ".join([*sorted(set(self.case.operators)), "in", blamed])
        is_internal = self.outcome.verdict is Verdict.INTERNAL_ERROR
        return dataclasses.replace(result, blame=blamed, group=result.group if is_internal else group)

    def _reduced_result(self, cause: Cause, shrink: bool, avoid: Avoid | None) -> Result:
        """The kind comes from the model as it was generated, so it never depends on what is known."""
        assert cause.trial
        operations = [node.operation for node in cause.trial.nodes]
        placed = [node.operation for node in cause.trial.holders] or operations
        suspects = self.case.labels_at((each.place, each.layer) for each in placed)
        result = _narrowed(self._failure(cause), self.case, suspects)
        is_known = result.kind in self.context.known_kinds or self.context.job.expectations.explaining(result)
        if not shrink or is_known:
            return result
        self.context.known_kinds.add(result.kind)
        self._shrinker(avoid, (each.name for each in operations)).shrink(suspects)
        smaller = cause_of(self.prepared, self.outcome, self.context)
        if not smaller.trial or self._failure(smaller).kind != result.kind:
            return result
        # Shrinking can leave an error that is barely one, which would convince nobody upstream.
        return self._failure(
            smaller if smaller.trial.severity >= min(cause.trial.severity, 1) / 32 else cause
        )

    def _bare_result(self) -> Result:
        outcome = self.outcome
        fields = _describe(self.case) | {"detail": outcome.detail, "group": outcome.cause, "ran": outcome.ran}
        return self.context.result(self.name, outcome.verdict, **fields)

    def _failure(self, cause: Cause) -> Result:
        self._begin(self.case)
        files = reproducer(self.case, self.prepared, self.outcome, self.context)
        return cause.explain(dataclasses.replace(self._bare_result(), reproducer=files), self.context)


def _narrowed(result: Result, case: Case, labels: set[int]) -> Result:
    """The result of an unshrunk model, held against only the steps that made the failing operators."""
    rows = tuple(
        row for move, row in zip(case.recipe.moves, case.facts, strict=False) if move.label in labels
    )
    if not rows:
        return result
    return dataclasses.replace(
        result, operators=tuple(row["operator"] for row in rows), facts=rows, dtype=rows[0]["dtype"]
    )


def _target_operators(case: oracle.Case, context: Context) -> set[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return set(features_of(case.program_for(context.job.export_options).artifact))
    except Exception:  # A smaller case that fails to export is another failure.
        return set()
