"""Runs a part of a module on the runtime under test, and judges it by a reference runtime."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exporter.artifact.contents import Artifact
from exporter.checking.compare import PASS, WRONG, Expectation, compare, distances, is_exact, magnitudes
from exporter.checking.tolerance import PRECISIONS, Evidence, typical_and_scale
from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeTimeout, RuntimeUnavailable, WrongShape
from exporter.modules import Module, Node
from exporter.runtimes.base import Runtime

_MOVED_RUNS = 8
_LONGEST_ERROR = 200
_VARYING = (
    (re.compile(r"(?<![\w.])(/[^\s:'\"]+)+/"), ""),  # The folders in a path.
    (
        re.compile(r"0x[0-9a-f]+|-?(?<![a-z\d]{3})(?<!\b[if])(?<!\b[if]\d)\d+(\.\d+)?"),
        "N",
    ),  # But not in "int8".
    (re.compile(r"\b(None|unk__N)\b|\?"), "N"),  # A dynamic size.
    (re.compile(r"N(\s*[,x]\s*N)+,?"), "N"),
    (re.compile(r"\s+"), " "),
)


def error_text(error: Exception) -> str:
    """An error's gist, without the sizes, addresses and folders that vary from case to case."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    is_silent = isinstance(error, (RuntimeCrash, RuntimeTimeout))  # What it printed before is incidental.
    # A first line that ends in a colon only introduces what a command or an engine printed.
    text = (
        f"{lines[0]} {lines[-1]}"
        if lines[0].rstrip().endswith(":") and lines[1:] and not is_silent
        else lines[0]
    )
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text[:_LONGEST_ERROR].strip()


@dataclass(frozen=True)
class Engines:
    """`reference` is a runtime that gets the whole module right."""

    tested: Runtime
    options: Mapping[str, str]
    reference: Runtime
    on_run: Callable[[], None] = lambda: None


@dataclass
class Trial:
    """A module with one call's data, and what the runtime under test made of it."""

    artifact: Artifact
    arguments: Sequence[np.ndarray]
    expected: Sequence[Expectation]
    nodes: Sequence[Node] = ()  # Empty for a module that was not cut.
    holders: Sequence[Node] = ()  # The loops and branches that the nodes were taken out of.
    error: RuntimeFailure | None = None
    refusal: RuntimeUnavailable | None = None
    actual: Sequence[np.ndarray] = ()
    # For each wrong value by name, its largest error as a share of its size.
    wrong: dict[str, float] = field(default_factory=dict)
    detail: str = ""

    @property
    def raised(self) -> bool:
        return self.error is not None and not isinstance(self.error, WrongShape)

    @property
    def severity(self) -> float:
        return max(self.wrong.values(), default=0.0)

    @property
    def operators(self) -> tuple[str, ...]:
        """A linalg.generic is known by its body."""
        return tuple(
            f"{each.name}({', '.join(each.attributes['body'])})"
            if each.name == "linalg.generic"
            else each.name
            for each in (node.operation for node in self.nodes)
        )

    @property
    def facts(self) -> tuple[dict[str, Any], ...]:
        kept = {node.operation.name for node in self.nodes}
        rows = (node.operation.facts for node in self.nodes)
        return tuple(row | {"after": [name for name in row["after"] if name in kept]} for row in rows)


class Bench:
    """One call of a module, with every value as the reference computes it. Raises if the reference fails."""

    def __init__(self, module: Module, arguments: Sequence[np.ndarray], engines: Engines) -> None:
        self.module, self._engines = module, engines
        self.values = dict(zip(module.inputs, arguments, strict=True))
        names = module.values_of(module.operators)
        artifact, given = module.cut(module.operators, names, self.values)
        engines.on_run()
        results = engines.reference.load(artifact, {"threads": "1"})([self.values[name] for name in given])
        self.values |= {name: np.asarray(result) for name, result in zip(names, results, strict=True)}

    def run(self, nodes: Sequence[Node]) -> Trial:
        """A runtime that declines the part shows no fault in it."""
        engines, names = self._engines, self.module.results_of(nodes)
        artifact, given = self.module.cut(nodes, names, self.values)
        expected = [self._evidence(name, None).expectation() for name in names]
        trial = Trial(artifact, [self.values[name] for name in given], expected, nodes)
        engines.on_run()
        try:
            executable = engines.tested.load(artifact, engines.options)
            trial.actual = executable(trial.arguments)
        except RuntimeUnavailable as refusal:
            trial.refusal = refusal
            return trial
        except RuntimeFailure as error:
            trial.error, trial.detail = error, str(error)
            trial.wrong = {} if trial.raised else dict.fromkeys(names, math.inf)
            return trial
        self._judge(trial, names, executable.precision or artifact.manifest.precision)
        return trial

    def _evidence(self, name: str, precision: str | None) -> Evidence:
        return Evidence(self.values[name], self.values[name].dtype.name, precision)

    def _judge(self, trial: Trial, names: Sequence[str], precision: str | None) -> None:
        evidence = [self._evidence(name, precision) for name in names]
        pairs = list(zip(trial.actual, evidence, strict=True))
        if all(compare(actual, each.expectation()).verdict == PASS for actual, each in pairs):
            return
        # A part may be ill conditioned where the whole is not, as when it sums terms that cancel.
        with contextlib.suppress(RuntimeFailure, RuntimeUnavailable):
            reference = self._engines.reference.load(trial.artifact, {"threads": "1"})
            for run in range(_MOVED_RUNS):
                results = reference([_moved(argument, run, precision) for argument in trial.arguments])
                for each, result in zip(evidence, results, strict=True):
                    each.add_perturbed(np.asarray(result))
        trial.expected = [each.expectation() for each in evidence]
        for name, actual, expected in zip(names, trial.actual, trial.expected, strict=True):
            if (found := compare(actual, expected)).verdict == WRONG:
                trial.wrong[name] = _severity(actual, expected.values)
                trial.detail = trial.detail or found.detail


def _severity(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or is_exact(expected.dtype):
        return math.inf
    sizes = magnitudes(expected) + typical_and_scale(expected)[0]
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(distances(actual, expected) / sizes, nan=0, posinf=math.inf).max())


def _moved(array: np.ndarray, run: int, precision: str | None) -> np.ndarray:
    """Each element moved by a rounding or two. Equal ones stay equal, and those with few digits stay put."""
    if is_exact(array.dtype):
        return array
    step = PRECISIONS[precision if precision and array.dtype == np.float32 else array.dtype.name].step
    bits = np.atleast_1d(array).view(f"u{array.itemsize}").astype(np.uint64)
    mixed = (bits + np.uint64(run // 2)) * np.uint64(0x9E3779B97F4A7C15)
    noise = ((mixed >> np.uint64(40)) / 2**23 - 1) * (-1) ** run * (bits % (1 << 2 * array.itemsize) != 0)
    with np.errstate(all="ignore"):
        moved = (array.astype(np.float64) * (1 + 2 * step * noise.reshape(array.shape))).astype(array.dtype)
        return np.where(np.isfinite(moved), moved, array)
