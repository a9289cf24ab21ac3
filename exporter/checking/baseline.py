"""Compares a program with the eager model, gathering only as much evidence as a verdict needs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from exporter._support.progress import announce
from exporter.artifact.call_checks import check_symbols
from exporter.artifact.manifest import Role
from exporter.errors import ExportError, ModelError
from exporter.execution.program import EntriesProgram, Program
from exporter.frontend.signatures import Model
from exporter.frontend.structure import split_call
from exporter.frontend.tensors import dtype_name
from exporter.runtimes import RuntimeSpec

from .all_nan import blank_outputs
from .arithmetic import in_float64
from .calls import Calls, EagerRun, Key, Observed, as_array, initial_seed
from .compare import (
    INCONCLUSIVE,
    PASS,
    WRONG,
    Comparison,
    Expectation,
    compare,
    computable,
    is_exact,
    mismatch,
)
from .open_choices import ExportedChoices
from .plain_kernels import better_of, plain_kernels
from .report import Report, Row
from .slice_check import SliceCheck
from .steps import judge_in_steps
from .tolerance import Evidence, coarser, typical_and_scale

PERTURBED_RUNS = 16
_OPEN = "PyTorch leaves this open"
_UNSTABLE = (
    "inconclusive: eager's own result moves as much when it rounds differently or runs in float64;"
    " try other inputs"
)


def calls_of(
    program: Program,
    model: Model,
    args: object,
    kwargs: Mapping[str, object] | None,
    other_inputs: Iterable[object],
    seed: int,
) -> Calls:
    calls = given_calls(program, args, kwargs, other_inputs)
    return Calls(model, program.manifest, calls, seed, initial_seed(program))


def given_calls(
    program: Program, args: object, kwargs: Mapping[str, object] | None, other_inputs: Iterable[object]
) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    positional, named = split_call(args)
    first = (positional, {**named, **(kwargs or {})})
    calls = [first]
    for inputs in other_inputs:
        positional, named = split_call(inputs)
        # A tuple has no way to repeat the keyword arguments, so those that it leaves out stay the same.
        given = {*program.manifest.arguments["positional"][: len(positional)], *named}
        calls.append(
            (positional, {key: value for key, value in first[1].items() if key not in given} | named)
        )
    return calls


@contextlib.contextmanager
def blaming_the_model(place: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise ModelError(f"the model fails in eager PyTorch on {place()}: {_one_line(error)}") from error


class Running:
    """Stands in for a program that is compiled already, so that a check judges its next real call."""

    def __init__(self, compiled: Any) -> None:
        self.manifest, self.precision = compiled.manifest, compiled.precision
        self.notes: tuple[str, ...] = ()  # The compiler's notes are not repeated for each call.
        self.results: dict[str, torch.Tensor] = {}  # The results of the latest call.
        self._compiled = compiled

    def compile(self, *_: object) -> Running:
        return self

    def __getitem__(self, entry: str) -> Any:
        return self._compiled[entry]

    def reset(self) -> None:
        self._compiled.reset()

    def sequences(self, rows: int) -> Any:
        return self._compiled.sequences(rows)

    def run_named(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        self.results = self._compiled.run_named(tensors)
        return self.results


class Baseline:
    """Eager's results for a series of calls. One baseline can judge the programs of several targets."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.evidence: dict[Key, Evidence] = {}
        self._dtypes: dict[Key, str] = {}
        self._differences: list[str] = []
        self._reference_note: str | None = None
        self._perturbed_note = ""
        self._coarser: dict[str | None, Baseline] = {}
        self._passed_on_plain: list[Key] = []  # In the latest check.
        announce("running eager PyTorch")
        done = self._differences
        with blaming_the_model(lambda: f"other_inputs[{len(done) - 1}]" if done else "its inputs"):
            calls.run_eager(self._keep)

    @classmethod
    def of(
        cls,
        program: Program,
        model: Model,
        args: object = (),
        kwargs: Mapping[str, object] | None = None,
        other_inputs: Iterable[object] = (),
        seed: int = 0,
    ) -> Baseline:
        return cls(calls_of(program, model, args, kwargs, other_inputs, seed))

    def _keep(self, observed: Observed) -> None:
        self._differences.append(observed.difference)
        is_last = len(self._differences) == len(self.calls.inputs)
        for key, tensor in observed.tensors.items():
            self._dtypes[key] = dtype_name(tensor.dtype)
            array = as_array(tensor if is_last or key.role is Role.GRADIENT else tensor.clone())
            self.evidence[key] = Evidence(array, self.calls.precision_of(tensor), self._computed_in_for(key))

    def _computed_in_for(self, key: Key) -> str | None:
        """State stays float32, so that a limit of a half rounding cannot hide a whole update.

        But a narrow runtime may round a buffer, such as a running mean, like any other result.
        """
        calls = self.calls
        if key.role is not Role.UPDATE:
            return calls.computed_in
        trained = (spec.name for spec in calls.manifest.inputs if spec.role in (Role.PARAMETER, Role.STATE))
        return (
            None
            if calls.computed_in == calls.manifest.precision or key.name in trained
            else calls.computed_in
        )

    def check(
        self,
        program: Program | EntriesProgram,
        runtime: RuntimeSpec = None,
        options: Mapping[str, str] | None = None,
        *,
        lazy: bool = False,
        nan_is_evidence: bool = False,
    ) -> Report:
        """With `lazy`, the float64 run is left out when the results are within rounding of eager's.

        `nan_is_evidence` is for calls that probe an operator's domain, where all-NaN is a result to match.
        """
        rows = [
            Row("output", Role.OUTPUT, (), "", np.inf, 0.0, "wrong", call, difference)
            for call, difference in enumerate(self._differences)
            if difference
        ]
        for row in rows:  # A call that the program refuses gives no wrong result.
            shapes = {name: tuple(tensor.shape) for name, tensor in self.calls.inputs[row.call].items()}
            signature = self.calls.manifest_of(row.call).signature
            check_symbols(signature, signature.sizes_from(shapes))
        if rows:
            return Report(tuple(rows))
        if not lazy:
            self._add_reference()
        announce("compiling")
        compiled = program.compile(runtime, options)
        remarks = compiled.notes
        if coarser(self.calls.computed_in, compiled.precision) != self.calls.computed_in:
            running: Any = Running(compiled)
            report = self.computed_in(compiled.precision).check(
                running, lazy=lazy, nan_is_evidence=nan_is_evidence
            )
            remark = f"the runtime computes in {compiled.precision}, so results were judged at that precision"
            return dataclasses.replace(report, notes=(*report.notes, remark, *remarks))
        announce("running the program")
        found: dict[Key, Comparison] = {}
        pending: dict[Key, np.ndarray] = {}
        slices = SliceCheck(self.calls, self.evidence, self._add_reference)
        for call, results in enumerate(self.calls.run_program(compiled, program.manifest)):
            for key in dict.fromkeys([*results, *(key for key in self.evidence if key.call == call)]):
                if problem := self._malformed(key, results.get(key)):
                    found[key] = mismatch(problem)
                    continue
                actual = as_array(results.pop(key))
                found[key] = self._judge(actual, self.evidence[key])
                if found[key].verdict != PASS or slices.doubts(key, actual):
                    pending[key] = actual.copy()
        del compiled
        notes = self._allow_for_ties(pending, found) + self._settle(pending, found)
        self._passed_on_plain = self._judge_on_plain_kernels(pending, found) if pending else []
        if count := len(self._passed_on_plain):
            notes.append(
                f"{count} tensor{'s' * (count != 1)} matched eager only with oneDNN and NNPACK switched off"
            )
        if pending := {key: actual for key, actual in pending.items() if found[key].verdict != PASS}:
            notes.append(self._judge_open_choices(pending, found))
        if any(found[key].verdict == INCONCLUSIVE and _OPEN not in found[key].detail for key in pending):
            notes.append(_UNSTABLE)
        if not nan_is_evidence:
            blank, note = blank_outputs(self.calls, self.evidence)
            unproven = Comparison(INCONCLUSIVE, detail="NaN in eager too")
            found |= {key: unproven for key in blank if found[key].verdict == PASS}
            notes.append(note)
        if self.calls.narrowed:
            notes.append("the target narrows float64, so float64 results were judged at float32's precision")
        rows = [self._row(key, comparison) for key, comparison in found.items()]
        return Report(tuple(rows), tuple(filter(None, [self._reference_note, *notes, *remarks])))

    def _allow_for_ties(self, pending: dict[Key, np.ndarray], found: dict[Key, Comparison]) -> list[str]:
        """The tensors that ties in quantising move get their last verdict here, and leave `pending`."""
        if not (pending and self.calls.manifest.rounds_to_levels):
            return []
        judged, notes = judge_in_steps(self.calls, self.evidence, pending)
        found |= judged
        for key in judged:
            del pending[key]
        return notes

    def _settle(self, pending: dict[Key, np.ndarray], found: dict[Key, Comparison]) -> list[str]:
        """Gather evidence on tensors that missed or have a doubted slice. Those that pass leave `pending`."""
        missed = {key: actual for key, actual in pending.items() if found[key].verdict != PASS}
        notes = self._look_closer(missed, found) if missed else []
        SliceCheck(self.calls, self.evidence, self._add_reference).judge(pending, found)
        for key in [key for key in pending if found[key].verdict == PASS]:
            del pending[key]
        return notes

    def _judge_open_choices(self, pending: Mapping[Key, np.ndarray], found: dict[Key, Comparison]) -> str:
        """Judge again the tensors that hang on a choice that PyTorch leaves open, and name the choice."""
        choices = ExportedChoices()
        try:
            other = Baseline(self.calls.on_kernels(lambda: choices))
        except ModelError:
            return ""
        open_choices = " and ".join(choices.differing)
        affected = {
            key: actual
            for key, actual in pending.items()
            if open_choices
            and other._dtypes.get(key) == self._dtypes[key]
            and compare(other.evidence[key].eager, Expectation(self.evidence[key].eager)).verdict != PASS
        }
        second = {key: other._judge(actual, other.evidence[key]) for key, actual in affected.items()}
        other._settle(affected, second)
        for key, comparison in second.items():
            explained = dataclasses.replace(
                found[key], verdict=INCONCLUSIVE, detail=f"{found[key].detail}; {_OPEN}"
            )
            found[key] = comparison if comparison.verdict == WRONG else explained
        if all(comparison.verdict == WRONG for comparison in second.values()):
            return ""
        return (
            f"inconclusive: PyTorch leaves open {open_choices}, and the program chooses otherwise than eager"
        )

    def computed_in(self, precision: str | None) -> Baseline:
        """The baseline for a runtime that computes float32 in this type."""
        if coarser(self.calls.computed_in, precision) == self.calls.computed_in:
            return self
        if precision not in self._coarser:
            calls = copy.copy(self.calls)
            calls.computed_in = precision
            self._coarser[precision] = Baseline(calls)
        return self._coarser[precision]

    @functools.cached_property
    def _plain(self) -> Baseline | None:
        """The same calls on PyTorch's plain kernels, or None if the model does not run alike on them."""
        try:
            plain = Baseline(self.calls.on_kernels(plain_kernels))
        except ModelError:
            return None
        return None if any(plain._differences) else plain

    def _judge_on_plain_kernels(
        self, pending: Mapping[Key, np.ndarray], found: dict[Key, Comparison]
    ) -> list[Key]:
        """Judge the tensors that missed against the plain kernels, and return those that pass there."""
        if (plain := self._plain) is None:
            return []
        second: dict[Key, Comparison] = {}
        disputed: dict[Key, np.ndarray] = {}
        for key, actual in pending.items():
            if plain._dtypes.get(key) != self._dtypes[key]:
                continue
            evidence = plain.evidence[key]
            second[key] = plain._judge(actual, evidence)
            # Where the two kernels agree, measuring eager's error again would only be a second try.
            if second[key].verdict != PASS and not self._agrees_with(key, evidence.eager):
                disputed[key] = actual
        if disputed:
            plain._look_closer(disputed, second)
        passed = {key: pending[key] for key in second if second[key].verdict == PASS}
        SliceCheck(plain.calls, plain.evidence, plain._add_reference).judge(passed, second)
        found |= {key: better_of(found[key], comparison) for key, comparison in second.items()}
        return [key for key in second if found[key].verdict == PASS]

    def _agrees_with(self, key: Key, values: np.ndarray) -> bool:
        """Whether `values` equal eager's, or are within the limits that need no perturbed run."""
        evidence = self.evidence[key]
        expectations = Expectation(evidence.eager), evidence.expectation()
        return any(compare(values, expectation).verdict == PASS for expectation in expectations)

    def expectations(self) -> dict[Key, Expectation]:
        """For each tensor, what any right program gives, as plain data. This gathers all the evidence.

        A tensor that passed the latest check only on the plain kernels is expected as those give it.
        """
        self._add_reference()
        evidence = {key: copy.copy(each) for key, each in self.evidence.items()}
        for run in range(PERTURBED_RUNS):
            self._add_perturbed(run, evidence)
        expectations = {key: each.expectation(self._scale) for key, each in evidence.items()}
        if self._passed_on_plain and self._plain:
            on_plain = self._plain.expectations()
            expectations |= {key: on_plain[key] for key in self._passed_on_plain}
        return expectations

    def _malformed(self, key: Key, actual: torch.Tensor | None) -> str:
        if actual is None:
            return "the program does not compute this tensor"
        if key not in self.evidence:
            return "the model does not compute this tensor"
        if dtype_name(actual.dtype) != self._dtypes[key]:
            return f"the dtype is {dtype_name(actual.dtype)}, but should be {self._dtypes[key]}"
        return ""

    def _judge(self, actual: np.ndarray, evidence: Evidence) -> Comparison:
        scale = 0.0 if evidence.spread is None else self._scale
        found = compare(actual, evidence.expectation(scale))
        if evidence.shape_varies and actual.shape != evidence.eager.shape:
            return dataclasses.replace(found, verdict=INCONCLUSIVE)
        return found

    def _look_closer(self, pending: dict[Key, np.ndarray], found: dict[Key, Comparison]) -> list[str]:
        """Measure eager's own error better, until the tensors that missed pass or the runs are used up."""

        def judge_again(evidence: Mapping[Key, Evidence]) -> None:
            for key in list(pending):
                found[key] = self._judge(pending[key], evidence[key])
                if found[key].verdict == PASS:
                    del pending[key]

        if self._reference_note is None:
            self._add_reference()
            judge_again(self.evidence)
        evidence = {key: copy.copy(self.evidence[key]) for key in pending}
        runs = 0
        while pending and runs < PERTURBED_RUNS:
            announce(f"measuring eager's own error in {len(pending)} tensors")
            for run in (runs, runs + 1):
                self._add_perturbed(run, {key: evidence[key] for key in pending})
            runs += 2
            judge_again(evidence)
        if pending:
            self._add_rounded({key: evidence[key] for key in pending})
            judge_again(evidence)
        return [*_notes(evidence, found, runs), self._perturbed_note * bool(pending)]

    def _add_reference(self) -> None:
        if self._reference_note is not None:
            return
        self._reference_note = ""
        inexact = {key: each for key, each in self.evidence.items() if not is_exact(each.eager.dtype)}
        # In float64 a quantised model rounds to other levels, which says nothing of its accuracy.
        if not inexact or self.calls.manifest.rounds_to_levels:
            for each in inexact.values():
                each.add_reference(None)
            return
        references: dict[Key, np.ndarray] = {}

        def keep(observed: Observed) -> None:
            for key in observed.tensors.keys() & inexact.keys():
                # Rounding the reference once costs less than the floor of any limit, and halves its memory.
                with np.errstate(all="ignore"):
                    dtype = computable(inexact[key].eager.flat[:0]).dtype
                    references[key] = as_array(observed.tensors.pop(key)).astype(dtype)

        announce("running eager PyTorch in float64")
        try:
            self.calls.run_eager(keep, in_float64, wide=True)
        except Exception as error:
            references.clear()
            self._reference_note = (
                f"the model cannot run in float64 ({_one_line(error)}), so per-dtype tolerances were used"
            )
        for key, each in inexact.items():
            each.add_reference(references.get(key))

    def _add_perturbed(self, run: int, evidence: Mapping[Key, Evidence]) -> None:
        add = functools.partial(Evidence.add_perturbed, shifted=self.calls.is_shifted(run))
        self._add_run(lambda keep: self.calls.run_perturbed(keep, run), add, evidence)

    def _add_rounded(self, evidence: Mapping[Key, Evidence]) -> None:
        if mode := self.calls.rounded_arithmetic():
            self._add_run(lambda keep: self.calls.run_rough(keep, mode), Evidence.add_rounded, evidence)

    def _add_run(
        self, run: EagerRun, add: Callable[[Evidence, np.ndarray], None], evidence: Mapping[Key, Evidence]
    ) -> None:
        def keep(observed: Observed) -> None:
            for key in observed.tensors.keys() & evidence.keys():
                add(evidence[key], as_array(observed.tensors[key]))

        try:
            run(keep)
        except Exception as error:  # For example, a perturbed value leaves an operator's domain.
            self._perturbed_note = (
                f"limits are tighter, because an eager run with other roundings failed: {_one_line(error)}"
            )

    @functools.cached_property
    def _scale(self) -> float:
        """The median scale of the floating tensors in the calls."""
        given = [tensor for call in (*self.calls.inputs, *self.calls.cotangents) for tensor in call.values()]
        scales = [
            typical_and_scale(as_array(tensor))[1]
            for tensor in given
            if tensor.is_floating_point() or tensor.is_complex()
        ]
        scales += [each.scale for each in self.evidence.values() if each.precision]
        return statistics.median_high([scale for scale in scales if scale] or [0.0])

    def _row(self, key: Key, found: Comparison) -> Row:
        shape = self.evidence[key].eager.shape if key in self.evidence else ()
        dtype = self._dtypes.get(key, "")
        return Row(
            key.name, key.role, shape, dtype, found.error, found.limit, found.verdict, key.call, found.detail
        )


def _notes(evidence: Mapping[Key, Evidence], found: Mapping[Key, Comparison], runs: int) -> list[str]:
    notes = []
    if passed := sum(found[key].verdict == PASS for key in evidence):
        notes.append(
            f"the limits of {passed} tensor{'s' * (passed != 1)} come from up to {runs} more eager runs"
            " with other roundings"
        )
    return notes


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
