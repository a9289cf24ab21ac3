"""Builds the module that TPU-MLIR expects: a unique name on each value, and constants in an .npz file."""

from __future__ import annotations

import functools
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir
from exporter.artifact.npz import write_npz
from exporter.targets.base import Entry
from exporter.targets.mlir import GraphEmitter, ModuleBuilder, Port, RuleTable

from . import integers

WEIGHT_FILE = "top_weights.npz"
_LONGEST_NAME = 100


@dataclass(eq=False)
class Tensor:
    """A value that is emitted when first needed, so that a broadcast or a number can stay implicit."""

    shape: ir.Shape
    make: Callable[[], tuple[mlir.Value, str]]
    # The tensor of the same rank that this one repeats.
    source: Tensor | None = None
    # Its elements, if they are known.
    array: np.ndarray | None = None
    # The weight that it is, or is a rearrangement of.
    label: str = "constant"

    @functools.cached_property
    def _made(self) -> tuple[mlir.Value, str]:
        return self.make()

    @property
    def value(self) -> mlir.Value:
        return self._made[0]

    @property
    def name(self) -> str:
        return self._made[1]

    @property
    def compact(self) -> Tensor:
        return self.source or self

    @property
    def number(self) -> float | None:
        """The one number that fills it."""
        array = self.compact.array
        return float(array.item()) if array is not None and array.size == 1 else None


def _emitted(shape: Sequence[ir.Size], made: tuple[mlir.Value, str]) -> Tensor:
    return Tensor(tuple(shape), lambda: made)


class Weights(dict[str, np.ndarray]):
    def as_npz(self) -> bytes:
        file = io.BytesIO()
        # TPU-MLIR cannot open an archive without members.
        write_npz(file, self or {"unused": np.zeros(1, np.float32)})
        return file.getvalue()


