import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import os
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from exporter.errors import UsageError
from exporter.frontend.modelfile.checkpoints import load_weights


def net(width=3):
    return nn.Sequential(collections.OrderedDict(fc=nn.Linear(2, width), norm=nn.BatchNorm1d(width)))


def filled(model, value):
    return {name: torch.full_like(tensor, value) for name, tensor in model.state_dict().items()}


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def values(model):
    return {number for tensor in model.state_dict().values() for number in tensor.flatten().tolist()}


STATE, OTHER = filled(net(), 7), filled(net(), 9)


@pytest.fixture
def load(tmp_path):
    def load(content, key="", model=None, **options):
        model = net() if model is None else model
        torch.save(content, tmp_path / "w.pt", **options)
        load.notices = load_weights(model, f"{tmp_path / 'w.pt'}{key}")
        return values(model)

    return load


@dataclasses.dataclass(slots=True)
class Config:
    content: object


class Colour(enum.Enum):
    RED = 1


class AttributeDict(dict):
    pass


class Image(torch.Tensor):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def settings():
    parent = argparse.Namespace(lr=0.1)
    parent.child = AttributeDict(parent=parent)
    return [
        parent, pathlib.Path("runs"), np.mean([0.9]), np.arange(3), np.random.default_rng(0), Config(1),
        collections.defaultdict(list, a=[1]), collections.deque([1]), datetime.datetime(2020, 1, 1),
        decimal.Decimal(1), functools.partial(max, 1), frozenset([1]), {(1, 2)}, b"", b"\xff",
        2**4000, 1j, range(3), "é", torch.float16, nn.ReLU, torch.ones(2).as_subclass(Image),
        Calls(max, torch.ones(1), 0), nn.CrossEntropyLoss(torch.ones(3)), {Colour.RED: 1, (1, 2): 3},
        functools.reduce(lambda rest, _: Config(rest), range(70), None), Colour.RED, bytearray(b"a"),
    ]  # fmt: skip


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_protocol_loads_whatever_is_beside_the_weights(load, monkeypatch, protocol, is_zip):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    assert load(STATE, **options) == {7}
    assert load({"settings": settings(), "model": OTHER}, **options) == {9}
    assert load.notices == []


def test_a_checkpoint_runs_no_code(load, tmp_path):
    mark = tmp_path / "mark"
    assert load({"model": STATE, "note": Calls(pathlib.Path.touch, mark)}) == {7}
    for call in (Calls(os.mkdir, str(mark)), Calls(exec, f"open({str(mark)!r}, 'w')")):
        with pytest.raises(UsageError, match="Nothing was run"):
            load({"model": STATE, "note": call})
    assert not mark.exists()


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": under("net.", STATE)},
        {"state_dict": under("model.", STATE) | {"criterion.weight": torch.ones(1)}},
        {"state_dict": STATE | {"val_acc.total": torch.ones(1), "loss_fn.weight": torch.ones(1)}},
        {"a": {"b": under("module.backbone._orig_mod.", STATE)}},
        {name.replace("fc.", "fc._orig_mod."): value for name, value in STATE.items()},
        under("module.", STATE) | {"n_averaged": torch.ones(())},
        STATE | {"epoch": 3, "optimizer": {"state": {0: {"exp_avg": torch.ones(1)}}}},
        {"student": STATE, "teacher": filled(net(5), 9)},
        under("student.", STATE) | under("teacher.", filled(net(5), 9)),
        [STATE, 3],
        AttributeDict(model=collections.defaultdict(None, STATE)),
        Config(STATE),
    ],
)
def test_the_state_dict_is_found(load, content):
    assert load(content) == {7}


def test_what_is_left_out_is_named(load):
    load({"state_dict": under("net.", STATE) | {"head.weight": torch.ones(1)}})
    assert load.notices == ["the weights are those under 'state_dict.net' in w.pt, without head.weight"]


def test_a_wrapper_takes_the_weights_of_what_it_wraps(load):
    assert load(STATE, model=nn.ModuleDict({"inner": net()})) == {7}


@pytest.mark.parametrize(
    ("content", "first", "second"),
    [
        ({"model": STATE, "ema": OTHER}, "model", "ema"),
        (
            {"state_dict": STATE, "callbacks": [Config({"ema": OTHER})]},
            "state_dict",
            "callbacks.0.content.ema",
        ),
        ({"s": under("student.", STATE) | under("teacher.", OTHER)}, "s.student", "s.teacher"),
        (STATE | under("ema.", OTHER), ".", "ema"),
        (STATE | under("module.", OTHER), ".", "module"),
        (STATE | {"model": OTHER}, ".", "model"),
    ],
)
def test_two_candidates_are_named_and_either_can_be_chosen(load, content, first, second):
    with pytest.raises(UsageError, match=r"2 state dicts.*--weights .*w\.pt:") as raised:
        load(content)
    assert repr(first) in str(raised.value) and repr(second) in str(raised.value)
    assert load(content, f":{first}") == {7}
    assert load(content, f":{second}") == load(content, f":{second.split('.')[-1]}") == {9}


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        ({"model": net(), "ema": STATE}, "", "2 state dicts"),
        ({"model": STATE, "ema": STATE}, "", "2 state dicts"),
        ({"model": net()}, "", "whole pickled.*could run code"),
        ({"model": STATE}, ":ema", "no state dict under 'ema'; try model"),
        ({"model": filled(net(5), 1), "ema": STATE}, ":model", "size mismatch"),
        (under("net.", STATE | {"fc2.weight": torch.ones(1)}), "", "the model has no fc2.weight"),
        (under("net.", {"fc.weight": STATE["fc.weight"]}), "", "the file lacks fc.bias"),
        (under("0.", STATE) | under("1.", filled(net(5), 1)), "", "of a larger model"),
        (STATE | {"fc.bias": np.ones(3)}, "", "fc.bias in .* needs numpy"),
        (STATE | {"fc.bias": torch.ones(3, device="meta")}, "", "does not fit"),
        ({"epoch": 3}, "", "holds a dict without tensors"),
    ],
)
def test_doubtful_weights_are_refused(load, content, key, message):
    with pytest.raises(UsageError, match=message):
        load(content, key)


