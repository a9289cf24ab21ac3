"""`export-mlir trace model.py`: every node beside eager PyTorch."""

from __future__ import annotations

import dataclasses
import functools
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from exporter.compiler.options import ExportOptions
from exporter.errors import RuntimeFailure
from exporter.targets import format_of

from .entries import entry_option, for_each_function, functions_of
from .export import OUTCOMES, default_folder, show_report
from .options import (
    Mode,
    RuntimeChoice,
    Source,
    export_flags,
    mode_options,
    runtime_options,
    runtime_precision_option,
    source_options,
    spelled_options,
    subcommand,
)
from .terminal import Terminal

if TYPE_CHECKING:
    from exporter.checking.report import Report
    from exporter.compiler.stages import Stages
    from exporter.debugging.reduction import Trial
    from exporter.debugging.trace import Trace
    from exporter.debugging.trace.reproducer import Reproducer
    from exporter.frontend.modelfile import ModelFile
    from exporter.runtimes.base import Runtime

_ADVICE_ROUNDS = 4


@subcommand()
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    help="The folder to write the reproducer to.  [default: out/MODEL-TARGET-reproducer]",
)
@entry_option
@export_flags
@mode_options
@source_options
@runtime_options
@runtime_precision_option
def command(
    terminal: Terminal,
    source: Source,
    mode: Mode,
    export_options: ExportOptions,
    choice: RuntimeChoice,
    runtime_precision: str | None,
    output: str | None,
    entry: str | None,
) -> int:
    """Show each node's range, values and error on the runtime, and name the first node that diverges.

    With --precision, also show what overflows or is flushed to zero, and propose a fix.
    """
    runtime = choice.resolve(format_of(export_options.target))
    file = source.load(mode, export_options)
    from exporter.runtimes.precision import with_precision

    runtime = with_precision(runtime, runtime_precision)
    folder = Path(output or f"{default_folder(source, mode, export_options)}-reproducer").expanduser()
    terminal.notices(file.notices)

    ranked: list[str] = []  # The layers are the whole model's, so one entry shows them.

    def show(name: str, function: ModelFile) -> dict[str, Any]:
        attempt = _Attempt(function, mode, export_options, runtime, choice.options, source.seed)
        result = _show_trace(terminal, attempt, choice, folder / name)
        if file.quantized and not ranked:
            from .quantizing import show_ranking

            ranked.append(name)
            result["layers"] = show_ranking(terminal, file)
        return result

    return for_each_function(terminal, functions_of(file, mode, export_options, entry), show)


def _show_trace(terminal: Terminal, attempt: _Attempt, choice: RuntimeChoice, folder: Path) -> dict[str, Any]:
    from exporter.debugging.trace.table import header_and_cells

    runtime, export_options = attempt.runtime, attempt.export_options
    terminal.notices(attempt.stages.artifact.manifest.notices)
    try:
        found = attempt.trace()
    except RuntimeFailure:
        _show_reduced(terminal, attempt.reduced(None), choice, runtime.name, folder)
        raise
    terminal.table(*header_and_cells(found.rows, export_options.half_dtype is not None))
    terminal.say()
    show_report(terminal, attempt.report)
    code, colour, sentence = OUTCOMES[attempt.report.verdict]
    terminal.say(sentence.format(runtime=runtime.name), f"bold {colour}")
    result: dict[str, Any] = {
        "nodes": [row.to_json() for row in found.rows],
        "check": attempt.report.to_json(),
    }
    result["divergence"] = _show_divergence(terminal, found, folder)
    if found.divergence:
        reduced = attempt.reduced(found.divergence.reproducer)
        result["divergence"] |= _show_reduced(terminal, reduced, choice, runtime.name, folder)
    if export_options.half_dtype and not attempt.report.passed:
        result["proposal"] = _propose(terminal, attempt, found)
    code = 1 if found.divergence and not export_options.half_dtype else code
    return result | {"exit_code": code}


