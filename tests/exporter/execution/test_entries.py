"""Several methods of one module, with shared weights and state."""

import json

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import exporter
from exporter.artifact.schema import manifest_schema
from exporter.runtimes import get_runtime

X = torch.arange(4.0)
BOTH = {"encode": (X,), "step": (X + 1,)}


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.only_for_step = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("count", torch.tensor(0))
        self.memory = torch.zeros(4)

    def encode(self, x):
        self.memory = self.shared(x)

    def step(self, x):
        self.count += 1
        return self.only_for_step(self.shared(x) + self.memory) * self.count


def built(kind=Memory):
    torch.manual_seed(0)
    return kind().eval().requires_grad_(False)


@pytest.mark.parametrize("target", ["stablehlo", "onnx", "linalg", "tosa"])
def test_entries_share_their_state_through_a_saved_artifact(target, tmp_path):
    model = built()
    program = exporter.export_entries(model, BOTH, target=target)
    assert exporter.check(program, model, BOTH).passed
    program.save(tmp_path)
    run = exporter.load(tmp_path).compile()
    first = run["step"](X)
    torch.testing.assert_close(first, model.step(X))
    assert run["encode"](X) is model.encode(X) is None
    torch.testing.assert_close(run["step"](X), model.step(X))
    assert run.state["count"] == 2
    run.reset()
    assert torch.equal(run["step"](X), first)


def test_the_manifest_has_version_2_and_each_weight_is_stored_once(tmp_path):
    model = built()
    for _ in range(2):  # The second save replaces the first.
        exporter.export_entries(model, BOTH, target="onnx").save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    jsonschema.validate(manifest, manifest_schema())
    assert manifest["format_version"] == 2
    taken = {name: {spec["name"] for spec in entry["inputs"]} for name, entry in manifest["entries"].items()}
    assert "only_for_step.weight" in taken["step"] - taken["encode"]
    assert set(exporter.load(tmp_path).artifact.weights) == {*model.state_dict(), "memory"}
    assert not list(tmp_path.glob("*.data"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m["entries"].update({"../x": m["entries"].pop("step")}), "plain name"),
        (lambda m: m["entries"]["step"]["inputs"][1].update(shape=[5]), "do not agree"),
        (lambda m: m.update(zeros=["absent"]), "no entry takes"),
        (lambda m: m.update(kind="generator"), "generation"),
        (lambda m: m.update(format_version=4), "newer"),
    ],
)
def test_a_damaged_manifest_is_refused(damage, message, tmp_path):
    exporter.export_entries(built(), BOTH).save(tmp_path)
    damage(manifest := json.loads((tmp_path / "manifest.json").read_text()))
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(exporter.ArtifactError, match=message):
        exporter.load(tmp_path)


class Vendor:
    """Written to the protocol of one function. With `stale`, it keeps the buffers of its first call."""

    def __init__(self, stale=False):
        self.stale, self.versions = stale, []

    def compile(self, folder, options):
        artifact, first = exporter.load(folder).artifact, {}
        self.versions.append((artifact.manifest.format_version, artifact.manifest.module))
        executable = get_runtime(None, "onnx").load(artifact, {})
        kept = [self.stale and spec.name == "memory" for spec in artifact.manifest.inputs]
        return lambda arrays: executable(
            [first.setdefault(at, x) if kept[at] else x for at, x in enumerate(arrays)]
        )


def test_a_vendor_gets_each_entry_as_an_artifact_of_version_1():
    model, vendor = built(), Vendor()
    assert exporter.check(
        exporter.export_entries(model, BOTH, target="onnx"), model, BOTH, runtime=vendor
    ).passed
    assert vendor.versions == [(1, "model.onnx")] * 2


def test_the_check_finds_state_that_a_runtime_does_not_follow():
    model = built()
    calls = [("step", (X,)), ("encode", (X,)), ("step", (X,))]
    report = exporter.check(
        exporter.export_entries(model, BOTH, target="onnx"), model, calls, runtime=Vendor(True)
    )
    assert [(row.call, row.name) for row in report.failures] == [(2, "step: output")]


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_embedding_leaves_out_what_another_entry_updates(target):
    model = built()
    program = exporter.export_entries(model, BOTH, target=target, embed_weights=True)
    assert set(program.artifact.weights) == {"count", "memory"}
    assert exporter.check(program, model, BOTH).passed


