"""Cases with several entries: a series of calls on a stateful module, and a model that generates."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from exporter.artifact.generation import GeneratorParts
from exporter.artifact.manifest import Role
from exporter.checking.baseline import Baseline
from exporter.checking.calls import initial_seed
from exporter.checking.check import check
from exporter.checking.compare import WRONG
from exporter.checking.entry_calls import EntryCalls, SeriesCalls
from exporter.checking.report import Report, Row
from exporter.compiler.entries import EntriesStages
from exporter.compiler.options import ExportOptions
from exporter.debugging.reduction import Engines, Trial, reduce_failure
from exporter.errors import ExportError
from exporter.execution.program import EntriesProgram
from exporter.frontend.capture import Captured
from exporter.frontend.capture.entries import Example, capture_entries
from exporter.frontend.capture.refusals import summary
from exporter.frontend.quantization import NothingToQuantize
from exporter.frontend.sandbox import sandbox
from exporter.runtimes import runtimes_for
from exporter.runtimes.recording import Recorder

from . import oracle
from .causes import Cause
from .work import Context

if TYPE_CHECKING:
    from exporter.frontend.generation import Plan

_MAX_LENGTH, _CHUNK, _NEW_TOKENS = 32, 4, 8


@dataclass(eq=False)
class EntriesCase(oracle.Case):
    examples: Mapping[str, Example] = field(default_factory=dict)
    series: EntryCalls = ()

    @functools.cached_property
    def _captures(self) -> dict[str, Captured]:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(self.seed)
            return capture_entries(self.examples)

    @property
    def _example(self) -> None:
        return None

    def _quantize(self, options: ExportOptions) -> None:
        if options.quantize and self.examples and not self._is_quantized:
            raise NothingToQuantize("the suite does not quantise entries")
        super()._quantize(options)

    def _parts(self) -> GeneratorParts | None:
        return None

    def stages_for(self, target: str | ExportOptions) -> Any:
        self._quantize(self.options_for(target))
        parts = self._parts()
        return EntriesStages(self._captures, self.options_for(target), parts)

    def program_of(self, stages: Any) -> Any:
        return EntriesProgram(stages.artifact, stages.weights)

    def check(self, program: Any, runtime: Any, options: Mapping[str, str] | None) -> Report:
        return self.check_series(program, runtime, options)

    def check_series(
        self, program: EntriesProgram, runtime: Any, options: Mapping[str, str] | None
    ) -> Report:
        methods = {name: example.method for name, example in self.examples.items()}
        with torch.no_grad():
            if self.baseline is None:
                self.baseline = Baseline(
                    SeriesCalls(methods, program.manifest, self.series, initial_seed(program))
                )
            return self.baseline.check(program, runtime, options, lazy=True)

    def frozen_parts(self, program: Any, recorder: Recorder) -> Iterator[oracle.FrozenPart]:
        """Each entry is an artifact of its own, whose calls hold the state that the series had reached."""
        if not self.check_series(program, recorder, recorder.options).passed:
            return
        names = list(program.manifest.entries)
        for name, recording in zip(names, recorder.recordings[-len(names) :], strict=True):
            places = [at for at, (called, _) in enumerate(self.series) if called == name]
            expected = functools.partial(self._expected_of, name, places)
            yield oracle.FrozenPart(name, program.artifact.entry(name), recording.calls, expected)

    def _expected_of(self, entry: str, places: list[int], precision: str | None) -> oracle.Expected:
        assert self.baseline
        with torch.no_grad():
            expectations = self.baseline.computed_in(precision).expectations()
        return {
            key._replace(call=places.index(key.call), name=key.name.removeprefix(f"{entry}: ")): expectation
            for key, expectation in expectations.items()
            if key.call in places
        }

    def _eager_failure(self, args: Any) -> str:
        try:
            with sandbox(self.model), torch.no_grad():
                self._run_eager(args)
        except Exception as error:
            return f"eager PyTorch fails: {summary(error).splitlines()[0]}"
        return ""

    def _run_eager(self, args: Any) -> object:
        return [example.method(*example.args, **example.kwargs) for example in self.examples.values()]


@dataclass(eq=False)
class GeneratorCase(EntriesCase):
    """`kwargs` are a prompt. Each step's logits must pass the check, and the tokens equal the model's."""

    FLAGS: ClassVar = ("--max-length", str(_MAX_LENGTH), "--chunk", str(_CHUNK))
    mode: str = "generate"

    @functools.cached_property
    def _plan(self) -> Plan:
        from exporter.frontend.generation import Sizes, plan_generator

        return plan_generator(self.model, Sizes(_MAX_LENGTH, chunk=_CHUNK))

    def _parts(self) -> GeneratorParts:
        self.examples = self._plan.examples
        self.series = [(name, each.kwargs or each.args) for name, each in self.examples.items()] * 2
        return self._plan.parts({})

    def check(self, program: Any, runtime: Any, options: Mapping[str, str] | None) -> Report:
        compiled = _Compiled(program, runtime, options)
        report = check(compiled, self.model, self.kwargs, seed=self.seed, steps=4)
        ours = compiled.generator.generate(**self.kwargs, **self._settings)
        if torch.equal(ours, theirs := self._run_eager(())):
            return report
        detail = f"generate gives {ours.tolist()}, and the model's own gives {theirs.tolist()}"
        row = Row("tokens", Role.OUTPUT, tuple(theirs.shape), "int64", 1.0, 0.0, WRONG, 0, detail)
        return dataclasses.replace(report, rows=(*report.rows, row))

    @property
    def _settings(self) -> dict[str, Any]:
        return {"max_new_tokens": _NEW_TOKENS, "do_sample": False}

    def _run_eager(self, args: Any) -> Any:
        from exporter.frontend.generation.reference import quietly

        model: Any = self.model
        with quietly():
            return model.generate(**self.kwargs, **self._settings)


class _Compiled(EntriesProgram):
    """A program that is compiled once, for the check and for the tokens."""

    def __init__(self, program: EntriesProgram, runtime: Any, options: Mapping[str, str] | None) -> None:
        super().__init__(program.artifact)
        self.generator = program.compile(runtime, options)

    def compile(self, *_: Any) -> Any:
        return self.generator


def cause_in_entries(case: EntriesCase, outcome: oracle.Outcome, context: Context) -> Cause:
    """The operators that fail by themselves, in the first entry that has any, beside a second runtime.

    A fault that shows only across calls has none.
    """
    program: Any = outcome.program
    others = [name for name in runtimes_for(context.job.format) if name != context.runtime_name]
    for name in others if program else ():
        recorder = Recorder(reference := context.other_runtime(name))
        context.restart_clock()
        with contextlib.suppress(ExportError):
            if not case.check_series(program, recorder, {"threads": "1"}).passed:
                continue
            engines = Engines(context.runtime, context.runtime_options, reference, context.restart_clock)
            for entry, recording in zip(program.manifest.entries, recorder.recordings, strict=True):
                calls = [arguments for arguments, _ in recording.calls]
                trial: Trial | None = reduce_failure(program.artifact.entry(entry), calls, engines)
                if trial:
                    return Cause(trial)
            break
    return Cause()
