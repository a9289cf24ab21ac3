"""Records what autograd knows of a path beyond its aten calls. A joined program is differentiated anew."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from exporter._support.attributes import replaced
from exporter.frontend import torch_private

from .trace import Trace

if TYPE_CHECKING:
    from exporter.frontend.capture.session import Session

pytree = torch_private.pytree
_HOOKS = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)


@dataclass(frozen=True)
class Applied:
    """The call of an autograd.Function, as one operator."""

    function: Any

    def __call__(self, *args: Any) -> list[Tensor]:
        results = self.function.apply(
            *pytree.tree_map_only(Tensor, Tensor.clone, args)
        )  # It may write to them.
        return [result for result in pytree.tree_leaves(results) if isinstance(result, Tensor)]


@contextlib.contextmanager
def noting_gradient_flow(session: Session, trace: Trace) -> Iterator[None]:
    recorder, depth = session.recorder, 0
    with_gradient: dict[int, Tensor] = {}  # A tensor that has a gradient, for each storage.

    def hide(reason: str) -> None:
        trace.hides_gradient = trace.hides_gradient or (reason, session.origins.current())

    def watch(function: Any, operands: Sequence[Any], call: Callable[[], Any]) -> Any:
        if function in _HOOKS:
            hide("a hook on a gradient")
        tensors = [each for each in pytree.tree_leaves(operands) if _is_functional(each)]
        if depth or not tensors:
            return call()
        with torch.enable_grad():  # A view that is brought up to date keeps its gradient.
            for tensor in tensors:
                torch_private.from_functional(tensor)
        with_gradient.update({torch_private.storage_id(each): each for each in tensors if each.requires_grad})
        version, is_tracked = torch_private.version_of(tensors[0]), torch.is_grad_enabled()
        is_tracked &= tensors[0].requires_grad
        result = call()
        is_written = torch_private.version_of(tensors[0]) != version
        if is_written and not is_tracked and torch_private.storage_id(tensors[0]) in with_gradient:
            hide("a write that autograd does not see")
        return result

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if function is CheckpointFunction:
            return args[0](*args[2:])
        if function.__name__ == "BackwardHookFunction" or kwargs:
            hide("a backward hook")
        operands = pytree.tree_map_only(Tensor, lambda tensor: session.node_of(tensor), args)
        is_enabled, last = torch.is_grad_enabled(), next(reversed(recorder.graph.nodes))
        depth += 1
        try:
            result = torch_private.apply_function(function, *args, **kwargs)
        finally:
            depth -= 1
        if function.__name__.startswith("GeneratedBackwardFor"):  # A custom operator brings its own gradient.
            while (last := last.next).op != "root":
                last.meta["has_gradient"] = is_enabled
        elif not depth and is_enabled:
            tensors = [each for each in pytree.tree_leaves(result) if _is_functional(each)]
            fakes = [torch_private.from_functional(tensor) for tensor in tensors]
            recorder.record(Applied(function), operands, {}, fakes, "function")
        return result

    session.calls.watch = watch
    with replaced(torch_private.FunctionBase, "apply", classmethod(apply)):
        yield


def _is_functional(value: object) -> bool:
    return isinstance(value, Tensor) and torch_private.is_functional(value)
