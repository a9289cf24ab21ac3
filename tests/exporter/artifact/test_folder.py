import dataclasses
import gc
import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch

from exporter.artifact import folder as folders
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Manifest, SymbolSpec, TensorSpec
from exporter.errors import ArtifactError


def make(weights=None, files=None):
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)} if weights is None else weights
    files = files or {"model.mlir": b"module {}", "extra.data": [b"ab", np.ones(2, np.uint8)]}
    stored = [TensorSpec(name, "parameter", array.dtype.name, array.shape) for name, array in weights.items()]
    manifest = Manifest(
        "stablehlo", "gradients", next(iter(files)),
        inputs=(TensorSpec("x", "input", "int64", ("n", ["add", "n", 1]), value_range=(0, "n")), *stored),
        outputs=(TensorSpec("grad.x", "gradient", "float32", ("n", 2), of="x", logical_dtype="complex64"),),
        arguments={"tensor": "x"}, results={"value": None},
        symbols=(SymbolSpec("n", 1, None),), guards=(["le", "n", 9],), notices=("é \"quoted\"",),
    )  # fmt: skip
    return Artifact(manifest, files, weights)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def saved(tmp_path):
    folders.write(make(), tmp_path / "a b" / "é")
    return tmp_path / "a b" / "é"


def test_everything_survives_a_round_trip(tmp_path):
    grid = np.arange(24).reshape(2, 3, 4)
    weights = {
        "odd": np.array([True, False, True]),
        "bf16": grid.astype(ml_dtypes.bfloat16).transpose(2, 0, 1),
        "scalar": np.array(7),
        "empty": np.zeros((0, 2), np.float16),
        'strided "é"': grid.astype(np.float64)[:, ::-1, ::2],
        "broadcast": np.broadcast_to(np.float32(3), (2, 2)),
    }
    artifact = make(weights)
    folders.write(artifact, tmp_path)
    loaded = folders.read(tmp_path)
    assert loaded.manifest == artifact.manifest
    assert loaded.read("extra.data") == b"ab\1\1"
    by_library = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    for name, array in weights.items():
        np.testing.assert_array_equal(loaded.weights[name], array, strict=True)
        assert loaded.weights[name].flags.aligned
        assert by_library[name].double().tolist() == array.astype(np.float64).tolist()


def test_weights_are_not_copied_whole_in_either_direction(tmp_path):
    large = np.broadcast_to(np.arange(4096, dtype=np.float32), (2, 2048, 4096))
    tracemalloc.start()
    try:
        folders.write(make({"w": large}), tmp_path)
        loaded = folders.read(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes * 0.6
    assert np.array_equal(loaded.weights["w"], large)


def edit_manifest(change):
    def damage(folder):
        data = json.loads((folder / "manifest.json").read_text())
        change(data)
        (folder / "manifest.json").write_text(json.dumps(data))

    return damage


def truncate(name, keep):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:keep])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(lambda data: data.update(format_version=4)), "format version 4, which is newer"),
        (edit_manifest(lambda data: data.update(format_version="1")), "no valid format_version"),
        (
            edit_manifest(lambda data: data.pop("outputs")),
            "manifest.json is damaged.*missing required field `outputs`",
        ),
        (edit_manifest(lambda data: data.update(inputs=3)), r"Expected `array`, got `int` - at `\$.inputs`"),
        (edit_manifest(lambda data: data.update(module="../model.mlir")), "module '../model.mlir'"),
        (edit_manifest(lambda data: data["files"].update({"../x": None})), "'../x' is not a plain name"),
        (edit_manifest(lambda data: data.update(guards=[["eval", "n"]])), "not a size expression"),
        (edit_manifest(lambda data: data.update(guards=[["le", "n"]])), "not a size expression"),
        (edit_manifest(lambda data: data.update(symbols=[])), "'n', which is not among the symbols"),
        (edit_manifest(lambda data: data.update(arguments={"tensor": "y"})), "arguments.*'y'"),
        (edit_manifest(lambda data: data.update(results={"kind": "tuple", "items": [3]})), "results"),
        (edit_manifest(lambda data: data["inputs"][1].update(name="x")), "2 inputs are named 'x'"),
        (
            edit_manifest(lambda data: data["inputs"][1].update(role="weight")),
            r"'weight' - at `\$.inputs\[1\].role`",
        ),
        (edit_manifest(lambda data: data["inputs"][1].update(role="output")), "role of 'w' is 'output'"),
        (
            edit_manifest(lambda data: data["inputs"][1].update(shape=[-2, 3])),
            r">= 0 - at `\$.inputs\[1\].shape",
        ),
        (edit_manifest(lambda data: data["inputs"][0].update(value_range=[0])), r"inputs\[0\].value_range"),
        (edit_manifest(lambda data: data["inputs"][1].update(reshaped_from=[5])), "cannot be reshaped from"),
        (edit_manifest(lambda data: data.update(kind="other")), r"'other' - at `\$.kind`"),
        (
            edit_manifest(lambda data: data.update(results={"kind": "tuple"})),
            "not a tensor, a value or a container",
        ),
        (edit_manifest(lambda data: data.update(missing_weights="w")), r"at `\$.missing_weights`"),
        (
            edit_manifest(lambda data: data["inputs"][0].update(dtype="object")),
            r"'object' - at `\$.inputs\[0\].dtype`",
        ),
        (
            edit_manifest(lambda data: data["inputs"][0].update(logical_dtype="load")),
            r"'load' - at `\$.inputs\[0\].logical_dtype`",
        ),
        (edit_manifest(lambda data: data["inputs"][1].update(shape=[3, 2])), r"'w' is float32\[2, 3\], but"),
        (
            edit_manifest(lambda data: data["inputs"][1].update(name="v")),
            "safetensors is damaged: it lacks 'v'",
        ),
        (edit_manifest(lambda data: data["inputs"].pop()), "holds 'w', which the manifest does not list"),
        (truncate("manifest.json", 50), "manifest.json is damaged"),
        (truncate("weights.safetensors", -1), "weights.safetensors is damaged: it is truncated"),
        (truncate("weights.safetensors", 0), "weights.safetensors is damaged"),
        (truncate("extra.data", 1), "extra.data is damaged: it has 1 bytes"),
        (truncate("model.mlir", 0), "model.mlir is damaged: it is empty"),
        (lambda folder: (folder / "model.mlir").unlink(), "model.mlir is missing"),
        (lambda folder: (folder / "weights.safetensors").unlink(), "weights.safetensors is missing"),
        (lambda folder: (folder / "manifest.json").unlink(), "not an artifact"),
    ],
)
def test_damage_is_refused_by_name(saved, damage, message):
    damage(saved)
    with pytest.raises(ArtifactError, match=message):
        folders.read(saved)


