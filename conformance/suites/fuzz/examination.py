"""One case on one runtime: its verdict, and what is learnt if it fails."""

from __future__ import annotations

from typing import Any

from conformance.generator import Avoid, Case
from conformance.harness import oracle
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

    def _fails_alike(self, case: Case) -> bool:
        prepared = prepare(case)
        outcome = self._judge(case, prepared)
        if alike := same_failure(self.outcome, outcome):
            self.case, self.prepared, self.outcome = case, prepared, outcome
        return alike

    def shrink(self, avoid: Avoid | None, steps_only: bool = False) -> None:
        verdict = self.outcome.verdict
        shrinker = Shrinker(self.case, self._fails_alike, avoid, _MOST_CHECKS.get(verdict, MOST_CHECKS))
        # A refusal is only narrowed down, so that the model's other operators are not blamed.
        if verdict is Verdict.UNSUPPORTED or (verdict.is_failure and steps_only):
            shrinker.remove_steps()
        elif verdict.is_failure:
            shrinker.shrink()

    def blame(self) -> str:
        self._begin(self.case)
        return blame(self.prepared, self.outcome, self.context)

    def result(self) -> Result:
        outcome = self.outcome
        fields = _describe(self.case) | {"detail": outcome.detail, "group": outcome.cause}
        if outcome.verdict.is_failure:
            fields["blame"] = self.blame()
            fields["reproducer"] = reproducer(self.case, self.prepared, outcome, self.context)
            if outcome.verdict is not Verdict.INTERNAL_ERROR:
                fields["group"] = " ".join([*sorted(set(self.case.operators)), "in", fields["blame"]])
        return self.context.result(self.name, outcome.verdict, **fields)
