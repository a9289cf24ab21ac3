"""`--quantize`, `--calibration`, and the layers that `trace` ranks."""

import json

import numpy as np
import pytest

MODEL = """
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).eval()
example_inputs = (torch.randn(2, 32),)
"""


def test_calibration_sets_the_scales(cli, model_file):
    rows = np.zeros((5, 32))
    rows[4, :2] = -10, 15.5  # In the last batch, which is not full.
    np.save("rows.npy", rows)
    ended = cli(
        model_file(MODEL), "-t", "ethos-u", "--quantize", "int8", "--calibration", "rows.npy", "--json"
    )
    result = json.loads(ended.out)
    assert result["check"]["passed"] and result["check"]["costs"][0]["name"] == "output"
    assert result["inputs"][0]["quantization"]["scale"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantize", "int8", "--calibration", "narrow.npy"], "not rows of the example's [2, 32]"),
        (["--quantize", "int8", "--calibration", "missing.npz"], "cannot read missing.npz"),
        (["--quantize", "int8", "--gradients"], "is for inference"),
    ],
)
def test_a_bad_call(cli, model_file, flags, message):
    np.save("narrow.npy", np.zeros((4, 3)))
    ended = cli(model_file(MODEL), *flags)
    assert ended.code == 2 and message in " ".join(ended.err.split())


@pytest.mark.parametrize("recipe", ["int8", "int4-weights"])
def test_trace_ranks_the_layer_with_an_outlier_first(cli, model_file, recipe):
    outlier = "model[2].weight.data[:, 0] = 100\nmodel[0].bias.data[0] = -50\n"
    result = json.loads(cli("trace", model_file(MODEL + outlier), "--quantize", recipe, "--json").out)
    assert [layer["name"] for layer in result["layers"]] == ["2", "0"] and result["check"]["passed"]
