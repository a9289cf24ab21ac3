"""The `options` of `torch.compile`."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from exporter.compiler.options import ExportOptions
from exporter.errors import UsageError
from exporter.runtimes import get_runtime


@dataclass(frozen=True)
class Options:
    target: str = "stablehlo"
    runtime: Any = None
    runtime_options: Mapping[str, str] = field(default_factory=dict)
    dump: str | os.PathLike[str] | None = None
    check: bool = False
    fallback: bool | Literal["measured"] = False
    trace: bool = False
    precision: str | None = None
    keep_f32: Collection[str] = ()
    plain: bool = False
    without: Collection[str] = ()
    target_options: Mapping[str, object] = field(default_factory=dict)
    # Read from dynamo's graph, since later graphs do not tell a Python float from a float64 tensor.
    has_own_float64: bool = field(default=True, metadata={"derived": True})

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [option.name for option in dataclasses.fields(cls) if not option.metadata]
        if unknown := given.keys() - set(known):
            raise UsageError(f"export_mlir has no option {min(unknown)!r}; it takes {', '.join(known)}")
        options = cls(**given)
        if options.fallback not in (False, True, "measured"):
            raise UsageError(f'fallback must be True, False or "measured", not {options.fallback!r}')
        get_runtime(options.runtime, options.export.resolved_target.format)
        return options

    @functools.cached_property
    def export(self) -> ExportOptions:
        names = ("precision", "keep_f32", "plain", "without", "target_options")
        return ExportOptions(self.target, **{name: getattr(self, name) for name in names})
