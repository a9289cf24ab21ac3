"""The errors that the exporter raises on purpose. Each knows its exit code on the command line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


class ExportError(Exception):
    """The base of every error that the exporter raises on purpose. The message is meant for the user.

    Attributes:
        exit_code: The code that the command line exits with after this error.
    """

    exit_code = 2


class UsageError(ExportError, ValueError):
    """A bad call: an unknown name, or arguments that the program was not exported for."""


class DoesNotFit(UsageError):
    """An input or a weight holds a value that does not fit the narrower dtype that the target stores."""


class InvalidValue(UsageError):
    """A call has values for which the model raises an error, such as an index out of range.

    The call gives no result and changes no state.
    """


class ModelError(ExportError):
    """The user's model file or model raised an exception, which is this error's `__cause__`."""


class ArtifactError(ExportError):
    """An artifact is damaged or too new, or cannot be written."""


class DiskFull(ArtifactError):
    """A file cannot be written for want of space. No runtime or model is to blame."""


class RuntimeFailure(ExportError):
    """A runtime could not compile or run the exported text."""

    exit_code = 1


class MissingKernel(RuntimeFailure):
    """The module is valid, but the runtime has no kernel for one of its operators on that dtype."""


class WrongShape(RuntimeFailure):
    """A runtime gave a result of another shape than the manifest's."""


class RuntimeCrash(RuntimeFailure):
    """A runtime's process died."""


class RuntimeTimeout(RuntimeFailure):
    """A runtime gave no answer in the time allowed."""


class CheckFailed(ExportError):
    """A call through the torch.compile backend differed from eager PyTorch."""

    exit_code = 1


class RuntimeUnavailable(ExportError):
    """A runtime cannot start here, or the program exceeds the runtime's stated limits."""

    exit_code = 4


class Declined(RuntimeUnavailable):
    """A vendor's runtime does not take this program: it raised NotImplementedError, or exited with 77."""


class SizeLimit(UserWarning):
    """A warning at export, that a dynamic size has a narrower range than was asked for."""


class Recompiled(UserWarning):
    """A warning that a call had new sizes, for which the runtime compiled the program again."""


@dataclass(frozen=True)
class Refusal:
    """One use of an operator that cannot be exported.

    Attributes:
        operator: The operator's name.
        reason: Why it cannot be exported.
        place: Where the model uses it.
    """

    operator: str
    reason: str
    place: str


class UnsupportedError(ExportError):
    """The model uses something that the target cannot express.

    Attributes:
        refusals: Each use of an unsupported operator. Empty if the cause is not an operator.
    """

    exit_code = 3

    def __init__(self, message: str, refusals: Sequence[Refusal] = ()) -> None:
        super().__init__(message)
        self.refusals = tuple(refusals)

    @classmethod
    def listing(cls, refusals: Sequence[Refusal], advice: str) -> UnsupportedError:
        """One error for all the refusals, grouped by operator."""
        groups: dict[tuple[str, str], list[str]] = {}
        for refusal in refusals:
            groups.setdefault((refusal.operator, refusal.reason), []).append(refusal.place)
        lines = [f"{len(groups)} unsupported operator{'s' * (len(groups) != 1)}:"]
        for (operator, reason), places in groups.items():
            distinct = list(dict.fromkeys(places))
            lines.append(f"  {operator} ({len(places)} use{'s' * (len(places) != 1)}): {reason}")
            lines += [f"    at {place}" for place in distinct[:3]]
            lines += [f"    and {len(distinct) - 3} more places"] * (len(distinct) > 3)
        return cls("\n".join([*lines, advice]), refusals)
