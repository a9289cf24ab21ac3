"""Finds state that a model keeps in Python, where an exported program cannot follow it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import fx

from exporter.artifact.manifest import Role

from .module_state import Place
from .session import Session

Changes = list[tuple[Place, Any]]


def python_changes(session: Session) -> Changes:
    """The attributes that the call set to a new number, or to a new tensor that depends on the arguments."""
    changes: Changes = []
    for place in session.state.places():
        now = place.get()
        if now is place.original or isinstance(place.original, torch.Tensor):
            continue
        if isinstance(now, (int, float)) and isinstance(place.original, (int, float)):
            changes += [(place, now)] * (now != place.original)
        elif any(_depends_on_arguments(session, session.node_of(tensor)) for tensor in _tensors_in(now)):
            changes.append((place, now))
    return changes


def _tensors_in(item: Any) -> list[torch.Tensor]:
    if isinstance(item, (list, tuple, dict)):
        return [
            tensor
            for part in (item.values() if isinstance(item, dict) else item)
            for tensor in _tensors_in(part)
        ]
    return [item] if isinstance(item, torch.Tensor) else []


def _depends_on_arguments(session: Session, node: fx.Node) -> bool:
    arguments = {slot.node for slot in session.inputs.values() if slot.role is Role.INPUT}
    seen, pending = {node}, [node]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - seen
        seen |= fresh
        pending += fresh
    return not seen.isdisjoint(arguments)


def apply_changes(session: Session, changes: Changes) -> None:
    """Put the model in the state that a first call would leave it in."""

    def carried(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        return session.add_input("carried", Role.CONSTANT, item, [int(_hint(size)) for size in item.shape])

    for place, value in changes:
        value = fx.node.map_aggregate(value, carried)
        if isinstance(place.container, list) and place.key >= len(place.container):
            place.container.append(value)
        else:
            place.container[place.key] = value


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


def listing(graph: fx.Graph) -> list[str]:
    """The live nodes as text, for comparing two traces."""
    live = set(graph.find_nodes(op="output"))
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    ordered = [node for node in graph.nodes if node in live]
    numbers = {node: index for index, node in enumerate(ordered)}
    return [
        repr((node.target, fx.map_arg((node.args, node.kwargs), numbers.get), node.meta.get("constant")))
        for node in ordered
    ]


@contextlib.contextmanager
def host_randomness_kept(notices: list[str]) -> Iterator[None]:
    """Restores the generators of Python and NumPy, whose draws become constants of the graph."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        before, after = numpy["state"], np.random.get_state(legacy=False)["state"]
        if python != random.getstate() or any(np.any(before[key] != after[key]) for key in before):
            notices.append(
                "the model draws from Python's or NumPy's generator; those draws are fixed at export"
            )
            random.setstate(python)
            np.random.set_state(numpy)
