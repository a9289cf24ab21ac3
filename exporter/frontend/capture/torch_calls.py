"""Watches the model's calls into torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exporter.frontend import torch_private
from exporter.frontend.operator_table import OperatorTable
from exporter.ir import Inexpressible, Origin

from .any_size import ANY_SIZE_FUNCTIONS
from .branchless import FUNCTIONS
from .own_float64 import OwnFloat64, holds_float64
from .rehearsal import Rehearsal
from .scalar_reads import SCALAR_READS

_STAND_INS = OperatorTable("stand-in", FUNCTIONS, SCALAR_READS, ANY_SIZE_FUNCTIONS)
_READS_DATA = {
    torch.Tensor.numpy: "Tensor.numpy()",
    torch.Tensor.__array__: "conversion to a NumPy array",
    torch.Tensor.data_ptr: "Tensor.data_ptr()",
}
_SET_DATA, _GET_DATA = torch.Tensor.data.__set__, torch.Tensor.data.__get__
_UNLOGGED = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class TorchCalls(torch.overrides.TorchFunctionMode):
    """Replaces the real tensors that the model reaches by itself, as through a closure, with traced ones.

    With `keeps_log`, it also keeps a log, by which two traces can be shown to have taken the same path.
    """

    def __init__(
        self, stand_in: Callable[[torch.Tensor], torch.Tensor], origin: Callable[[], Origin], keeps_log: bool
    ) -> None:
        super().__init__()
        self.log: list[tuple[Origin, Any]] = []
        self.rehearsal = Rehearsal()
        self._stand_in = stand_in
        self.own_float64 = OwnFloat64()
        self.storage_lines: set[tuple[str, int]] = set()
        self._origin, self._keeps_log = origin, keeps_log
        self._numbers: dict[int, tuple[int, torch.Tensor]] = {}

    def _traced(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item if torch_private.is_traced(item) else self._stand_in(item)
        return (
            type(item)([self._traced(element) for element in item]) if type(item) in (list, tuple) else item
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_DATA and torch_private.is_traced(args[0]):
            raise Inexpressible(f"{_READS_DATA[func]} takes the computation out of PyTorch")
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
        else:
            result = self.rehearsal.watch(func, _STAND_INS.get(func, func), operands, keywords)
        name = getattr(func, "__name__", "")
        if func is torch.Tensor.__setitem__ or (_makes_tensors(result) and func not in _UNLOGGED):
            self.note(name, operands, keywords, result)
        if name.startswith("as_strided"):
            self.storage_lines.add((self._origin().file, self._origin().line))
        # `scalar_tensor` is how a Python float crosses a region's boundary, or becomes a result.
        if holds_float64(result) and func is not torch.scalar_tensor:
            self.own_float64.note(self._origin())
        # `self.count += 1` stores what the call returns, which must stay the user's own tensor.
        return args[0] if args and result is operands[0] else result

    def note(self, *call: Any) -> None:
        if self._keeps_log:
            self.log.append((self._origin(), self._describe(call)))

    def _describe(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            number, _ = self._numbers.setdefault(id(item), (len(self._numbers), item))
            return ("tensor", number, item.dim())
        if isinstance(item, slice):
            item = (item.start, item.stop, item.step)
        if isinstance(item, dict):
            item = tuple(item.items())
        if isinstance(item, (list, tuple)):
            return tuple(map(self._describe, item))
        return None if callable(item) else item

    def name_tensors(self, tensors: Any) -> None:
        self._describe(list(tensors))


def _makes_tensors(result: Any) -> bool:
    return isinstance(result[0] if isinstance(result, (list, tuple)) and result else result, torch.Tensor)


def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.shape != value.shape or tensor.dtype != value.dtype:
        raise Inexpressible("assigning to .data changes the tensor's shape or dtype")
    tensor.detach().copy_(value.detach())
