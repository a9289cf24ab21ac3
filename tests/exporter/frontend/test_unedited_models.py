"""Small models in the styles of public bug reports, each as its author wrote it."""

from pathlib import Path

import pytest

import exporter
from exporter.frontend.modelfile import load_model_file

FILES = sorted(Path(__file__).with_name("models").glob("*.py"))


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_model_passes_on_its_other_inputs(path, export, target):
    file = load_model_file(path)
    with file.active():
        # Without a parameter, only an input has a gradient.
        args = [x.requires_grad_(not list(file.model.parameters())) for x in file.args[:1]] + [*file.args[1:]]
        program = export(file.model, args, dynamic_shapes=file.dynamic_shapes, target=target)
        report = exporter.check(
            program, file.model, args, other_inputs=file.other_inputs, explore=target == "onnx"
        )
    assert report.passed, report
