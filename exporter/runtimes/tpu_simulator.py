"""Compiles the `top` dialect to a bmodel, the chip's binary, and runs that on Sophgo's simulator."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from exporter._support.progress import announce
from exporter._support.settings import Option, choice, parse_options
from exporter.artifact.contents import Artifact
from exporter.errors import ArtifactError, RuntimeUnavailable
from exporter.runtimes.toolchains import run_program

from .base import Executable, Runtime
from .options import THREADS, TIMEOUT
from .tpu.host import Host
from .tpu.workspace import EXACT_BITS, Workspace

_LIBRARIES = {"bm1684x": "pyruntime_bm", "bm1690": "pyruntime_tpuv7"}
_HOSTS = {chip: Host(f"the {chip} simulator") for chip in _LIBRARIES}
# How hard the compiler tries to keep neighbouring operations' tensors in the chip's local memory.
# The first is the default. The compiler's greedy search, opt=1, gives wrong results for a transformer block.
_GROUPINGS: dict[str, list[str]] = {"none": [], "best": ["--layer-group=opt=2"]}
_BMODEL = "model.bmodel"


def _stages(chip: str, mode: str, grouping: str) -> dict[str, list[str]]:
    """The compiler's passes, by the file that they write."""
    return {
        # No --canonicalize on `top`: it changes results, by turning `x * 1e10` into `x * 1e4` and the like.
        "tpu.mlir": [
            "--shape-infer",
            f"--processor-assign=chip={chip} mode={mode} num_device=1 num_core=1 addr_mode=auto",
            "--processor-top-optimize", "--convert-top-to-tpu", "--canonicalize", "--weight-fold",
        ],
        "final.mlir": [
            "--strip-io-quant", "--processor-tpu-optimize", "--dev-parallel", "--weight-reorder",
            "--subnet-divide", "--op-reorder", "--topo-sort", *_GROUPINGS[grouping], "--core-parallel",
            "--after-layergroup-weight-reorder", "--address-assign",
        ],
        "generated.mlir": [f"--codegen=model_file={_BMODEL}"],
    }  # fmt: skip


def _bmodel_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.suffix != ".bmodel" or not path.parent.is_dir():
        raise ValueError(text)
    return path


_CHIP, _MODE = choice("chip", _LIBRARIES), choice("mode", EXACT_BITS)
_GROUPING = choice("grouping", _GROUPINGS)
_KEPT: Option[Path | None] = Option("bmodel", None, _bmodel_path, "a .bmodel file in a folder that exists")


class TpuSimulator(Runtime):
    name = "tpu-simulator"

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        given = parse_options(self.name, options, [_CHIP, _MODE, _GROUPING, _KEPT, THREADS, TIMEOUT])
        return _Simulated(
            Workspace(artifact, given), given[_CHIP], given[_MODE], given[_GROUPING], given[_KEPT]
        )


def _require_computed_results(lowered: Path) -> None:
    text = lowered.read_text(errors="replace")
    returned = re.findall(r"%\w+", " ".join(re.findall(r"^ *return .*", text, re.MULTILINE)))
    if not set(re.findall(r'(%\w+) = "top.Weight"', text)).isdisjoint(returned):
        raise RuntimeUnavailable("a result depends on no input, and a bmodel would give zeros for it")


def _estimate(folder: Path) -> str:
    profiles = "".join(path.read_text(errors="replace") for path in folder.glob("compiler_profile_*.txt"))
    cycles = sum(map(int, re.findall(r"total_cycle:(\d+)", profiles)))
    milliseconds = sum(map(float, re.findall(r"runtime: ([\d.]+)ms", profiles)))
    if not cycles:
        return "the compiler gave no estimate of its cycles"
    return f"the compiler estimates {cycles:,} cycles ({milliseconds:.3g} ms) for a call"


def _keep(bmodel: Path, destination: Path) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".export-mlir-") as staging:
            Path(shutil.copy(bmodel, staging)).replace(destination)
    except OSError as error:
        raise ArtifactError(f"cannot write {destination}: {error.strerror}") from None


class _Simulated(Executable):
    def __init__(self, workspace: Workspace, chip: str, mode: str, grouping: str, kept: Path | None) -> None:
        self._workspace, self._mode, self._host = workspace, mode, _HOSTS[chip]
        announce(f"compiling a bmodel for {chip}")
        tools, folder, source = workspace.tools, workspace.folder, workspace.module.name
        for result, passes in _stages(chip, mode, grouping).items():
            flags = ["--mlir-disable-threading", "--mlir-print-debuginfo", *passes]
            words: list[str | Path] = [tools.program("tpuc-opt"), source, *flags, "-o", result]
            run_program(words, timeout=workspace.timeout, cwd=folder, environment=tools.environment)
            source = result
        _require_computed_results(folder / "tpu.mlir")
        self.precision = {"F16": "float16", "BF16": "bfloat16"}.get(mode)
        self.notes = (f"compiled for {chip} in {mode}; {_estimate(folder)}",)
        if kept:
            _keep(folder / _BMODEL, kept)
            self.notes += (f"kept the bmodel as {kept}",)
        self._model = workspace.model("simulator", _LIBRARIES[chip], folder / _BMODEL)

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        workspace = self._workspace
        if workspace.integers:  # The simulator does not show the tensors between its inputs and outputs.
            workspace.interpret(arguments, self._mode)
        return self._host.run(self._model, workspace.named(arguments), workspace.results)[0]


RUNTIME = TpuSimulator()
