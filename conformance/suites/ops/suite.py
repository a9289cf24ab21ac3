"""Runs each entry's samples, and gives the entry one verdict for each dtype and mode.

The mode `errors` runs all of an entry's error inputs. They have their own dtypes, so its dtype is empty.

The options are `ops` (names or patterns), `samples` (a count, or None for all), `sample` (one index),
`first_failure`, `also` (more targets) and `only` (triples of name, dtype and mode).
"""

from __future__ import annotations

import collections
import dataclasses
import difflib
import fnmatch
import functools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from conformance.harness import oracle
from conformance.harness.failing_call import cause_of
from conformance.harness.features import Features, joined
from conformance.harness.work import Context
from conformance.jobs import ERRORS, Item, Job
from conformance.results import Reproducer, Result, Verdict
from exporter.errors import UsageError

from . import database
from .database import Sample
from .exclusions import EXCLUDED
from .specified import SPECIFIED

DEFAULT_SAMPLES = 10
_ModelAndInputs = tuple[Callable[..., object], tuple[torch.Tensor, ...]]
# The first of these among its samples is an entry's verdict.
_WORST_FIRST = (
    Verdict.WRONG, Verdict.CRASH, Verdict.TIMEOUT, Verdict.RUNTIME_ERROR, Verdict.INTERNAL_ERROR,
    Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE, Verdict.PASS, Verdict.SKIPPED,
)  # fmt: skip
_SOURCE = """\
# Sample {index} of PyTorch's own tests of this operator:
# {call}
from conformance.suites.ops.suite import load_sample

model, example_inputs = load_sample({arguments})
"""


def plan(job: Job) -> Iterator[Item]:
    dtypes = job.dtypes or ("float32",)
    for dtype in dtypes:
        if not isinstance(getattr(torch, dtype, None), torch.dtype):
            raise UsageError(f"{dtype!r} is not a dtype; use names such as float32, bfloat16, int64 and bool")
    modes = [mode for mode in oracle.MODES if mode in (job.modes or oracle.MODES)]
    only = job.options.get("only")
    # A run of other dtypes would only repeat the errors, and a corpus has no use for a call without results.
    errors = ERRORS in job.modes if job.modes else "float32" in dtypes or only is not None
    errors = errors and not job.freeze
    for name in _select(job.options.get("ops") or ["*"], errors):
        kinds = [(dtype, mode) for dtype in dtypes for mode in modes if database.supports(name, dtype, mode)]
        for dtype, mode in kinds + [("", ERRORS)] * (errors and database.has_error_inputs(name)):
            if only is None or [name, dtype, mode] in only:
                title = " ".join(filter(None, (name, dtype, mode)))
                yield Item(title, {"name": name, "dtype": dtype, "mode": mode})


def _select(patterns: Iterable[str], errors: bool) -> list[str]:
    """A name also selects its variants, and may leave out `nn.functional.`."""
    names = database.all_names()
    chosen: set[str] = set()
    for pattern in patterns:
        forms = [f"{prefix}{pattern}{suffix}" for prefix in ("", "nn.functional.") for suffix in ("", ".*")]
        found = {name for form in forms for name in fnmatch.filter(names, form)}
        if not found:
            close = difflib.get_close_matches(pattern, names)
            advice = f"; did you mean {', '.join(close)}?" if close else ""
            raise UsageError(f"no OpInfo entry matches {pattern!r}{advice}")
        if found <= EXCLUDED.keys() and not (errors and any(map(database.has_error_inputs, found))):
            raise UsageError(f"{min(found)} is left out of the suite: {EXCLUDED[min(found)]}")
        chosen |= found
    return sorted(chosen)


def _choose(samples: list[Sample], job: Job, mode: str) -> list[Sample]:
    if (index := job.options.get("sample")) is not None:
        return samples[index : index + 1]
    count = None if mode == ERRORS else job.options.get("samples", DEFAULT_SAMPLES)
    if count is not None and count < len(samples):
        # Shuffling makes a smaller count a part of every larger one.
        random.Random(f"{job.seed} {samples[0].name}").shuffle(samples)
        return sorted(samples[:count], key=lambda sample: sample.index)
    return samples


def _model_of(sample: Sample, specified: bool) -> _ModelAndInputs:
    return sample.as_model(functools.partial(SPECIFIED[sample.name], sample.function) if specified else None)


def load_sample(
    name: str, dtype: str, mode: str, seed: int, index: int, specified: bool = False
) -> _ModelAndInputs:
    """A model and its inputs, for a reproducer."""
    return _model_of(database.samples_of(name, dtype, mode, seed)[index], specified)


@dataclass(frozen=True)
class _Finding:
    sample: Sample
    case: oracle.Case
    outcome: oracle.Outcome
    specified: bool
    listed: bool  # An expectations file covers this finding, so it must not hide another failure.

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict


