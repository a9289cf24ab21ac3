"""Turns the cases that a suite judges into frozen ones. Runs in a worker."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance.harness import oracle
from conformance.harness.features import features_of
from conformance.harness.work import Context, get_suite
from conformance.jobs import Item
from conformance.results import Reproducer, Result, Verdict
from conformance.suites.case_files import artifact_files, named_npz
from exporter.artifact.manifest import Role, TensorSpec
from exporter.checking.calls import Key
from exporter.checking.compare import PASS, Expectation, computable
from exporter.debugging.reduction import positional_npz
from exporter.runtimes import RUNTIME_PRECISIONS
from exporter.runtimes.base import Runtime
from exporter.runtimes.recording import Recorder

from .replayer import Output, expected_file, judge


class _FreezingContext(Context):
    def __init__(self, outer: Context, item: Item) -> None:
        self._recorder = Recorder(outer.runtime)
        super().__init__(outer.job, self._recorder)
        self._outer, self._item = outer, item
        self._fields: dict[str, Any] = {}
        self.frozen: list[Result] = []

    def other_runtime(self, name: str) -> Runtime:
        return self._outer.other_runtime(name)

    def restart_clock(self) -> None:
        self._outer.restart_clock()

    def begin(self, case: str, **fields: Any) -> None:
        self._fields = {name: value for name, value in fields.items() if name != "reproducer"}
        self._outer.begin(case, **fields)

    def judged(self, case: oracle.Case, outcome: oracle.Outcome) -> None:
        # A pass on a real runtime shows that the module is right, and that the tolerances can be met.
        parts = case.frozen_parts(outcome.program, self._recorder) if outcome.program else ()
        for part in parts if outcome.verdict is Verdict.PASS else ():
            if files := _files(part, self._recorder.recordings[-1].precision):
                suffix = f" {part.name}" if part.name else f" #{len(self.frozen) + 1}" * bool(self.frozen)
                fields = self._fields | {
                    "reproducer": Reproducer(files=files),
                    "ran": features_of(part.artifact),
                }
                self.frozen.append(self.result(self._item.name + suffix, Verdict.PASS, **fields))
        self._recorder.recordings.clear()


def run(item: Item, context: Context) -> Iterator[Result]:
    """A pass for each frozen case, with its files, and the suite's own results where they are not passes."""
    inner = _FreezingContext(context, item)
    for result in get_suite(context.job.suite).run(item, inner):
        if result.verdict is not Verdict.PASS:
            yield result
        elif not inner.frozen:
            yield dataclasses.replace(
                result,
                verdict=Verdict.INCONCLUSIVE,
                detail="the case does not pass with the tolerances that a corpus can store",
            )
    yield from inner.frozen


def _files(part: oracle.FrozenPart, recorded_in: str | None) -> dict[str, bytes] | None:
    """The inputs of each call, and what to expect of a float32 runtime and of each narrower one."""
    outputs, files = part.artifact.manifest.outputs, artifact_files(part.artifact)
    files |= {
        f"inputs{call}.npz": positional_npz(arguments) for call, (arguments, _) in enumerate(part.calls)
    }
    described = [Output(spec.name, spec.dtype, spec.logical_shape is not None) for spec in outputs]
    for name, precision in {"": None, **RUNTIME_PRECISIONS}.items():
        expectations = part.expected(precision)
        for call, (_, results) in enumerate(part.calls):
            expected = []
            for spec, result in zip(outputs, results, strict=True):
                key = Key(call, spec.role, spec.of or spec.name)
                if (
                    spec.role == Role.SIZE
                ):  # The check has compared this size with the shapes of eager's results.
                    expected.append(Expectation(np.array(result)))
                elif spec.role == Role.CHECK:
                    expected.append(Expectation(np.zeros_like(result)))
                elif key in expectations:
                    expected.append(_as_stored(spec, expectations[key]))
                else:  # An update of a tensor in a closure, for which eager has no name.
                    return None
            if precision == recorded_in and judge(results, described, expected)[0] != PASS:
                return None
            files[expected_file(call, name)] = named_npz(
                {
                    f"{field}_{position}": computable(array).reshape(array.shape)
                    for position, each in enumerate(expected)
                    for field, array in each.to_arrays().items()
                }
            )
    return files


def _as_stored(spec: TensorSpec, expectation: Expectation) -> Expectation:
    """The expectation in the entry function's result shape. The placeholder of an empty result is zero."""
    if spec.reshaped_from is None:
        return expectation
    if not expectation.values.size:
        return Expectation(np.zeros(spec.static_shape, spec.numpy_dtype))
    parts = {
        name: np.ravel(array) if array.ndim or name == "values" else array
        for name, array in expectation.to_arrays().items()
    }
    return Expectation.from_arrays(parts)
