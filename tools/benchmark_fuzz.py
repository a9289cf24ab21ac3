"""Measures how many generated cases one core checks in a second, beside one `torch.onnx.export` of each.

    python -m tools.benchmark_fuzz [--examples 200] [--runtime NAME ...]

The cases are those of `mlir-conformance fuzz` at its defaults. The time is CPU time, and includes generating,
exporting, compiling, running and comparing. Only cases that pass are counted, but all are timed.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import statistics
import time
import warnings

import torch

from conformance.generator import numbered_case
from conformance.harness.work import Context
from conformance.jobs import Item, Job
from conformance.results import Verdict
from conformance.suites.fuzz import suite
from exporter.runtimes import BUILT_IN, get_runtime

_WARM_UP = range(10**6, 10**6 + 20)


def measure(runtime: str, examples: int) -> float:
    """Cases a second. The runtime runs in this process, so that the clock sees it."""
    target = BUILT_IN[runtime][0]
    context = Context(Job("fuzz", target, options={"shrink": False}), get_runtime(runtime, target))

    def run(numbers: range) -> list:
        return [result for number in numbers for result in suite.run(Item("", {"number": number}), context)]

    run(_WARM_UP)
    started = time.process_time()
    results = run(range(examples))
    seconds = time.process_time() - started
    passed = [result for result in results if result.verdict is Verdict.PASS]
    print(
        f"{runtime:12} {len(passed) / seconds:5.1f} cases a second ({len(passed)} of {examples} passed; "
        f"{statistics.mean(len(result.operators) for result in passed):.1f} operators each; "
        f"{sum(result.mode == 'gradients' for result in passed)} with gradients)"
    )
    return len(passed) / seconds


def torch_onnx_seconds(count: int) -> float:
    """The median time of exporting alone, forward only, over the models that it can export."""
    logging.disable(logging.CRITICAL)
    seconds = []
    for number in range(count + 1):
        names = numbered_case(0, number).load()
        started = time.process_time()
        with contextlib.suppress(torch.onnx.OnnxExporterError), contextlib.redirect_stderr(io.StringIO()):
            torch.onnx.export(names["model"], names["example_inputs"], verbose=False)
            seconds.append(time.process_time() - started)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--examples", type=int, default=200)
    parser.add_argument("--runtime", nargs="+", choices=BUILT_IN, default=["onnxruntime", "interpreter"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rates = {runtime: measure(runtime, options.examples) for runtime in options.runtime}
    theirs = torch_onnx_seconds(12)
    print(f"torch.onnx.export takes {theirs:.2f} s for one such model. In that time:")
    for runtime, rate in rates.items():
        print(f"{runtime:12} checks {rate * theirs:.1f} cases")


if __name__ == "__main__":
    main()
