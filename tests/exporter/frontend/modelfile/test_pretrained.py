"""Models that are named with hf: or timm:, and patterns in --dynamic."""

import pytest
import torch

import exporter
from conformance.suites.models.build import build
from exporter.cli import main
from exporter.errors import UsageError
from exporter.frontend.modelfile import load_model_file
from exporter.frontend.modelfile.inputs import parse_dynamic


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("bert", {"batch", "length"}), ("vit", {"batch"}), ("wav2vec2", {"batch", "samples"})],
)
def test_a_saved_model_needs_no_model_file(name, sizes, tmp_path, capsys):
    build(name)[0].save_pretrained(tmp_path / "saved")
    assert main([f"hf:{tmp_path / 'saved'}", "--target", "onnx", "-o", str(tmp_path / "out")]) == 0
    assert "the check also ran with batch = 1" in capsys.readouterr().out
    manifest = exporter.load(tmp_path / "out").manifest
    assert {symbol.name for symbol in manifest.symbols} == sizes and not manifest.path_sizes


def test_a_name_that_does_not_load_is_a_clear_error(tmp_path):
    with pytest.raises(UsageError, match="transformers cannot load"):
        load_model_file(f"hf:{tmp_path}")
    with pytest.raises(UsageError, match="needs the name of a model"):
        load_model_file("timm:")


def test_a_pattern_names_nested_inputs():
    tensors = dict.fromkeys(["ids", "past.0.keys", "past.0.values"], torch.ones(1, 2, 3))
    assert parse_dynamic(["past.*:2=seen"], tensors) == {
        "past.0.keys": {2: "seen"},
        "past.0.values": {2: "seen"},
    }
