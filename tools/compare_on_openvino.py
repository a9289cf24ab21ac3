"""Runs torch.onnx's export on OpenVINO, for each OpInfo entry that a report of ours has as wrong there.

    mlir-conformance ops --target onnx --runtime openvino --modes forward --no-known-faults --out OUT
    python -m tools.compare_on_openvino OUT/report.json

The peer is judged by the same check, on the sample that failed. Exits with 1 if the peer passes one.
"""

from __future__ import annotations

import argparse
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from conformance.harness import oracle
from conformance.reports.report import read_report
from conformance.results import Verdict
from conformance.suites.ops.suite import load_sample
from exporter.runtimes.openvino import openvino

from .compare_onnx import export_with_peer


class _AsModule(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


class _Peer:
    """A runtime that leaves our artifact aside, and runs torch.onnx's export of the same function."""

    def __init__(self, case: oracle.Case) -> None:
        self._names = [f"x{place}" for place in range(len(case.args))]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            model = _AsModule(case.model).eval()
            export_with_peer(model, tuple(case.args), path, input_names=self._names, external_data=False)
            self._binary = path.read_bytes()

    def compile(
        self, folder: Path, options: dict[str, str]
    ) -> Callable[[list[np.ndarray]], Sequence[np.ndarray]]:
        core = openvino.Core()
        compiled = core.compile_model(
            core.read_model(self._binary), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
        read = {name for port in compiled.inputs for name in port.names}

        def run(arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
            return compiled({k: x for k, x in zip(self._names, arrays, strict=True) if k in read}).to_tuple()

        return run


def peer_verdict(name: str, dtype: str, seed: int, index: int) -> str:
    case = oracle.Case(*load_sample(name, dtype, "forward", seed, index), seed=seed)
    try:
        peer = _Peer(case)
    except torch.onnx.OnnxExporterError:
        return "not exported"
    return oracle.judge_on(case, "onnx", peer).verdict.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", type=Path)
    report, verdicts = read_report(parser.parse_args().report), []
    for result in (row.result for row in report.rows):
        if result.verdict is Verdict.WRONG and (sample := re.search(r"^sample (\d+)", result.detail, re.M)):
            verdicts.append(peer_verdict(result.case, result.dtype, report.jobs[0].seed, int(sample[1])))
            print(f"{result.case:45} torch.onnx: {verdicts[-1]}", flush=True)
    print(f"of {len(verdicts)} wrong entries, torch.onnx passes {verdicts.count('pass')}")
    raise SystemExit("pass" in verdicts)


if __name__ == "__main__":
    main()
