"""Finds calls that fake tensors accept and eager's kernels refuse.

A meta kernel checks less than the real one, and functionalization hides overlapping memory and the rules of
`out=`. So each distinct call of a trace is made once more on the CPU, with small tensors of zeros or ones.
"""

from __future__ import annotations

import functools
import math
import re
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from exporter.frontend import torch_private

from .call_shapes import CallShape, Indescribable, example_shape

# In elements. A small call is made as it is. A larger one is shrunk, and made in full only to settle a doubt.
_SMALL, _LARGEST_SHRUNK, _LARGEST = 1 << 12, 1 << 16, 1 << 26
_CACHED_CALLS = 4096
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_PYTHON_MODULES = ("torch.functional", "torch.nn.functional", "torch._tensor")
_WRITES = re.compile(r"[a-z].*_|__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|.shift))__")
_LEFT_OUT = re.compile(
    r"_[^_].*|.*ldl_solve"  # These trust their indices and pivots, and could read outside a tensor.
    r"|.*(lstm|gru|rnn).*"  # These trust their weights to split into whole gates, which shrunk ones do not.
    r"|.*_factor"  # These refuse a singular matrix, which zeros and ones both are.
    r"|(requires_grad|detach|share_memory|set|resize|resize_as)_"  # These write no element.
)
# A model in half precision may be meant for an accelerator, which has more kernels than the CPU.
_MISSING_KERNEL = re.compile(r"(not implemented for '|Unsupported dtype )(Half|BFloat16|ComplexHalf|Float8)")
# How the gist of eager's error begins when a call writes to memory that it also reads.
OVERLAP = "RuntimeError: unsupported operation: some elements of the input tensor and the written-to tensor"


class Rehearsal:
    """Collects a trace's calls. They are rehearsed afterwards, when no mode or stand-in is active."""

    def __init__(self) -> None:
        self._calls: dict[CallShape, int] = {}  # With the number of elements in the results.

    def watch(
        self, function: Any, kernel: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Trace a call of `function` through `kernel`, which is the function itself or its stand-in."""
        if not (name := _rehearsed_name(function)):
            return kernel(*args, **kwargs)
        in_place = kwargs.get("inplace") or _WRITES.fullmatch(name)
        if written := _tensors_in(args[:1] if in_place else kwargs.get("out")):
            self._note(function, args, kwargs, written, [])  # The call may resize what it writes to.
            return kernel(*args, **kwargs)
        result = kernel(*args, **kwargs)
        # A view's arguments are checked alike for fake and real tensors.
        if (results := _tensors_in(result)) and not (args and _is_view(results[0], args[0])):
            self._note(function, args, kwargs, [], results)
        return result

    def _note(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        written: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
    ) -> None:
        try:
            call = CallShape.of(function, args, kwargs, written)
        except Indescribable:
            return
        if call not in self._calls:
            self._calls[call] = _elements(results)

    def objections(self) -> set[str]:
        """The errors that eager's kernels raise, as `gist` gives them.

        An operator may refuse both zeros and ones and yet take the model's data, so these are no proof.
        """
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return {_objection(call, elements) for call, elements in self._calls.items()} - {""}


def gist(error: Exception) -> str:
    """The error without its numbers, which vary with sizes and data."""
    return f"{type(error).__name__}: " + re.sub(r"\d+", "", str(error).strip().partition("\n")[0])


def _rehearsed_name(function: Any) -> str:
    """Empty unless the function is PyTorch's own. The user's operators may have side effects."""
    if isinstance(function, (torch_private.OpOverload, torch_private.OpOverloadPacket)):
        namespace, name = str(function).split(".")[:2]
        is_torch = namespace == "aten"
    else:
        name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
        is_torch = isinstance(function, _BUILT_IN) or module in _PYTHON_MODULES
    return name if is_torch and not _LEFT_OUT.fullmatch(name) else ""


def _tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _is_view(result: torch.Tensor, operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and torch_private.share_storage(result, operand)


def _elements(tensors: Sequence[torch.Tensor]) -> int:
    try:
        return sum(math.prod(example_shape(tensor)) for tensor in tensors)
    except Indescribable:  # A size that depends on data is small for zeros and ones.
        return 0


def _size(call: CallShape) -> int:
    return sum(max(operand.extent, math.prod(operand.shape)) for operand in call.operands)


def _objection(call: CallShape, result_elements: int) -> str:
    size = _size(call) + result_elements
    if size <= _SMALL or (size <= _LARGEST and call.may_overlap):
        return _refusal(call)
    shrunk = call.shrunk()
    if isinstance(shrunk_size := _size_on_meta(shrunk), int):
        doubt = _refusal(shrunk) if shrunk_size <= _LARGEST_SHRUNK else ""
    else:
        # Shrinking can spoil a call, as by breaking a product of sizes. Then the call itself passes on meta.
        doubt = refusal if isinstance(refusal := _size_on_meta(call), str) else ""
    return _refusal(call) if doubt and size <= _LARGEST else doubt


@functools.lru_cache(maxsize=_CACHED_CALLS)
def _size_on_meta(call: CallShape) -> int | str:
    """The elements of the operands and results, or else the error. That is empty if the call needs data."""
    try:
        return _size(call) + _elements(_tensors_in(call.run("meta", 0)))
    except Exception as error:
        return "" if isinstance(error, NotImplementedError) or "meta" in str(error).lower() else gist(error)


@functools.lru_cache(maxsize=_CACHED_CALLS)
def _refusal(call: CallShape) -> str:
    """Zero is a valid index and one a valid divisor. Only an error that both give is about the arguments."""
    errors = set()
    for fill in (0, 1):
        try:
            call.run("cpu", fill)
        except torch.linalg.LinAlgError:
            return ""
        except Exception as error:
            errors.add("" if _MISSING_KERNEL.search(str(error)) else gist(error))
        else:
            return ""
    return errors.pop() if len(errors) == 1 else ""
