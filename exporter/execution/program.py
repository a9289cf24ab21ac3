"""An exported program."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter._support.progress import announce
from exporter.artifact import folder as folders
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Manifest
from exporter.runtimes import get_runtime

if TYPE_CHECKING:
    from exporter.compiler.stages import Stages


class Program:
    """Verified text for one target, with its weights and its manifest."""

    def __init__(self, artifact: Artifact, require_current: Callable[[], None] = lambda: None) -> None:
        self._artifact = artifact
        self._require_current = require_current

    @classmethod
    def of(cls, stages: Stages) -> Program:
        return cls(stages.artifact, stages.weights.require_unchanged)

    @property
    def artifact(self) -> Artifact:
        self._require_current()
        return self._artifact

    @property
    def manifest(self) -> Manifest:
        return self._artifact.manifest

    @property
    def text(self) -> str:
        """The MLIR, or the textual form of the ONNX."""
        module = self.manifest.module
        return self._artifact.read(
            f"{module}txt" if f"{module}txt" in self._artifact.files else module
        ).decode()

    def save(self, folder: str | os.PathLike[str]) -> None:
        announce("saving")
        folders.write(self.artifact, Path(folder))

    def compile(self, runtime: Any = None, options: Mapping[str, str] | None = None) -> Any:
        """A function that is called like the model, and runs the exported text on the runtime."""
        # These import torch, which loading and saving do not need.
        from exporter.execution.compiled import CompiledGradients, CompiledProgram
        from exporter.execution.train_step import TrainStep

        chosen = get_runtime(runtime, self.manifest.target)
        announce(f"compiling for {chosen.name}")
        artifact = self.artifact
        artifact.require_weights()
        kinds = {"forward": CompiledProgram, "gradients": CompiledGradients, "train_step": TrainStep}
        return kinds[self.manifest.kind](artifact, chosen.load(artifact, dict(options or {})))

    def __repr__(self) -> str:
        return f"<Program: {self.manifest.kind} for {self.manifest.target}>"


def load(folder: str | os.PathLike[str]) -> Program:
    """Open a saved artifact."""
    return Program(folders.read(Path(folder)))
