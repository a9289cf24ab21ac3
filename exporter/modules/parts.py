"""A module as a list of nodes, whatever its format."""

from __future__ import annotations

import abc
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from exporter.artifact.contents import Artifact, Content
from exporter.artifact.manifest import Role, TensorSpec
from exporter.artifact.sizes import Size

# These only hold a module together.
_STRUCTURE = re.compile(r"(builtin|func)\..*|.*\.(return|yield|condition)")


class TensorType(NamedTuple):
    dtype: str  # NumPy's name.
    shape: tuple[int | None, ...] | None  # None for a size or a rank that is not known.

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


@dataclass(frozen=True)
class Operation:
    """Operands and results that are not tensors are left out."""

    name: str
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # As JSON.
    after: tuple[str, ...] = ()  # The operations that make its operands.
    place: str = ""  # The model's file and line.
    layer: str = ""  # The path of the model's submodule.

    @property
    def is_structure(self) -> bool:
        return bool(_STRUCTURE.fullmatch(self.name))

    @property
    def data(self) -> TensorType | None:
        """The tensor that it works on, as opposed to its condition, its indices or its sizes."""
        selects = self.name.rpartition(".")[2] in ("Where", "select", "ConstantOfShape")
        return next(iter(self.results if selects or not self.operands else self.operands), None)

    @property
    def facts(self) -> dict[str, Any]:
        """What a condition in an expectations file can ask about."""
        typed = {"dtype": self.data.dtype, "rank": self.data.rank} if self.data else {}
        dtypes = [operand.dtype for operand in self.operands]
        return {
            **self.attributes,
            "target_operator": self.name,
            **typed,
            "dtypes": dtypes,
            "after": self.after,
        }


@dataclass(frozen=True, eq=False)
class Node:
    """An operation of the entry function, with all that is in its regions."""

    operation: Operation
    inner: tuple[Operation, ...]
    reads: tuple[str, ...]  # The names of values, like `makes`.
    makes: tuple[str, ...]
    # A constant, or a value that cannot be an argument. It goes with each node that needs it.
    is_support: bool


class Module(abc.ABC):
    """Subclasses fill in the nodes in their order, the entry's values by name, and each tensor's type."""

    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    types: dict[str, TensorType]

    def __init__(self, artifact: Artifact) -> None:
        self._manifest = artifact.manifest

    @functools.cached_property
    def operators(self) -> list[Node]:
        return [node for node in self.nodes if not node.is_support]

    @functools.cached_property
    def _makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.makes}

    @functools.cached_property
    def _used(self) -> set[str]:
        return {*self.outputs, *(name for node in self.nodes for name in node.reads)}

    def with_support(self, nodes: Collection[Node]) -> list[Node]:
        return self._reach(nodes, only_support=True)

    def ancestors(self, nodes: Collection[Node]) -> list[Node]:
        """The nodes, and the operators that they depend on."""
        return [node for node in self._reach(nodes, only_support=False) if not node.is_support]

    def _reach(self, nodes: Collection[Node], only_support: bool) -> list[Node]:
        found, waiting = set(nodes), list(nodes)
        while waiting:
            for maker in map(self._makers.get, waiting.pop().reads):
                if maker and maker not in found and (maker.is_support or not only_support):
                    found.add(maker)
                    waiting.append(maker)
        return [node for node in self.nodes if node in found]

    def results_of(self, nodes: Collection[Node]) -> list[str]:
        """What the nodes give to the rest of the module. Values between them stay hidden, to be fused."""
        hidden = {name for node in self.with_support(nodes) for name in node.reads}.difference(self.outputs)
        return [name for name in self.values_of(nodes) if name not in hidden]

    def values_of(self, nodes: Collection[Node]) -> list[str]:
        return [name for node in nodes for name in node.makes if name in self._used]

    def cut(
        self, nodes: Collection[Node], results: Sequence[str], values: Mapping[str, np.ndarray]
    ) -> tuple[Artifact, list[str]]:
        """An artifact of just these nodes, and the names of its arguments. `values` give the shapes."""
        kept = self.with_support(nodes)
        made, given = {name for node in kept for name in node.makes}, {*self.inputs, *self._makers}
        read = dict.fromkeys(name for node in kept for name in node.reads)
        arguments = [name for name in read if name in given and name not in made]
        inputs = tuple(self._spec(f"x{at}", Role.INPUT, name, values) for at, name in enumerate(arguments))
        outputs = tuple(self._spec(f"y{at}", Role.OUTPUT, name, values) for at, name in enumerate(results))
        names = {name: spec.name for name, spec in zip([*arguments, *results], inputs + outputs, strict=True)}
        manifest = dataclasses.replace(
            self._manifest, kind="forward", inputs=inputs, outputs=outputs, symbols=(), guards=(),
            arguments={**_dictionary_of(inputs), "positional": [spec.name for spec in inputs]},
            results=_dictionary_of(outputs), branches=(), path_sizes=(), training=None,
        )  # fmt: skip
        return Artifact(manifest, self._write(kept, arguments, results, names, values), {}), arguments

    def _spec(self, label: str, role: Role, name: str, values: Mapping[str, np.ndarray]) -> TensorSpec:
        if name in values:
            return TensorSpec(label, role, values[name].dtype.name, values[name].shape)
        dtype, known = self.types[name]
        shape: tuple[Size, ...] = tuple("unknown" if size is None else size for size in known or ())
        return TensorSpec(label, role, dtype, shape)

    def bodies(self) -> Iterator[Artifact]:
        """Each region of each operator, as an entry function that takes the region's arguments after its own.

        Only `read_module` can use such an artifact, since its manifest describes no arguments.
        """
        manifest = dataclasses.replace(self._manifest, inputs=(), outputs=())
        for node in self.operators:
            for content in self._write_bodies(node, self.with_support([node])[:-1]):
                yield Artifact(manifest, {manifest.module: content}, {})

    @abc.abstractmethod
    def _write_bodies(self, node: Node, support: Sequence[Node]) -> Iterator[bytes]:
        """For a module whose other operators the node does not depend on."""

    @abc.abstractmethod
    def _write(
        self,
        nodes: Sequence[Node],
        arguments: Sequence[str],
        results: Sequence[str],
        names: Mapping[str, str],
        values: Mapping[str, np.ndarray],
    ) -> dict[str, Content]:
        """The files of a cut. `names` has the manifest's name for each argument and result."""


def _dictionary_of(specs: Sequence[TensorSpec]) -> Any:
    return {"kind": "dict", "items": [(spec.name, {"tensor": spec.name}) for spec in specs]}
