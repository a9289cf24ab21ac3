"""A saved artifact needs nothing of this package: the code in docs/reference/targets.md runs it."""

import re

import numpy as np
import pytest
import torch

import exporter
from tests.paths import ROOT

GUIDE = ROOT / "docs" / "reference" / "targets.md"


@pytest.mark.parametrize("dynamic_shapes", [None, {"input": {0: "batch"}}])
def test_a_saved_artifact_runs_from_its_manifest(tmp_path, dynamic_shapes):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 3))
    tokens = torch.arange(6).reshape(3, 2)
    exporter.export(model, (tokens,), dynamic_shapes=dynamic_shapes).save(tmp_path / "out")
    (code,) = (
        it for it in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S) if "def run_on_xla" in it
    )
    assert "exporter" not in code
    namespace = {}
    exec(code, namespace)
    tokens = tokens[:2] if dynamic_shapes else tokens
    (result,) = namespace["run_on_xla"](tmp_path / "out", {"input": tokens.numpy()}).values()
    np.testing.assert_allclose(result, model(tokens).detach().numpy(), atol=1e-5)
