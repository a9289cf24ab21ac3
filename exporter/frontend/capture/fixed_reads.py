"""Gives Python the values that are the same in every call: those of constants, and those of weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
import torch
from torch import Tensor, fx

from exporter.artifact.manifest import Role
from exporter.frontend import torch_private
from exporter.frontend.raising import require
from exporter.ir import Inexpressible

from .captured import Slot
from .example_values import ExampleValues, Source

if TYPE_CHECKING:
    from .session import Session


@dataclass
class _Lent:
    """An array that stands for a tensor's memory, but is a copy of it."""

    tensor: Tensor
    node: fx.Node
    array: np.ndarray
    original: np.ndarray
    users: int


class FixedReads:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.examples = ExampleValues(session)
        self._lent: list[_Lent] = []
        self.weights: list[Slot] = []  # Those whose values Python has got.

    def constant(self, node: fx.Node) -> Any:
        """The number in a tensor that is the same in every call, or else None."""
        call = self._session.call
        if (source := self.examples.source(node)) > Source.WEIGHTS:
            return None
        weights = self.examples.weights_under(node) if source else []
        if not (call.fixes_weights or all(map(self._is_setting, weights))):
            call.reads_weights = True
            return None
        self.weights += weights
        value = self.examples.value(node)
        with torch_private.outside_the_trace():
            return value.item()

    def _is_setting(self, slot: Slot) -> bool:
        """An integer that is in no state dict, as the stride that some layers keep in a buffer."""
        path, _, key = slot.name.rpartition(".")
        is_unsaved = slot.role is Role.CONSTANT or torch_private.is_unsaved_buffer(
            self._session.state.modules.get(path), key
        )
        is_whole = not (slot.fake.is_floating_point() or slot.fake.is_complex())
        with torch_private.outside_the_trace():
            has_data = slot.value is not None and not torch_private.lacks_data(slot.value)
        return is_unsaved and is_whole and has_data and slot.name not in self._session.call.changing_weights

    def number(self, expr: sympy.Expr) -> sympy.Expr | None:
        """The value of a data-dependent expression that only weights decide."""
        definers = self.examples.definers(expr)
        if len(definers) < len(expr.free_symbols) or self.examples.source(*definers) > Source.WEIGHTS:
            return None
        self.weights += self.examples.weights_under(*definers)
        return self.examples.number(expr)

    def array(self, tensor: Tensor, how: str) -> np.ndarray:
        node = self._session.node_of(tensor)
        if self.examples.source(node) > Source.WEIGHTS:
            raise Inexpressible(f"{how} takes the computation out of PyTorch")
        self.weights += self.examples.weights_under(node)
        value = self.examples.value(node)
        with torch_private.outside_the_trace():
            array = value.clone().requires_grad_(tensor.requires_grad).numpy()
        self._lent.append(_Lent(tensor, node, array, array.copy(), len(node.users)))
        return array

    def from_numpy(self, array: Any, original: Callable[[Any], Tensor] = torch.from_numpy) -> Tensor:
        """Stands for `torch.from_numpy`, which fails under functionalization."""
        if not torch_private.is_functionalizing():
            return original(array)
        if torch_private.is_imitated_array(array):
            return array.tensor
        with torch_private.outside_the_trace():
            constant = original(array).clone()
        tensor = torch_private.lifted(constant)
        self._lent.append(_Lent(tensor, self._session.node_of(tensor), array, array.copy(), -1))
        return tensor

    def require_same_weights(self) -> None:
        """The caller may replace a weight, which the program must then refuse."""
        for slot in {slot.name: slot for slot in self.weights}.values():
            now = torch_private.to_functional(slot.fake)
            then = torch_private.lifted(self.examples.value(slot.node))
            message = f"{slot.name} is not what it was at export, when Python read its values"
            require((now == then) | (now.isnan() & then.isnan()), message)

    def refuse_changes(self, updated: set[str]) -> None:
        if both := updated.intersection(slot.name for slot in self.weights):
            self._session.call.changing_weights |= both
            raise Inexpressible(f"Python reads the values of {min(both)}, which changes from call to call")
        for lent in self._lent:
            is_written = not np.array_equal(
                lent.array, lent.original, equal_nan=lent.array.dtype.kind in "fc"
            )
            is_seen = len(lent.node.users) > lent.users or any(
                torch_private.share_storage(lent.tensor, traced) for traced in self._session.traced.values()
            )
            is_seen |= any(slot.node is lent.node for slot in self._session.outputs.values())
            if (is_written and is_seen) or self._session.node_of(lent.tensor) is not lent.node:
                raise Inexpressible("the model writes to memory that a tensor and a NumPy array share")