def test_each_entry_has_its_own_dynamic_sizes():
    model, entries = built(), {"encode": (X,), "step": (torch.ones(3, 4),)}
    program = exporter.export_entries(
        model, entries, target="onnx", dynamic_shapes={"step": {"x": {0: "batch"}}}
    )
    report = exporter.check(program, model, entries)
    assert report.passed and len({row.shape for row in report.rows if row.name == "step: output"}) > 1


class Cursor(nn.Module):
    def __init__(self):
        super().__init__()
        self.place, self.rows = torch.tensor(0), torch.zeros(2, 4)

    def encode(self, x):
        self.rows.index_copy_(0, self.place[None], x[None])
        self.place += 1

    def step(self, x):
        return x * int(self.place)


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_python_reads_what_another_entry_updates_and_a_refused_call_changes_nothing(target):
    run = exporter.export_entries(built(Cursor), BOTH, target=target).compile()
    run["encode"](X)
    run["encode"](X)
    with pytest.raises(exporter.InvalidValue):
        run["encode"](X + 5)
    assert torch.equal(run["step"](X), X * 2)
    assert torch.equal(run.state["rows"], torch.stack([X, X]))


class Flag(nn.Module):
    ready = False

    def encode(self, x):
        self.ready = True

    def step(self, x):
        return x * 2 if self.ready else x


class Count(nn.Module):
    calls = 0

    def encode(self, x):
        self.calls += 1

    def step(self, x):
        return x * 2 if self.calls > 50 else x


class Optional(nn.Module):
    memory = None

    def encode(self, x):
        self.memory = x * 2

    def step(self, x):
        return x if self.memory is None else x + self.memory


@pytest.mark.parametrize(("kind", "name"), [(Flag, "ready"), (Count, "calls"), (Optional, "memory")])
def test_python_state_between_entries_is_refused(kind, name):
    with pytest.raises(exporter.UnsupportedError, match=rf"step and encode .* state in Python \({name}\)"):
        exporter.export_entries(built(kind), BOTH)


def test_state_that_exists_after_a_first_call_is_shared():
    (model := built(Optional)).encode(X * 0)
    assert exporter.check(exporter.export_entries(model, BOTH), model, BOTH).passed


def test_a_view_of_what_another_entry_updates_is_refused():
    class View(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole = torch.zeros(2, 4)
            self.row = self.whole[0]

        def encode(self, x):
            self.whole.add_(x)

        def step(self, x):
            return x + self.row

    with pytest.raises(exporter.UnsupportedError, match="whole, which shares its memory with row"):
        exporter.export_entries(built(View), BOTH)


def test_a_cache_of_transformers_is_named_by_its_attribute_path():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=1), 8)
            self.cache.early_initialization(1, 1, 4, torch.float32, "cpu")

        def forward(self, x):
            return self.cache.update(x.reshape(1, 1, 1, 4), -x.reshape(1, 1, 1, 4), 0)[0].sum(2)

    model = built(Cached)
    program = exporter.export_entries(model, {"forward": (X,)})
    assert {"cache.layers.0.keys", "cache.layers.0.values"} < set(program.manifest.state)
    assert exporter.check(program, model, {"forward": (X,)}).passed


def test_arrays_in_and_a_weight_that_is_set_reach_every_entry():
    run = exporter.export_entries(built(), BOTH, target="onnx").compile()
    run.state["shared.weight"], run.state["shared.bias"] = np.zeros((4, 4), "f"), np.ones(4, "f")
    run["encode"](X.numpy())
    assert isinstance(run.state["memory"], np.ndarray) and run.state["memory"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exporter.export_entries(built(), {"absent": (X,)}), "Memory has no method 'absent'"),
        (lambda: exporter.export_entries(built(), {}), "must be a dict"),
        (lambda: exporter.export_entries(torch.sin, BOTH), "methods of a torch.nn.Module"),
        (
            lambda: exporter.export_entries(built(), BOTH, dynamic_shapes={"x": {0: "n"}}),
            "among encode, step",
        ),
        (lambda: exporter.export_entries(built(), BOTH).compile()["other"], "its entries are encode, step"),
        (lambda: exporter.check(exporter.export_entries(built(), BOTH), built(), (X,)), "a dict by name"),
    ],
)
def test_a_bad_call_names_its_cause(call, message):
    with pytest.raises(exporter.UsageError, match=message):
        call()
