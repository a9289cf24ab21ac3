"""Calls that eager PyTorch refuses. A program must refuse them too, and stay as it was."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exporter.errors import ExportError, RuntimeFailure, RuntimeUnavailable
from exporter.execution.compiled import CompiledProgram
from exporter.execution.program import Program
from exporter.frontend.sandbox import sandbox
from exporter.frontend.torch_private import version_of
from exporter.runtimes import RuntimeSpec


class BadRefusal(Exception):
    """A program answered an invalid call, or changed something before it raised."""


@dataclass(frozen=True)
class InvalidCall:
    name: str
    args: Sequence[object]
    eager_failure: str

    def require_refusal(self, compiled: CompiledProgram) -> None:
        """A runtime's own failure is passed on: the module should be safe, and the error name the cause."""
        state = _state_of(compiled)
        with sandbox(self.args):
            versions = self._versions()
            try:
                compiled(*self.args)
            except (RuntimeFailure, RuntimeUnavailable):
                raise
            except ExportError:
                changed = [name for name, content in _state_of(compiled).items() if content != state[name]]
                changed += ["an argument"] * (self._versions() != versions)
            else:
                raise BadRefusal(f"the program answers {self.name}, but {self.eager_failure}")
        if changed:
            raise BadRefusal(f"the program refuses {self.name}, but has changed {', '.join(changed[:3])}")

    def _versions(self) -> list[int]:
        return [version_of(arg) for arg in self.args if isinstance(arg, torch.Tensor)]


def _state_of(compiled: CompiledProgram) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in compiled.state.arrays().items()}


class WithInvalidCalls(Program[Any]):
    """Makes the invalid calls before each call of a check, which then shows that they left no trace."""

    def __init__(self, program: Program[Any], calls: Sequence[InvalidCall]) -> None:
        super().__init__(program.artifact)
        self._calls = calls

    def compile(self, runtime: RuntimeSpec = None, options: Mapping[str, str] | None = None) -> Any:
        compiled = super().compile(runtime, options)
        run_named = compiled.run_named

        def run_after_invalid_calls(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            for call in self._calls:
                call.require_refusal(compiled)
            return run_named(tensors)

        compiled.run_named = run_after_invalid_calls
        return compiled
