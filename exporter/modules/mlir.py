"""Reads and cuts MLIR, with IREE's bindings, which have StableHLO, linalg and TOSA."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from exporter.artifact.contents import Artifact, Content
from exporter.runtimes.refinement import main_function, refine

from .parts import Module, Node, Operation, TensorType

_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)(\w+)")
_DTYPES = {"i1": "bool", "bf16": "bfloat16"} | {
    f"{prefix}{bits}": f"{name}{bits}"
    for prefix, name in (("i", "int"), ("ui", "uint"), ("f", "float"))
    for bits in (8, 16, 32, 64)
}
_PLACE = re.compile(r'"([^"]*)":(\d+):\d+')
_LAYER = re.compile(r'"([^" ]+): ')
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_ENUM = re.compile(r"#[\w.]+<(?:\w+ )?(\w+)>")
_CONSTANT = re.compile(r".*\.(constant|const)|tensor\.empty")
# Of a constant, these make another constant.
_FILLING = ("stablehlo.broadcast_in_dim", "linalg.fill")
_LONGEST_ATTRIBUTE = 200


@functools.cache
def context() -> ir.Context:
    made = ir.Context()
    made.enable_multithreading(False)
    made.allow_unregistered_dialects = True
    return made


def _tensor_type(value: ir.Value) -> TensorType | None:
    return _parsed_type(str(value.type))


@functools.lru_cache(maxsize=4096)
def _parsed_type(text: str) -> TensorType | None:
    match = _TENSOR.match(text)
    if not match or match[2] not in _DTYPES:
        return None
    sizes = tuple(None if size == "?" else int(size) for size in match[1].split("x")[:-1])
    return TensorType(_DTYPES[match[2]], sizes)


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, (ir.BoolAttr, ir.IntegerAttr, ir.StringAttr)):
        return attribute.value
    if isinstance(attribute, (ir.DenseI64ArrayAttr, ir.DenseI32ArrayAttr, ir.DenseBoolArrayAttr)):
        return list(attribute)
    if isinstance(attribute, ir.DenseIntElementsAttr) and len(attribute) <= 16:
        return list(attribute)
    if isinstance(attribute, ir.DenseElementsAttr):
        return "..."
    text = str(attribute)
    return match[1] if (match := _ENUM.fullmatch(text)) else text[:_LONGEST_ATTRIBUTE]


def _describe(operation: ir.Operation) -> Operation:
    location = str(operation.location)
    place, layer = _PLACE.search(location), _LAYER.search(location)
    owners = (operand.owner for operand in operation.operands)
    listed = () if _CONSTANT.fullmatch(operation.name) else operation.attributes
    # A name with a dot is another dialect's annotation, and no part of the operation.
    attributes = {name: _plain(operation.attributes[name]) for name in listed if "." not in name}
    if operation.regions and not operation.name.startswith(("builtin.", "func.")):
        body = (inner.operation.name for block in operation.regions[0] for inner in block)
        attributes["body"] = list(dict.fromkeys(body))[:-1]
    return Operation(
        operation.name,
        tuple(filter(None, map(_tensor_type, operation.operands))),
        tuple(filter(None, map(_tensor_type, operation.results))),
        attributes,
        tuple(owner.name for owner in owners if not isinstance(owner, ir.Block)),
        f"{place[1]}:{place[2]}" if place else "",
        layer[1] if layer else "",
    )


def _walk(root: ir.Operation) -> list[ir.Operation]:
    found = []

    def note(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    root.walk(note, ir.WalkOrder.PRE_ORDER)
    return found


def mlir_operations(text: bytes) -> list[Operation]:
    module = ir.Module.parse(text, context())
    return [each for each in map(_describe, _walk(module.operation)) if not each.is_structure]


class MlirModule(Module):
    """StableHLO with dynamic sizes is first made static, as its runtimes do."""

    def __init__(self, artifact: Artifact, shapes: Sequence[tuple[int, ...]]) -> None:
        super().__init__(artifact)
        manifest = artifact.manifest
        text: bytes | str = artifact.read(manifest.module)
        if manifest.target == "stablehlo" and not all(spec.is_static for spec in manifest.inputs):
            text = refine(artifact.read(manifest.module), tuple(shapes)).operation.get_asm(
                enable_debug_info=True
            )
        module = ir.Module.parse(text, context())
        main = main_function(module)
        state, block = ir.AsmState(main.operation, use_local_scope=True), main.regions[0].blocks[0]
        *body, end = (each.operation for each in block)
        values = [*block.arguments, *(result for operation in body for result in operation.results)]
        self._written_types = {value.get_name(state): str(value.type) for value in values}
        self.types = {value.get_name(state): type for value in values if (type := _tensor_type(value))}
        self.inputs = [value.get_name(state) for value in block.arguments]
        self.outputs = [value.get_name(state) for value in end.operands]
        self._functions = {
            f"@{each.attributes['sym_name'].value}": each.operation.get_asm(use_local_scope=True)
            for each in module.body.operations
            if each != main
        }
        self._texts: dict[Node, str] = {}
        self._operations: dict[Node, ir.Operation] = {}
        self._parsed, self._state = module, state  # The operations live only as long as their module.
        constants: set[str] = set()
        for operation in body:
            walked = _walk(operation)
            read = (operand.get_name(state) for each in walked for operand in each.operands)
            reads = tuple(name for name in read if name in self._written_types)
            makes = tuple(result.get_name(state) for result in operation.results)
            if _CONSTANT.fullmatch(operation.name) or (
                operation.name in _FILLING and constants >= set(reads)
            ):
                constants.update(makes)
            is_support = not all(name in self.types and name not in constants for name in makes)
            inner = tuple(each for each in map(_describe, walked[1:]) if not each.is_structure)
            node = Node(_describe(operation), inner, reads, makes, is_support)
            self._texts[node], self._operations[node] = self._text_of(operation), operation
        self.nodes = list(self._texts)

    def _text_of(self, operation: ir.Operation) -> str:
        printed = io.StringIO()
        operation.print(self._state, printed)
        return printed.getvalue()

    def _write_bodies(self, node: Node, support: Sequence[Node]) -> Iterator[bytes]:
        for block in (block for region in self._operations[node].regions for block in region):
            *body, end = (each.operation for each in block)
            if all(map(_tensor_type, (*block.arguments, *end.operands))):
                own = {name: self._written_types[name] for name in self.inputs}
                arguments = own | {each.get_name(self._state): str(each.type) for each in block.arguments}
                lines = [*(self._texts[each] for each in support), *map(self._text_of, body)]
                results = [(each.get_name(self._state), str(each.type)) for each in end.operands]
                yield self._module_text(arguments, "\n".join(lines), results)

    def _write(
        self,
        nodes: Sequence[Node],
        arguments: Sequence[str],
        results: Sequence[str],
        names: Mapping[str, str],
        values: Mapping[str, np.ndarray],
    ) -> dict[str, Content]:
        renamed, types = {name: f"%{names[name]}" for name in arguments}, self._written_types
        body = "\n".join(self._texts[node] for node in nodes)
        body = _VALUE.sub(lambda match: renamed.get(match[0], match[0]), body)
        parameters = {renamed[name]: types[name] for name in arguments}
        return {
            self._manifest.module: self._module_text(
                parameters, body, [(name, types[name]) for name in results]
            )
        }

    def _module_text(
        self, arguments: Mapping[str, str], body: str, results: Sequence[tuple[str, str]]
    ) -> bytes:
        """The arguments and results are names with their types."""
        parameters = ", ".join(f"{name}: {type}" for name, type in arguments.items())
        returned = ", ".join(type for _, type in results)
        end = f"return {', '.join(name for name, _ in results)} : {returned}" if results else "return"
        text = f"func.func @main({parameters}) -> ({returned}) {{\n{body}\n{end}\n}}"
        unused = dict(self._functions)
        while called := [name for name in unused if re.search(rf"{re.escape(name)}(?![\w.$-])", text)]:
            text = "\n".join([text, *map(unused.pop, called)])
        # Printing it again numbers the values from zero.
        return str(ir.Module.parse(text, context())).encode()
