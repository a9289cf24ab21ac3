"""The quantised tensors and kernels of torch.ao's eager modules, in operators that can be traced.

A quantised tensor is represented by its dequantised values, and its scale and zero point are kept beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from exporter.frontend import torch_private
from exporter.ir import Inexpressible

_LEVELS = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_QUANTIZED = {dtype: quantized for quantized, dtype in _LEVELS.items()}
# PyTorch gives the results of these the scale and the zero point of their first operand.
_KEEPING = frozenset(
    """
    view reshape flatten unflatten permute transpose t squeeze unsqueeze contiguous clone detach expand repeat
    narrow select __getitem__ chunk split split_with_sizes unbind relu relu6 hardtanh clamp dropout pad
    max_pool1d max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d mean
    interpolate pixel_shuffle channel_shuffle
    """.split()  # noqa: SIM905
)
_DESCRIBING = frozenset({"size", "dim", "numel", "stride", "is_contiguous", "__len__", "__get__"})
# The grids that these kernels choose by themselves: the scale, and the zero point as uint8.
_FIXED = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
_SMALLEST_DYNAMIC_SCALE = 6.1e-5


class Grid(NamedTuple):
    scale: float
    zero: int
    dtype: torch.dtype

    @property
    def operands(self) -> tuple[Any, ...]:
        info = torch.iinfo(self.dtype)
        return self.scale, self.zero, info.min, info.max, self.dtype


class QuantizedTensors:
    """`adopt` gives what stands for a real tensor of packed weights, given the tensor and its name."""

    def __init__(self, adopt: Callable[[Tensor, str], Tensor], unpacked: dict[int, Any]) -> None:
        self._adopt, self._unpacked = adopt, unpacked
        self._held: dict[int, tuple[Tensor, Grid, Tensor]] = {}  # By id: the values, their grid and levels.

    def holds(self, item: object) -> bool:
        return id(item) in self._held

    def is_involved(self, func: Any, operands: Any) -> bool:
        if func is torch.quantize_per_tensor or _kernel_name(func):
            return True
        items = (each for item in operands for each in (item if isinstance(item, (list, tuple)) else [item]))
        return bool(self._held) and any(map(self.holds, items))

    def call(self, func: Any, operands: Any, keywords: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if func is torch.quantize_per_tensor:
            return self._from_float(*operands, **keywords)
        if kernel := _kernel_name(func):
            return self._kernel(kernel, *operands, **keywords)
        first = operands[0][0] if name == "cat" else operands[0]
        if not self.holds(first):
            raise Inexpressible(f"{name} takes a quantised tensor where no quantised kernel is known")
        values, grid, levels = self._held[id(first)]
        answers = {"q_scale": grid.scale, "q_zero_point": grid.zero, "int_repr": levels}
        if name in answers or name == "dequantize":
            return answers[name] if name in answers else values.clone()
        if name in _DESCRIBING:
            own = {Tensor.is_quantized.__get__: True, Tensor.dtype.__get__: _QUANTIZED[grid.dtype]}
            return own[func] if func in own else func(*operands, **keywords)
        if name in _FIXED:
            grid = Grid(_FIXED[name][0], _FIXED[name][1] - 128 * (grid.dtype is torch.int8), grid.dtype)
        elif name.removesuffix("_") not in (*_KEEPING, "cat"):
            raise Inexpressible(f"{name} of a quantised tensor is not supported; dequantise it first")
        result = func(*operands, **keywords)
        if isinstance(result, Tensor):
            return self._on_grid(result, grid)
        return type(result)(self._on_grid(each, grid) for each in result)

    def _from_float(self, input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
        if dtype not in _LEVELS:
            raise Inexpressible(f"{dtype} is not supported; quint8 and qint8 are")
        return self._on_grid(input, Grid(float(scale), int(zero_point), _LEVELS[dtype]))

    def _on_grid(self, values: Tensor, grid: Grid) -> Tensor:
        operators = torch_private.quantization_operators()
        levels = operators.quantize_per_tensor.default(values.detach(), *grid.operands)
        rounded = operators.dequantize_per_tensor.default(levels, *grid.operands)
        self._held[id(rounded)] = rounded, grid, levels
        return rounded

    def _kernel(self, name: str, *operands: Any, **keywords: Any) -> Tensor:
        plain, operands = (
            name if name in _KERNELS else name.replace("_relu", ""),
            (*operands, *keywords.values()),
        )
        finish = torch.relu if plain != name else lambda values: values
        if plain == "linear_dynamic":
            return finish(
                functional.linear(_dynamic(operands[0], *operands[2:]), *self._weights(operands[1]))
            )
        if plain == "relu6":
            return self._on_grid(functional.relu6(operands[0]), self._held[id(operands[0])][1])
        if plain not in _KERNELS or not all(isinstance(n, (Tensor, int, float)) for n in operands[-2:]):
            raise Inexpressible(f"the kernel quantized::{name} is not supported")
        *inputs, scale, zero = operands
        first = inputs[0][0] if plain == "cat" else inputs[0]
        if not self.holds(first):
            raise Inexpressible(f"quantized::{name} gets a tensor that was not quantised in this call")
        if isinstance(packed := inputs[-1], torch.ScriptObject):
            inputs[-1:] = *self._weights(packed), *_geometry(packed, plain)
        return self._on_grid(
            finish(_KERNELS[plain](*inputs)), Grid(float(scale), int(zero), self._held[id(first)][1].dtype)
        )

    def _weights(self, packed: Any) -> tuple[Tensor, Tensor | None]:
        if id(packed) not in self._unpacked:
            with torch_private.outside_the_trace():
                self._unpacked[id(packed)] = packed, _parts(packed)
        parts = {key: self._adopt(part, key) for key, part in self._unpacked[id(packed)][1].items()}
        weight = torch_private.quantization_operators().dequantize_per_channel.default(
            parts["weight"], parts["weight_scale"], parts.get("weight_zero_point"), 0, -128, 127, torch.int8
        )
        return weight, parts.get("bias")


def _kernel_name(func: Any) -> str:
    is_operator = isinstance(func, (torch_private.OpOverload, torch_private.OpOverloadPacket))
    return str(func).split(".")[1] if is_operator and str(func).startswith("quantized.") else ""


def _ask(packed: Any, question: str) -> Any:
    """By an operator, since a trace takes a call of the object's own method for TorchScript."""
    layer = torch_private.script_class_name(packed).partition("Packed")[0].lower()
    with torch_private.outside_the_trace():
        return getattr(torch.ops.quantized, f"{layer}_{question}")(packed)


