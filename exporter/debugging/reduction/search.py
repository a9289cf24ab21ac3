"""Finds the fewest operators that fail.

The start of the module goes first, while the wrong result is still the one that is judged. So the operator
that is found is one that the failure needs, and not merely one that the runtime computes differently.
"""

from __future__ import annotations

import contextlib
import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from exporter.artifact.contents import Artifact
from exporter.errors import RuntimeFailure, RuntimeUnavailable
from exporter.modules import Module, Node, can_cut, read_module
from exporter.runtimes import runtimes_for
from exporter.runtimes.base import Runtime
from exporter.runtimes.recording import Recorder

from .trials import Bench, Engines, Trial, error_text

MOST_TRIALS = 60
# Every intermediate value is held at once, and one ONNX file holds 2 GB.
MOST_BYTES = 3 << 29
# A part counts as wrong if it has this share of the whole module's error, or at least this error.
_SHARE_OF_ERROR, _CLEAR_ERROR = 1 / 32, 2**-12
_LEAST_LIKENESS = 0.75


def find_reference(
    format: str, tested: str, passes_on: Callable[[Runtime], bool], named: Callable[[str], Runtime]
) -> tuple[Runtime, list[list[np.ndarray]]] | None:
    """Another built-in runtime on which a check passes, and the entry's arguments in each of its calls."""
    # XLA would compile a kernel for each intermediate value. The interpreter refuses a large module at once.
    for name in sorted(runtimes_for(format), key=lambda name: name != "interpreter"):
        with contextlib.suppress(RuntimeUnavailable):
            if name != tested and passes_on(recorder := Recorder(reference := named(name))):
                return reference, [arguments for arguments, _ in recorder.calls]
    return None


def reduce_failure(
    artifact: Artifact,
    calls: Iterable[Sequence[np.ndarray]],
    engines: Engines,
    most_trials: int = MOST_TRIALS,
) -> Trial | None:
    """`calls` holds the entry's arguments. None if the module cannot be cut, or passes once it is."""
    if not can_cut(artifact.manifest.target):
        return None
    for arguments in calls:
        try:
            module = read_module(artifact, arguments)
            if not module.operators or _bytes_of(module) > MOST_BYTES:
                return None
            bench = Bench(module, arguments, engines)
        except (RuntimeFailure, RuntimeUnavailable):
            return None
        whole = bench.run(module.operators)
        if whole.error or whole.wrong:
            found = _Search(bench, whole, most_trials).run()
            return _within(found, engines, most_trials) or found
    return None


def _within(outer: Trial, engines: Engines, most_trials: int) -> Trial | None:
    """An operator in the body of a failing loop, branch or reduction that clearly fails by itself too."""
    if len(outer.nodes) != 1 or not outer.nodes[0].inner:
        return None
    for body in read_module(outer.artifact, outer.arguments).bodies():
        module = read_module(body, [])
        types = [module.types.get(name) for name in module.inputs[len(outer.arguments) :]]
        if all(each and each.shape is not None and None not in each.shape for each in types):
            arguments = [*outer.arguments, *_stand_ins(types, outer.arguments)]
            inner = reduce_failure(body, [arguments], engines, most_trials)
            if inner and (inner.severity >= _CLEAR_ERROR or _is_same_error(inner, outer)):
                inner.holders = (*outer.nodes, *inner.holders)
                return inner
    return None


def _stand_ins(types: Sequence[Any], operands: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Values for a body's arguments: elements of the operands, other ones for each, or else ones."""
    for position, (dtype, shape) in enumerate(types):
        alike = [each for each in operands if each.dtype.name == dtype and each.size]
        alike = [each for each in alike if each.shape == shape] or [np.roll(each, position) for each in alike]
        yield np.resize(alike[position % len(alike)], shape) if alike else np.ones(shape, dtype)


def _is_same_error(one: Trial, other: Trial) -> bool:
    if one.error is None or other.error is None or type(one.error) is not type(other.error):
        return False
    texts = error_text(one.error), error_text(other.error)
    return difflib.SequenceMatcher(None, *texts, autojunk=False).ratio() >= _LEAST_LIKENESS


def _bytes_of(module: Module) -> int:
    types = module.types.values()
    return sum(
        math.prod(size or 1 for size in shape or ()) * np.dtype(dtype).itemsize for dtype, shape in types
    )


class _Search:
    def __init__(self, bench: Bench, whole: Trial, most_trials: int) -> None:
        self._bench, self._trials_left = bench, most_trials
        self._best = self._whole = whole
        self._least_error = min((whole.severity or math.inf) * _SHARE_OF_ERROR, _CLEAR_ERROR)
        self._needed: Node | None = None  # Without it, the rest of the module passes.
        self._tried: set[tuple[Node, ...]] = set()

    @property
    def _nodes(self) -> list[Node]:
        return list(self._best.nodes)

    def run(self) -> Trial:
        module = self._bench.module
        if wrong := self._whole.wrong:
            worst = max(wrong, key=wrong.__getitem__)
            self._keep(module.ancestors([node for node in self._nodes if worst in node.makes]))
        self._bisect(lambda nodes, count: nodes[-count:])
        self._needed = self._nodes[0]
        if not self._keep(self._nodes[:1]):
            self._keep(_fed_by_first(module, self._nodes))
            self._bisect(lambda nodes, count: nodes[:count])
            self._remove_runs()
        return self._best

    def _bisect(self, part: Callable[[list[Node], int], list[Node]]) -> None:
        nodes, passing, failing = self._nodes, 0, len(self._nodes)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if self._keep(part(nodes, middle)) else (middle, failing)

    def _remove_runs(self) -> None:
        """Takes out runs of nodes, from half of them down to single ones."""
        length = len(self._nodes)
        while length > 1:
            length, start = (length + 1) // 2, 0
            while start < len(nodes := self._nodes):
                start += 0 if self._keep(nodes[:start] + nodes[start + length :]) else length

    def _keep(self, nodes: list[Node]) -> bool:
        if nodes == self._nodes:
            return True
        if not nodes or self._trials_left <= 0 or tuple(nodes) in self._tried:
            return False
        self._tried.add(tuple(nodes))
        self._trials_left -= 1
        trial = self._bench.run(nodes)
        if fails := self._fails(trial):
            self._best = trial
        return fails

    def _fails(self, trial: Trial) -> bool:
        """Another error does not count: an engine may lack what only a cut has, such as a computed shape."""
        if not trial.raised and self._whole.raised:
            # A wrong size or index can make a later operator raise, and is then the fault.
            return self._needed in trial.nodes and trial.severity == math.inf
        if not trial.raised:
            return bool(trial.wrong) and trial.severity >= self._least_error
        return _is_same_error(trial, self._whole)


def _fed_by_first(module: Module, nodes: list[Node]) -> list[Node]:
    reached, fed = set(nodes[0].makes), {nodes[0]}
    for node in module.with_support(nodes):
        if not reached.isdisjoint(node.reads):
            reached.update(node.makes)
            fed.add(node)
    return [node for node in nodes if node in fed]
