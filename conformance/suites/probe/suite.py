"""Cuts single operators out of generated models, and offers each to the runtime. The option is `examples`.

A result's one row of `target_facts` describes the operator, and names the others that its module needs.
"""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from conformance.generator import numbered_case
from conformance.harness import oracle
from conformance.harness.features import attribute_classes
from conformance.harness.work import Context
from conformance.jobs import Item, Job
from conformance.results import Result, Verdict
from conformance.suites.fuzz.judging import prepare
from conformance.suites.fuzz.suite import space_of
from exporter.debugging.reduction import Bench, Engines, error_text
from exporter.errors import ExportError, UsageError
from exporter.modules import Module, Node, can_cut, read_module
from exporter.runtimes import runtimes_for
from exporter.runtimes.recording import Recorder

from . import DEFAULT_EXAMPLES, DYNAMIC_CASE

# How many forms of one operator on one dtype are offered, while the runtime takes none and once it has.
_MOST_REFUSED, _MOST_TAKEN = 4, 2


@dataclasses.dataclass
class _Offered:
    """What one worker has offered so far."""

    forms: dict[tuple[str, str], set[object]] = dataclasses.field(default_factory=lambda: defaultdict(set))
    taken: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    ranks: set[tuple[str, int]] = dataclasses.field(default_factory=set)

    def wants(self, facts: dict[str, Any]) -> bool:
        key = facts["target_operator"], facts["dtype"]
        if key in self.taken and (key[0], facts["rank"]) not in self.ranks:
            return True
        most = _MOST_TAKEN if key in self.taken else _MOST_REFUSED
        return len(self.forms[key]) < most and str(facts) not in self.forms[key]

    def note(self, facts: dict[str, Any], is_taken: bool) -> None:
        key = facts["target_operator"], facts["dtype"]
        self.forms[key].add(str(facts))
        self.taken |= {key} if is_taken else set()
        self.ranks |= {(key[0], facts["rank"])} if key in self.taken else set()


_OFFERED: weakref.WeakKeyDictionary[Context, _Offered] = weakref.WeakKeyDictionary()


def plan(job: Job) -> Iterator[Item]:
    if not can_cut(job.format):
        raise UsageError(f"probe cannot cut single operators out of {job.format}")
    space_of(job)
    yield Item(DYNAMIC_CASE)
    for number in range(job.options.get("examples", DEFAULT_EXAMPLES)):
        yield Item(f"example {number}", {"number": number})


def run(item: Item, context: Context) -> Iterator[Result]:
    context.begin(item.name)
    if item.name == DYNAMIC_CASE:
        yield context.result(item.name, _dynamic_verdict(context))
        return
    job, number = context.job, item.data["number"]
    space = dataclasses.replace(space_of(job), synonyms=False)
    if number % 2:  # Most models are float32, so every other one has a single dtype in turn.
        space = dataclasses.replace(space, dtypes=(space.dtypes[number // 2 % len(space.dtypes)],))
    case = prepare(numbered_case(job.seed, number // 2, space))
    reference = context.other_runtime(runtimes_for(job.format)[0])
    # A work-around can keep an operator such as Sigmoid out of the text, so the mixed models are plain.
    options = dataclasses.replace(job.export_options, plain=job.plain or not number % 2)
    outcome = oracle.judge_on(case, options, recorder := Recorder(reference), {"threads": "1"})
    if outcome.verdict is not Verdict.PASS or not outcome.program or not recorder.calls:
        return
    offered, arguments = _OFFERED.setdefault(context, _Offered()), recorder.calls[0][0]
    module = read_module(outcome.program.artifact, arguments)
    described = [(node, _describe(module, node)) for node in module.operators]
    if not any(offered.wants(facts) for _, facts in described):
        return
    try:
        bench = Bench(
            module,
            arguments,
            Engines(context.runtime, context.runtime_options, reference, context.restart_clock),
        )
    except ExportError:
        return
    for node, facts in described:
        if offered.wants(facts):
            trial = bench.run([node])
            error = trial.refusal or trial.error
            verdict = Verdict.of_error(error) if error else Verdict.WRONG if trial.wrong else Verdict.PASS
            offered.note(facts, verdict in (Verdict.PASS, Verdict.WRONG))
            detail = error_text(error) if error else trial.detail
            yield context.result(facts["target_operator"], verdict, detail=detail, target_facts=(facts,))


def _describe(module: Module, node: Node) -> dict[str, Any]:
    operation = node.operation
    tensors = (*operation.operands, *operation.results)
    parts = (each for part in module.with_support([node]) for each in (part.operation, *part.inner))
    return {
        "target_operator": operation.name,
        "dtype": operation.data.dtype if operation.data else "",
        "result_dtypes": sorted({each.dtype for each in operation.results}),
        "rank": max((each.rank or 0 for each in tensors), default=0),
        "dynamic": any(each.shape is None or None in each.shape for each in operation.operands),
        "needs": sorted({each.name for each in parts} - {operation.name}),
        "attributes": attribute_classes(operation),
    }


def _dynamic_verdict(context: Context) -> Verdict:
    """Of the first small model that the runtime takes with static sizes."""
    for function in (lambda x: x + x, lambda x: x * x, lambda x: -x, lambda x: x.exp()):
        x, other = torch.ones(3, 2), (torch.ones(5, 2),)
        with warnings.catch_warnings(action="ignore"):
            if oracle.judge(oracle.Case(function, [x]), context).verdict is Verdict.PASS:
                case = oracle.Case(function, [x], dynamic_shapes=({0: "n"},), other_inputs=[other])
                return oracle.judge(case, context).verdict
    return Verdict.SKIPPED