def _parts(packed: Any) -> dict[str, Tensor]:
    weight, bias = _ask(packed, "unpack")
    if weight.dtype is not torch.qint8:
        raise Inexpressible(f"packed weights of {weight.dtype} are not supported; qint8 is")
    if weight.qscheme() == torch.per_tensor_affine:
        scales, zeros = (
            torch.full(weight.shape[:1], each) for each in (weight.q_scale(), weight.q_zero_point())
        )
    else:
        scales, zeros = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    parts = {"weight": weight.int_repr().contiguous(), "weight_scale": scales}
    parts |= {"weight_zero_point": zeros} if zeros.any() else {}
    return parts if bias is None else parts | {"bias": bias.detach()}


def _geometry(packed: Any, kernel: str) -> tuple[Any, ...]:
    if kernel == "linear":
        return ()
    # A convolution along one axis is packed as one along two.
    steps = (_ask(packed, name)[-int(kernel[4]) :] for name in ("stride", "padding", "dilation"))
    return (*steps, _ask(packed, "groups"))


def _dynamic(x: Tensor, reduce_range: bool = False) -> Tensor:
    """The values on a grid that spans them, as the kernels of `quantize_dynamic` choose it."""
    high = 127 if reduce_range else 255
    smallest, largest = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = (largest - smallest) / high
    scale = torch.where(scale == 0, 0.1, scale)
    zero = (-smallest / scale).round().clamp(0, high)
    operands = scale.clamp(min=_SMALLEST_DYNAMIC_SCALE), zero.long(), 0, 255, torch.uint8
    operators = torch_private.quantization_operators()
    return operators.dequantize_per_tensor.tensor(
        operators.quantize_per_tensor.tensor(x.detach(), *operands), *operands
    )


def _conv1d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return functional.conv1d(x, weight.flatten(2), *rest)


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


# What each kernel computes on real numbers. Its last two operands are the result's scale and zero point.
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "linear": functional.linear,
    "conv1d": _conv1d,
    "conv2d": functional.conv2d,
    "conv3d": functional.conv3d,
    "add": torch.add,
    "mul": torch.mul,
    "cat": torch.cat,
    "matmul": torch.matmul,
    "hardswish": functional.hardswish,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "leaky_relu": lambda x, slope, _: functional.leaky_relu(x, slope),
    "layer_norm": functional.layer_norm,
    **dict.fromkeys(("batch_norm2d", "batch_norm3d"), _batch_norm),
}


class Simulated(torch.overrides.TorchFunctionMode):
    """Runs such modules in eager as they are traced, where a mode can reach each rounding."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors = QuantizedTensors(lambda tensor, _: tensor, {})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = self._tensors.is_involved(func, args)
        return self._tensors.call(func, args, kwargs or {}) if is_ours else func(*args, **kwargs or {})
