"""A saved artifact needs nothing of this package: the code in docs/reference/targets.md runs it."""

import re

import numpy as np
import pytest
import torch

import exporter
from tests.paths import ROOT

GUIDE = ROOT / "docs" / "reference" / "targets.md"


def run_on_xla(folder, inputs):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S)
    (code,) = (block for block in blocks if "def run_on_xla" in block)
    assert "exporter" not in code
    namespace = {}
    exec(code, namespace)
    return list(namespace["run_on_xla"](folder, inputs).values())


def test_the_recipe_keeps_what_the_default_flags_of_xla_change(tmp_path):
    def fragile(x, wide):
        return (x + 1e8) - 1e8, x.bfloat16().float(), (x * 100).exp().log(), wide.amax(1)

    x, wide = torch.tensor([1.001, 2.003]), torch.ones(64, 4096)
    wide[:, 7] = torch.nan
    exporter.export(fragile, (x, wide)).save(tmp_path)
    results = run_on_xla(tmp_path, {"x": x.numpy(), "wide": wide.numpy()})
    for result, expected in zip(results, fragile(x, wide), strict=True):
        np.testing.assert_array_equal(result, expected.numpy())


@pytest.mark.parametrize("dynamic_shapes", [None, {"input": {0: "batch"}}])
def test_a_saved_artifact_runs_from_its_manifest(tmp_path, dynamic_shapes):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 3))
    tokens = torch.arange(6).reshape(3, 2)
    exporter.export(model, (tokens,), dynamic_shapes=dynamic_shapes).save(tmp_path / "out")
    tokens = tokens[:2] if dynamic_shapes else tokens
    (result,) = run_on_xla(tmp_path / "out", {"input": tokens.numpy()})
    np.testing.assert_allclose(result, model(tokens).detach().numpy(), atol=1e-5)
