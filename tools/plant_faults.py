"""Shows that `mlir-conformance fuzz` can fail: plants each fault in turn, and counts the examples to find it.

    python -m tools.plant_faults [FAULT ...] [--examples 2000] [--seed 0] [--state FILE --time SECONDS]

Every fault meets the examples of `fuzz` at its defaults, in order, until one fails. An example whose exported
text is the same with and without the fault cannot show it, so it is counted but not run. A failure counts
only if the example does not fail without the fault. Shrinking stops once no more steps can be removed.

The module is also a suite for a matrix file, with the options `examples` and `faults`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from conformance.expectations import load_expectations
from conformance.generator import numbered_case
from conformance.harness import oracle
from conformance.harness.work import Context
from conformance.jobs import Item, Job
from conformance.results import Result, Verdict
from conformance.suites.fuzz import suite
from conformance.suites.fuzz.examination import Examination
from conformance.suites.fuzz.judging import judge, prepare
from exporter._support.stored import read_document, write_whole
from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages, collector_paused

from .faults import FAULTS
from .planting import Fault

STATE_VERSION = 1
DEFAULT_EXAMPLES = 2000
REQUIRED_SHARE, MOST_OPERATORS = 0.95, 2


def _text(case: oracle.Case, target: str) -> bytes | str:
    """The exported module, or the error."""
    try:
        with collector_paused(), warnings.catch_warnings(action="ignore"):
            stages = Stages(case.captured, ExportOptions(target, without=case.without))
            return stages.artifact.read(stages.target.module_file)
    except Exception as error:
        return repr(error)


def _afresh(case: oracle.Case) -> oracle.Case:
    """The same trace, which no fault touches, without the stages that came after it."""
    copy = dataclasses.replace(case)
    copy.captured = case.captured
    return copy


def try_example(number: int, faults: Sequence[Fault], context: Context) -> dict[str, dict[str, Any]]:
    """The faults that this example finds, by name."""
    job = context.job
    generated = numbered_case(job.seed, number, suite.space_of(job), context.avoids)
    case = prepare(generated)
    reached: set[str] = set()
    with contextlib.ExitStack() as stack:
        for fault in faults:
            stack.enter_context(fault.watched(functools.partial(reached.add, fault.name)))
        sound_text = _text(case, job.target)
    fails_anyway = functools.cache(lambda: judge(case, context).verdict.is_failure)
    found = {}
    for fault in faults:
        if fault.name not in reached:
            continue
        with fault.planted():
            if _text(case, job.target) == sound_text:
                continue
            examination = Examination(fault.name, generated, _afresh(case), context)
        if not examination.outcome.verdict.is_failure or fails_anyway():
            continue
        with fault.planted():
            examination.remove_steps(context.avoids)
            found[fault.name] = {
                "examples": number + 1,
                "verdict": examination.outcome.verdict.value,
                "operators": examination.case.operators,
                "blame": examination.blame(),
            }
    return found


def search(
    faults: Sequence[Fault],
    state: dict[str, Any],
    examples: int,
    seconds: float = math.inf,
    on_example: Callable[[], None] = lambda: None,
) -> None:
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        contexts = {}
        for target in {fault.target for fault in faults}:
            job = Job("fuzz", target, seed=state["seed"], expectations=load_expectations())
            contexts[target] = stack.enter_context(contextlib.closing(Context(job)))
        while state["next"] < examples and time.monotonic() < deadline:
            hidden = [fault for fault in faults if fault.name not in state["found"]]
            if not hidden:
                break
            on_example()
            for target in sorted({fault.target for fault in hidden}):
                sought = [fault for fault in hidden if fault.target == target]
                state["found"] |= try_example(state["next"], sought, contexts[target])
            state["next"] += 1


def summarize(faults: Sequence[Fault], state: dict[str, Any]) -> bool:
    found = {fault.name: state["found"][fault.name] for fault in faults if fault.name in state["found"]}
    for fault in faults:
        line = "not found"
        if finding := found.get(fault.name):
            names = ", ".join(finding["operators"])
            line = f"{finding['examples']:5}  {finding['verdict']:8} {finding['blame']:9} {names}"
        print(f"{fault.name:42} {fault.place:9} {line}")
    print(f"found {len(found)} of {len(faults)} within {state['next']} examples")
    if not found:
        return False
    operators = statistics.median(len(finding["operators"]) for finding in found.values())
    examples = statistics.median(finding["examples"] for finding in found.values())
    blamed = sum(finding["blame"] == FAULTS[name].place for name, finding in found.items())
    print(f"median: {examples:g} examples, {operators:g} operators; blame is right for {blamed}")
    return len(found) >= REQUIRED_SHARE * len(faults) and operators <= MOST_OPERATORS


def plan(job: Job) -> Iterator[Item]:
    """One item, since the faults share each example's trace."""
    yield Item("planted faults")


def run(item: Item, context: Context) -> Iterator[Result]:
    """A fault that is not found is inconclusive. Too many of those fail the run."""
    faults = [FAULTS[name] for name in context.job.options.get("faults", FAULTS)]
    examples = context.job.options.get("examples", DEFAULT_EXAMPLES)
    state: dict[str, Any] = {"seed": context.job.seed, "next": 0, "found": {}}
    search(faults, state, examples, on_example=lambda: context.begin(item.name))
    for fault in faults:
        finding = state["found"].get(fault.name)
        detail = f"found by example {finding['examples']}" if finding else f"not found in {examples} examples"
        yield context.result(fault.name, Verdict.PASS if finding else Verdict.INCONCLUSIVE, detail=detail)
    is_enough = len(state["found"]) >= REQUIRED_SHARE * len(faults)
    detail = f"found {len(state['found'])} of {len(faults)}"
    yield context.result(item.name, Verdict.PASS if is_enough else Verdict.INTERNAL_ERROR, detail=detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="all by default")
    parser.add_argument("--examples", type=int, default=DEFAULT_EXAMPLES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--state", type=Path, help="a file that records progress, so that a later call can continue"
    )
    parser.add_argument("--time", type=float, default=math.inf, help="stop after this many seconds")
    options = parser.parse_args()
    if unknown := set(options.faults) - FAULTS.keys():
        parser.error(f"unknown fault {min(unknown)}; the faults are {', '.join(FAULTS)}")
    faults = [FAULTS[name] for name in options.faults or FAULTS]
    identity = {"version": STATE_VERSION, "seed": options.seed, "faults": [fault.name for fault in faults]}
    state: dict[str, Any] = identity | {"next": 0, "found": {}}
    if options.state and options.state.exists():
        state = read_document(options.state, "JSON", STATE_VERSION)
        if any(state.get(key) != value for key, value in identity.items()):
            parser.error(f"{options.state} was written for another seed or other faults")
    try:
        search(faults, state, options.examples, options.time)
    finally:
        if options.state:
            write_whole(options.state, json.dumps(state))
    raise SystemExit(0 if summarize(faults, state) else 1)


if __name__ == "__main__":
    main()
