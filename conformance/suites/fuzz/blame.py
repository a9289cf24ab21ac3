"""Names the first stage that disagrees with eager PyTorch."""

from __future__ import annotations

from conformance.harness import oracle
from conformance.harness.work import Context
from conformance.results import Verdict
from exporter.compiler.stages import Stages
from exporter.debugging.stage_runtimes import stage_runtime
from exporter.errors import InvalidValue
from exporter.runtimes import runtimes_for

# What is at fault if this form of the graph is the first to be wrong.
_CULPRITS = {"fx": "capture", "lowered": "lowering", "optimized": "passes", "legal": "legalization"}


def blame(case: oracle.Case, outcome: oracle.Outcome, context: Context) -> str:
    stages, target = outcome.stages, context.job.export_options
    if stages is None:
        return "capture"
    if outcome.program is None:
        return _stage_that_raises(stages)
    # A valid call that fails a run-time check has a wrong value somewhere, like any wrong result.
    if outcome.verdict is Verdict.INTERNAL_ERROR and not isinstance(outcome.error, InvalidValue):
        return "check"
    for stage, culprit in _CULPRITS.items():
        # The aten graph runs on eager's kernels, which raise their own errors for an invalid call.
        found = oracle.judge_on(case, target, stage_runtime(stages, stage), valid_only=stage == "fx")
        if found.verdict.is_failure:
            return culprit
    for name in runtimes_for(context.job.format):
        if name != context.runtime_name:
            second = oracle.judge_on(
                case, stages.options, context.other_runtime(name), {"threads": "1"}
            ).verdict
            # A second runtime that fails in another way, or declines, says nothing about the text.
            if second is Verdict.PASS:
                return "runtime"
            if second is outcome.verdict:
                return "text"
    return "text or runtime"


def _stage_that_raises(stages: Stages) -> str:
    for stage in ("lowered", "optimized", "legal"):
        try:
            getattr(stages, stage)
        except Exception:
            return _CULPRITS[stage]
    return "text"
