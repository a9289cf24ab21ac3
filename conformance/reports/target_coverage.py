"""Coverage by the target's own operators, dtypes and attributes, beside the list in its specification."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from conformance.results import Result
from exporter.modules.specifications import Specified, specification

from .report import Report

_ATTRIBUTE = re.compile(r"([^=<>]+)[=<>]")


@dataclass(frozen=True)
class OperatorCoverage:
    name: str
    is_specified: bool
    passed: int  # Cases that hold the operator.
    failed: int  # Failures that were reduced to it.
    dtypes: list[str]
    attributes: list[str]  # With their values, such as "mode=wrap" or "group>1".
    dtypes_never_run: list[str]
    attributes_never_run: list[str]


@dataclass(frozen=True)
class TargetCoverage:
    format: str
    runtime: str
    operators: list[OperatorCoverage]

    @property
    def never_ran(self) -> list[str]:
        return [each.name for each in self.operators if not each.passed and not each.failed]

    @property
    def summary(self) -> str:
        specified = [each for each in self.operators if each.is_specified]
        passed = sum(bool(each.passed) for each in specified or self.operators)
        share = f"{passed} of the specification's {len(specified)}" if specified else str(passed)
        return f"{self.format}/{self.runtime}: {share} operators ran in cases that passed"

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"never_ran": self.never_ran}


def target_coverage(report: Report) -> list[TargetCoverage]:
    formats = {job.target: job.format for job in report.jobs}
    results: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in (row.result for row in report.rows):
        if result.ran or result.target_facts:
            results[formats.get(result.target, result.target), result.runtime].append(result)
    return [TargetCoverage(*key, _operators(key[0], results[key])) for key in sorted(results)]


def _operators(format: str, results: list[Result]) -> list[OperatorCoverage]:
    specified = specification(format)
    passed = Counter(name for result in results for name in result.ran)
    failed = Counter(
        name for result in results for name in {row["target_operator"] for row in result.target_facts}
    )
    features: dict[str, set[str]] = defaultdict(set)
    for result in results:
        for name, each in result.ran.items():
            features[name].update(each)
    rows = []
    for name in sorted({*specified, *passed, *failed}):
        attributes = {each: match[1] for each in features[name] if (match := _ATTRIBUTE.match(each))}
        dtypes, listed = features[name] - attributes.keys(), specified.get(name, Specified(()))
        rows.append(
            OperatorCoverage(
                name, name in specified, passed[name], failed[name], sorted(dtypes), sorted(attributes),
                [dtype for dtype in listed.dtypes if dtype not in dtypes],
                [attribute for attribute in listed.attributes if attribute not in attributes.values()],
            )
        )  # fmt: skip
    return rows
