"""Lets the user's model run, in any precision, and leaves no trace of that."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_ATOMS = (type(None), bool, int, float, str, type, types.ModuleType, torch.dtype)
_LIBRARIES = sys.stdlib_module_names - {"types"} | {"torch", "numpy"}
_SPARE_ELEMENTS = 1 << 18


class Copier:
    """Copies tensors with their strides, and with the memory that they share."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self._storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        dtype = WIDER.get(tensor.dtype, tensor.dtype) if self.wide else tensor.dtype
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            return tensor.to("cpu", dtype, copy=True)
        storage = tensor.untyped_storage()
        length = storage.nbytes() // tensor.element_size()
        if length > 4 * tensor.numel() + _SPARE_ELEMENTS:  # One batch of a whole data set.
            return tensor.to("cpu", dtype, copy=True)
        key = (storage.data_ptr(), tensor.dtype)
        if key not in self._storages:
            self._storages[key] = tensor.as_strided((length,), (1,), 0).to("cpu", dtype, copy=True)
        return self._storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def is_library(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_used(constant)


class _Reach:
    """The tensors that a model can reach, and how to put back each container on the way to them."""

    def __init__(self, roots: tuple[Any, ...], undo: contextlib.ExitStack) -> None:
        self.tensors: list[torch.Tensor] = []
        self._undo = undo
        seen: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            thing = pending.pop()
            if not isinstance(thing, _ATOMS) and id(thing) not in seen:
                seen[id(thing)] = thing
                pending.extend(self._open(thing))

    def _open(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
        elif isinstance(thing, dict):
            self._undo.callback(_restore_items, thing, items := list(thing.items()))
            return [value for _, value in items]
        elif isinstance(thing, list):
            self._undo.callback(list.__setitem__, thing, slice(None), list(thing))
            return thing
        elif isinstance(thing, collections.deque):
            self._undo.callback(thing.extend, list(thing))
            self._undo.callback(thing.clear)
            return thing
        elif isinstance(thing, set):
            self._undo.callback(thing.update, set(thing))
            self._undo.callback(thing.clear)
        elif isinstance(thing, tuple):
            return thing
        elif isinstance(thing, torch.Generator):
            self._undo.callback(thing.set_state, thing.get_state())
        elif isinstance(thing, types.MethodType):
            return thing.__self__, thing.__func__
        elif isinstance(thing, functools.partial):
            return thing.func, thing.args, thing.keywords
        elif isinstance(thing, types.FunctionType):
            return self._open_function(thing)
        elif isinstance(thing, torch.nn.Module):
            return vars(thing), type(thing).forward
        elif isinstance(thing, torch.optim.Optimizer) or not is_library(type(thing)):
            return [getattr(thing, "__dict__", None)]
        return ()

    def _open_function(self, function: types.FunctionType) -> Iterator[Any]:
        if is_library(function):
            yield getattr(function, "__wrapped__", None)
            return
        yield function.__defaults__
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                self._undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                yield cell.cell_contents
        scope = function.__globals__
        if "site-packages" not in function.__code__.co_filename:  # A package's globals are its caches.
            for name in scope.keys() & set(names_used(function.__code__)):
                self._undo.callback(scope.__setitem__, name, scope[name])
                yield scope[name]


def _restore_items(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if len(mapping) != len(items) or any(mapping.get(key, mapping) is not value for key, value in items):
        mapping.clear()
        for key, value in items:
            mapping[key] = value


@contextlib.contextmanager
def sandbox(*roots: Any, wide: bool = False) -> Iterator[Copier]:
    """Inside, every tensor that the roots reach holds a copy of its data, in float64 if `wide`.

    The tensors keep their identity, so weight tying, closures and hooks work as they do outside.
    """
    copy = Copier(wide)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # The fused inference path zeroes padded positions, which the model as written does not.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for tensor in _Reach(roots, undo).tensors:
            if not (tensor.is_meta or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)):
                if tensor.is_leaf:
                    undo.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
                undo.callback(_set_data, tensor, tensor.data)
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = copy(tensor)
        yield copy


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data
