"""`export-mlir run DIR`: a saved artifact on given inputs, with neither the model file nor PyTorch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from exporter._support.progress import announce
from exporter._support.stored import write_whole
from exporter.errors import UsageError

from .options import RuntimeChoice, runtime_options, subcommand
from .output_file import output_file
from .terminal import Terminal

if TYPE_CHECKING:
    import numpy as np

    from exporter.artifact.contents import Artifact
    from exporter.artifact.entries import EntriesArtifact
    from exporter.artifact.input_files import Uint16Meaning
    from exporter.artifact.manifest import TensorSpec

_SHOWN_ROWS, _SHOWN_VALUES = 24, 4
LARGEST_IN_JSON = 4096  # Elements.


@subcommand()
@click.argument("folder", metavar="DIR")
@click.option(
    "--inputs", multiple=True, metavar="[NAME=]FILE",
    help="An .npz or .safetensors file of inputs by name, or an .npy file of one input. Repeatable.",
)  # fmt: skip
@click.option(
    "--entry", "entries", multiple=True, metavar="NAME[=FILE]",
    help="Of several entries, the one to call, on the inputs in FILE or else on --inputs. "
    "Repeat it for a series of calls that share their state.",
)  # fmt: skip
@click.option(
    "--uint16", type=click.Choice(["numbers", "bits"]),
    help="Whether uint16 arrays for float inputs hold numbers, or the bits of bfloat16 numbers.",
)  # fmt: skip
@click.option(
    "-o", "--outputs", "--output", metavar="FILE", help="Write the results to an .npz file, by name."
)
@runtime_options
def command(
    terminal: Terminal,
    folder: str,
    inputs: tuple[str, ...],
    entries: tuple[str, ...],
    uint16: Uint16Meaning | None,
    outputs: str | None,
    choice: RuntimeChoice,
) -> int:
    """Run the artifact in DIR once. A cotangent that is left out is all ones.

    After a series of entries, the results are those of the last.
    """
    from exporter.artifact.entries import EntriesArtifact
    from exporter.artifact.folder import read_any
    from exporter.artifact.input_files import inputs_from_files
    from exporter.artifact.npz import write_npz
    from exporter.artifact.storage import to_numpy
    from exporter.runtimes.session import Session, prepare_call
    from exporter.runtimes.weight_store import WeightStore

    artifact = read_any(Path(folder).expanduser())
    artifact.require_weights()
    series = _series(artifact, entries, inputs)
    functions = {
        name: artifact.entry(name) if isinstance(artifact, EntriesArtifact) else artifact
        for name, _ in series
    }
    destination = None if outputs is None else _destination(outputs, (*inputs, *entries))
    calls, notices = [], []
    for name, files in series:
        given, remarks = inputs_from_files(functions[name].manifest.signature, files, uint16)
        calls.append((name, prepare_call(functions[name].manifest.signature, given)))
        notices += remarks
    terminal.notices(notices)
    runtime = choice.resolve(artifact.manifest.target)
    announce(f"compiling for {runtime.name}")
    executables = {name: runtime.load(function, choice.options) for name, function in functions.items()}
    remarks = list(dict.fromkeys(note for executable in executables.values() for note in executable.notes))
    terminal.notices(remarks)
    notices += remarks
    announce("running")
    shared = None
    if isinstance(artifact, EntriesArtifact):
        whole, first = artifact.manifest, executables[series[0][0]]
        shared = WeightStore(whole.weights, artifact.starting_values(), first, whole.state)
    for name, call in calls:
        arrays = Session(functions[name], executables[name], shared).run(call, with_state=True)
    manifest = functions[series[-1][0]].manifest
    results = {spec.name: to_numpy(spec, arrays[spec.name]) for spec in manifest.outputs}
    if destination is not None:
        write_whole(destination, lambda path: write_npz(path, results))
    rows = [_describe(spec, results[spec.name]) for spec in manifest.outputs]
    _show(terminal, rows, results)
    terminal.say(f"ran on {runtime.name}" + (f"; wrote {destination}" if destination else ""))
    file = None if destination is None else str(destination)
    terminal.result(
        {"runtime": runtime.name, "outputs": rows, "file": file, "notices": notices, "exit_code": 0}
    )
    return 0


def _series(
    artifact: Artifact | EntriesArtifact, entries: tuple[str, ...], inputs: tuple[str, ...]
) -> list[tuple[str, tuple[str, ...]]]:
    """Each call's entry, which has no name if the artifact has one function, and its files."""
    names = list(getattr(artifact.manifest, "entries", ()))
    if entries and not names:
        raise UsageError("the artifact has one function, so leave out --entry")
    if not entries and len(names) > 1:
        raise UsageError(f"the artifact has the entries {', '.join(names)}; choose one with --entry")
    parts = [entry.partition("=") for entry in entries or names or [""]]
    return [(name, (file,) if file else inputs) for name, _, file in parts]


def _destination(outputs: str, inputs: tuple[str, ...]) -> Path:
    path = output_file(outputs, "--outputs", ".npz")
    given = [file for spec in inputs for file in (spec, spec.partition("=")[2]) if os.path.exists(file)]
    if path.exists() and any(path.samefile(file) for file in given):
        raise UsageError(f"--outputs {outputs} would overwrite the inputs")
    return path


def _describe(spec: TensorSpec, array: np.ndarray) -> dict[str, Any]:
    row: dict[str, Any] = {"name": spec.name, "role": spec.role, "of": spec.of}
    row |= {"shape": list(array.shape), "dtype": array.dtype.name, "min": None, "max": None}
    if array.dtype.kind == "c":
        array = array[..., None].view(array.real.dtype)
    elif array.dtype.kind not in "biu" and array.itemsize < 4:
        array = array.astype("float32")
    if array.size:
        row |= {"min": array.min().item(), "max": array.max().item()}
    return row | {"values": array.tolist() if array.size <= LARGEST_IN_JSON else None}


def _show(terminal: Terminal, rows: list[dict[str, Any]], results: dict[str, np.ndarray]) -> None:
    def number(value: complex | None) -> str:
        return "" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"

    table = []
    for row in rows[:_SHOWN_ROWS]:
        array = results[row["name"]]
        first = " ".join(map(number, array.flat[:_SHOWN_VALUES].tolist())) + " ..." * (
            array.size > _SHOWN_VALUES
        )
        table.append([row["name"], row["shape"], row["dtype"], number(row["min"]), number(row["max"]), first])
    terminal.table(["tensor", "shape", "dtype", "min", "max", "values"], table, numeric=(3, 4))
    if len(rows) > _SHOWN_ROWS:
        terminal.say(f"and {len(rows) - _SHOWN_ROWS} more results; --outputs and --json give them all")
