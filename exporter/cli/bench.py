"""`export-mlir bench model.py`: eager PyTorch beside each runtime."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

from exporter._support.progress import announce
from exporter.compiler.options import ExportOptions
from exporter.errors import ExportError, UnsupportedError, UsageError
from exporter.runtimes import BUILT_IN, runtimes_for
from exporter.targets import TARGET_NAMES, format_of

from .entries import entry_option, functions_of
from .export import OUTCOMES
from .failures import show_error
from .options import (
    Mode,
    RuntimeChoice,
    Source,
    mode_options,
    quantize_option,
    runtime_command_option,
    runtime_option_pairs,
    source_options,
    subcommand,
    target_spec,
)
from .terminal import Terminal

if TYPE_CHECKING:
    from exporter.checking.calls import Calls
    from exporter.debugging.timing import Plan
    from exporter.execution.program import Program
    from exporter.frontend.modelfile import ModelFile

_MAIN_TARGETS = ("stablehlo", "onnx")
# Reference runtimes are not built for speed, and take minutes on a real model.
_SLOW_BY_DESIGN = ("interpreter", "reference", "simulator")


@subcommand()
@click.option(
    "-t", "--target", "targets", multiple=True, type=target_spec, metavar="TARGET",
    help=f"A target to time. Repeatable.  [default: {' and '.join(_MAIN_TARGETS)}]",
)  # fmt: skip
@click.option(
    "-r", "--runtime", "runtimes", multiple=True, metavar="NAME",
    help="A built-in or a vendor's runtime to time. Repeatable.  [default: all but the reference runtimes]",
)  # fmt: skip
@runtime_command_option
@runtime_option_pairs
@click.option(
    "--threads",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="Threads for eager and for each runtime.  [default: PyTorch's]",
)
@click.option(
    "--warmup",
    type=click.IntRange(0),
    default=3,
    metavar="N",
    help="Untimed calls before the timing.  [default: 3]",
)
@click.option(
    "--runs",
    type=click.IntRange(1),
    metavar="N",
    help="How many calls to time.  [default: as many as fit in 2 s, at least 5]",
)
@quantize_option
@entry_option
@mode_options
@source_options
def command(
    terminal: Terminal,
    source: Source,
    mode: Mode,
    entry: str | None,
    targets: tuple[str, ...],
    runtimes: tuple[str, ...],
    runtime_command: str | None,
    options: dict[str, str],
    threads: int | None,
    warmup: int,
    runs: int | None,
    quantize: str | None,
) -> int:
    """Time the model in eager PyTorch and on each runtime, and check each result."""
    contenders = _contenders(targets, runtimes, runtime_command, options)
    file = source.load(mode, ExportOptions(quantize=quantize))
    if mode.has_entries(file) and entry is None:
        raise UsageError("bench times one function; choose it with --entry")
    _, file = next(functions_of(file, mode, ExportOptions(), entry))
    import torch

    from exporter.debugging.timing import Plan, torch_threads

    given = options.get("threads", "")
    threads = threads or (int(given) if given.isdecimal() else 0) or torch.get_num_threads()
    options["threads"] = str(threads)
    bench = _Bench(terminal, file, mode, Plan(warmup, runs), source.seed)
    with torch_threads(threads):
        rows = [row for target, choices in contenders.items() for row in bench.run(target, choices)]
    rows = [*bench.eager_rows, *rows]
    _show(terminal, rows, f"{source.model}: {mode.kind}, {threads} thread{'s' * (threads != 1)}")
    code = min((row["exit_code"] for row in rows if row["exit_code"]), default=0)
    terminal.result(
        {"model": source.model, "kind": mode.kind, "threads": threads, "rows": rows, "exit_code": code}
    )
    return code


def _contenders(
    targets: tuple[str, ...], runtimes: tuple[str, ...], command: str | None, options: dict[str, str]
) -> dict[str, list[RuntimeChoice]]:
    found: dict[str, list[RuntimeChoice]] = {}
    named = [RuntimeChoice(name, None, options) for name in dict.fromkeys(runtimes)]
    for choice in named + [RuntimeChoice(None, command, options)] * (command is not None):
        built_in = BUILT_IN.get(choice.runtime or "")
        able = built_in or TARGET_NAMES
        if not (
            fitting := [
                target
                for target in dict.fromkeys(targets or able[:1])
                if not built_in or format_of(target) in able
            ]
        ):
            raise UsageError(f"the runtime {choice.runtime} runs {', '.join(able)}, not {', '.join(targets)}")
        for target in fitting:
            choice.resolve_or_defer(format_of(target))
            found.setdefault(target, []).append(choice)
    for target in targets or (() if found else _MAIN_TARGETS):
        own = runtimes_for(format_of(target))
        fast = [name for name in own if not name.endswith(_SLOW_BY_DESIGN)] or own[:1]
        found.setdefault(
            target,
            [RuntimeChoice(name, None, options) for name in fast] or [RuntimeChoice(None, None, options)],
        )
    return found


class _Bench:
    """One contender's failure does not stop the others."""

    def __init__(self, terminal: Terminal, file: ModelFile, mode: Mode, plan: Plan, seed: int) -> None:
        self.eager_rows: list[dict[str, Any]] = []
        self._terminal, self._file, self._mode, self._plan, self._seed = terminal, file, mode, plan, seed
        self._call: Calls | None = None

    def run(self, target: str, choices: list[RuntimeChoice]) -> list[dict[str, Any]]:
        start = time.perf_counter()
        try:
            program = self._mode.export(self._file, ExportOptions(target))
        except UnsupportedError as error:
            return [{"runtime": None, "target": target, **self._failed(target, error)}]
        shared = {"target": target, "export": time.perf_counter() - start}
        program.artifact.require_weights()
        if self._call is None:
            self._time_eager(program)
        return [
            {"runtime": choice.runtime or "command", **shared, **self._time(program, choice)}
            for choice in choices
        ]

    def _time_eager(self, program: Program) -> None:
        from exporter.debugging.timing import example_call, time_eager
        from exporter.frontend.modelfile.scope import users_code

        file = self._file
        self._terminal.notices([*file.notices, *program.manifest.notices])
        self._call = example_call(program, file.model, file.args, file.kwargs, **self._mode.training(file))
        announce("timing eager PyTorch")
        with users_code("the model in eager PyTorch"):
            times = time_eager(self._call, self._plan)
        self.eager_rows.append({"runtime": "eager", "target": None, **times, "speedup": 1.0, "exit_code": 0})

    def _time(self, program: Program, choice: RuntimeChoice) -> dict[str, Any]:
        from exporter.checking.check import check
        from exporter.debugging.timing import CompiledOnce, time_program

        assert self._call is not None
        file, keywords = self._file, {"seed": self._seed, **self._mode.training(self._file)}
        try:
            runtime = CompiledOnce(choice.resolve(program.manifest.target))
            times = time_program(program, runtime, choice.options, self._call, self._plan)
            verdict = check(program, file.model, file.args, file.kwargs, runtime=runtime, **keywords).verdict
        except ExportError as error:
            return self._failed(choice.runtime or "command", error)
        speedup = self.eager_rows[0]["median"] / times["median"]
        return {**times, "speedup": speedup, "check": verdict, "exit_code": OUTCOMES[verdict][0]}

    def _failed(self, label: str, error: ExportError) -> dict[str, Any]:
        description = show_error(self._terminal, error, label=label)
        return {"error": description, "exit_code": description["exit_code"]}


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def _show(terminal: Terminal, rows: list[dict[str, Any]], title: str) -> None:
    table = []
    for row in rows:
        cells = [row["runtime"] or "", row["target"] or ""]
        cells += [_duration(row.get(key)) for key in ("export", "compile", "first_call", "median")]
        if "error" in row:
            table.append([*cells, "", "", "", "not timed"])
        else:
            low, high = row["quartiles"]
            table.append(
                [*cells, _duration(high - low), row["runs"], f"{row['speedup']:.3g}x", row.get("check", "")]
            )
    terminal.say(title)
    header = [
        "runtime",
        "target",
        "export",
        "compile",
        "first call",
        "median",
        "spread",
        "runs",
        "speed-up",
        "check",
    ]
    terminal.table(header, table, range(2, 9))
