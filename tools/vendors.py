"""Vendors' runtimes to try the suite on: a built-in runtime that first edits each module.

mlir-conformance fuzz --target onnx --runtime tools.vendors:tf32 --runtime-precision tf32
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exporter.artifact.contents import Artifact
from exporter.modules import operations
from exporter.modules.onnx import tensor_types
from exporter.runtimes import get_runtime
from exporter.runtimes.base import Executable, Runtime
from exporter.runtimes.plugin import PluginRuntime

QUICKEST = {"onnx": "onnxruntime", "stablehlo": "interpreter"}


@dataclasses.dataclass
class Edited(Runtime):
    """`operators` are those that the edit is about, in the order in which they feed each other."""

    name: str
    target: str
    operators: tuple[str, ...]
    edit: Callable[[bytes], bytes]
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        module = artifact.manifest.module
        edited = dataclasses.replace(
            artifact, files={**artifact.files, module: self.edit(artifact.read(module))}
        )
        return get_runtime(QUICKEST[self.target], self.target).load(edited, {**options, **self.options})


class Graph:
    """Edits an ONNX graph. `g.Add(x, y)` adds a node, and a number among its operands is float32."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.types = tensor_types(onnx.shape_inference.infer_shapes(model).graph)
        self.makers = {name: node.op_type for node in model.graph.node for name in node.output}
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"edit_{number}" for number in itertools.count())

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*operands: str | float, **attributes: Any) -> str:
            inputs = [
                each
                if isinstance(each, str)
                else self.Constant(value=numpy_helper.from_array(np.array(each, "f4")))
                for each in operands
            ]
            self.nodes.append(helper.make_node(operator, inputs, [next(self._names)], **attributes))
            return str(self.nodes[-1].output[0])

        return add

    def is_float32(self, name: str) -> bool:
        return name in self.types and self.types[name].dtype == "float32"

    def keep(self, node: onnx.NodeProto, change_result: Callable[[str], str] | None = None) -> None:
        self.nodes.append(node)
        if change_result and self.is_float32(result := node.output[0]):
            node.output[0] = next(self._names)
            change_result(node.output[0])
            self.nodes[-1].output[0] = result


def on_nodes(change: Callable[[Graph, onnx.NodeProto], None]) -> Callable[[bytes], bytes]:
    """`change` must keep the node, or add others in its place. Subgraphs stay as they are."""

    def edit(binary: bytes) -> bytes:
        model = onnx.load_from_string(binary)
        graph = Graph(model)
        for node in onnx.load_from_string(binary).graph.node:
            change(graph, node)
        del model.graph.node[:]
        model.graph.node.extend(graph.nodes)
        return bytes(model.SerializeToString())

    return edit


def _in_onnx(operator: str, change: Callable[[onnx.NodeProto], object]) -> Edited:
    def edit(g: Graph, node: onnx.NodeProto) -> None:
        if node.op_type == operator:
            change(node)
        g.keep(node)

    return Edited(operator, "onnx", (operator,), on_nodes(edit))


def _setting(name: str, change: Callable[[Any], Any]) -> Callable[[onnx.NodeProto], None]:
    def edit(node: onnx.NodeProto) -> None:
        old = next((each for each in node.attribute if each.name == name), None)
        new = change(helper.get_attribute_value(old) if old else None)
        if old:
            node.attribute.remove(old)
        node.attribute.extend([helper.make_attribute(name, new)] if new is not None else [])

    return edit


def _scaled(*operators: str, factor: float = 1.05) -> Edited:
    """The last operator's float32 result is too large, if the one before it makes one of its operands."""
    *before, operator = operators

    def edit(g: Graph, node: onnx.NodeProto) -> None:
        is_hit = node.op_type == operator and set(before) <= set(map(g.makers.get, node.input))
        g.keep(node, (lambda result: g.Mul(result, factor)) if is_hit else None)

    return Edited("-".join(operators), "onnx", operators, on_nodes(edit))


def _raise_on_rank_3(g: Graph, node: onnx.NodeProto) -> None:
    if node.op_type == "Concat" and (known := g.types.get(node.output[0])) and known.rank == 3:
        raise ValueError(f"cannot lay out {node.name}, of shape {known.shape}")
    g.keep(node)


def _in_stablehlo(operator: str, pattern: str, replacement: str) -> Edited:
    def edit(text: bytes) -> bytes:
        return re.sub(rf"(?<== )stablehlo\.{operator}\b{pattern}", replacement, text.decode()).encode()

    return Edited(operator, "stablehlo", (f"stablehlo.{operator}",), edit)


def _pair_in_stablehlo(first: str, second: str, wrong: str) -> Edited:
    """The elementwise `second` is computed as `wrong` on a result of `first`."""

    def edit(binary: bytes) -> bytes:
        text = binary.decode()
        for name in re.findall(rf'(%[\w.]+) = "?stablehlo\.{first}\b', text):
            text = text.replace(f"stablehlo.{second} {name} :", f"stablehlo.{wrong} {name} :")
        return text.encode()

    return Edited(f"{first}-{second}", "stablehlo", (f"stablehlo.{first}", f"stablehlo.{second}"), edit)


def through_protocol(runtime: Edited) -> Runtime:
    """The runtime as a vendor would write it, whose exceptions the suite has to make sense of."""

    class Vendor:
        def compile(self, folder: Any, options: dict[str, str]) -> Executable:
            from exporter.artifact.folder import read

            return runtime.load(read(folder), options)

    return PluginRuntime(Vendor(), runtime.name)


