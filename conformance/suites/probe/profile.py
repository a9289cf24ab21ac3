"""From what a runtime took and refused to a profile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tomlkit

from conformance.jobs import Job
from conformance.results import Result, Verdict
from exporter.ir import COMPUTED_DTYPES
from exporter.modules import COMPUTE_NOTHING
from exporter.targets.profiles.file import FORMAT_VERSION

from . import DYNAMIC_CASE

Facts = Mapping[str, Any]
HEADING = "Written by mlir-conformance probe."
_DTYPES = [dtype.value for dtype in COMPUTED_DTYPES]


class Abilities:
    """A wrong result counts as taken, so that the suites find it. Any error counts as a refusal."""

    def __init__(self, results: Iterable[Result]) -> None:
        results = list(results)
        offers = [result for result in results if result.target_facts]
        taken = [each.target_facts[0] for each in offers if each.verdict in (Verdict.PASS, Verdict.WRONG)]
        refused = [each for each in offers if each.verdict not in (Verdict.PASS, Verdict.WRONG)]
        self.offers = len(offers)
        self.wrong = sorted({each.case for each in offers if each.verdict is Verdict.WRONG})
        self.operators = sorted({name for row in taken for name in (row["target_operator"], *row["needs"])})
        self.lacking = sorted({each.case for each in refused}.difference(self.operators))
        self.dtypes = [name for name in _DTYPES if any(row["dtype"] == name for row in taken)]
        self.dynamic_sizes = any(
            each.case == DYNAMIC_CASE and each.verdict is Verdict.PASS for each in results
        )
        self._taken: dict[str, set[str]] = defaultdict(set)
        for row in taken:
            self._taken[row["target_operator"]].add(row["dtype"])
        rows = [each.target_facts[0] for each in refused if self._is_unexplained(each.target_facts[0])]
        highest = max((row["rank"] for row in taken), default=0)
        too_high = [row for row in rows if row["rank"] > highest and self._takes_dtype(row)]
        self.max_rank = max(highest, 1) if too_high else None
        rows = [row for row in rows if row["rank"] <= highest]
        limited = sorted(
            {row["target_operator"] for row in rows if not self._takes_dtype(row)} & self._taken.keys()
        )
        self.op_dtypes = {name: [each for each in _DTYPES if each in self._taken[name]] for name in limited}
        # A profile cannot say which forms of these are refused.
        self.partly = sorted({row["target_operator"] for row in rows if self._takes_dtype(row)})

    def _takes_dtype(self, row: Facts) -> bool:
        return row["dtype"] in self._taken.get(row["target_operator"], ())

    def _is_unexplained(self, row: Facts) -> bool:
        """Whether the refusal needs more than the lists of operators and dtypes to explain it."""
        return (
            {row["target_operator"], *row["needs"]} <= set(self.operators)
            and {row["dtype"], *row["result_dtypes"]} <= {*self.dtypes, "bool"}
            and (self.dynamic_sizes or not row["dynamic"])
        )

    def profile_text(self, job: Job) -> str:
        document = tomlkit.document()
        document.add(tomlkit.comment(HEADING))
        if self.partly:
            document.add(tomlkit.comment(f"The runtime refused some forms of {', '.join(self.partly)}."))
        keys = {
            "version": FORMAT_VERSION,
            "target": job.target,
            "dtypes": self.dtypes,
            "max_rank": self.max_rank,
            "dynamic_sizes": self.dynamic_sizes,
            "ops": _one_a_line(self.operators),
            "forbidden_ops": [name for name in COMPUTE_NOTHING if name in self.lacking] or None,
            "op_dtypes": self.op_dtypes or None,
            "target_options": dict(job.target_options) or None,
        }
        document.update({key: value for key, value in keys.items() if value is not None})
        return document.as_string()


def _one_a_line(names: Sequence[str]) -> Any:
    array = tomlkit.array()
    array.extend(names)
    return array.multiline(True)
