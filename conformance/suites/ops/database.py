"""PyTorch's OpInfo database, which is private, as entries and samples of our own."""

from __future__ import annotations

import functools
import inspect
import random
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from conformance.jobs import ERRORS
from exporter.frontend.sandbox import sandbox
from exporter.frontend.tensors import dtype_name

from .exclusions import EXCLUDED

_F = torch.nn.functional


def _without_dropout(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if inspect.isfunction(function):
            args, kwargs = (), inspect.signature(function).bind(*args, **kwargs).arguments
        return function(*args, **kwargs | {"dropout_p": 0.0})

    return call


# The database calls these through a wrapper that seeds the random generator.
_DIRECT = {
    "bernoulli": torch.bernoulli,
    "cauchy": torch.Tensor.cauchy_,
    "exponential": torch.Tensor.exponential_,
    "geometric": torch.Tensor.geometric_,
    "item": torch.Tensor.item,
    "log_normal": torch.Tensor.log_normal_,
    "multinomial": torch.multinomial,
    "normal.in_place": torch.Tensor.normal_,
    "uniform": torch.Tensor.uniform_,
    "nn.functional.rrelu": _F.rrelu,
    "nn.functional.feature_alpha_dropout.without_train": _F.feature_alpha_dropout,
    "nn.functional.multi_head_attention_forward": _without_dropout(_F.multi_head_attention_forward),
    "nn.functional.scaled_dot_product_attention": _without_dropout(_F.scaled_dot_product_attention),
}


@functools.cache
def _entries() -> dict[str, Any]:
    # Importing the database seeds the generators and forbids setting torch.backends flags.
    with sandbox(), warnings.catch_warnings(action="ignore"), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {entry.full_name: entry for entry in sorted(op_db, key=lambda entry: entry.full_name)}


def all_names() -> list[str]:
    return list(_entries())


def has_error_inputs(name: str) -> bool:
    """An entry that is left out for its results still counts here, since an error has no result."""
    entry = _entries()[name]
    if entry.error_inputs_func is None:
        return False
    with sandbox(), warnings.catch_warnings(action="ignore"):
        return next(iter(entry.error_inputs("cpu")), None) is not None


def supports(name: str, dtype: str, mode: str) -> bool:
    """Whether the entry counts for this dtype and mode."""
    entry, kind = _entries()[name], getattr(torch, dtype)
    if name in EXCLUDED or kind not in entry.supported_dtypes("cpu"):
        return False
    differentiable = entry.supports_autograd and (kind.is_floating_point or kind.is_complex)
    return mode == "forward" or (differentiable and kind in entry.supported_backward_dtypes("cpu"))


@dataclass(frozen=True)
class _Input:
    position: int


def _replace(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_replace(item, kind, function) for item in value)
    if isinstance(value, dict):
        return {key: _replace(item, kind, function) for key, item in value.items()}
    return value


class _Shown(str):
    def __repr__(self) -> str:
        return self


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    index: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def as_model(
        self, function: Callable[..., Any] | None = None
    ) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A function of tensors, and its inputs. Every tensor in the call is an input, at any depth."""
        inputs: list[torch.Tensor] = []

        def take(tensor: torch.Tensor) -> _Input:
            inputs.append(tensor.detach().requires_grad_(tensor.requires_grad))
            return _Input(len(inputs) - 1)

        template = _replace((self.args, self.kwargs), torch.Tensor, take)
        call = function or self.function

        def model(*x: torch.Tensor) -> Any:
            args, kwargs = _replace(template, _Input, lambda place: x[place.position])
            return call(*args, **kwargs)

        return model, tuple(inputs)

    def facts(self, dtype: str) -> dict[str, Any]:
        """What a condition in an expectations file can match."""
        tensors = self.as_model()[1]
        plain = {
            key: value for key, value in self.kwargs.items() if isinstance(value, (bool, int, float, str))
        }
        if "mode" in plain:  # That name is taken by "forward" and "gradients".
            plain["mode_argument"] = plain.pop("mode")
        rank = tensors[0].ndim if tensors else 0
        empty = any(not tensor.numel() for tensor in tensors)
        return {**plain, "operator": self.name, "dtype": dtype, "rank": rank, "empty": empty}

    def __str__(self) -> str:
        args, kwargs = _replace(
            (self.args, self.kwargs),
            torch.Tensor,
            lambda tensor: _Shown(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"),
        )
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return " ".join(f"{self.name}({', '.join(shown)})".split())


def samples_of(name: str, dtype: str, mode: str, seed: int) -> list[Sample]:
    """The seed draws the data. The shapes and attributes are the database's, as are an error's dtypes."""
    entry = _entries()[name]
    function = _DIRECT.get(name, entry.op)
    with sandbox(), warnings.catch_warnings(action="ignore"):
        number = zlib.crc32(f"{seed} {name}".encode())
        for seed_generator in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed_generator(number)
        if mode == ERRORS:
            found = [error.sample_input for error in entry.error_inputs("cpu")]
        else:
            found = entry.sample_inputs_func(entry, "cpu", getattr(torch, dtype), mode != "forward")
        return [
            Sample(name, index, function, (sample.input, *sample.args), sample.kwargs)
            for index, sample in enumerate(found)
        ]