SINGLE_FAULTS = [
    _in_onnx("Sub", lambda node: node.input.reverse()),
    _in_onnx("Softmax", _setting("axis", lambda axis: -1)),
    _in_onnx("MaxPool", _setting("dilations", lambda dilations: None)),
    _in_onnx("Conv", _setting("pads", lambda pads: pads and [*pads[:-1], pads[-1] + 1])),
    _in_onnx("Pad", _setting("mode", lambda mode: "edge" if mode == b"reflect" else mode)),
    _in_onnx("Round", lambda node: setattr(node, "op_type", "Floor")),
    _in_onnx("BitShift", _setting("direction", lambda direction: "LEFT")),
    _in_onnx("CumSum", _setting("exclusive", lambda exclusive: 1)),
    _in_onnx("AveragePool", _setting("count_include_pad", lambda counts: int(not counts))),
    _in_onnx("ArgMax", _setting("select_last_index", lambda last: 1)),
    _in_onnx("LayerNormalization", _setting("epsilon", lambda epsilon: 1e-2)),
    _scaled("Tanh", factor=1.001),
    _scaled("MatMul"),
    Edited("Concat", "onnx", ("Concat",), on_nodes(_raise_on_rank_3)),
    _in_stablehlo("subtract", "", "stablehlo.add"),
    _in_stablehlo("floor", "", "stablehlo.ceil"),
    _in_stablehlo("rsqrt", "", "stablehlo.sqrt"),
    _in_stablehlo("exponential", "", "stablehlo.exponential_minus_one"),
    _in_stablehlo("compare", r"\s+GE,", "stablehlo.compare GT,"),
    _in_stablehlo("reverse", r"( %[\w.]+, dims = )\[(\d+)[\d, ]*\]", r"stablehlo.reverse\1[0]"),
]
PAIR_FAULTS = [
    _scaled("Relu", "MaxPool"),
    _scaled("Conv", "Relu"),
    _scaled("Transpose", "Softmax"),
    _scaled("Pad", "Conv"),
    _scaled("Tanh", "ReduceSum"),
    _scaled("Concat", "Erf"),
    _scaled("AveragePool", "MatMul"),
    _scaled("LayerNormalization", "Gelu"),
    _pair_in_stablehlo("convolution", "tanh", "sine"),
    _pair_in_stablehlo("transpose", "abs", "negate"),
]

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_SIZED_BY_FLOATS = ("Resize", "Range")


def _rounding(name: str, bits: int, everywhere: bool, wrong: str = "") -> Edited:
    """Rounds the operands of products to this many bits, or with `everywhere` all operands and results."""

    def edit(g: Graph, node: onnx.NodeProto) -> None:
        def rounded(x: str) -> str:
            spread = g.Mul(x, 2.0 ** (24 - bits) + 1)  # Veltkamp's splitting keeps the leading bits.
            is_ordinary = g.And(g.Less(g.Abs(x), 1e30), g.Greater(g.Abs(x), 0.0))
            return g.Where(is_ordinary, g.Sub(spread, g.Sub(spread, x)), x)

        if node.op_type in _PRODUCTS or (everywhere and node.op_type not in _SIZED_BY_FLOATS):
            node.input[:] = [rounded(each) if g.is_float32(each) else each for each in node.input]
        if node.op_type == wrong:
            g.keep(node, lambda result: g.Mul(result, 1.05))
        else:
            g.keep(node, rounded if everywhere and node.op_type != "Constant" else None)

    return Edited(name, "onnx", (wrong,), on_nodes(edit), {"optimization": "none"})


tf32, bf16 = _rounding("tf32", 11, False), _rounding("bf16", 8, False)
bf16_everywhere = _rounding("bf16_everywhere", 8, True)
tf32_wrong, bf16_wrong = (
    _rounding("tf32_wrong", 11, False, "MatMul"),
    _rounding("bf16_wrong", 8, False, "MatMul"),
)


def young(known: Collection[str], error: type[Exception] = NotImplementedError) -> Runtime:
    """Has only these ONNX operators, no narrow or wide floats, four axes at most, and products in float32."""

    def refuse(binary: bytes) -> bytes:
        for operation in operations("model.onnx", binary):
            types = (*operation.operands, *operation.results)
            if operation.name not in known:
                raise error(f"no operator {operation.name}")
            if lacking := {each.dtype for each in types} - {"float32", "int64", "int32", "bool"}:
                raise error(f"no dtype {min(lacking)}")
            if operation.name in _PRODUCTS and types[0].dtype != "float32":
                raise error(f"{operation.name} needs float32")
            if any((each.rank or 0) > 4 or None in (each.shape or ()) for each in types):
                raise error("too many axes, or a dynamic one")
        return binary

    return through_protocol(Edited("young", "onnx", (), refuse))


YOUNG_OPERATORS = """
    Add Sub Mul Div Neg Abs Exp Log Sqrt Tanh Sigmoid Relu MatMul Gemm Conv MaxPool AveragePool Softmax
    Reshape Transpose Concat Slice ReduceSum ReduceMean Cast
""".split()  # noqa: SIM905
declining, raising = young(YOUNG_OPERATORS), young(YOUNG_OPERATORS, ValueError)
FAULTS = {fault.name: fault for fault in (*SINGLE_FAULTS, *PAIR_FAULTS)}


def faulty(name: str) -> Runtime:
    return through_protocol(FAULTS[name])
