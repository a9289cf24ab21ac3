"""Departures from the plainest valid form of a module: work-arounds and exactness rules.

Code that could depart asks `departure.applies()` at the moment that it would, and nowhere else. So an export
knows which departures shaped its text, and where a result may differ because one was switched off.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# Those of the modules that have been imported, by name.
DEPARTURES: dict[str, Departure] = {}


@dataclass(frozen=True)
class Reproducer:
    """A model whose check fails without the departure. `model` and `inputs` are Python expressions."""

    target: str
    model: str
    inputs: str
    gradients: bool = False
    # Of the runtime.
    options: Mapping[str, str] = field(default_factory=dict)
    # Completes "the fault shows only ...", if that depends on the processor or on chance.
    only: str = ""
    export: Mapping[str, Any] = field(default_factory=dict)  # Further options of the export.

    @property
    def source(self) -> str:
        """A model file."""
        head = "import torch\nfrom torch import inf, nan, nn, tensor\n\n"
        return f"{head}model = {self.model}\nexample_inputs = ({self.inputs},)\n"


@dataclass(frozen=True, eq=False)
class Departure:
    """Attributes:
    reason: Why the plain form is not enough.
    writes: What is written in its place.
    differs: Where a result may differ from eager PyTorch's with the plain form.
    needs: By target, the operations and dtypes that the departure adds. A profile must have them all.
    """

    name: str
    reason: str
    writes: str
    differs: str
    needs: Mapping[str, Collection[str]] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        if DEPARTURES.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already a work-around or an exactness rule named {self.name!r}")

    def applies(self) -> bool:
        """Whether to depart here. The export in progress records the answer."""
        choices = _CHOICES.get()
        if choices is None:
            return True
        is_on = not choices.plain and self.name not in choices.off
        (choices.applied if is_on else choices.forgone)[self.name] = self
        return is_on

    def leave_out(self) -> None:
        """Records that the plain form is written here, whatever the options are."""
        if choices := _CHOICES.get():
            choices.forgone[self.name] = self


@dataclass(frozen=True, eq=False, kw_only=True)
class ExactnessRule(Departure):
    """The target's specification promises less than PyTorch does, whichever engine runs the module."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkAround(Departure):
    """A runtime falls short of the specification. `version` is the latest release that is known to."""

    runtime: str
    version: str
    reproducer: Reproducer


@dataclass
class Choices:
    """Which departures an export may make, and then which it made and which it went without."""

    plain: bool = False
    off: frozenset[str] = frozenset()
    applied: dict[str, Departure] = field(default_factory=dict)
    forgone: dict[str, Departure] = field(default_factory=dict)

    def applied_of(self, kind: type[Departure]) -> tuple[str, ...]:
        return tuple(sorted(name for name, departure in self.applied.items() if isinstance(departure, kind)))

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        token = _CHOICES.set(self)
        try:
            yield
        finally:
            _CHOICES.reset(token)


_CHOICES: contextvars.ContextVar[Choices | None] = contextvars.ContextVar("departures", default=None)


def is_plain() -> bool:
    choices = _CHOICES.get()
    return choices is not None and choices.plain


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """The same choices, for a trial whose text is thrown away."""
    choices = _CHOICES.get() or Choices()
    return Choices(choices.plain, choices.off).in_force()


# Each takes the arguments of WorkAround, for the release that the tests run.
for_onnxruntime = functools.partial(WorkAround, runtime="onnxruntime", version="1.32")
for_openvino = functools.partial(WorkAround, runtime="openvino", version="2026.5")
for_iree = functools.partial(WorkAround, runtime="iree", version="3.14")
for_xla = functools.partial(WorkAround, runtime="xla", version="0.10.2")
for_tpu_interpreter = functools.partial(WorkAround, runtime="tpu-interpreter", version="1.30.2")
for_tpu_chip = functools.partial(WorkAround, runtime="tpu-simulator", version="1.30.2")
