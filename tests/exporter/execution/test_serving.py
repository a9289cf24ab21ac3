"""Artifacts run in a process that can import only the packages that serving is documented to need."""

import json
import subprocess
import sys

import numpy as np
import torch
from torch import nn

import exporter
from tests.paths import ROOT

SERVING = ["exporter", "msgspec", "numpy", "onnxruntime", "safetensors"]
COMMAND_LINE = ["click", "rich"]
ONLY = """
import sys

class Only:
    def find_spec(self, name, path, target=None):
        package = name.partition(".")[0]
        if package not in {*sys.stdlib_module_names, *%r} and not package.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(f"{name} is not installed here", name=name)

sys.meta_path.insert(0, Only())
sys.path.insert(0, %r)
"""


def run_with_only(packages, code, folder):
    script = ONLY % (packages, str(ROOT)) + code
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, batch, dtype):
        self.total += batch["x"].sum(0)
        batch["x"].neg_()
        return {"best": self.total.to(dtype).max(0), "dtype": dtype}


def test_python_serves_and_trains_without_torch(tmp_path):
    example = ({"x": torch.ones(3, 2)}, torch.float64)
    shapes = {"batch": {"x": {0: "n"}}}
    exporter.export(Counter(), example, target="onnx", dynamic_shapes=shapes).save(tmp_path / "counter")
    checkpoint = ROOT / "tests" / "exporter" / "artifact" / "released" / "checkpoint"
    code = f"""
import json, numpy as np, exporter
run = exporter.load("counter").compile()
run.state["total"] = run.state["total"] + np.float32([0, 10])
x = np.float32([[1, 2], [3, 4]])
result = run({{"x": x}}, "float64")
step = exporter.load({str(checkpoint)!r}).compile()
batch = np.arange(12, dtype="float32").reshape(4, 3) / 8, np.ones((4, 1), "float32")
losses = [step(*batch)]
step.save("resumed")
losses.append(exporter.load("resumed").compile()(*batch))
print(json.dumps({{
    "best": [result["best"].values.item(), result["best"].indices.item(), result["best"].values.dtype.name],
    "dtype": result["dtype"], "x": x.tolist(), "total": run.state["total"].tolist(),
    "losses": [round(loss.item(), 4) for loss in losses],
}}))
"""
    assert run_with_only(SERVING, code, tmp_path) == {
        "best": [16, 1, "float64"],
        "dtype": "float64",
        "x": [[-1, -2], [-3, -4]],
        "total": [4, 16],
        "losses": [0.2551, 0.2004],
    }


def test_the_run_command_needs_no_torch_even_for_complex_and_bfloat16(tmp_path):
    example = (torch.tensor([1j]), torch.ones(1, dtype=torch.bfloat16))
    exporter.export(lambda z, x: (z * z, x + x), example, target="onnx").save(tmp_path / "saved")
    np.savez(tmp_path / "inputs.npz", z=np.complex64([1 + 2j]), x=np.float32([1.5]))
    code = "from exporter.cli import main; sys.exit(main('run saved --inputs inputs.npz --json'.split()))"
    half = ["ml_dtypes", "onnx", "google", "typing_extensions"]
    result = run_with_only([*SERVING, *COMMAND_LINE, *half], code, tmp_path)
    assert [output["values"] for output in result["outputs"]] == [[[-3, 4]], [3]]
