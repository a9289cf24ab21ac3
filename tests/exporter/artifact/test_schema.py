import json

import jsonschema
import pytest
import torch
from torch import nn

import exporter
from exporter.artifact.schema import manifest_schema, schema_text
from tests.paths import ROOT

RELEASED = ROOT / "tests" / "exporter" / "artifact" / "released"


@pytest.fixture(scope="module")
def validator():
    checker = jsonschema.Draft202012Validator
    checker.check_schema(manifest_schema())
    return checker(manifest_schema())


def test_the_published_schema_is_current():
    published = (ROOT / "docs" / "manifest.schema.json").read_text()
    assert published == schema_text(), "run `make docs`"


def test_every_key_has_a_description():
    schema = manifest_schema()
    for record in (schema, *schema["$defs"].values()):
        assert record["description"]
        assert [
            key for key, entry in record.get("properties", {}).items() if "description" not in entry
        ] == []


def guarded(x, ids, limit):
    rows = x[:-1] if x.shape[0] % 2 else x
    return torch.fft.fft(rows.clamp(max=limit)), x.index_select(0, ids), slice(1, None), x.dtype


def training_step():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    return exporter.export_train_step(model, nn.MSELoss(), optimizer, (torch.ones(4, 3),), torch.ones(4, 2))


PROGRAMS = {
    "guards": lambda: exporter.export(
        guarded, (torch.ones(5, 2), torch.tensor([1]), float("inf")), dynamic_shapes={"x": {0: "n"}}
    ),
    "padded gradients": lambda: exporter.export_gradients(
        lambda x: x[x > 0], (torch.ones(3).requires_grad_(),)
    ),
    "narrowed": lambda: exporter.export(lambda x: (x + 1, x[:0]), (torch.arange(3),), target="tosa"),
    "no weights": lambda: exporter.export(nn.Linear(2, 2, device="meta"), (torch.ones(2, device="meta"),)),
    "training step": training_step,
    "released": lambda: exporter.load(RELEASED / "checkpoint"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_real_manifests_fit_the_schema_and_load_as_they_were(name, validator, tmp_path):
    program = PROGRAMS[name]()
    program.save(tmp_path)
    validator.validate(json.loads((tmp_path / "manifest.json").read_text()))
    assert exporter.load(tmp_path).manifest == program.manifest


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": 2},
        {"kind": "other"},
        {"guards": [["eval", "batch"]]},
        {"guards": [["not", ["le", "batch"]]]},
        {"results": {"kind": "tuple"}},
        {"inputs": [{"name": "x", "role": "input", "dtype": "float32", "shape": [-1]}]},
    ],
)
def test_the_schema_refuses_a_damaged_manifest(change, validator):
    data = json.loads((RELEASED / "forward" / "manifest.json").read_text())
    assert validator.is_valid(data)
    assert not validator.is_valid(data | change)
