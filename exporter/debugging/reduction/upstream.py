"""The files that go with a report to an engine's makers: a module, its data, and a script."""

from __future__ import annotations

import io
import pprint
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from exporter._support.disk import writing
from exporter.artifact.folder import own_files
from exporter.artifact.manifest import TensorSpec
from exporter.artifact.npz import write_npz
from exporter.errors import UsageError
from exporter.runtimes import BUILT_IN
from exporter.runtimes.plugin import entry_points

from .trials import Trial

SCRIPT_FILE, _TOO_LARGE_FILE = "reproduce.py", "too_large.txt"
# A result carries these files through a journal, and a tracker limits an attachment too.
MOST_BYTES = 64 << 20
_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Launch:
    """How the runtime under test is started."""

    runtime: str
    command: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)


def upstream_files(trial: Trial, launch: Launch) -> dict[str, bytes]:
    """By relative path. They are an artifact too."""
    manifest = trial.artifact.manifest
    paths = own_files(trial.artifact)
    expected = [
        each.values.astype(spec.numpy_dtype)
        for spec, each in zip(manifest.outputs, trial.expected, strict=False)
    ]
    size = sum(path.stat().st_size for path in paths) + sum(
        each.nbytes for each in (*trial.arguments, *expected)
    )
    if size > MOST_BYTES:
        note = f"The module and its data take {size >> 20} MB, and the limit here is {MOST_BYTES >> 20} MB.\n"
        return {_TOO_LARGE_FILE: note.encode()}
    files = {path.name: path.read_bytes() for path in paths}
    if len(trial.arguments) != len(manifest.inputs):  # No valid call is known.
        return files
    is_onnx = manifest.module.endswith(".onnx")
    if is_onnx:
        files |= _test_data("input", manifest.inputs, trial.arguments)
        files |= _test_data("output", manifest.outputs, expected)
    else:
        files |= {"inputs.npz": positional_npz(trial.arguments), "expected.npz": positional_npz(expected)}
    return files | {SCRIPT_FILE: _script(trial, launch, is_onnx).encode()}


def write_upstream(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces an earlier set of these files, and refuses a folder that holds anything else."""
    if folder.exists() and any(folder.iterdir()):
        if not any((folder / name).is_file() for name in (SCRIPT_FILE, _TOO_LARGE_FILE)):
            raise UsageError(f"{folder} holds other files, so the reduced module is not written there")
        for stale in folder.glob("test_data_set_0/*put_*.pb"):
            stale.unlink()
    for name, content in files.items():
        with writing(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def positional_npz(arrays: Sequence[np.ndarray]) -> bytes:
    """The arrays are named as `numpy.savez` names them."""
    buffer = io.BytesIO()
    write_npz(buffer, {f"arr_{position}": array for position, array in enumerate(arrays)})
    return buffer.getvalue()


def _test_data(stem: str, specs: Sequence[TensorSpec], arrays: Sequence[np.ndarray]) -> dict[str, bytes]:
    from onnx.numpy_helper import from_array

    return {
        f"test_data_set_0/{stem}_{at}.pb": from_array(np.asarray(array), spec.name).SerializeToString()
        for at, (spec, array) in enumerate(zip(specs, arrays, strict=False))
    }


def _script(trial: Trial, launch: Launch, is_onnx: bool) -> str:
    manifest, name = trial.artifact.manifest, launch.runtime
    settings: dict[str, object] = {"OPTIONS": dict(launch.options)}
    if launch.command:
        engine, settings["COMMAND"] = "command", launch.command
    elif name not in BUILT_IN:
        engine, settings["RUNTIME"] = "object", entry_points().get(name, name)
    elif name == "xla":
        from exporter.runtimes.xla import compiler_flags

        engine, settings["OPTIONS"] = name, compiler_flags(launch.options)
    elif name == "iree":
        from exporter.runtimes.iree import compiler_arguments

        text = trial.artifact.read(manifest.module)
        engine, settings["OPTIONS"] = name, compiler_arguments(manifest.target, text, launch.options)
    else:
        engine = "tpu" if name.startswith("tpu") else name.replace("-", "_")
    finite = (np.asarray(each.absolute)[np.isfinite(each.absolute)] for each in trial.expected)
    settings["TOLERANCES"] = [
        (each.relative, float(f"{absolute.max(initial=0):.2g}"))
        for each, absolute in zip(trial.expected, finite, strict=True)
    ]
    parts = {
        "settings": "\n".join(f"{key} = {pprint.pformat(value)}" for key, value in settings.items()),
        "data": _template("data_onnx" if is_onnx else "data_npz"),
        "engine": _template(f"engine_{engine}"),
    }
    return _template("script").format(**parts) + "\n"


def _template(name: str) -> str:
    return (_TEMPLATES / f"{name}.txt").read_text(encoding="utf-8").strip()
