"""The one way in which every suite reaches a verdict: export, run, and check against eager PyTorch."""

from __future__ import annotations

import functools
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from conformance.jobs import Job
from conformance.results import Verdict
from exporter._support.disk import full_disk_behind
from exporter.artifact.contents import Artifact
from exporter.checking.baseline import Baseline
from exporter.checking.calls import Key, narrows_float64
from exporter.checking.compare import Expectation
from exporter.checking.report import Report
from exporter.checking.training import check_training
from exporter.checking.training_calls import Training
from exporter.compiler.options import ExportOptions
from exporter.compiler.quantizing import quantize_for
from exporter.compiler.stages import Stages, collector_paused
from exporter.debugging.reduction import error_text
from exporter.errors import Declined, ExportError, ModelError, RuntimeFailure, UnsupportedError, UsageError
from exporter.execution.program import Program
from exporter.frontend import structure
from exporter.frontend.capture import Captured, capture_forward, capture_gradients
from exporter.frontend.capture.training import StepSettings, capture_train_step
from exporter.frontend.quantization import NothingToQuantize
from exporter.frontend.sandbox import sandbox
from exporter.frontend.signatures import DynamicShapes, LossFunction, Model
from exporter.passes.checks.departures import RUN_TIME_CHECKS
from exporter.runtimes.recording import Recorder

from .features import Features, features_of
from .invalid_calls import BadRefusal, InvalidCall, WithInvalidCalls
from .synonyms import with_synonyms
from .work import Context

_CAPTURES = {"forward": capture_forward, "gradients": capture_gradients}
MODES = tuple(_CAPTURES)
Expected = dict[Key, Expectation]


class FrozenPart(NamedTuple):
    """One entry function, its calls' arguments and results, and what to expect of them at a precision."""

    name: str
    artifact: Artifact
    calls: list[tuple[list[np.ndarray], list[np.ndarray]]]
    expected: Callable[[str | None], Expected]


@dataclass(eq=False)
class Case:
    """A model with its inputs. The model is traced and run in eager once, for all the checks."""

    model: Model
    args: Sequence[object]
    kwargs: Mapping[str, object] = field(default_factory=dict)
    mode: str = "forward"
    dynamic_shapes: DynamicShapes = None
    other_inputs: Sequence[Any] = ()
    seed: int = 0
    invalid_calls: Sequence[InvalidCall] = ()  # They are made between the calls that are compared.
    # Samples and generated data leave an operator's domain on purpose. A whole model must give numbers.
    nan_is_evidence: bool = True
    without: tuple[str, ...] = ()  # Departures to leave out, besides those that the options name.
    synonyms: bool = False  # Whether ONNX is rewritten with operators that the exporter never writes.
    mesh: Mapping[str, int] | None = None  # The case is split over it at random.
    calibration: Sequence[Any] | None = None  # The calls for a job that quantises to int8.
    baseline: Baseline | None = field(default=None, init=False)  # Made with the first program.
    _stages: Stages | None = field(default=None, init=False)
    _is_quantized: bool = field(default=False, init=False)

    @functools.cached_property
    def captured(self) -> Captured:
        # The program's random draws start from this seed, as they do when `export-mlir` repeats the case.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return self._capture()

    def _capture(self) -> Captured:
        return _CAPTURES[self.mode](self.model, tuple(self.args), dict(self.kwargs), self.dynamic_shapes)

    def options_for(self, target: str | ExportOptions) -> ExportOptions:
        options = Job("", target).export_options if isinstance(target, str) else target
        if self.mesh:
            options = replace(options, mesh=self.mesh, sharding="random")
        if self.without:
            return replace(options, without=tuple(dict.fromkeys([*options.without, *self.without])))
        return options

    def stages_for(self, target: str | ExportOptions) -> Stages:
        options = self.options_for(target)
        self._quantize(options)
        self._stages = self._stages.with_options(options) if self._stages else Stages(self.captured, options)
        return self._stages

    def _quantize(self, options: ExportOptions) -> None:
        """From here on the quantised model is the case's model, for every target."""
        if options.quantize and not self._is_quantized:
            given = self.calibration if options.quantize == "int8" else None
            calls = None if given is None else [structure.split_call(each) for each in given]
            quantized = quantize_for(self.model, options, self._example, calls, self.dynamic_shapes)
            assert quantized
            self.model, self._is_quantized = quantized.model, True

    @property
    def _example(self) -> tuple[Any, Any] | None:
        return tuple(self.args), dict(self.kwargs)

    def program_for(self, target: str | ExportOptions) -> Program:
        with collector_paused():
            return self.program_of(self.stages_for(target))

    def program_of(self, stages: Stages) -> Program:
        program = Program.of(stages)
        has_synonyms = self.synonyms and program.manifest.target == "onnx"
        return Program(with_synonyms(program.artifact)) if has_synonyms else program

    def check(self, program: Program, runtime: Any, options: Mapping[str, str] | None) -> Report:
        if self.baseline is None or self.baseline.calls.narrowed != narrows_float64(program.manifest):
            self.baseline = Baseline.of(
                program, self.model, tuple(self.args), self.kwargs, self.other_inputs, self.seed
            )
        return self.baseline.check(program, runtime, options, lazy=True, nan_is_evidence=self.nan_is_evidence)

    def expectations(
        self, program: Program, runtime: Any, options: Mapping[str, str], precision: str | None
    ) -> Expected:
        """What any right runtime gives in each call of the latest check, if it computes in `precision`."""
        assert self.baseline
        return self.baseline.computed_in(precision).expectations()

    def frozen_parts(self, program: Program, recorder: Recorder) -> Iterator[FrozenPart]:
        """What a corpus keeps of the case, after its check has passed on the recorder."""
        expected = functools.partial(self.expectations, program, recorder, recorder.options)
        yield FrozenPart("", program.artifact, recorder.calls, expected)

    @functools.cached_property
    def eager_failure(self) -> str:
        """Why eager PyTorch gives nothing to compare with. Empty if eager runs."""
        return self._eager_failure(self.args)

    def _eager_failure(self, args: Sequence[object]) -> str:
        try:
            with sandbox(self.model, args, self.kwargs), torch.set_grad_enabled(self.mode != "forward"):
                result = self._run_eager(args)
                if self.mode != "forward":
                    _run_backward(result)
        except Exception as error:
            return f"eager PyTorch fails: {_first_line(error)}"
        return ""

    def _run_eager(self, args: Sequence[object]) -> object:
        return self.model(*args, **self.kwargs)

    def add_invalid_inputs(self, inputs: Sequence[Sequence[object]]) -> None:
        """Those that eager refuses must be refused. The others are compared like any other inputs."""
        for position, args in enumerate(inputs):
            if failure := self._eager_failure(args):
                call = InvalidCall(f"invalid_inputs[{position}]", args, failure)
                self.invalid_calls = [*self.invalid_calls, call]
            else:
                self.other_inputs = [*self.other_inputs, args]


