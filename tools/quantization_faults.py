"""Faults to plant in quantised exports. Run as a module, this counts how often fuzz finds each."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

from conformance.generator import numbered_case
from conformance.harness import oracle
from conformance.jobs import Job
from conformance.suites.fuzz.judging import prepare
from conformance.suites.fuzz.suite import space_of
from exporter import ir

from .planting import Fault, Mutation


def _in_rule(name: str, function: str, arguments: str, mutation: Mutation) -> Fault:
    from exporter.frontend.lowering.rules import quantization

    return Fault(name, "lowering", lambda: [(vars(quantization), function, arguments.split())], mutation)


def _next_axis(rule: Any, a: Any) -> Any:
    """Where the weight is square, so that no shape gives the fault away."""
    is_square = a.x.rank > 1 and a.x.shape[0] == a.x.shape[1]
    return rule(axis=1) if is_square else rule()


def _wrapping(rule: Any, a: Any) -> Any:
    level = ir.convert(ir.round_(a.x / a.scale), ir.DType.I32) + a.zero
    return ir.convert(((level + 128) & 255) - 128, ir.DType.I8)


_OPERANDS = "x scale zero"
FAULTS = {
    fault.name: fault
    for fault in (
        _in_rule("rounds-down", "_quantize", _OPERANDS, lambda rule, a: rule(x=a.x - a.scale / 2)),
        _in_rule(
            "zero-point-off-by-one", "_quantize", _OPERANDS, lambda rule, a: rule(zero=min(a.zero + 1, 127))
        ),
        _in_rule("scales-along-the-wrong-axis", "_by_channel", "x axis", _next_axis),
        _in_rule("wraps-and-does-not-saturate", "_quantize", _OPERANDS, _wrapping),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="onnx")
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    job = Job("fuzz", settings.target, quantize="int8")
    verdicts = {name: Counter[str]() for name in ("no fault", *FAULTS)}
    for number in range(settings.examples):
        case = numbered_case(settings.seed, number, space_of(job))
        assert case
        prepared = prepare(case)
        verdicts["no fault"][oracle.judge_on(prepared, job.export_options).verdict] += 1
        for name, fault in FAULTS.items():
            with fault.planted():
                verdicts[name][oracle.judge_on(prepare(case), job.export_options).verdict] += 1
    for name, counts in verdicts.items():
        print(f"{name:30}", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