def test_the_models_own_hooks_and_versions_apply(load):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel") * metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    state = collections.OrderedDict(kernel=torch.ones(1, 1))
    state._metadata = {"": {"version": 3}}
    assert load({"model": state, "step": {"count": torch.ones(1)}}, model=Versioned(1, 1, bias=False)) == {3}


def test_a_meta_model_gets_every_tensor_or_is_refused(load):
    saved, x = nn.LSTM(1, 2), torch.ones(3, 1)
    load(saved.state_dict(), model=(model := nn.LSTM(1, 2, device="meta")))
    assert torch.equal(model(x)[0], saved(x)[0])
    uncounted = {name: value for name, value in STATE.items() if "num_batches" not in name}
    assert load(uncounted, model=net().to("meta")) == {7, 0}
    model = net().to("meta")
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(UsageError, match="no checkpoint holds its table"):
        load(STATE, model=model)


def recompressed(path):
    torch.save(STATE, path.with_name("stored"))
    with (
        zipfile.ZipFile(path.with_name("stored")) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))


def without_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save([STATE, Config(1)], path)
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("save", [recompressed, without_checksums, lambda path: torch.save(STATE, path)])
@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_unusual_archives_load(tmp_path, save, name):
    save(tmp_path / name)
    load_weights(model := net(), tmp_path / name)
    assert values(model) == {7}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(STATE)), "a pickle that torch.save did not write"),
        (lambda path: np.savez(path, x=np.ones(1)), "a zip archive that torch.save did not write"),
        (lambda path: torch.jit.script(nn.Linear(1, 1)).save(path), "TorchScript"),
        (lambda path: path.write_bytes(b"GGUF" + bytes(40)), "neither a safetensors file nor"),
    ],
)
def test_an_intact_file_of_another_kind_is_explained(tmp_path, save, message):
    save(tmp_path / "w.npz")
    with pytest.raises(UsageError, match=message) as raised:
        load_weights(net(), tmp_path / "w.npz")
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("kept", [0.3, 0.995])
@pytest.mark.parametrize(
    "save", [torch.save, functools.partial(torch.save, _use_new_zipfile_serialization=False), save_file]
)
def test_a_truncated_file_is_called_so(tmp_path, save, kept):
    save(STATE, path := tmp_path / "w")
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(UsageError, match="truncated or damaged"):
        load_weights(net(), path)


def test_the_index_decides_where_a_tensor_comes_from(tmp_path):
    folder, model = tmp_path / "snapshot", nn.Linear(2, 1)
    folder.mkdir()
    save_file({"weight": torch.ones(1, 2)}, tmp_path / "blob")
    (folder / "a").symlink_to(tmp_path / "blob")
    save_file({"bias": torch.ones(1), "weight": torch.zeros(1, 2), "stale": torch.zeros(1)}, folder / "b")

    def load(**weight_map):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        load_weights(model, folder)

    load(weight="a", bias="b")
    assert values(model) == {1}
    for shard, message in [
        ("a", "bias is in a, but that shard lacks it"),
        ("../snapshot/b", "outside its folder"),
        (str(folder / "b"), "outside its folder"),
        ("c", "cannot read the weights"),
        ("model.safetensors.index.json", "neither a safetensors file"),
        (3, "not a shard index"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(weight="a", bias=shard)
    (folder / "model.safetensors").touch()
    with pytest.raises(UsageError, match=r"any of model\.safetensors, model\.safetensors\.index"):
        load(weight="a", bias="b")


DEPTH = 200_000


@pytest.mark.parametrize(
    "content",
    [
        b"}" + b"X\x01\0\0\0a}" * 500 + b"s" * 500,
        b"]" * 5000 + b"a" * 4999,
        b"})" + b"\x85" * DEPTH + b"Ns",  # A tuple as a key.
    ],
    ids=["dicts", "lists", "key"],
)
@pytest.mark.parametrize("start", [b"\x80\x02", b"\x80\x04N0"], ids=["as it is", "rewritten"])
def test_a_deep_checkpoint_is_refused(tmp_path, start, content):
    with zipfile.ZipFile(tmp_path / "w.pt", "w") as archive:
        archive.writestr("w/data.pkl", start + content + b".")
        archive.writestr("w/version", "3")
    with pytest.raises(UsageError, match="nested more than 100 deep"):
        load_weights(net(), tmp_path / "w.pt")


def test_a_checkpoint_that_holds_itself_loads(load):
    content = {"model": STATE}
    content["all"] = [content]
    assert load(content) == load(content, pickle_protocol=4) == {7}


def test_a_deep_index_or_header_is_refused(tmp_path):
    text = b'{"weight_map":' + b"[" * DEPTH + b"]" * DEPTH + b"}"
    (tmp_path / "w.index.json").write_bytes(text)
    (tmp_path / "w.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    for path in tmp_path.iterdir():
        with pytest.raises(UsageError, match=r"nested|invalid type"):
            load_weights(net(), path)