@dataclass(eq=False)
class TrainingCase(Case):
    """A few training steps. Each is checked from the state that the program had, so there is no baseline."""

    mode: str = "train"
    loss_fn: LossFunction | None = None
    optimizer: Any = None
    labels: object = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # Of StepSettings.

    def _capture(self) -> Captured:
        call = (tuple(self.args), self.labels, dict(self.kwargs), self.dynamic_shapes)
        return capture_train_step(
            self.model, self.loss_fn, self.optimizer, *call, StepSettings(**self.settings)
        )

    def _run_eager(self, args: Sequence[object]) -> object:
        """As in `other_inputs`, labels may follow the model's arguments."""
        inputs, labels = args[: len(self.args)], args[len(self.args) :] or [self.labels]
        result = self.model(*inputs, **self.kwargs)
        return self.loss_fn(result, *labels) if self.loss_fn else result

    @property
    def training(self) -> Training:
        return Training(self.model, self.loss_fn, self.optimizer)

    def check(self, program: Program, runtime: Any, options: Mapping[str, str] | None, **more: Any) -> Report:
        first = self.training.batch(tuple(self.args), self.kwargs, self.labels)
        more["nan_is_evidence"] = self.nan_is_evidence
        return check_training(
            program, self.training, first, self.other_inputs, None, runtime, options, lazy=True, **more
        )

    def expectations(
        self, program: Program, runtime: Any, options: Mapping[str, str], precision: str | None
    ) -> Expected:
        """Checks again, since a step's evidence is too large to keep just in case."""
        steps: list[Expected] = []

        def keep(baseline: Baseline) -> None:
            steps.append(baseline.computed_in(precision).expectations())

        self.check(program, runtime, options, on_step=keep)
        return {
            key._replace(call=call): expectation
            for call, step in enumerate(steps)
            for key, expectation in step.items()
        }


