"""Several entry functions that share weights and state: version 2 of the manifest, and its artifact."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from exporter.errors import UsageError

from .contents import Artifact, Contents
from .generation import Generation
from .manifest import Manifest, TensorSpec, doc

FORMAT_VERSION = 2


@dataclass(frozen=True)
class EntriesManifest:
    """All that a caller must know about the entry functions of one module."""

    target: Annotated[str, doc("The format of the modules, such as stablehlo or onnx.")]
    kind: Annotated[Literal["entries", "generator"], doc("A generator has the key `generation`.")]
    entries: Annotated[
        dict[str, Manifest],
        doc(
            "Each entry function, as version 1 describes one. Its files start with its name and a dot. "
            "Weights of the same name are one tensor. ONNX entries that hold weights share model.onnx.data."
        ),
    ]
    generation: Annotated[Generation | None, doc("How a generator's entries are called.")] = None
    zeros: Annotated[
        tuple[str, ...], doc("The state that starts as zeros, and is not in weights.safetensors.")
    ] = ()
    format_version: Annotated[Literal[2], doc("A reader must refuse a version that it does not know.")] = 2

    @cached_property
    def weights(self) -> tuple[TensorSpec, ...]:
        """Each weight of any entry once, with the checks that all the entries make on its values."""
        merged: dict[str, TensorSpec] = {}
        for entry in self.entries.values():
            for spec in entry.signature.weights:
                earlier = merged[spec.name].value_checks if spec.name in merged else ()
                checks = (*earlier, *(check for check in spec.value_checks if check not in earlier))
                merged[spec.name] = dataclasses.replace(spec, value_checks=checks)
        return tuple(merged.values())

    @cached_property
    def state(self) -> tuple[str, ...]:
        """The names of the weights that some entry updates."""
        updated = {name for entry in self.entries.values() for name in entry.signature.updates}
        return tuple(spec.name for spec in self.weights if spec.name in updated)

    @property
    def mesh(self) -> dict[str, int] | None:
        """The devices, which all the entries share."""
        return next(iter(self.entries.values())).mesh

    @property
    def notices(self) -> tuple[str, ...]:
        """The entries' remarks for the user, each once."""
        return tuple(dict.fromkeys(notice for entry in self.entries.values() for notice in entry.notices))

    def entry(self, name: str) -> Manifest:
        """Raises UsageError for an unknown name."""
        if name not in self.entries:
            raise UsageError(f"the program has no entry {name!r}; its entries are {', '.join(self.entries)}")
        return self.entries[name]


@dataclass(eq=False)
class EntriesArtifact(Contents[EntriesManifest]):
    """The entries' files, with one set of weights. `weights` lacks the manifest's `zeros`."""

    @classmethod
    def of(cls, entries: Mapping[str, Artifact], shared: Collection[str] = ()) -> EntriesArtifact:
        """The `shared` files are the same in each entry, and keep their names."""
        manifests = {
            name: _with_files(entry.manifest, f"{name}.{entry.manifest.module}", _text_file(entry, name))
            for name, entry in entries.items()
        }
        target = next(iter(manifests.values())).target
        return cls(
            EntriesManifest(target, "entries", manifests),
            {
                file if file in shared else f"{name}.{file}": data
                for name, entry in entries.items()
                for file, data in entry.files.items()
            },
            {name: array for entry in entries.values() for name, array in entry.weights.items()},
        )

    @property
    def stored_specs(self) -> tuple[TensorSpec, ...]:
        zeros = set(self.manifest.zeros)
        return tuple(spec for spec in self.manifest.weights if spec.name not in zeros)

    def starting_values(self) -> dict[str, np.ndarray]:
        """Every weight as it was at export. Zeros take no memory until they are written to."""
        zeros = set(self.manifest.zeros)
        return dict(self.weights) | {
            spec.name: np.zeros(spec.static_shape, spec.numpy_dtype)
            for spec in self.manifest.weights
            if spec.name in zeros
        }

    def entry(self, name: str) -> Artifact:
        """One entry as an artifact of version 1, which any runtime takes. No weight is copied."""
        manifest, prefix, values = self.manifest.entry(name), f"{name}.", self.starting_values()
        text_file = manifest.text_file and manifest.text_file.removeprefix(prefix)
        module = manifest.module.removeprefix(prefix)
        files = {
            file.removeprefix(prefix): data for file, data in self.files.items() if file.startswith(prefix)
        }
        return Artifact(
            _with_files(manifest, module, text_file),
            files | {file: data for file, data in self.files.items() if file == f"{module}.data"},
            {spec.name: values[spec.name] for spec in manifest.signature.weights if spec.name in values},
        )


def _text_file(entry: Artifact, name: str) -> str | None:
    return entry.manifest.text_file and f"{name}.{entry.manifest.text_file}"


def _with_files(manifest: Manifest, module: str, text_file: str | None) -> Manifest:
    return dataclasses.replace(manifest, module=module, text_file=text_file)
