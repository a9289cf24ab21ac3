"""Runs the reproducers in engine_faults.toml, and writes docs/reference/engine-faults.md from what they give.

    python -m tools.engine_faults [--environments DIR] [--add UPSTREAM_FOLDER ...]

A fault is listed only if its engine gives a wrong result or crashes, and a second runtime does neither.
The environments of TVM, tract and OpenCV are those of docs/examples/engines. `--add` prints a failure's
upstream folder as an entry, to be completed and pasted.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import tomlkit

from exporter.artifact.contents import Artifact
from exporter.artifact.folder import read
from exporter.artifact.manifest import Manifest
from exporter.artifact.npz import read_npz
from exporter.debugging.reduction import Bench, Engines, Trial
from exporter.errors import RuntimeCrash, WrongShape
from exporter.modules import read_module
from exporter.runtimes import BUILT_IN
from exporter.runtimes.isolated import IsolatedRuntime

ROOT = Path(__file__).parents[1]
FAULTS_FILE, PAGE = Path(__file__).with_suffix(".toml"), ROOT / "docs/reference/engine-faults.md"
ADAPTERS = ROOT / "docs/examples/engines"
_HEAD = """\
# Faults found in engines

`python -m tools.engine_faults` writes this page, by running each reproducer again. The modules are reduced
ones, written out again with plain names and data. Each module is valid, and the second runtime that is named
gets it right. Only wrong results and crashes are listed, one entry for each cause: an engine's error message
is a refusal. The causes are read from the results, and not from the engines' source. None has been reported
to its engine's makers.

The specifications set no accuracy for functions, and say little of NaN and infinities. There, wrong means far
from the second runtime and from the mathematical result. A wrapped integer overflow is not counted, unless
the specification asks for it.