@dataclass
class _Tally:
    """One entry on one target."""

    context: Context
    findings: list[_Finding] = field(default_factory=list)
    ran: Features = field(default_factory=dict)
    stopped: bool = False
    seconds: float = 0.0

    def judge(self, sample: Sample, case: oracle.Case, dtype: str, mode: str) -> None:
        started = time.perf_counter()
        facts = sample.facts(dtype)
        self.context.begin(sample.name, operators=(sample.name,), dtype=dtype, mode=mode, facts=(facts,))
        outcome = (oracle.judge_refusal if mode == ERRORS else oracle.judge)(case, self.context)
        differs = mode != ERRORS and outcome.verdict in (Verdict.WRONG, Verdict.INCONCLUSIVE)
        specified = differs and sample.name in SPECIFIED
        if specified:
            reduced = oracle.Case(*_model_of(sample, True), mode=case.mode, seed=case.seed)
            second = oracle.judge(reduced, self.context)
            specified = second.verdict is not Verdict.SKIPPED
            case, outcome = (reduced, second) if specified else (case, outcome)
        fine = outcome.verdict in (Verdict.PASS, Verdict.SKIPPED)
        listed = not fine and self.context.avoids(**facts, mode=mode)
        self.ran = joined([self.ran, outcome.ran])
        if not outcome.verdict.is_failure:  # Only a failure's program and trace are needed again.
            case, outcome = (
                dataclasses.replace(case),
                oracle.Outcome(outcome.verdict, outcome.detail, outcome.cause),
            )
        self.findings.append(_Finding(sample, case, outcome, specified, listed))
        self.stopped = not (fine or listed) and bool(self.context.job.options.get("first_failure"))
        self.seconds += time.perf_counter() - started

    def result(self, name: str, dtype: str, mode: str) -> Result:
        common: dict[str, Any] = {"operators": (name,), "dtype": dtype, "mode": mode, "seconds": self.seconds}
        if not self.findings:
            return self.context.result(name, Verdict.SKIPPED, detail="the entry has no such sample", **common)
        failures = [finding for finding in self.findings if finding.verdict.is_failure and not finding.listed]
        ranked = sorted(failures or self.findings, key=lambda finding: _WORST_FIRST.index(finding.verdict))
        counts = collections.Counter(finding.verdict for finding in self.findings)
        detail = "samples: " + ", ".join(f"{counts[each]} {each}" for each in _WORST_FIRST if counts[each])
        if ranked[0].verdict is Verdict.PASS:
            facts = {str(row): row for row in (finding.sample.facts(dtype) for finding in self.findings)}
            common |= {"facts": (*facts.values(),), "ran": self.ran}
            return self.context.result(name, Verdict.PASS, detail=detail, **common)
        # An expectation that names a target's operator is known to fit only once a failure is reduced.
        results = []
        for finding in ranked if failures else ranked[:1]:
            results.append(self._result_of(finding, detail, common))
            if not self.context.job.expectations.explaining(results[-1]):
                return results[-1]
        return results[0]

    def _result_of(self, finding: _Finding, counts: str, common: dict[str, Any]) -> Result:
        sample, outcome, context = finding.sample, finding.outcome, self.context
        detail = f"{outcome.detail}\nsample {sample.index}: {sample}\n{counts}"
        facts = (sample.facts(common["dtype"]),)
        result = context.result(
            sample.name, outcome.verdict, detail=detail, facts=facts, group=outcome.cause, **common
        )
        if not outcome.verdict.is_failure:
            return result
        result = dataclasses.replace(result, reproducer=self._reproducer(finding, result.dtype, result.mode))
        return cause_of(finding.case, outcome, context).explain(result, context)

    def _reproducer(self, finding: _Finding, dtype: str, mode: str) -> Reproducer:
        job, sample = self.context.job, finding.sample
        arguments = f"{sample.name!r}, {dtype!r}, {mode!r}, seed={job.seed}, index={sample.index}"
        arguments += ", specified=True" * finding.specified
        command = ["export-mlir", "{folder}/model.py", *["--gradients"] * (mode == "gradients")]
        if mode == ERRORS:  # The check of `export-mlir` stops where eager raises.
            command = ["mlir-conformance", "ops", sample.name, "--mode", mode, "--sample", str(sample.index)]
            command += ["--seed", str(job.seed), "--out", "{folder}/again"]
        return Reproducer(
            _SOURCE.format(index=sample.index, call=sample, arguments=arguments),
            (*command, *(job.runtime_arguments if mode == ERRORS else job.export_arguments)),
        )


def run(item: Item, context: Context) -> Iterator[Result]:
    job = context.job
    name, dtype, mode = item.data["name"], item.data["dtype"], item.data["mode"]
    others = [target for target in job.options.get("also", ()) if target != job.target]
    tallies = [_Tally(each) for each in (context, *(context.for_target(target) for target in others))]
    for sample in _choose(database.samples_of(name, dtype, mode, job.seed), job, mode):
        case = oracle.Case(*sample.as_model(), mode="forward" if mode == ERRORS else mode, seed=job.seed)
        for tally in tallies:
            if not tally.stopped:
                tally.judge(sample, case, dtype, mode)
    for tally in tallies:
        yield tally.result(name, dtype, mode)