def _run_backward(result: object) -> None:
    flowing = [tensor for tensor in structure.flatten(result, "output")[0].values() if tensor.requires_grad]
    if not flowing:
        raise ValueError("no output has a gradient")
    torch.autograd.backward(flowing, [torch.ones_like(tensor) for tensor in flowing], retain_graph=True)


@dataclass(frozen=True)
class Outcome:
    """`stages`, `program` and `report` are None if the case did not get that far."""

    verdict: Verdict
    detail: str = ""
    cause: str = ""  # The same for cases that one operator or error stops. Empty for a comparison.
    stages: Stages | None = None
    program: Program | None = None
    report: Report | None = None
    error: Exception | None = None

    @property
    def ran(self) -> Features:
        """Only a pass counts as coverage."""
        return features_of(self.program.artifact) if self.program and self.verdict is Verdict.PASS else {}


def judge(case: Case, context: Context) -> Outcome:
    """Judge the case on the job's target and runtime."""
    # A corpus holds what a runtime must give, and so only the valid calls.
    job = context.job
    outcome = judge_on(case, job.export_options, context.runtime, context.runtime_options, job.freeze)
    context.judged(case, outcome)
    return outcome


def judge_on(
    case: Case,
    target: str | ExportOptions,
    runtime: Any = None,
    options: Mapping[str, str] | None = None,
    valid_only: bool = False,
) -> Outcome:
    """`runtime` is whatever `Program.compile` takes. Every error but a full disk becomes a verdict."""
    stages = program = None
    with warnings.catch_warnings(action="ignore"):
        try:
            with collector_paused():  # The check leaves large tensors in cycles, so it needs the collector.
                stages = case.stages_for(target)
                program = case.program_of(stages)
            is_checked = case.invalid_calls and RUN_TIME_CHECKS.name not in program.manifest.may_differ
            calls = case.invalid_calls if is_checked and not valid_only else ()
            report = case.check(WithInvalidCalls(program, calls) if calls else program, runtime, options)
        except BadRefusal as error:
            return Outcome(Verdict.WRONG, str(error), "", stages, program, error=error)
        except NothingToQuantize as error:
            return Outcome(Verdict.SKIPPED, str(error), "nothing to quantise", error=error)
        except Exception as error:
            if full_disk := full_disk_behind(error):
                raise full_disk from None
            if case.baseline is None and case.eager_failure:
                return Outcome(Verdict.SKIPPED, case.eager_failure, "eager PyTorch fails", error=error)
            return Outcome(Verdict.of_error(error), *_explain(error), stages, program, error=error)
    detail = "; ".join(f"{row.label}: {row.detail}" for row in report.failures[:3])
    return Outcome(Verdict(report.verdict), detail, "", stages, program, report)


def judge_refusal(case: Case, context: Context) -> Outcome:
    """Judge a case whose example is invalid. It passes if the export or the call says so."""
    stages = program = None
    with warnings.catch_warnings(action="ignore"), collector_paused():
        if not case.eager_failure:
            return Outcome(Verdict.SKIPPED, "eager PyTorch does not raise on the CPU")
        try:
            try:
                program = Program.of(stages := case.stages_for(context.job.export_options))
            except (ModelError, UsageError):
                return Outcome(Verdict.PASS)
            compiled = program.compile(context.runtime, context.runtime_options)
            InvalidCall("the call", case.args, case.eager_failure).require_refusal(compiled)
        except BadRefusal as error:
            return Outcome(Verdict.WRONG, str(error), "", stages, program, error=error)
        except Exception as error:
            return Outcome(Verdict.of_error(error), *_explain(error), stages, program, error=error)
    return Outcome(Verdict.PASS)


def _explain(error: Exception) -> tuple[str, str]:
    """The error in full, and without what varies from case to case."""
    if isinstance(error, UnsupportedError) and error.refusals:
        reasons = sorted({f"{refusal.operator}: {refusal.reason}" for refusal in error.refusals})
        return "; ".join(reasons), ", ".join(sorted({refusal.operator for refusal in error.refusals}))
    cause = re.sub(r"\b\d+\b", "N", _first_line(error))[:160]
    if isinstance(error, ExportError):
        return str(error), error_text(error) if isinstance(error, (RuntimeFailure, Declined)) else cause
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "site-packages/torch" not in frame.filename][-1]
    place = f"{'/'.join(Path(ours.filename).parts[-2:])}:{ours.lineno}"
    return f"{type(error).__name__} at {place}: {error}", f"{place}: {cause}"


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, ExportError) else f"{type(error).__name__}: {line}"
