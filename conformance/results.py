"""The result of a case, as plain data that survives JSON."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance._support.plain import to_plain
from exporter.errors import (
    DoesNotFit,
    RuntimeCrash,
    RuntimeFailure,
    RuntimeTimeout,
    RuntimeUnavailable,
    UnsupportedError,
    WrongShape,
)

UPSTREAM_FOLDER = "upstream"  # In a reproducer: the files for a report to the runtime's makers.


class Verdict(enum.StrEnum):
    """Only PASS counts as coverage."""

    PASS = "pass"
    WRONG = "wrong"
    RUNTIME_ERROR = "runtime-error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    INTERNAL_ERROR = "internal-error"  # A fault of the exporter or of the suite.
    UNSUPPORTED = "unsupported"  # Refused at export, or declined by the runtime.
    INCONCLUSIVE = "inconclusive"  # Too unstable numerically to judge.
    SKIPPED = "skipped"  # Eager PyTorch gives nothing to compare with.

    @property
    def is_failure(self) -> bool:
        return self in FAILURES

    @classmethod
    def of_error(cls, error: BaseException) -> Verdict:
        """The verdict on a case whose export or run raised this."""
        return next((verdict for kind, verdict in _ERRORS if isinstance(error, kind)), cls.INTERNAL_ERROR)


FAILURES = (Verdict.WRONG, Verdict.RUNTIME_ERROR, Verdict.CRASH, Verdict.TIMEOUT, Verdict.INTERNAL_ERROR)
_ERRORS = (
    ((UnsupportedError, RuntimeUnavailable, DoesNotFit), Verdict.UNSUPPORTED),
    (WrongShape, Verdict.WRONG),
    (RuntimeTimeout, Verdict.TIMEOUT),
    (RuntimeCrash, Verdict.CRASH),
    (RuntimeFailure, Verdict.RUNTIME_ERROR),
)


@dataclass(frozen=True)
class Reproducer:
    """All that is needed to see a failure again. `FailureFolders` writes it to a folder."""

    source: str = ""  # Becomes model.py.
    command: tuple[str, ...] = ()  # "{folder}" in an argument stands for the reproducer's folder.
    files: Mapping[str, bytes] = field(default_factory=dict)  # By relative path.


@dataclass(frozen=True)
class Result:
    suite: str
    case: str  # The same in every run. With the target, runtime, dtype and mode, it is unique.
    verdict: Verdict
    target: str
    runtime: str
    operators: tuple[str, ...] = ()
    dtype: str = ""
    mode: str = ""  # "forward", "gradients", "train" or "errors"
    detail: str = ""
    # What an expectation's condition can match: a row for each use of an operator, such as
    # {"operator": "sum", "dtype": "int8", "rank": 0, "empty": False, "keepdim": True}.
    facts: tuple[Mapping[str, Any], ...] = ()
    blame: str = ""  # The first stage that disagrees with eager.
    group: str = ""  # Equal for failures of one kind. If empty, the operators decide.
    reproducer: Reproducer | None = None
    seconds: float = 0.0
    # For a failure that was reduced in the module: the target's operators that still fail, with their facts.
    target_operators: tuple[str, ...] = ()
    target_facts: tuple[Mapping[str, Any], ...] = ()
    # For a pass: the target's operators that ran, each with its dtypes and attributes.
    ran: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, ...]:
        return (self.suite, self.target, self.runtime, self.case, self.dtype, self.mode)

    @property
    def kind(self) -> tuple[str, ...]:
        """The key that groups this failure with similar ones."""
        group = self.group or " ".join(sorted(set(self.operators))) or self.case
        return (self.suite, self.target, self.runtime, self.verdict.value, group)

    def to_json(self) -> dict[str, Any]:
        """Optional fields that are empty are left out, since a report has a line for each result."""
        required = ("suite", "case", "target", "runtime")
        return {name: value for name, value in to_plain(self).items() if value or name in required}
