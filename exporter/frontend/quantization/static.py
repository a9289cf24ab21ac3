"""int8 weights and activations, through torchao's PT2E flow: this module only says which tensors."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx, nn
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from exporter.artifact.manifest import Role
from exporter.errors import ExportError, ModelError, Refusal, UnsupportedError, UsageError
from exporter.frontend import structure
from exporter.frontend.capture import capture_forward
from exporter.frontend.capture.refusals import summary
from exporter.frontend.tensors import resized

from .recipes import Inputs, Quantized, is_inside

_ANNOTATION = "quantization_annotation"
_SMALLEST_SCALE = 2**-16
_ACTIVATION = QuantizationSpec(
    torch.int8, MinMaxObserver.with_args(eps=_SMALLEST_SCALE), -128, 127, torch.per_tensor_affine
)
_LAYERS = ("conv1d", "conv2d", "conv3d", "linear")
_CLAMPS = ("relu", "relu6", "hardtanh")
# These are quantised where all their operands already are, so a mask's -inf never reaches an observer.
_COMPUTING = (
    *_CLAMPS, "add", "sub", "mul", "cat", "mean", "avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "sigmoid", "tanh", "hardswish", "hardsigmoid", "silu", "gelu", "leaky_relu", "elu",
)  # fmt: skip
_MOVING = (
    "max_pool1d", "max_pool2d", "flatten", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze",
    "contiguous", "dropout", "slice", "select",
)  # fmt: skip


def _name(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "").removesuffix("_")


def _module(node: fx.Node) -> str:
    return next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]


def _is_float32(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(value, torch.Tensor) and value.dtype is torch.float32


def _pads_layers_with_zeros(node: fx.Node) -> bool:
    if _name(node) != "pad" or node.kwargs:
        return False
    is_zero = node.args[2:3] in ((), ("constant",)) and not any(node.args[3:])
    return is_zero and all(_name(user) in _LAYERS for user in node.users)


class _Int8(Quantizer):
    def __init__(self, in_float: Collection[str], largest: int) -> None:
        super().__init__()
        observer = PerChannelMinMaxObserver.with_args(eps=_SMALLEST_SCALE)
        self._weight = QuantizationSpec(
            torch.int8, observer, -largest, largest, torch.per_channel_symmetric, 0
        )
        self._in_float = in_float
        self.layers: dict[str, None] = {}

    def validate(self, model: fx.GraphModule) -> None: ...

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        quantized, absorbed = set[fx.Node](), set[fx.Node]()
        for node in model.graph.nodes:
            name, operands = (
                _name(node),
                [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)],
            )
            if node in absorbed or not _is_float32(node) or is_inside(_module(node), self._in_float):
                continue
            output: Any = _ACTIVATION
            if name in _LAYERS and node.args[1].op == "get_attr":
                inputs = self._layer_inputs(node)
                quantized.add(node.args[0])
            elif _pads_layers_with_zeros(node):
                inputs, output = {operands[0]: _ACTIVATION}, SharedQuantizationSpec((operands[0], node))
            elif name in (*_COMPUTING, *_MOVING) and operands and quantized.issuperset(operands):
                inputs = dict.fromkeys(operands, _ACTIVATION)
                output = SharedQuantizationSpec((operands[0], node)) if name in _MOVING else output
            else:
                continue
            # A clamp is part of the layer before it, whose range it narrows.
            last = next(iter(node.users), node) if len(node.users) == 1 and name not in _MOVING else node
            last = last if _name(last) in _CLAMPS else node
            node.meta[_ANNOTATION] = QuantizationAnnotation(inputs, _annotated=True)
            last.meta.setdefault(_ANNOTATION, QuantizationAnnotation(_annotated=True)).output_qspec = output
            for each in (node, last):
                each.meta["layer"] = _module(node) or node.name
            self.layers[node.meta["layer"]] = None
            quantized.add(last)
            absorbed.add(last)
        return model

    def _layer_inputs(self, node: fx.Node) -> dict[fx.Node, Any]:
        x, weight, bias = (*node.args, None)[:3]
        inputs = {x: _ACTIVATION, weight: self._weight}
        if bias is not None and bias.op == "get_attr":
            inputs[bias] = DerivedQuantizationSpec(
                [(x, node), (weight, node)], _bias_parameters, torch.int32, -(2**31) + 1, 2**31 - 128,
                torch.per_channel_symmetric, 0,
            )  # fmt: skip
        return inputs


def _bias_parameters(observers: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """A bias is added to the sums of levels, and so is rounded to their scale."""
    x, weight = (observer.calculate_qparams()[0] for observer in observers)
    return (x * weight).float(), torch.zeros_like(weight, dtype=torch.int32)


def quantize_statically(
    model: nn.Module,
    in_float: Collection[str],
    calibration: Sequence[Inputs],
    dynamic_shapes: Any,
    largest: int,
) -> Quantized:
    for path, module in model.named_modules():
        if module.training and getattr(module, "running_mean", None) is not None:
            # torchao would fold its running statistics into the layer before it all the same.
            raise UsageError(
                f"{path} is in training mode; call model.eval(), or pass --eval, before quantising"
            )
    quantizer = _Int8(in_float, largest)
    prepared = prepare_pt2e(_exported(model, calibration[0], dynamic_shapes), quantizer)
    for place, (args, kwargs) in enumerate(calibration[1:] or calibration):
        try:
            prepared(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        except Exception as error:
            raise ModelError(f"the model fails on calibration call {place}: {summary(error):.300}") from error
    observed = copy.deepcopy(prepared)
    converted = convert_pt2e(prepared)
    for module in converted.modules():  # An exported module refuses `eval`.
        module.training = model.training
    return Quantized(converted, model, list(quantizer.layers), functools.partial(_with_only, observed))


def _exported(model: nn.Module, example: Inputs, dynamic_shapes: Any) -> fx.GraphModule:
    (args, kwargs), shapes = example, None
    if dynamic_shapes is not None:  # In any of our forms. torch.export fixes a size whose example is 1.
        captured, shapes, tensors = (
            capture_forward(model, args, kwargs, dynamic_shapes),
            torch.export.ShapesCollection(),
            {},
        )
        for slot in captured.inputs:
            if slot.role is Role.INPUT and slot.value is not None:
                tensor = tensors[slot.name] = resized(
                    slot.value, captured.sizes.shape_at(slot.fake, captured.sizes.example)
                )
                dynamic = [axis for axis, size in enumerate(slot.fake.shape) if not str(size).isdecimal()]
                shapes[tensor] = dict.fromkeys(dynamic, torch.export.Dim.AUTO)
        args, kwargs = structure.unflatten_arguments(captured.arguments, tensors)
    try:
        return torch.export.export(copy.deepcopy(model), args, kwargs, dynamic_shapes=shapes).module(
            check_guards=False
        )
    except ExportError:
        raise
    except Exception as error:
        cause = summary(error).splitlines()[0][:200]
        reason = f"torch.export, which torchao's int8 needs, cannot trace the model ({cause})"
        advice = "int8-weights and int4-weights do not need it."
        raise UnsupportedError(
            f"{reason}\n{advice}", [Refusal("quantize", reason, "an unknown line")]
        ) from error


def _with_only(observed: fx.GraphModule, layer: str) -> Any:
    """The calibrated float graph, in which only the observers of that layer's weights and results round."""

    class OneLayer(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node.op != "call_module":
                return super().run_node(node)
            (source,), observer = node.all_input_nodes, self.fetch_attr(node.target)
            owner, values = (
                source if "layer" in source.meta else next(iter(node.users), node),
                self.env[source],
            )
            if owner.meta.get("layer") != layer or observer.dtype is not torch.int8:
                return values
            operands: Any = (
                *observer.calculate_qparams(),
                *[0] * hasattr(observer, "ch_axis"),
                observer.quant_min,
                observer.quant_max,
            )
            rounding = (
                torch.fake_quantize_per_channel_affine
                if hasattr(observer, "ch_axis")
                else torch.fake_quantize_per_tensor_affine
            )
            return rounding(values, operands[0], operands[1].int(), *operands[2:])

    def run(*args: Any, **kwargs: Any) -> Any:
        return OneLayer(observed).run(
            *structure.flatten((args, kwargs), "")[0].values(), enable_io_processing=False
        )

    return run
