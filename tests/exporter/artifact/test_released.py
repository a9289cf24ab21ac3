"""Artifacts that export-mlir 0.1.0 wrote. Only the source locations were edited, to make them relative."""

import pytest
import torch
from safetensors.torch import load_file

import exporter
from tests.paths import ROOT

RELEASED = ROOT / "tests" / "exporter" / "artifact" / "released"


def test_a_released_artifact_runs():
    weights = load_file(RELEASED / "forward" / "weights.safetensors")
    run = exporter.load(RELEASED / "forward").compile()
    for calls, batch in enumerate([5, 1], start=1):
        x = torch.linspace(-2, 2, batch * 3).reshape(batch, 3)
        y = (x @ weights["linear.weight"].T + weights["linear.bias"]).relu() * 2 + calls
        result = run(x, scale=2.0)
        torch.testing.assert_close(result["y"], y)
        assert result["shape"] == (2, None)


def test_a_released_checkpoint_resumes_with_the_losses_that_the_release_gave():
    step = exporter.load(RELEASED / "checkpoint").compile()
    x, labels = torch.arange(12.0).reshape(4, 3) / 8, torch.ones(4, 1)
    assert [step(x, labels).item() for _ in range(2)] == pytest.approx([0.25508603, 0.20036739], rel=1e-6)


@pytest.mark.parametrize("name", ["forward", "checkpoint"])
def test_a_released_manifest_is_saved_again_as_it_was_but_for_the_options(name, tmp_path):
    exporter.load(RELEASED / name).save(tmp_path)
    lines = (tmp_path / "manifest.json").read_text().splitlines()
    lines.remove('  "options": null,')
    assert lines == (RELEASED / name / "manifest.json").read_text().splitlines()
