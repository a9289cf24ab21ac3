"""Watches the model's calls into torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from exporter.frontend import torch_private
from exporter.frontend.operator_table import OperatorTable
from exporter.ir import Inexpressible, Origin

from .any_size import ANY_SIZE_FUNCTIONS
from .branchless import FUNCTIONS
from .call_log import CallLog
from .layout_guards import LayoutGuards
from .libraries import library_stand_in
from .own_float64 import OwnFloat64, holds_float64
from .packed import UNPACKING
from .quantized_tensors import QuantizedTensors
from .rehearsal import Rehearsal
from .scalar_reads import SCALAR_READS, with_sizes_as_numbers
from .sparse import SparseTensors

_STAND_INS = OperatorTable("stand-in", FUNCTIONS, SCALAR_READS, ANY_SIZE_FUNCTIONS, UNPACKING)
_READS_DATA = {
    torch.Tensor.numpy: "Tensor.numpy()",
    torch.Tensor.__array__: "conversion to a NumPy array",
    torch.Tensor.data_ptr: "Tensor.data_ptr()",
}
_SET_DATA, _GET_DATA = torch.Tensor.data.__set__, torch.Tensor.data.__get__
_UNLOGGED = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class TorchCalls(torch.overrides.TorchFunctionMode):
    """Replaces the real tensors that the model reaches by itself, as through a closure, with traced ones.

    With `keeps_log`, it also logs the calls.
    """

    def __init__(
        self,
        stand_in: Callable[[torch.Tensor], torch.Tensor],
        as_array: Callable[[torch.Tensor, str], np.ndarray],
        origin: Callable[[], Origin],
        layout_guards: LayoutGuards,
        quantized: QuantizedTensors,
        keeps_log: bool,
    ) -> None:
        super().__init__()
        self.log = CallLog()
        self.layout_guards, self.quantized = layout_guards, quantized
        self.sparse = SparseTensors()
        self.rehearsal = Rehearsal()
        self._stand_in, self._as_array = stand_in, as_array
        # Makes each call, given the function and its operands.
        self.watch: Callable[[Any, Any, Callable[[], Any]], Any] | None = None
        self.own_float64 = OwnFloat64()
        self.storage_lines: set[tuple[str, int]] = set()
        self._origin, self._keeps_log = origin, keeps_log

    def _traced(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item if torch_private.is_traced(item) else self._stand_in(item)
        if torch_private.is_imitated_array(item):
            return item.tensor
        return (
            type(item)([self._traced(element) for element in item]) if type(item) in (list, tuple) else item
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A legacy constructor such as `torch.LongTensor` goes past this mode, which then sees its inner call.
        if func is torch.ops.aten.lift_fresh.default and not torch_private.is_functionalizing():
            return func(*args)
        if func in _READS_DATA and torch_private.is_traced(args[0]):
            if func is torch.Tensor.data_ptr or not torch_private.is_functional(args[0]):
                raise Inexpressible(f"{_READS_DATA[func]} takes the computation out of PyTorch")
            array = self._as_array(
                args[0].detach() if kwargs and kwargs.get("force") else args[0], _READS_DATA[func]
            )
            return array if func is torch.Tensor.numpy else np.asarray(array, *args[1:], **(kwargs or {}))
        if func in _READS_DATA:
            with torch_private.outside_the_trace():
                return func(*args, **(kwargs or {}))
        operands = self._traced(args)
        keywords = {key: self._traced(value) for key, value in kwargs.items()} if kwargs else {}
        # Functionalization cannot see `.data`, so an update through it would be lost.
        if func == _GET_DATA:
            result = operands[0].detach()
        elif func == _SET_DATA:
            return _assign_data(*operands)
        elif self.watch:
            result = self.watch(func, (operands, keywords), lambda: self._call(func, operands, keywords))
        else:
            result = self._call(func, operands, keywords)
        name = getattr(func, "__name__", "")
        if func is torch.Tensor.__setitem__ or (_makes_tensors(result) and func not in _UNLOGGED):
            self.note(name, (operands, keywords), result)
        if name.startswith("as_strided"):
            self.storage_lines.add((self._origin().file, self._origin().line))
        # `scalar_tensor` is how a Python float crosses a region's boundary, or becomes a result.
        if holds_float64(result) and func is not torch.scalar_tensor:
            self.own_float64.note(self._origin())
        # `self.count += 1` stores what the call returns, which must stay the user's own tensor.
        return args[0] if args and result is operands[0] else result

    def _call(self, func: Any, operands: Any, keywords: dict[str, Any]) -> Any:
        operands, keywords = with_sizes_as_numbers(func, operands, keywords)
        kernel = _STAND_INS.get(func) or library_stand_in(func) or func
        call = functools.partial(self.rehearsal.watch, func, kernel, operands, keywords)
        if self.sparse.is_involved(func, operands, keywords):
            return self.sparse.call(func, operands, keywords)
        if self.quantized.is_involved(func, operands):
            return self.quantized.call(func, operands, keywords)
        return self.layout_guards.call(getattr(func, "__name__", ""), operands[0] if operands else None, call)

    def note(self, name: str, arguments: Any, result: Any = None) -> None:
        if self._keeps_log:
            self.log.note(self._origin(), name, arguments, result)


def _makes_tensors(result: Any) -> bool:
    return isinstance(result[0] if isinstance(result, (list, tuple)) and result else result, torch.Tensor)


def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.shape != value.shape or tensor.dtype != value.dtype:
        raise Inexpressible("assigning to .data changes the tensor's shape or dtype")
    tensor.detach().copy_(value.detach())
