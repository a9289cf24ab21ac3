import collections
import dataclasses

import pytest
import torch

import exporter

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    label: str


def model(x, batch, scale=1.0, *rest, mask=None, mode="sum"):
    total = x * scale + batch["pair"].low + rest[0]
    return {"best": total.max(0), "parts": [Pair(total, None), Result(x, mode)], 3: float("inf")}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    args = (torch.randn(2), {"pair": Pair(torch.randn(2), 7)}, 2.0, torch.randn(2))
    folder = tmp_path_factory.mktemp("structure") / "artifact"
    exporter.export(model, args, {"mask": None, "mode": "max"}, target="onnx").save(folder)
    return exporter.load(folder).compile(), args


def test_a_loaded_program_keeps_the_structure(call):
    run, args = call
    result, expected = run(*args, mode="max", mask=None), model(*args, mode="max")
    assert [spec.name for spec in run.manifest.inputs] == ["x", "batch.pair.low", "rest.0"]
    assert type(result["best"]) is type(expected["best"]) and result[3] == float("inf")
    torch.testing.assert_close((result["best"], result["parts"][0]), (expected["best"], expected["parts"][0]))
    assert isinstance(result["parts"][1], Result) and result["parts"][1].label == "max"


@pytest.mark.parametrize(
    ("index", "value", "words"),
    [
        (2, 3.0, "scale was fixed to 2.0"),
        (2, 2, "scale was fixed to 2.0"),
        (0, torch.ones(2, dtype=torch.float64), "x is float64"),
        (0, torch.ones(3), r"x has shape \[3\]"),
        (0, 1.0, "x must be a tensor"),
        (1, {"pair": Pair(torch.ones(2), 8)}, "batch.pair.high was fixed"),
        (1, {"other": 1}, r"batch must be a dict with the items \['pair'\]"),
    ],
)
def test_another_argument_is_an_error(call, index, value, words):
    run, args = call
    with pytest.raises(exporter.UsageError, match=words):
        run(*args[:index], value, *args[index + 1 :], mode="max", mask=None)


def test_an_argument_may_come_by_name_or_by_position():
    run = exporter.export(lambda a, b: a - b, (torch.ones(1),), {"b": torch.ones(1)}, target="onnx").compile()
    one, three = torch.ones(1), torch.full((1,), 3.0)
    assert run(three, one) == run(b=one, a=three) == 2
    with pytest.raises(exporter.UsageError, match=r"takes the arguments \(a, b\)"):
        run(one)


def test_a_cache_that_is_passed_in_grows_as_in_eager():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    tokens = torch.randint(20, (1, 5))
    with torch.no_grad():
        cache = exporter.export(gpt, (tokens[:, :4],), target="onnx").compile()(tokens[:, :4]).past_key_values
        step = exporter.export(gpt, (tokens[:, 4:],), {"past_key_values": cache}, target="onnx").compile()
        assert cache.get_seq_length() == 4
        torch.testing.assert_close(
            step(tokens[:, 4:], past_key_values=cache).logits, gpt(tokens).logits[:, 4:]
        )
    assert cache.get_seq_length() == 5
