"""The form of the text, which needs no toolchain. tests/exporter/runtimes/toolchains/real runs it."""

import io
import re

import numpy as np
import pytest
import torch
from iree.compiler import ir as mlir

import exporter
from exporter.cli import main
from exporter.errors import UnsupportedError, UsageError
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets.ir_cases import graph_of
from tests.exporter.targets.narrow_cases import artifact_of
from tests.exporter.targets.tpu_cases import TPU_CASES


def assert_well_formed(artifact):
    """What TPU-MLIR takes for granted, and aborts without."""
    with mlir.Context() as context:
        context.allow_unregistered_dialects = True
        module = mlir.Module.parse(artifact.read("model.mlir").decode())
        attributes = module.operation.attributes
        assert attributes["module.state"].value == "TOP_F32"
        weights = np.load(io.BytesIO(artifact.read(attributes["module.weight_file"].value)))
        body = module.body.operations[0].regions[0].blocks[0]
        none, *operations, end = (it.operation for it in body.operations)
        assert none.name == "top.None"
        names = {}
        for operation in operations:
            name = re.fullmatch(r'loc\("([\w.]+)"\)', str(operation.location))[1]
            type = operation.result.type
            assert operation.name.startswith("top.") and name not in names
            assert str(type.element_type) == "f32" and 1 <= type.rank <= 4 and min(type.shape) > 0
            names[name] = operation.result
            if operation.name == "top.Weight":
                assert (weights[name].dtype, list(weights[name].shape)) == (np.float32, type.shape)
        assert all([use.owner.name for use in it.uses] == ["top.Input"] for it in body.arguments)
        listed = {
            key: [names[it.value] for it in attributes[f"exporter.{key}"]]
            for key in ("inputs", "outputs", "integers")
        }
        assert [it.owner.operands[0] for it in listed["inputs"]] == list(body.arguments)
        assert listed["outputs"] == list(end.operands)
        assert len(set(listed["outputs"])) == len(artifact.manifest.outputs)
        assert not {it.owner.name for it in listed["outputs"]} & {"top.Weight", "top.Input"}
        return weights


def test_the_form_of_a_sample_of_the_cases():
    groups = ("layers", "shape", "indexing", "conv", "pool", "empty", "elementwise-i8", "convert")
    cases = [it for group in groups for it in TPU_CASES[group][::3]]
    assert_well_formed(artifact_of(get_target("tpu-top"), graph_of(cases)[0]))


def test_weights_go_to_the_npz_whatever_their_names():
    model = torch.nn.Sequential()
    model.add_module('a "b"/é', torch.nn.Linear(3, 2))
    program = exporter.export(model, (torch.ones(1, 3),), target="tpu-top")
    weights = assert_well_formed(program.artifact)
    assert [it.name for it in program.manifest.inputs] == ["input"]
    np.testing.assert_array_equal(weights["a__b___.weight.0"], model[0].weight.detach().T)


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (lambda x: x + (2**24 + 1), torch.ones(2, dtype=torch.long), "16777217 exceeds that"),
        (lambda x: torch.nn.functional.dropout(x), torch.ones(2), "random bits"),
        (lambda x: x * 2, torch.ones(2).half(), "has no float16"),
    ],
)
def test_what_float32_cannot_hold_is_refused(function, x, reason):
    with pytest.raises(UnsupportedError, match=reason):
        exporter.export(function, (x,), target="tpu-top")


@pytest.mark.parametrize("option", [{"chip": "bm1"}, {"mode": "INT8"}, {"bmodel": "model.py"}, {"chips": ""}])
def test_a_bad_option_is_named(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        get_runtime("tpu-simulator", "tpu-top").load(None, option)


def test_without_the_toolchain_the_text_is_still_exported(tmp_path, monkeypatch, capsys, request):
    monkeypatch.setenv("EXPORT_MLIR_CACHE", str(tmp_path / "cache"))
    model = request.config.rootpath / "docs" / "examples" / "mlp.py"
    assert main([str(model), "--target", "tpu-top", "-o", str(tmp_path / "out")]) == 4
    error = capsys.readouterr().err
    assert "not checked" in error and "export-mlir toolchain install tpu" in error
    assert_well_formed(exporter.load(tmp_path / "out").artifact)