class Emitter(GraphEmitter):
    def __init__(self, builder: ModuleBuilder, rules: RuleTable) -> None:
        super().__init__(builder, rules)
        self.weights = Weights()
        self._uses: Counter[str] = Counter()
        self._tensors: dict[ir.Value, Tensor] = {}
        # The names of the values that depend on an argument.
        self._varying: set[str] = set()
        self._none: mlir.Value | None = None

    def main(self, entry: Entry) -> None:
        builder, graph = self.builder, entry.graph
        passed = [value for value in graph.inputs if value.name not in entry.embedded]
        names: dict[str, list[str]] = {}

        def body(arguments: list[mlir.Value]) -> list[mlir.Value]:
            self._none = builder.value("top.None", builder.parse_type("none"))
            for value, argument in zip(passed, arguments, strict=True):
                made = self._create(value.shape, "Input", [argument], {}, value.name)
                self._tensors[value] = _emitted(value.shape, made)
                self._varying.add(made[1])
            for value in graph.inputs:
                if value.name in entry.embedded:
                    self._tensors[value] = self.constant(entry.embedded[value.name], value.name)
            results = self.graph(graph, [self._tensors[value] for value in graph.inputs])
            results = self._distinct(results, entry)
            names["inputs"] = [self._tensors[value].name for value in passed]
            names["outputs"] = [tensor.name for tensor in results]
            watched = (self._tensors[value].compact for value in integers.to_watch(graph))
            names["integers"] = list(
                dict.fromkeys(tensor.name for tensor in watched if tensor.number is None)
            )
            return [tensor.value for tensor in results]

        types = [builder.tensor(value.shape, ir.DType.F32) for value in passed]
        ports = [Port(value.name) for value in passed], [Port(name) for name in entry.output_names]
        builder.function("main", types, body, *ports)
        attributes = {
            "sym_name": "model",
            "module.chip": "ALL",
            "module.platform": "ONNX",
            "module.state": "TOP_F32",
            "module.top_run_mode": "STATIC",
            "module.weight_file": WEIGHT_FILE,
            **{f"exporter.{key}": listed for key, listed in names.items()},
        }
        for key, data in attributes.items():
            builder.module.operation.attributes[key] = builder.attribute(data)

    def _distinct(self, results: list[Tensor], entry: Entry) -> list[Tensor]:
        """The compiler wants each result to come from an operation of its own, on some argument."""
        arguments = [self._tensors[value] for value in entry.graph.inputs if value.name not in entry.embedded]
        taken, distinct = set(arguments), []
        for tensor, name in zip(results, entry.output_names, strict=True):
            if arguments and tensor.name not in self._varying:
                zero = self.once((len(tensor.shape), "zero"), lambda: self._zero(arguments, tensor))  # noqa: B023
                tensor = self.op("Sub", tensor.shape, tensor, zero)
            elif tensor in taken or tensor.array is not None:
                tensor = self._now(tensor.shape, "Reshape", [tensor], {"shape": tensor.shape}, name)
            taken.add(tensor)
            distinct.append(tensor)
        return distinct

    def _zero(self, arguments: list[Tensor], like: Tensor) -> Tensor:
        """A zero that the compiler cannot fold: a bmodel gives zeros for a result that is a constant."""
        x = min(arguments, key=lambda argument: math.prod(argument.shape))
        ones, shape = (1,) * len(x.shape), (1,) * len(like.shape)
        if x.shape != ones:
            x = self.op("Slice", ones, x, None, None, None, offset=(0,) * len(ones), ends=ones, steps=ones)
        x = x if shape == ones else self.op("Reshape", shape, x, shape=shape)
        return self.op("CompareConst", shape, x, mode="Greater", const_val=math.inf, inversed=False)

    def adopt(self, value: ir.Value, result: Tensor) -> Tensor:
        self._tensors[value] = result
        return result

    def constant(self, array: np.ndarray, name: str = "constant") -> Tensor:
        stored = array.astype(np.float32, copy=False).reshape(array.shape or (1,))

        def make() -> tuple[mlir.Value, str]:
            value, key = self._create(stored.shape, "Weight", [], {}, name)
            self.weights[key] = stored
            return value, key

        return Tensor(stored.shape, make, array=stored, label=name)

    def op(
        self, kind: str, shape: Sequence[ir.Size], /, *operands: Tensor | None, **attributes: object
    ) -> Tensor:
        """A `top` operation. None stands for an absent operand."""
        return self._now(shape, kind, operands, attributes, kind.lower())

    def later(
        self, shape: Sequence[ir.Size], build: Callable[[], Tensor], source: Tensor | None = None
    ) -> Tensor:
        location = self.builder.location

        def make() -> tuple[mlir.Value, str]:
            current, self.builder.location = self.builder.location, location
            built = build()
            self.builder.location = current
            return built.value, built.name

        return Tensor(tuple(shape), make, source)

    def axis(self, axis: int) -> mlir.Attribute:
        return self.builder.integer(axis, "si32")

    def _now(
        self,
        shape: Sequence[ir.Size],
        kind: str,
        operands: Sequence[Tensor | None],
        attributes: dict[str, object],
        name: str,
    ) -> Tensor:
        values = [self._none if operand is None else operand.value for operand in operands]
        # The compiler aborts on a location that is more than a name.
        attributes = attributes | {"exporter.origin": self.builder.location.attr}
        made = self._create(tuple(shape), kind, values, attributes, name)
        if any(operand and operand.name in self._varying for operand in operands):
            self._varying.add(made[1])
        return _emitted(shape, made)

    def _create(
        self,
        shape: ir.Shape,
        kind: str,
        values: list[mlir.Value],
        attributes: dict[str, object],
        name: str,
    ) -> tuple[mlir.Value, str]:
        builder, name = self.builder, self._unique(name)
        origin, builder.location = builder.location, builder.named(name)
        typed = {key: builder.attribute(data) for key, data in attributes.items()}
        value = builder.value(f"top.{kind}", builder.tensor(shape, ir.DType.F32), *values, **typed)
        builder.location = origin
        return value, name

    def _unique(self, wanted: str) -> str:
        """The toolchain uses a value's name as a file name, and derives others by appending `_word`."""
        stem = re.sub(r"[^\w.]", "_", wanted[:_LONGEST_NAME], flags=re.ASCII)
        self._uses[stem] += 1
        return f"{stem}.{self._uses[stem] - 1}"
