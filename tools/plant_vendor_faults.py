"""Shows how `fuzz` reports a vendor's faults: plants each in a runtime, and lists the kinds found.

    python -m tools.plant_vendor_faults single|pairs [--examples N] [--seed 0] [--target onnx]

Every fault meets the examples of `fuzz` at its defaults. An example whose module the fault leaves as it is
cannot show it, so it is counted but not run, and neither is one that fails without the fault. A fault of one
operator meets all the examples. The search for a fault of two ends when it is found.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import warnings
from collections.abc import Sequence

import torch

from conformance.generator import numbered_case
from conformance.harness.work import Context
from conformance.jobs import Job
from conformance.results import Result
from conformance.suites.fuzz.examination import Examination
from conformance.suites.fuzz.judging import judge, prepare
from conformance.suites.fuzz.suite import space_of
from exporter.errors import ExportError
from exporter.runtimes import get_runtime
from exporter.runtimes.isolated import IsolatedRuntime

from .vendors import PAIR_FAULTS, QUICKEST, SINGLE_FAULTS, Edited, faulty

MOST_OPERATORS = 3
TIMEOUT = 5.0  # A fault can make a loop endless.


def _changes(fault: Edited, module: bytes) -> bool:
    try:
        return fault.edit(module) != module
    except ValueError:
        return True


def search(faults: Sequence[Edited], job: Job, examples: int, stop_at_first: bool) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {fault.name: [] for fault in faults}
    with contextlib.closing(Context(job, get_runtime(QUICKEST[job.target], job.target))) as sound:
        contexts = {
            fault.name: Context(job, IsolatedRuntime(faulty(fault.name), TIMEOUT)) for fault in faults
        }
        for context in contexts.values():
            context.other_runtime = sound.other_runtime  # type: ignore[method-assign]
        for number in range(examples):
            if not (sought := [fault for fault in faults if not (stop_at_first and found[fault.name])]):
                break
            case = numbered_case(job.seed, number, space_of(job))
            prepared = prepare(case)
            try:
                artifact = prepared.program_for(job.export_options).artifact
            except ExportError:
                continue
            fails_anyway = functools.cache(lambda each=prepared: judge(each, sound).verdict.is_failure)
            for fault in (each for each in sought if _changes(each, artifact.read(artifact.manifest.module))):
                examination = Examination(str(number + 1), case, prepared, contexts[fault.name])
                if examination.outcome.verdict.is_failure and not fails_anyway():
                    found[fault.name].append(examination.result(shrink=True, avoid=None))
    return found


def is_well_reported(fault: Edited, results: Sequence[Result]) -> bool:
    return len({result.kind for result in results}) == 1 and all(
        set(fault.operators) <= set(result.target_operators)
        and len(result.target_operators) <= MOST_OPERATORS
        for result in results
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["single", "pairs"])
    parser.add_argument("--examples", type=int, help="by default 300 for single, and 1000 for pairs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", nargs="+", default=["onnx", "stablehlo"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    is_single = options.which == "single"
    faults = [each for each in (SINGLE_FAULTS if is_single else PAIR_FAULTS) if each.target in options.target]
    examples, good = options.examples or (300 if is_single else 1000), 0
    for target in options.target:
        own = [fault for fault in faults if fault.target == target]
        found = search(own, Job("fuzz", target, seed=options.seed), examples, not is_single)
        for fault in own:
            results = found[fault.name]
            good += is_well_reported(fault, results)
            kinds = {f"{result.verdict} {result.group}": result.case for result in reversed(results)}
            listed = "; ".join(f"{kind} (example {first})" for kind, first in kinds.items())
            print(f"{fault.name:24} {len(results):4} failures  {listed or 'not found'}", flush=True)
    print(f"{good} of {len(faults)} gave one kind, named by their operators, within {examples} examples")
    raise SystemExit(int(good < (0.9 if is_single else 0.8) * len(faults)))


if __name__ == "__main__":
    main()
