"""A training step on a runtime."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter._support.interrupts import deferred_interrupts
from exporter.artifact import folder as folders
from exporter.artifact import trees
from exporter.artifact.changes import read_changes, write_changes
from exporter.artifact.contents import Artifact, Origin
from exporter.artifact.manifest import Role
from exporter.runtimes.base import Executable

from .compiled import CompiledProgram
from .libraries import Tensor, torch_library

if TYPE_CHECKING:
    import torch


class TrainStep(CompiledProgram):
    """An exported training step on a runtime. `Program.compile` makes one.

    Attributes:
        outputs: The model's result in the latest step.
        gradients: The latest step's gradients by name, if the step was exported with `gradients=True`.
    """

    def __init__(self, artifact: Artifact, executable: Executable) -> None:
        super().__init__(artifact, executable)
        self._files, self._origin = artifact.files, artifact.origin
        self.outputs: Any = None
        self.gradients: Mapping[str, Tensor] = {}

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        """Take one step on the model's arguments, followed by the labels, and return the loss."""
        with self._session.call_lock:
            results = self._call(args, kwargs, {})
            unpacked = trees.unflatten(self.manifest.results, results)
            self.outputs, self.gradients = unpacked["output"], self._gradients_in(results)
        return unpacked["loss"]

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the artifact with the state as it is now. Loading and compiling it resumes the training.

        Whenever the process or the machine dies, the folder holds the earlier checkpoint or this one.

        Args:
            overwrite: Lets a fresh export that has taken no step replace a training checkpoint.
        """
        with self._session.weights.lock:
            origin = Origin.TRAINING if self._session.weights.advanced else self._origin
            artifact = Artifact(self.manifest, self._files, self.state.arrays(), origin)
            folders.write(artifact, Path(folder), overwrite=overwrite)

    def save_changes(self, file: str | os.PathLike[str]) -> None:
        """Write one safetensors file with the state that steps update, the learning rates, and what was set.

        Like `save`, this leaves the earlier file or the new one, whenever the process or the machine dies.
        """
        with self._session.weights.lock:
            own = (spec.name for spec in self._signature.with_role(Role.STATE))
            write_changes(
                self.state.arrays(), {*own, *self._signature.updates, *self._session.weights.written}, file
            )

    def load_changes(self, file: str | os.PathLike[str]) -> None:
        """Resume from a file of `save_changes`.

        Raises:
            ArtifactError: The file is damaged, or is from another program or other frozen weights.
        """
        with self._session.weights.lock:
            self._session.weights.write_stored(read_changes(self.state.arrays(), file))

    def write_back(
        self, model: Callable[..., object], optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Copy the state into the model and the optimizer, so that eager PyTorch can go on from here."""
        from .write_back import write_state  # It imports torch, which taking steps does not need.

        with self._session.weights.lock:
            state = {name: self.state._read(name, torch_library()) for name in self.state}
        with deferred_interrupts():
            write_state(state, model, optimizer)
