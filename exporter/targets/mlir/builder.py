"""Builds, verifies and prints one MLIR module. It knows no dialect but `builtin` and `func`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir

# MLIR prints longer constants as bytes, and its versions disagree on how booleans are packed into them.
LONGEST_BOOL_CONSTANT = 100
_FLOAT_NAMES = {ir.DType.F16: "f16", ir.DType.BF16: "bf16", ir.DType.F32: "f32", ir.DType.F64: "f64"}
_MAIN_SIGNATURE = re.compile(rb"^  func\.func (?:public )?@main\(.*$", re.MULTILINE)
_SIGNATURE_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"|, (?=%|tensor<)|(?<=@main)\(|\) -> \(?')


@dataclass
class Port:
    """The name and the attributes of a function's argument or result."""

    name: str = ""
    attributes: Mapping[str, object] = field(default_factory=dict)


class ModuleBuilder:
    """A context manager. Operations go to the end of the current block, at the current `location`.

    Text from the user reaches the module only through `string`, `attribute` and the locations, which escape
    it. `parse` is for the target's own text.
    """

    def __init__(self, *, unsigned: bool = True, unregistered_dialects: bool = False) -> None:
        """Without `unsigned`, uint8 is the signless i8."""
        self.context = mlir.Context()
        self.context.enable_multithreading(False)
        self.context.allow_unregistered_dialects = unregistered_dialects
        self.location = self._unknown = mlir.Location.unknown(self.context)
        self.module = mlir.Module.create(self.location)
        self._unsigned = unsigned
        self._point = mlir.InsertionPoint(self.module.body)
        self._types: dict[Hashable, mlir.Type] = {}
        self._attributes: dict[str, mlir.Attribute] = {}
        self._locations: dict[ir.Origin, mlir.Location] = {}
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._entered.enter_context(self.context)
        self._entered.enter_context(self._unknown)
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    def element_name(self, dtype: ir.DType) -> str:
        if dtype.is_float:
            return _FLOAT_NAMES[dtype]
        if dtype is ir.DType.U8 and self._unsigned:
            return "ui8"
        return "i1" if dtype is ir.DType.BOOL else f"i{dtype.bits}"

    def parse_type(self, text: str) -> mlir.Type:
        if (found := self._types.get(text)) is None:
            found = self._types[text] = mlir.Type.parse(text)
        return found

    def element(self, dtype: ir.DType) -> mlir.Type:
        return self.parse_type(self.element_name(dtype))

    def tensor(self, shape: ir.Shape, dtype: ir.DType) -> mlir.Type:
        """A symbolic size is `?`."""
        if (found := self._types.get((shape, dtype))) is None:
            sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
            found = self._types[shape, dtype] = mlir.Type.parse(f"tensor<{sizes}{self.element_name(dtype)}>")
        return found

    def type_of(self, value: ir.Value) -> mlir.Type:
        return self.tensor(value.type.shape, value.type.dtype)

    def parse(self, text: str) -> mlir.Attribute:
        if (found := self._attributes.get(text)) is None:
            found = self._attributes[text] = mlir.Attribute.parse(text)
        return found

    def integer(self, number: int, type: str = "i64") -> mlir.Attribute:
        return self.parse(f"{number} : {type}")

    def integers(self, numbers: Iterable[object], type: str = "i64") -> mlir.Attribute:
        """A dense array, such as `array<i64: 1, 2>`."""
        listed = ", ".join(map(str, numbers))
        return self.parse(f"array<{type}: {listed}>" if listed else f"array<{type}>")

    def string(self, text: str) -> mlir.Attribute:
        return mlir.StringAttr.get(_encodable(text))

    def attribute(self, data: object) -> mlir.Attribute:
        """Plain data as a builtin attribute. An attribute stays as it is, and None is `unit`."""
        if isinstance(data, mlir.Attribute):
            return data
        if isinstance(data, (bool, np.bool_)):
            return mlir.BoolAttr.get(bool(data))
        if isinstance(data, (int, np.integer)):
            return self.integer(int(data))
        if isinstance(data, (float, np.floating)):
            return mlir.FloatAttr.get(self.element(ir.DType.F64), float(data))
        if isinstance(data, Mapping):
            return mlir.DictAttr.get({_encodable(key): self.attribute(item) for key, item in data.items()})
        if isinstance(data, (list, tuple)):
            return mlir.ArrayAttr.get([self.attribute(item) for item in data])
        return mlir.UnitAttr.get() if data is None else self.string(str(data))

    def dense(self, array: np.ndarray, shape: ir.Shape | None = None) -> mlir.Attribute:
        """The array's elements. With `shape`, its one element fills that shape."""
        dtype = ir.DType.of(array.dtype)
        type = self.tensor(array.shape if shape is None else shape, dtype)
        if 0 in type.shape:
            return self.parse(f"dense<> : {type}")
        flat = np.ascontiguousarray(array).reshape(-1)
        if dtype is not ir.DType.BOOL:
            return mlir.DenseElementsAttr.get(flat.view(f"u{flat.itemsize}"), type=type)
        if flat.size == 1:
            return self.parse(f"dense<{str(flat[0]).lower()}> : {type}")
        return mlir.DenseElementsAttr.get(flat.reshape(array.shape))

    def named(self, name: str, inside: mlir.Location | None = None) -> mlir.Location:
        """A location that also names the values defined at it."""
        return mlir.Location.name(_encodable(name), inside)

    def locate(self, origin: ir.Origin) -> mlir.Location:
        """`"addmm"("encoder.fc: aten.addmm.default"("model.py":12:0))`, less what is not known."""
        if (found := self._locations.get(origin)) is None:
            found = mlir.Location.file(_encodable(origin.file), origin.line, 0) if origin.file else None
            if detail := ": ".join(filter(None, (origin.module, origin.aten))):
                found = self.named(f"gradient of {detail}" if origin.backward else detail, found)
            if origin.aten:
                parts = origin.aten.split(".")
                found = self.named(parts[len(parts) > 1].strip("_"), found)
            found = self._locations[origin] = self._unknown if found is None else found
        return found

    def operation(
        self,
        name: str,
        results: Sequence[mlir.Type],
        operands: Sequence[mlir.Value] = (),
        attributes: dict[str, mlir.Attribute] | None = None,
        regions: int = 0,
    ) -> mlir.Operation:
        return mlir.Operation.create(
            name, results, operands, attributes, None, regions, self.location, self._point
        )

    def value(
        self, name: str, result: mlir.Type, /, *operands: mlir.Value, **attributes: mlir.Attribute
    ) -> mlir.Value:
        """The result of a new operation that has one."""
        return self.operation(name, [result], operands, attributes).result

    @contextlib.contextmanager
    def block(
        self, region: mlir.Region, types: Sequence[mlir.Type] = (), names: Sequence[str] = ()
    ) -> Iterator[list[mlir.Value]]:
        """Build the one block of a region. This yields its arguments."""
        locations = [self.named(name) if name else self._unknown for name in names or [""] * len(types)]
        block = mlir.Block.create_at_start(region, types, locations)
        outer = self._point, self.location
        self._point = mlir.InsertionPoint(block)
        try:
            yield list(block.arguments)
        finally:
            self._point, self.location = outer

    def function(
        self,
        name: str,
        types: Sequence[mlir.Type],
        body: Callable[[list[mlir.Value]], Sequence[mlir.Value]],
        arguments: Sequence[Port] = (),
        results: Sequence[Port] = (),
    ) -> None:
        """Add a function to the module. `body` maps its arguments to its results. Only `main` is public."""
        attributes = {"sym_name": self.string(name)}
        if name != "main":
            attributes["sym_visibility"] = self.string("private")
        for key, ports in (("arg_attrs", arguments), ("res_attrs", results)):
            if listed := [_port_attributes(port) for port in ports]:
                attributes[key] = self.attribute(listed)
        end = mlir.InsertionPoint(self.module.body)
        function = mlir.Operation.create("func.func", [], [], attributes, None, 1, self._unknown, end)
        with self.block(function.regions[0], types, [port.name for port in arguments]) as values:
            returned = body(values)
            self.location = self._unknown
            self.operation("func.return", [], returned)
        signature = mlir.FunctionType.get(types, [value.type for value in returned])
        function.attributes["function_type"] = mlir.TypeAttr.get(signature)

    def text(self, *, generic: bool = False) -> bytes:
        """Verify the module and print it, in the dialects' own syntax unless `generic`."""
        try:
            self.module.operation.verify()
        except mlir.MLIRError as error:
            raise ir.IRError(f"the emitted MLIR does not verify: {str(error)[:2000]}") from None
        text = self.module.operation.get_asm(
            binary=True,
            enable_debug_info=True,
            print_generic_op_form=generic,
            use_name_loc_as_prefix=True,
            assume_verified=True,
        )
        return _MAIN_SIGNATURE.sub(lambda line: _SIGNATURE_TOKEN.sub(_break_line, line[0]), text, count=1)


def _port_attributes(port: Port) -> Mapping[str, object]:
    return {"exporter.name": port.name, **port.attributes} if port.name else port.attributes


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 holds lone surrogates."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _break_line(token: re.Match[bytes]) -> bytes:
    """MLIR prints a signature on one line, however many weights it has."""
    if token[0].startswith(b'"'):
        return token[0]
    return b"\n  " * token[0].startswith(b")") + token[0].rstrip() + b"\n      "
