"""Work as plain data, so that the same items can be sharded, resumed or sent to another machine."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from conformance._support.plain import through_json, to_plain
from conformance.expectations import Expectations
from exporter.compiler.options import ExportOptions
from exporter.errors import ExportError, UsageError
from exporter.runtimes import RUNTIME_PRECISIONS, runtimes_for
from exporter.runtimes.command import CommandRuntime
from exporter.targets import format_of, get_target

GENERATING_SUITES = ("fuzz", "ops", "models", "sequences")  # Those that export models, and need PyTorch.
ERRORS = "errors"  # The mode in which the ops suite runs the calls that PyTorch expects to raise.
MODES = ("forward", "gradients", "train", ERRORS)
_FORM = ("plain", "without", "target_options", "quantize")
DEFAULT_TIMEOUT = 60.0
DEFAULT_MEMORY_LIMIT = 4 << 30


class JobError(ExportError):
    """A job cannot be planned, or its runtime cannot start."""


@dataclass(frozen=True)
class Job:
    """One suite on one target and runtime."""

    suite: str  # A key of SUITES, or the name of a module.
    target: str = "stablehlo"
    runtime: str | None = None  # None: the target's default.
    runtime_command: str | None = None
    runtime_options: Mapping[str, str] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()  # Empty: the suite's default.
    modes: tuple[str, ...] = ()  # Empty: the suite's default. A suite leaves out a mode that it lacks.
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # The suite's own, as JSON. All are optional.
    timeout: float = DEFAULT_TIMEOUT  # Seconds for one compilation or run.
    memory_limit: int = DEFAULT_MEMORY_LIMIT  # Bytes.
    expectations: Expectations = field(default_factory=Expectations)
    optional: bool = False  # Whether the run may do without this job if its runtime cannot start.
    freeze: bool = False  # Whether each case that passes is returned with its files, for a corpus.
    # As in ExportOptions.
    plain: bool = False
    without: tuple[str, ...] = ()
    target_options: Mapping[str, str] = field(default_factory=dict)
    quantize: str | None = None
    runtime_precision: str | None = None  # A key of RUNTIME_PRECISIONS.

    @functools.cached_property
    def export_options(self) -> ExportOptions:
        """A case with float64 asks for narrowing, and its report says that it was judged as float32."""
        return ExportOptions(self.target, precision="f32", **{name: getattr(self, name) for name in _FORM})

    @property
    def _form_arguments(self) -> tuple[str, ...]:
        settings = (("--target-option", f"{key}={value}") for key, value in self.target_options.items())
        pairs = (*(("--without", name) for name in self.without), *settings)
        pairs += (("--quantize", self.quantize),) if self.quantize else ()
        return (*("--plain",) * self.plain, *(word for pair in pairs for word in pair))

    @functools.cached_property
    def format(self) -> str:
        """The target that a profile or a vendor's subclass writes, which chooses the runtimes."""
        try:
            return format_of(self.target)
        except ExportError:  # `check_job` says why. A report may also be read where the target is missing.
            return self.target

    @property
    def runtime_name(self) -> str:
        if self.runtime_command:
            return CommandRuntime(self.runtime_command).name
        return self.runtime or next(iter(runtimes_for(self.format)), self.format)

    @property
    def runtime_arguments(self) -> tuple[str, ...]:
        """The flags that choose this target and runtime, for a reproducer's command."""
        target = ("--target", self.target, *self._form_arguments)
        precision = ("--runtime-precision", self.runtime_precision) if self.runtime_precision else ()
        if self.runtime_command:
            return (*target, "--runtime-command", self.runtime_command, *precision)
        return (*target, "--runtime", self.runtime_name, *precision)

    @property
    def export_arguments(self) -> tuple[str, ...]:
        """`runtime_arguments`, and the flag that lets the target narrow float64 as it does in the suites."""
        narrows = any(dtype.is_float for dtype in get_target(self.target).limits.narrowed)
        return (*("--precision", "f32") * narrows, *self.runtime_arguments)

    def __str__(self) -> str:
        details = [*self.dtypes, *[" ".join(self._form_arguments)] * bool(self._form_arguments)]
        return f"{self.suite} on {self.target}/{self.runtime_name}" + f" ({', '.join(details)})" * bool(
            details
        )

    def to_json(self) -> dict[str, Any]:
        """Every field but the expectations, which a run stores once, and the default form of the module."""
        data = through_json(to_plain(replace(self, expectations=Expectations())))
        left_out = {"expectations", *(name for name in (*_FORM, "runtime_precision") if not data[name])}
        return {name: value for name, value in data.items() if name not in left_out}


def check_job(job: Job) -> None:
    """Refuse now what is plainly wrong, before any worker is started."""
    if job.runtime and job.runtime_command:
        raise UsageError("give a runtime or a runtime command, not both")
    if job.runtime_command:
        CommandRuntime(job.runtime_command)
    if job.runtime_precision not in (None, *RUNTIME_PRECISIONS):
        known = ", ".join(RUNTIME_PRECISIONS)
        raise UsageError(f"unknown runtime precision {job.runtime_precision!r}; use {known}")
    if not job.optional:
        format_of(job.export_options.target)
    if job.quantize and (job.suite not in ("fuzz", "models") or set(job.modes) - {"forward"}):
        raise UsageError("quantize is for the forward mode of the suites fuzz and models")
    if unknown := set(job.modes) - set(MODES):
        raise UsageError(f"unknown mode {min(unknown)!r}; use {', '.join(MODES)}")


@dataclass(frozen=True)
class Item:
    """The unit that is sharded, stored and resumed. An item that passes should take seconds at most."""

    name: str  # Unique in its job.
    data: Mapping[str, Any] = field(default_factory=dict)  # JSON.
    # The files that the item reads, relative to `folder`. On another machine, that folder is a copy.
    folder: str = ""
    files: tuple[str, ...] = ()
