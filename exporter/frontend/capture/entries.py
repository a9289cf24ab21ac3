"""Captures several methods of one module, and makes sure that all that passes between them is tensors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from exporter._support.overlap import find_overlap
from exporter._support.progress import announce
from exporter.artifact.manifest import CALLER_ROLES, Role
from exporter.errors import ExportError, ModelError, Refusal, UnsupportedError, UsageError
from exporter.frontend.methods import Method
from exporter.frontend.modelfile.scope import users_code
from exporter.frontend.tensors import region_of

from .captured import Captured, Slot
from .modes import make_call, trace_forward
from .session import Call, Sharing

_UNSET_STATE = (
    "Each entry must work on the model as it is now. If another entry leaves a tensor for this one, "
    "make that a buffer, or call the other entry once before the export."
)


@dataclass(frozen=True)
class Example:
    """An entry's method and its example call."""

    method: Method
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None

    def run(self) -> None:
        """Advances the eager model's state by this call."""
        with torch.no_grad(), users_code("the entry"):
            self.method(*self.args, **self.kwargs)


def examples_of(
    model: torch.nn.Module, entries: Mapping[str, Any], dynamic_shapes: Any
) -> dict[str, Example]:
    """Accepts the forms that `export_entries` does."""
    if not isinstance(entries, Mapping) or not entries:
        raise UsageError('the entries must be a dict from methods to their inputs, as {"encode": (x,)}')
    shapes = {} if dynamic_shapes is None else dynamic_shapes
    if not isinstance(shapes, Mapping) or not shapes.keys() <= entries.keys():
        raise UsageError(f"dynamic_shapes must be a dict whose keys are among {', '.join(map(str, entries))}")
    examples = {}
    for name, inputs in entries.items():
        call = make_call(Method.named(model, name), inputs, None, None, False)
        examples[name] = Example(call.model, call.args, call.kwargs, shapes.get(name))
    if len({name.casefold() for name in examples}) < len(examples):
        raise UsageError("two entries differ only in case, so their files would collide on some systems")
    return examples


def _call_of(example: Example, sharing: Sharing, assume_example_path: bool) -> Call:
    call = make_call(
        example.method, example.args, example.kwargs, example.dynamic_shapes, assume_example_path
    )
    return dataclasses.replace(call, sharing=sharing)


def capture_entry(example: Example, state: Collection[str], assume_example_path: bool) -> Captured:
    """One entry as `capture_entries` gives it. `state` names the weights that any entry updates."""
    call = _call_of(example, Sharing(), assume_example_path)
    call.changing_weights.update(state)
    return trace_forward(call)


def capture_entries(
    examples: Mapping[str, Example], assume_example_path: bool = False
) -> dict[str, Captured]:
    sharing = Sharing()
    calls = {name: _call_of(example, sharing, assume_example_path) for name, example in examples.items()}
    captures = {name: _capture(name, call, len(calls)) for name, call in calls.items()}
    updated = updated_weights(captures)
    for name, captured in captures.items():
        if captured.read_weights & updated:  # Python has got a value that another entry changes.
            calls[name].changing_weights |= updated
            captures[name] = _capture(name, calls[name], len(calls))
    _refuse_shared_memory(shared_weights(captures), updated)
    writers = [name for name, captured in captures.items() if captured.changes_python]
    for name in calls:
        others = [writer for writer in writers if writer != name]
        for later in [[other] for other in others] + [others] * (len(others) > 1):
            _trace_in_turn([name, *later], calls)
    return captures


def _capture(name: str, call: Call, count: int) -> Captured:
    announce(f"tracing {name}")
    with blaming_entry(name):
        try:
            return trace_forward(call)
        except ModelError as error:
            error.args = (
                (f"{error}\n{_UNSET_STATE}",) if count > 1 and "NoneType" in str(error) else error.args
            )
            raise


@contextlib.contextmanager
def blaming_entry(name: str, wording: str = "in the entry {}") -> Iterator[None]:
    try:
        yield
    except ExportError as error:
        error.args = (f"{wording.format(name)}: {error}",)
        raise


def _trace_in_turn(names: list[str], calls: Mapping[str, Call]) -> None:
    """Capture shows that a later call equals the first, here with the other entries called in between."""
    methods = [calls[name].model for name in names]

    def in_turn(*inputs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method, (args, kwargs) in zip(methods, inputs, strict=True)]

    first = calls[names[0]]
    call = dataclasses.replace(
        first,
        model=Method(in_turn, first.model.module, first.model.held),
        args=tuple((calls[name].args, calls[name].kwargs) for name in names),
        kwargs={},
        dynamic_shapes=None,
    )
    with blaming_entry(" and ".join(names), "where {} are called in turn"):
        trace_forward(call)


def updated_weights(captures: Mapping[str, Captured]) -> set[str]:
    return {
        slot.name
        for captured in captures.values()
        for slot in captured.inputs
        if slot.role not in CALLER_ROLES and slot.name in captured.updated
    }


def shared_weights(captures: Mapping[str, Captured]) -> list[Slot]:
    """Each weight of any entry, once. What one entry reads and another updates is a buffer."""
    updated, slots = updated_weights(captures), dict[str, Slot]()
    for captured in captures.values():
        for slot in captured.inputs:
            if slot.role in CALLER_ROLES:
                continue
            role = Role.BUFFER if slot.role is Role.CONSTANT and slot.name in updated else slot.role
            known = slots.setdefault(slot.name, dataclasses.replace(slot, role=role))
            if known.value is not slot.value and role is not Role.STATE:
                _refuse(f"the entries use two different tensors that are both named {slot.name}")
    return list(slots.values())


def _refuse_shared_memory(slots: list[Slot], updated: set[str]) -> None:
    regions = {slot.name: region_of(slot.value) for slot in slots if slot.value is not None}
    if pair := find_overlap(regions, updated):
        _refuse(f"an entry updates {pair[0]}, which shares its memory with {pair[1]}")


def _refuse(reason: str) -> None:
    raise UnsupportedError(reason, [Refusal("capture", reason, "an unknown line")])
