"""`export-mlir model.py`: export, save and check."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click
from rich.text import Text

from exporter._support.disk import full_disk_behind
from exporter.compiler.options import ExportOptions
from exporter.errors import ExportError, RuntimeUnavailable, UsageError
from exporter.targets import format_of

from .dispatch import COMMANDS
from .failures import show_error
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
    with_sharding_of,
)
from .terminal import Terminal, byte_size, printable

if TYPE_CHECKING:
    from exporter.artifact.contents import Artifact
    from exporter.checking.report import Report
    from exporter.execution.program import EntriesProgram, Program
    from exporter.frontend.modelfile import ModelFile
    from exporter.runtimes.base import Runtime

# By verdict: the exit code, the colour, and the last line. An inconclusive check does not count as a pass.
OUTCOMES = {
    "pass": (0, "green", "check passed: {runtime} agrees with eager PyTorch"),
    "wrong": (1, "red", "check FAILED: {runtime} differs from eager PyTorch"),
    "inconclusive": (
        4,
        "yellow",
        "check inconclusive: eager PyTorch cannot judge {runtime} here; the notes say why",
    ),
}
_EPILOG = "\n".join([
    "\b", "Commands:", *(f"  {name:<10} {text}" for name, text in COMMANDS.items()), "",
    "\b", "Exit codes:",
    "  0  success",
    "  1  results differ from eager, or the runtime failed",
    "  2  bad call, bad file or full disk",
    "  3  the model uses something that the target cannot express",
    "  4  exported, but the check could not run or could not decide",
])  # fmt: skip


@subcommand(epilog=_EPILOG)
@click.option(
    "-o", "--output", metavar="DIR",
    help="The folder to write the artifact to, or - to print the module's text.  [default: out/MODEL-TARGET]",
)  # fmt: skip
@click.option("--overwrite", is_flag=True, help="Replace a training checkpoint in that folder.")
@export_flags
@mode_options
@source_options
@runtime_options
@runtime_precision_option
@click.option("--no-check", is_flag=True, help="Do not run the result and compare it with eager PyTorch.")
@click.option(
    "--steps", type=click.IntRange(1), metavar="N",
    help="With --train: how many steps to check, shown beside eager's losses.  [default: 2]  "
    "With --generate: how many tokens to check after each prompt.  [default: 6]",
)  # fmt: skip
@click.version_option(package_name="export-mlir", message="export-mlir %(version)s")
def command(
    terminal: Terminal,
    source: Source,
    mode: Mode,
    export_options: ExportOptions,
    choice: RuntimeChoice,
    runtime_precision: str | None,
    output: str | None,
    overwrite: bool,
    no_check: bool,
    steps: int | None,
) -> int:
    """Export a PyTorch model to MLIR or ONNX, run the result, and compare it with eager PyTorch.

    MODEL is a Python file that defines `model` and `example_inputs`, or FILE.py:NAME, or a .pt2 file, or
    hf:NAME or timm:NAME for a pretrained model.
    A model file is executed as Python.
    """
    if steps is not None and (no_check or not (mode.train or mode.generate)):
        raise click.BadParameter(
            "this option needs --train or --generate, and cannot be used with --no-check",
            param_hint="--steps",
        )
    folder = _destination(output, overwrite, source, mode, export_options)
    if folder is None:
        terminal.reserve_stdout()
    runtime = None if no_check else choice.resolve_or_defer(format_of(export_options.target))
    file = source.load(mode, export_options)
    program, remarks = _export(file, mode, export_options)
    notices = [*file.notices, *program.manifest.notices, *remarks]
    terminal.notices(notices)
    result = {"model": source.model, **_deliver(terminal, program, folder, overwrite), "notices": notices}
    result |= {"runtime": None, "check": None, "exit_code": 0}
    if runtime is not None:
        result |= _check(
            terminal,
            program,
            file,
            runtime,
            choice,
            {
                "seed": source.seed,
                "steps": steps,
                "runtime_precision": runtime_precision,
                **mode.training(file),
            },
        )
    if (
        export_options.resolved_target.name == "ethos-u"
        and not no_check
        and program.manifest.kind == "forward"
    ):
        from .quantizing import show_vela

        result["vela"] = show_vela(terminal, cast("Artifact", program.artifact))
    terminal.result(result)
    return result["exit_code"]


def _export(
    file: ModelFile, mode: Mode, export_options: ExportOptions
) -> tuple[Program | EntriesProgram, list[str]]:
    """The program, and a line on the nodes that work-arounds added to it."""
    from exporter.compiler.added_nodes import added_by_workarounds
    from exporter.compiler.entries import EntriesStages
    from exporter.compiler.stages import collector_paused
    from exporter.execution.program import EntriesProgram, Program
    from exporter.frontend.capture.entries import capture_entries

    program: Program | EntriesProgram
    with collector_paused():
        if mode.has_entries(file):
            examples, parts = mode.entries(file)
            captures = capture_entries(examples, export_options.assume_example_path)
            whole = EntriesStages(captures, with_sharding_of(file, export_options), parts)
            program, functions = (
                EntriesProgram(whole.artifact, whole.weights),
                list(whole.entries.values()),
            )
        else:
            functions = [mode.stages(file, export_options)]
            program = Program.of(functions[0])
        count = sum(map(added_by_workarounds, functions))
    program.quantized = file.quantized
    names = ", ".join(
        dict.fromkeys(name for each in functions for name in each.artifact.manifest.workarounds)
    )
    line = f"work-arounds added {count} node{'s' * (count != 1)} ({names}); --plain leaves them out"
    return program, [line] * bool(count)


def default_folder(source: Source, mode: Mode, export_options: ExportOptions) -> Path:
    name = re.sub(r"\.(py|pt2)(?=:|$)", "", Path(source.model).name).replace(":", "-")
    parts = [name, export_options.resolved_target.name, *[mode.kind] * (mode.kind != "forward")]
    parts += ["generator"] * mode.generate
    return Path("out", "-".join(parts))


def _destination(
    output: str | None, overwrite: bool, source: Source, mode: Mode, export_options: ExportOptions
) -> Path | None:
    from exporter.artifact.folder import check_destination

    if output == "-":
        return None
    if output == "":
        raise click.BadParameter("the folder's name is empty", param_hint="--output")
    folder = default_folder(source, mode, export_options) if output is None else Path(output).expanduser()
    check_destination(folder, overwrite=overwrite)
    return folder


def _deliver(
    terminal: Terminal, program: Program | EntriesProgram, folder: Path | None, overwrite: bool
) -> dict[str, Any]:
    from exporter.artifact.folder import MANIFEST_FILE, WEIGHTS_FILE
    from exporter.artifact.manifest_json import to_json

    manifest = to_json(program.manifest)
    shown = ("inputs", "outputs", "symbols")
    result = {key: manifest[key] for key in ("target", "kind", *shown) if key in manifest}
    if "entries" in manifest:
        result["entries"] = {
            name: {key: each[key] for key in shown} for name, each in manifest["entries"].items()
        }
    if folder is None:
        if not terminal.json:
            terminal.write(program.text)
        return result | {"folder": None, "text": program.text}
    program.save(folder, overwrite=overwrite)
    sizes = {
        name: (folder / name).stat().st_size
        for name in (*program.artifact.files, WEIGHTS_FILE, MANIFEST_FILE)
    }
    terminal.say(
        f"wrote {folder}: " + ", ".join(f"{name} ({byte_size(size)})" for name, size in sizes.items())
    )
    return result | {"folder": str(folder), "files": sizes}


def _check(
    terminal: Terminal,
    program: Program | EntriesProgram,
    file: ModelFile,
    runtime: Runtime | RuntimeUnavailable,
    choice: RuntimeChoice,
    keywords: dict[str, Any],
) -> dict[str, Any]:
    from exporter.checking.check import ON_SECOND_RUNTIME, SECOND_RUNTIME, check
    from exporter.execution.program import Program

    try:
        if isinstance(runtime, RuntimeUnavailable):
            raise runtime
        if _lacks_values(program, file):
            raise RuntimeUnavailable("the model is on the meta device and has no weights; pass --no-check")
        if isinstance(program, Program) and not program.manifest.outputs:
            raise RuntimeUnavailable("the model returns no tensor, so there is nothing to compare")
        report = check(
            program, file.model, file.entry_calls or file.entries or file.args, file.kwargs,
            runtime=runtime if choice.runtime or choice.runtime_command else None,
            options=choice.options, other_inputs=file.other_inputs, **keywords,
        )  # fmt: skip
    except ExportError as caught:
        error = full_disk_behind(caught) or caught
        label = "exported, but not checked" if error.exit_code != 1 else "exported, but the runtime failed"
        description = show_error(terminal, error, label=label)
        is_static = isinstance(program, Program) and not program.manifest.symbols
        if isinstance(error, UsageError) and file.other_inputs and is_static:
            terminal.notices(["other_inputs of other sizes need dynamic_shapes, or --dynamic"])
        return {"runtime": getattr(runtime, "name", None), "exit_code": error.exit_code, "error": description}
    code, colour, sentence = OUTCOMES[report.verdict]
    show_report(terminal, report)
    name = (
        SECOND_RUNTIME if any(note.startswith(ON_SECOND_RUNTIME) for note in report.notes) else runtime.name
    )
    terminal.say(sentence.format(runtime=name), f"bold {colour}")
    if not report.passed:
        flags = spelled_options(without=("output", "overwrite", "no_check", "steps"))
        terminal.say(f"to find out where: {shlex.join(['export-mlir', 'trace', *flags])}")
    return {"runtime": name, "check": report.to_json(), "exit_code": code}


def _lacks_values(program: Program | EntriesProgram, file: ModelFile) -> bool:
    from exporter.frontend.structure import flatten

    tensors, _ = flatten((file.args, file.kwargs), "")
    return bool(program.artifact.missing_weights) or any(tensor.is_meta for tensor in tensors.values())


def show_report(terminal: Terminal, report: Report) -> None:
    if report.losses:
        losses = [
            (step, f"{ours:.6f}", f"{eager:.6f}") for step, (ours, eager) in enumerate(report.losses, 1)
        ]
        terminal.table(("step", "exported loss", "eager loss"), losses, numeric=(0, 1, 2))
    header, _, rest = str(report).partition("\n")
    terminal.say(header, "bold")
    rows = Text(printable(rest))
    for verdict, (_, colour, _) in OUTCOMES.items():
        rows.highlight_regex(rf"(?m)(?<=  ){verdict}$", colour)
    terminal.say(rows)