The engines ran on an x86-64 processor with AVX2, with their default optimisations. OpenVINO was told to
compute in float32. XLA and IREE had the flags of [their runtimes](targets.md). TVM, tract and OpenCV ran
through [these adapters](../how-to/backend.md#other-engines). A default export avoids some of these faults, by
a [work-around](workarounds.md); `--plain` shows them.
"""


class Engine(msgspec.Struct, forbid_unknown_fields=True):
    title: str
    version: str


class Fault(msgspec.Struct, forbid_unknown_fields=True):
    engine: str
    title: str
    module: str  # ONNX's text form of one graph, or StableHLO.
    inputs: list[Any]
    reference: str = ""  # By default ONNX Runtime or the StableHLO interpreter.
    opset: int = 23

    @property
    def is_onnx(self) -> bool:
        return not self.module.lstrip().startswith("func.func")

    @property
    def second_runtime(self) -> str:
        return self.reference or ("onnxruntime" if self.is_onnx else "interpreter")


class Faults(msgspec.Struct, forbid_unknown_fields=True):
    engines: dict[str, Engine]
    fault: list[Fault]


def read_faults() -> Faults:
    return msgspec.convert(tomllib.loads(FAULTS_FILE.read_text(encoding="utf-8")), Faults)


def artifact_of(fault: Fault) -> Artifact:
    """Its manifest is only a stand-in. A cut of the module gets a whole one."""
    content = fault.module.encode()
    if fault.is_onnx:
        model = onnx.parser.parse_model(
            f'<ir_version: 11, opset_import: ["" : {fault.opset}]>\n{fault.module}'
        )
        onnx.checker.check_model(model, full_check=True)
        content = model.SerializeToString()
    target, file = ("onnx", "model.onnx") if fault.is_onnx else ("stablehlo", "model.mlir")
    manifest = Manifest(target, "forward", file, (), (), {}, {}, half_arithmetic="float16" in fault.module)
    return Artifact(manifest, {file: content}, {})


def run(fault: Fault, environments: Path) -> Trial:
    module = read_module(artifact := artifact_of(fault), [])
    types: Any = (module.types[name] for name in module.inputs)
    arguments = [
        np.array(values, dtype).reshape(shape)
        for values, (dtype, shape) in zip(fault.inputs, types, strict=True)
    ]
    name, options = fault.engine, {"threads": "1"}
    if name not in BUILT_IN:
        name, options = f"on_{name}:runtime", {"python": str(environments / name / "bin/python")}
    with contextlib.ExitStack() as stack:
        tested, reference = (
            stack.enter_context(
                contextlib.closing(IsolatedRuntime(each, 120, target=artifact.manifest.target))
            )
            for each in (name, fault.second_runtime)
        )
        return Bench(module, arguments, Engines(tested, options, reference)).run(module.operators)


def outcome(trial: Trial) -> str | None:
    """What the engine does, if that is a fault."""
    if isinstance(trial.error, RuntimeCrash):
        return re.sub(r"^.* was killed", "is killed", str(trial.error).splitlines()[0])
    if isinstance(trial.error, WrongShape):
        return "gives the " + re.sub(r".* has (shape \[.*?\]).*", r"\1", str(trial.error))
    return f"gives {_shown(trial.actual)}" if trial.wrong else None


def _shown(arrays: Sequence[np.ndarray]) -> str:
    plain = (
        array.astype("f4") if "float16" in array.dtype.name else array for array in map(np.asarray, arrays)
    )
    texts = (np.array2string(each, 10**6, separator=", ", formatter={"all": str}) for each in plain)
    return ", ".join(f"`{' '.join(text.split())}`" for text in texts)


def section(fault: Fault, trial: Trial, engine: Engine) -> str:
    given = f"For {_shown(trial.arguments)}, " if trial.arguments else ""
    right = _shown([each.values for each in trial.expected])
    code = f"```{'text' if fault.is_onnx else 'mlir'}\n{fault.module.strip()}\n```"
    results = f"{given}{engine.title} {outcome(trial)}. `{fault.second_runtime}` gives {right}."
    return f"### {fault.title}\n\n{code}\n\n{results}"


def entry_of(folder: Path) -> str:
    artifact = read(folder)
    if artifact.manifest.target == "onnx":
        model = onnx.load(folder / "model.onnx")
        for node in model.graph.node:
            node.name = ""
        text = onnx.printer.to_text(model.graph)
        paths = (folder / f"test_data_set_0/input_{at}.pb" for at in range(len(model.graph.input)))
        arrays = [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]
    else:
        text, arrays = (folder / "model.mlir").read_text(), list(read_npz(folder / "inputs.npz").values())
    inputs = [array.reshape(-1).tolist() for array in arrays]
    module = tomlkit.string(f"\n{text.strip()}\n", multiline=True, literal=True)
    return tomlkit.dumps({"fault": [{"engine": "", "title": "", "module": module, "inputs": inputs}]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--environments", type=Path, default=ADAPTERS / "environments")
    parser.add_argument("--add", type=Path, nargs="+", metavar="UPSTREAM_FOLDER")
    options = parser.parse_args()
    if options.add:
        print(*map(entry_of, options.add), sep="\n")
        return
    sys.path.append(str(ADAPTERS))
    listed, parts, counts, gone = read_faults(), [], [], []
    for name, engine in listed.engines.items():
        trials = [(fault, run(fault, options.environments)) for fault in listed.fault if fault.engine == name]
        gone += [
            f"{name}: {fault.title} {trial.detail[:300]}" for fault, trial in trials if not outcome(trial)
        ]
        sections = [section(fault, trial, engine) for fault, trial in trials if outcome(trial)]
        counts.append(f"| {engine.title} | {engine.version} | {len(sections)} |")
        parts += [f"## {engine.title} {engine.version}", *sections]
    table = "\n".join(["| engine | version | faults |", "|---|---|--:|", *counts])
    PAGE.write_text("\n\n".join([_HEAD.strip(), table, *parts]) + "\n", encoding="utf-8")
    sys.exit("\n".join(["These no longer show, and were left out:", *gone]) if gone else 0)


if __name__ == "__main__":
    main()
