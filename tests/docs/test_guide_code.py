"""The Python blocks of the guides run as they are written, and their own assertions hold."""

import re

import numpy as np
import pytest
import torch

import exporter
from tests.paths import ROOT


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def run_guide(name):
    """Runs the page's Python blocks in order, and returns the names that they define."""
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text("utf-8"), re.S):
        exec(compile(block, name, "exec"), namespace)
    return namespace


def test_the_tour():
    names = run_guide("getting-started/tour.md")
    torch.testing.assert_close(names["outputs"], names["model"](*names["example_inputs"]))


def test_the_gradients_guide():
    names = run_guide("how-to/gradients.md")
    assert list(names["gradients"]) == ["0.weight", "0.bias", "2.weight", "2.bias", "input"]
    assert names["report"].passed


def test_the_serving_guide():
    model = torch.nn.Linear(8, 4)
    program = exporter.export(
        model, (torch.ones(2, 8),), target="onnx", dynamic_shapes={"input": {0: "batch"}}
    )
    program.save("out/mlp-onnx")
    outputs = run_guide("how-to/serving.md")["outputs"]
    np.testing.assert_allclose(outputs, model(torch.ones(5, 8)).detach().numpy(), atol=1e-6)


def test_the_entries_guide():
    assert list(run_guide("how-to/entries.md")["run"]) == ["encode", "score"]


def test_the_loop_of_the_generating_guide_gives_the_models_tokens():
    names = run_guide("how-to/generating.md")
    assert names["sequence"] == names["tokens"][0].tolist()


def test_the_quantizing_guide():
    assert run_guide("how-to/quantizing.md")["report"].costs[0].decibels > 10


def test_the_sharding_guide():
    assert run_guide("how-to/sharding.md")["program"].manifest.mesh == {"data": 2, "model": 2}
