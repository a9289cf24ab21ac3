"""Export PyTorch models to MLIR and ONNX, and check that they arrived intact."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    ArtifactError,
    CheckFailed,
    ExportError,
    InvalidValue,
    ModelError,
    RuntimeFailure,
    RuntimeUnavailable,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from .api import export, export_entries, export_generator, export_gradients, export_train_step
    from .backend import compile_report
    from .checking.check import check
    from .checking.report import Report
    from .execution.compiled import CompiledGradients, CompiledProgram
    from .execution.entries import CompiledEntries
    from .execution.generation.generator import Generator
    from .execution.program import EntriesProgram, Program, load
    from .execution.train_step import TrainStep
    from .frontend.extensions import register_custom_call, register_decomposition
    from .frontend.modelfile.checkpoints import load_weights

__all__ = [
    "ArtifactError",
    "CheckFailed",
    "CompiledEntries",
    "CompiledGradients",
    "CompiledProgram",
    "EntriesProgram",
    "ExportError",
    "Generator",
    "InvalidValue",
    "ModelError",
    "Program",
    "Report",
    "RuntimeFailure",
    "RuntimeUnavailable",
    "TrainStep",
    "UnsupportedError",
    "UsageError",
    "check",
    "compile_report",
    "export",
    "export_entries",
    "export_generator",
    "export_gradients",
    "export_train_step",
    "load",
    "load_weights",
    "register_custom_call",
    "register_decomposition",
]

# Imported on first use, so that the command line starts, and a saved artifact runs, without torch.
_HOMES = {
    "CompiledEntries": "execution.entries",
    "CompiledGradients": "execution.compiled",
    "CompiledProgram": "execution.compiled",
    "EntriesProgram": "execution.program",
    "Generator": "execution.generation.generator",
    "Program": "execution.program",
    "Report": "checking.report",
    "TrainStep": "execution.train_step",
    "check": "checking.check",
    "compile_report": "backend",
    "export": "api",
    "export_entries": "api",
    "export_generator": "api",
    "export_gradients": "api",
    "export_train_step": "api",
    "load": "execution.program",
    "load_weights": "frontend.modelfile.checkpoints",
    "register_custom_call": "frontend.extensions",
    "register_decomposition": "frontend.extensions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