def test_files_may_be_edited_by_hand(saved):
    (saved / "model.mlir").write_text("// mine\nmodule {}")
    manifest = saved / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert folders.read(saved).read("model.mlir") == b"// mine\nmodule {}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_module_is_read_in_an_editors_encoding(saved, encoding):
    (saved / "model.mlir").write_text("// é\nmodule {}", encoding)
    loaded = folders.read(saved)
    assert loaded.read("model.mlir") == "// é\nmodule {}".encode()
    assert (folders.as_folder(loaded) / "model.mlir").read_bytes() == loaded.read("model.mlir")


def test_unknown_keys_are_ignored(saved):
    def add_keys(data):
        for record in (data, data["inputs"][0], data["symbols"][0], data["arguments"]):
            record["from_the_future"] = [1]

    edit_manifest(add_keys)(saved)
    assert folders.read(saved).manifest == make().manifest


def test_replacing_keeps_the_users_files_and_drops_the_old_artifacts(saved):
    (saved / "notes").mkdir()
    (saved / "notes" / "todo.txt").write_text("mine")
    folders.write(make(files={"model.onnx": b"new"}), saved)
    assert set(contents(saved)) == {
        "manifest.json",
        "weights.safetensors",
        "model.onnx",
        "notes",
        "notes/todo.txt",
    }


def test_a_users_file_is_never_overwritten(saved, tmp_path):
    (saved / "model.onnx").write_text("mine")
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    before = contents(tmp_path)
    for destination, message in [
        (saved, "model.onnx is not part of the artifact"),
        (tmp_path, "no readable artifact"),
        (saved.parent, "no readable artifact"),
        (saved / "model.onnx", "is not a folder"),
        (saved / "model.onnx" / "below", "cannot write"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            folders.write(make(files={"model.onnx": b"new"}), destination)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing_move", range(7))
def test_an_interrupted_write_leaves_the_earlier_artifact(saved, monkeypatch, failing_move):
    before, moves, replace = contents(saved), iter(range(100)), os.replace

    def interrupt(source, destination):
        replace(source, destination)
        if next(moves) == failing_move:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        folders.write(make({}, {"model.mlir": b"new"}), saved)
    assert contents(saved) == before


def test_a_full_disk_leaves_nothing_behind(saved):
    def fail():
        raise OSError(28, "No space left on device")

    before = contents(saved.parent)
    for destination in (saved, saved.parent / "new"):
        with pytest.raises(ArtifactError, match="No space left"):
            folders.write(make(files={"model.mlir": fail}), destination)
    assert contents(saved.parent) == before


def test_a_loaded_artifact_can_be_saved_over_itself(saved):
    before = contents(saved)
    folders.write(folders.read(saved), saved)
    assert contents(saved) == before


def test_a_loaded_artifact_outlives_a_later_export_to_its_folder(saved):
    before, loaded = contents(saved), folders.read(saved)
    assert folders.as_folder(loaded) == saved
    folders.write(make({"w": np.zeros((2, 3), np.float32)}, {"model.mlir": b"other"}), saved)
    temporary = folders.as_folder(loaded)
    assert contents(temporary) == before
    del loaded
    gc.collect()
    assert not temporary.exists()


def test_an_artifact_without_weights_says_so(tmp_path):
    folders.write(dataclasses.replace(make(), weights={}), tmp_path)
    with pytest.raises(ArtifactError, match=r"without weights.*no value for w"):
        folders.read(tmp_path).require_weights()
