"""Compares our ONNX with torch.onnx's: nodes, mobile partitions, size after quantisation, and latency.

    python -m tools.compare_onnx [MODEL ...] [--parts form,quantised,latency] [--keep FOLDER]

Latencies are the fastest of interleaved runs on one thread, as ratios to torch.onnx's in the same process.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.tools.mobile_helpers import usability_checker

import exporter
from exporter.runtimes.openvino import openvino

from .peer_models import BUILDERS, build

PEER = "torch.onnx"
PARTS = ("form", "quantised", "latency")
_SECONDS_EACH, _FEWEST_ROUNDS = 1.5, 8
Run = Callable[[], Any]


def export_with_peer(model: Any, args: tuple[Any, ...], path: Path, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, args, path, verbose=False, **options)


def _export_all(model: Any, inputs: tuple[torch.Tensor, ...], folder: Path) -> dict[str, Path]:
    paths = {name: folder / name / "model.onnx" for name in (PEER, "default", "plain")}
    if not paths[PEER].exists():
        export_with_peer(model, inputs, paths[PEER])
    for name in ("default", "plain"):
        exporter.export(model, inputs, target="onnx", plain=name == "plain").save(paths[name].parent)
    return paths


def form_of(path: Path) -> tuple[int, int, int]:
    """The nodes, and the partitions that ONNX Runtime's mobile checker finds for NNAPI and for Core ML."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    checks = (usability_checker.check_nnapi_partitions, usability_checker.check_coreml_partitions)
    support = Path(usability_checker.__file__).parent / "coreml_supported_mlprogram_ops.md"
    nnapi, coreml = checks[0](model, True), checks[1](model, True, support.name)
    return len(model.graph.node), nnapi.num_partitions, coreml.num_partitions


def quantised_megabytes(path: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(path, result := Path(folder, "model.onnx"))
        return result.stat().st_size / 1e6


def _on_onnxruntime(path: Path, arrays: list[np.ndarray]) -> Run:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, settings)
    feeds = {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feeds)[0]


def _on_openvino(path: Path, arrays: list[np.ndarray]) -> Run:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays)[0]


ENGINES = {"onnxruntime": _on_onnxruntime, "openvino": _on_openvino}


def fastest_seconds(runs: dict[str, Run]) -> dict[str, float]:
    best, rounds = dict.fromkeys(runs, float("inf")), 0
    deadline = time.perf_counter() + _SECONDS_EACH * len(runs)
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
        rounds += 1
    return best


def _latencies(engine: str, paths: dict[str, Path], inputs: tuple[torch.Tensor, ...], wanted: Any) -> str:
    runs = {name: ENGINES[engine](path, [x.numpy() for x in inputs]) for name, path in paths.items()}
    for name, run in runs.items():
        np.testing.assert_allclose(
            run(), wanted, atol=1e-3 * np.abs(wanted).max(), err_msg=f"{name} on {engine}"
        )
    seconds = fastest_seconds(runs)
    ratios = ", ".join(f"{name} {seconds[name] / seconds[PEER]:.2f}" for name in paths if name != PEER)
    return f"{engine}: {PEER} {seconds[PEER] * 1e3:.3g} ms, {ratios}"


def compare(name: str, parts: list[str], folder: Path) -> None:
    model, inputs = build(name)
    paths = _export_all(model, inputs, folder / name)
    print(name, flush=True)
    if "form" in parts:
        forms = ", ".join(f"{key} {'/'.join(map(str, form_of(path)))}" for key, path in paths.items())
        print(f"  nodes/NNAPI/Core ML: {forms}", flush=True)
    if "quantised" in parts and name == "minilm":
        sizes = ", ".join(f"{key} {quantised_megabytes(path):.2f}" for key, path in paths.items())
        print(f"  MB after quantize_dynamic: {sizes}", flush=True)
    for engine in ENGINES if "latency" in parts else ():
        with torch.no_grad():
            print(f"  {_latencies(engine, paths, inputs, model(*inputs).numpy())}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(BUILDERS)}")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--keep", type=Path, help="a folder for the files; torch.onnx's are reused from it")
    options = parser.parse_args()
    if unknown := (set(options.models) - BUILDERS.keys()) | (set(options.parts.split(",")) - set(PARTS)):
        parser.error(f"unknown model or part {min(unknown)}")
    for name in options.models or BUILDERS:
        with contextlib.ExitStack() as stack:
            folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            compare(name, options.parts.split(","), folder)


if __name__ == "__main__":
    main()
