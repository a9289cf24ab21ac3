"""An exported program."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from exporter._support.progress import announce
from exporter.artifact import folder as folders
from exporter.artifact.contents import Artifact, Contents
from exporter.artifact.entries import EntriesArtifact, EntriesManifest
from exporter.artifact.manifest import Manifest
from exporter.runtimes import RuntimeSpec, get_runtime
from exporter.runtimes.base import Runtime

from .compiled import CompiledGradients, CompiledProgram
from .entries import CompiledEntries
from .generation.generator import Generator
from .train_step import TrainStep

if TYPE_CHECKING:
    from exporter.compiler.stages import Stages
    from exporter.compiler.weights import Weights
    from exporter.frontend.quantization import Quantized

Compiled = TypeVar("Compiled", bound=CompiledProgram, covariant=True)
Entries = TypeVar("Entries", bound=CompiledEntries, covariant=True)
Held = TypeVar("Held", bound=Contents[Any])

_COMPILED_BY_KIND: dict[str, Callable[..., Any]] = {
    "forward": CompiledProgram,
    "gradients": CompiledGradients,
    "train_step": TrainStep,
    "entries": CompiledEntries,
    "generator": Generator,
}


class _Exported(Generic[Held]):
    def __init__(self, artifact: Held, weights: Weights | None = None) -> None:
        self._artifact = artifact
        # After an export with `quantize`: the quantised model, which is what the check compares with.
        self.quantized: Quantized | None = None
        # Set only if the artifact has weights in the model's own memory.
        self._weights = weights if weights and weights.shared else None

    @property
    def artifact(self) -> Held:
        """The manifest, files and weights. Raises if weights that the model still holds have changed."""
        if self._weights:
            self._weights.require_unchanged(read=False)
        return self._artifact

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the artifact, whole or not at all, to a new or empty folder or over an earlier artifact.

        Args:
            overwrite: Lets a fresh export replace a training checkpoint.

        Raises:
            ArtifactError: The folder holds trained state, holds other files but no artifact, or cannot be
                written.
            UsageError: Weights that a large model shares with the program have changed since the export.
        """
        announce("saving")
        folders.write(self.artifact, Path(folder), overwrite=overwrite, verify=self._require_unchanged)

    def _to_compile(self, runtime: Runtime) -> Held:
        """The artifact, with no part of it in the model's memory."""
        announce(f"compiling for {runtime.name}")
        artifact = self.artifact
        artifact.require_weights()
        if self._weights is None:
            return artifact
        keeps_files = runtime.keeps_files or artifact.manifest.kind == "train_step"  # A step saves them.
        return folders.detached(artifact, self._weights.shared, files=keeps_files)

    def _require_unchanged(self) -> None:
        """Comes after the shared weights have been copied, so that no change can slip in between."""
        if self._weights:
            self._weights.require_unchanged()

    def __repr__(self) -> str:
        manifest = self._artifact.manifest
        return f"<{type(self).__name__}: {manifest.kind} for {manifest.target}>"


class Program(_Exported[Artifact], Generic[Compiled]):
    """Verified text for one target, with its weights and its manifest.

    The export functions and `load` make one. The type parameter is the class that `compile` gives.
    """

    @staticmethod
    def of(stages: Stages) -> Program[Any]:
        """The program that the compiler's stages end in."""
        return Program(stages.artifact, stages.weights)

    @property
    def manifest(self) -> Manifest:
        """The entry function's inputs, outputs and valid sizes, as manifest.json holds them."""
        return self._artifact.manifest

    @property
    def text(self) -> str:
        """The target's `text_file`: the MLIR, or the textual form of the ONNX."""
        module = self.manifest.module
        default = f"{module}txt" if f"{module}txt" in self._artifact.files else module
        return self._artifact.read(self.manifest.text_file or default).decode()

    def compile(self, runtime: RuntimeSpec = None, options: Mapping[str, str] | None = None) -> Compiled:
        """A function that is called like the model, and runs the exported text on a runtime.

        It is a `CompiledProgram`, a `CompiledGradients` or a `TrainStep`, according to the program's kind,
        and has its own copy of the weights. Called with NumPy arrays, it does not need torch.

        Args:
            runtime: A built-in runtime's name, an entry point, "package.module:object" or a vendor's object.
                The default is the target's first built-in runtime.
            options: The runtime's options, such as `{"threads": "4"}`.

        Raises:
            UsageError: The runtime or an option is unknown, or weights shared with the model have changed.
            RuntimeUnavailable: The runtime cannot start here.
            RuntimeFailure: The runtime could not compile the text.
            ArtifactError: The program was exported without weights.
        """
        chosen = get_runtime(runtime, self.manifest.target)
        artifact = self._to_compile(chosen)
        executable = chosen.load(artifact, dict(options or {}))
        self._require_unchanged()
        return _COMPILED_BY_KIND[self.manifest.kind](artifact, executable)


class EntriesProgram(_Exported[EntriesArtifact], Generic[Entries]):
    """Several entry functions for one target, with the weights and the state that they share.

    `export_entries`, `export_generator` and `load` make one. The type parameter is the class that `compile`
    gives.
    """

    @property
    def manifest(self) -> EntriesManifest:
        """The manifest of each entry, and a generator's settings, as manifest.json holds them."""
        return self._artifact.manifest

    @property
    def text(self) -> str:
        """The text of each entry, after a comment with its name."""
        mark = "#" if self.manifest.target == "onnx" else "//"
        return "\n".join(f"{mark} entry {name}\n{self.entry(name).text}" for name in self.manifest.entries)

    def entry(self, name: str) -> Program[CompiledProgram]:
        """One entry as a program of its own, with its own state. Saved, it is an artifact of version 1."""
        return Program(self._artifact.entry(name), self._weights)

    def compile(self, runtime: RuntimeSpec = None, options: Mapping[str, str] | None = None) -> Entries:
        """The entries on a runtime, as `CompiledEntries` or a `Generator`, with one copy of the weights.

        The arguments and the errors are those of `Program.compile`. A vendor's runtime gets each entry as an
        artifact of version 1.
        """
        chosen = get_runtime(runtime, self.manifest.target)
        artifact = self._to_compile(chosen)
        executables = {
            name: chosen.load(artifact.entry(name), dict(options or {})) for name in self.manifest.entries
        }
        self._require_unchanged()
        return _COMPILED_BY_KIND[self.manifest.kind](artifact, executables)


def load(folder: str | os.PathLike[str]) -> Any:
    """Open a saved artifact, as a `Program` or an `EntriesProgram`.

    This runs none of the model's code, and does not need torch.

    Raises:
        ArtifactError: The folder is not an artifact, is damaged, or has a newer format.
    """
    artifact = folders.read_any(Path(folder))
    return Program(artifact) if isinstance(artifact, Artifact) else EntriesProgram(artifact)
