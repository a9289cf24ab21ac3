"""The values of `quantize`, and the quantised model that each gives. The user's model is left unchanged."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import importlib
import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from exporter._support.progress import announce
from exporter.errors import UsageError
from exporter.frontend.wrappers import is_wrapper

# A call's arguments and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_BLOCKS = (32, 16)  # The first that divides a weight's rows is its block of int4.


class NothingToQuantize(UsageError):
    """The model has no layer of the kinds that the recipe takes."""


@dataclass(frozen=True)
class Quantized:
    """`with_only` gives the model with just one of the `layers` quantised."""

    model: nn.Module
    float_model: nn.Module
    layers: Sequence[str]
    with_only: Callable[[str], Callable[..., Any]]
    notices: list[str] = field(default_factory=list)


def quantize(
    model: Any,
    recipe: str,
    in_float: Collection[str],
    calibration: Sequence[Inputs] | None,
    dynamic_shapes: Any = None,
    largest_weight_level: int = 127,
) -> Quantized:
    """With "int8" and no `calibration`, activations are quantised for each token, as the model runs.

    The first of the `calibration` calls is the example, which calibrates only if there is no other.
    `in_float` names modules, or patterns of their paths.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"quantize needs a torch.nn.Module, not a {type(model).__name__}")
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    if unknown := [pattern for pattern in in_float if not any(is_inside(path, [pattern]) for path in paths)]:
        raise UsageError(f"keep_f32 names {unknown[0]!r}, but the model has no module of that name")
    announce("quantising")
    with _torchao():
        if recipe == "int8" and calibration is not None:
            from .static import quantize_statically

            quantized = quantize_statically(
                model, in_float, calibration, dynamic_shapes, largest_weight_level
            )
        else:
            quantized = _quantize_weights(model, recipe, in_float)
    if not quantized.layers:
        kinds = "convolution or linear layer" if calibration else "linear layer or embedding"
        raise NothingToQuantize(f"the model has no {kinds} that {recipe} could quantise")
    return quantized


def is_quantized(model: Any) -> bool:
    """Whether `quantize` may have given this model. An entry's method is taken to be of such a one."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.fx.GraphModule):
        return True
    return any(map(is_wrapper, model.parameters()))


def is_inside(path: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, each) or fnmatch.fnmatchcase(path, f"{each}.*") for each in patterns)


@contextlib.contextmanager
def _torchao() -> Iterator[None]:
    """On import, torchao reports each of its GPU kernels that does not load."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            importlib.import_module("torchao.quantization")
    except ImportError as error:
        raise UsageError(f"quantize needs torchao: pip install 'export-mlir[quantize]' ({error})") from error
    finally:
        logging.disable(logging.NOTSET)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        yield


def _sharing_tensors(model: nn.Module) -> nn.Module:
    """A copy of the modules that holds the same parameters."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in model.parameters()})


def _quantize_weights(model: nn.Module, recipe: str, in_float: Collection[str]) -> Quantized:
    from torchao.quantization import quantize_

    quantized, layers, tied = _sharing_tensors(model), {}, dict[tuple[int, str], nn.Parameter]()
    for path, module in list(quantized.named_modules()):
        if is_inside(path, in_float):
            continue
        if type(module).__name__ == "Conv1D" and path:  # transformers' linear layer with a transposed weight.
            quantized.set_submodule(path, module := _as_linear(module))
        # MultiheadAttention reads the weight of its subclass of Linear by itself.
        is_layer = (
            isinstance(module, (nn.Linear, nn.Embedding)) and "NonDynamically" not in type(module).__name__
        )
        if is_layer and type(module.weight) is nn.Parameter and getattr(module, "max_norm", None) is None:
            config = _config(recipe, module)
            if (key := (id(module.weight), repr(config))) not in tied:
                quantize_(module, config, lambda each, _, chosen=module: each is chosen)
            module.weight = tied.setdefault(key, module.weight)
            layers[path] = module

    def with_only(layer: str) -> nn.Module:
        if not layer:
            return quantized
        (other := _sharing_tensors(model)).set_submodule(layer, layers[layer])
        return other

    left = sum(
        tensor.numel()
        for tensor in quantized.parameters()
        if type(tensor) is nn.Parameter and tensor.dim() > 1
    )
    share = left / max(sum(tensor.numel() for tensor in model.parameters()), 1)
    notice = (
        f"{share:.0%} of the weights stay in float, since {recipe} takes only linear layers and embeddings"
    )
    return Quantized(quantized, model, list(layers), with_only, [notice] * (share > 0.1 and not in_float))


def _as_linear(module: Any) -> nn.Linear:
    linear = nn.Linear(*module.weight.shape, device="meta").train(module.training)
    linear.weight, linear.bias = nn.Parameter(module.weight.T.contiguous()), module.bias
    return linear


def _config(recipe: str, layer: nn.Linear | nn.Embedding) -> Any:
    from torchao import quantization

    block = next((size for size in _BLOCKS if layer.weight.shape[1] % size == 0), None)
    rows = quantization.PerAxis(0)
    if recipe == "int4-weights":
        return quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(block) if block else rows)
    if recipe == "int8" and isinstance(layer, nn.Linear):
        return quantization.Int8DynamicActivationIntxWeightConfig(torch.int8, rows)
    return quantization.IntxWeightOnlyConfig(torch.int8, rows)