@dataclasses.dataclass
class _Attempt:
    """One export, and its check."""

    file: ModelFile
    mode: Mode
    export_options: ExportOptions
    runtime: Runtime
    options: dict[str, str]
    seed: int

    def __post_init__(self) -> None:
        from exporter.compiler.stages import collector_paused

        with collector_paused():
            self.stages: Stages = self.mode.stages(self.file, self.export_options)

    @functools.cached_property
    def report(self) -> Report:
        return self._check(self.runtime, self.options)

    def _check(self, runtime: Runtime, options: Mapping[str, str]) -> Report:
        from exporter.checking.check import check
        from exporter.execution.program import Program

        file = self.file
        return check(
            Program.of(self.stages), file.model, file.args, file.kwargs, runtime=runtime,
            options=options, other_inputs=file.other_inputs, seed=self.seed, **self.mode.training(file),
        )  # fmt: skip

    def trace(self) -> Trace:
        from exporter.debugging.stage_runtimes import stage_runtime
        from exporter.debugging.trace import Probe
        from exporter.debugging.trace.calls import failing_call, trace_call

        file, labels = self.file, self.mode.training(self.file).get("labels")
        given, weights = failing_call(
            self.stages, self.report, file.model, file.args, file.kwargs, labels, file.other_inputs,
            self.seed, self.runtime, self.options,
        )  # fmt: skip
        self._probe = Probe(self.stages, given, self.runtime, self.options, weights)
        return trace_call(
            self._probe, self.report, lambda: self._check(stage_runtime(self.stages, "fx"), self.options)
        )

    def reduced(self, reproducer: Reproducer | None) -> Trial | None:
        """The trace's reproducer is quicker to cut down than the whole model."""
        from exporter.debugging.trace.native import reduce_in_module
        from exporter.execution.program import Program

        program, check = (
            reproducer.exported(self._probe) if reproducer else (Program.of(self.stages), self._check)
        )
        return reduce_in_module(program, check, self.runtime, self.options)


def _show_reduced(
    terminal: Terminal, trial: Trial | None, choice: RuntimeChoice, runtime: str, folder: Path
) -> dict[str, Any]:
    from exporter.debugging.reduction import Launch, upstream_files, write_upstream

    if trial is None:
        return {"target_operators": [], "upstream": None}
    upstream = folder / "upstream"
    write_upstream(upstream, upstream_files(trial, Launch(runtime, choice.runtime_command, choice.options)))
    terminal.say(f"the target's operators that fail by themselves: {', '.join(trial.operators)}", "bold red")
    terminal.say(f"their module, data and script: {upstream}")
    return {"target_operators": list(trial.operators), "upstream": str(upstream)}


def _show_divergence(terminal: Terminal, found: Trace, folder: Path) -> dict[str, Any] | None:
    divergence = found.divergence
    if divergence is None:
        terminal.say("no node diverges")
        return None
    terminal.say(str(divergence), "bold red")
    file = divergence.reproducer.write(folder) if divergence.reproducer else None
    if file:
        options = spelled_options(
            "target", "precision", "keep", "expand", "plain", "without", "target_options", "opset",
            "runtime", "runtime_command", "options", "runtime_precision",
        )  # fmt: skip
        terminal.say(f"to reproduce: {shlex.join(['export-mlir', str(file), *options])}")
    else:
        terminal.say("no small group of nodes shows the fault by itself, so there is no reproducer")
    where = dataclasses.asdict(divergence.origin)
    rest = {"cause": divergence.cause, "detail": divergence.detail, "reproducer": file and str(file)}
    return {"name": where.pop("fx_node"), **where, **rest}


def _propose(terminal: Terminal, attempt: _Attempt, found: Trace) -> dict[str, Any]:
    """Each proposal is exported and checked. A proposal that fails is traced again, and extended."""
    from exporter.debugging.trace.advice import propose_keep_f32, propose_loss_scale

    for turn in range(_ADVICE_ROUNDS):
        precision, mode = attempt.stages.precision, attempt.mode
        assert precision is not None
        scale = (
            propose_loss_scale(found.rows, precision.dtype, mode.loss_scale) if turn == 0 else mode.loss_scale
        )
        # The scale changes the backward pass's ranges, so those are looked at in the next round.
        rows = [row for row in found.rows if scale == mode.loss_scale or not row.is_gradient]
        keep = tuple(propose_keep_f32(rows, precision, diverging=turn > 0))
        if (scale, keep) != (mode.loss_scale, precision.keep_f32):
            export_options = dataclasses.replace(attempt.export_options, keep_f32=keep)
            attempt = dataclasses.replace(
                attempt, mode=dataclasses.replace(mode, loss_scale=scale), export_options=export_options
            )
            if attempt.report.passed:
                break
            found = attempt.trace()
    keep, scale = tuple(attempt.export_options.keep_f32), attempt.mode.loss_scale
    flags = [
        *(["--keep-f32", ",".join(keep)] if keep else []),
        *(["--loss-scale", f"{scale:.17g}"] if scale != 1 else []),
    ]
    if attempt.report.passed:
        terminal.say(f"the check passes with: {shlex.join(flags)}", "bold green")
    else:
        terminal.say(
            "no --keep-f32 or --loss-scale was found that passes the check; "
            f"the last attempt was: {shlex.join(flags) or 'as given'}",
            "yellow",
        )
    return {"keep_f32": list(keep), "loss_scale": scale, "passed": attempt.report.passed}
