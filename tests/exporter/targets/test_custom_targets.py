import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import exporter
from conformance.jobs import Job, check_job
from exporter.errors import ArtifactError, RuntimeUnavailable, UnsupportedError, UsageError
from exporter.targets import get_target
from exporter.targets.stablehlo import StableHLO
from tests.paths import ROOT

EXAMPLES = ROOT / "docs" / "examples" / "targets"
NPU = str(EXAMPLES / "small_npu.toml")


@pytest.fixture
def profile(tmp_path):
    def write(text):
        (tmp_path / "chip.toml").write_text(text, encoding="utf-8-sig")
        return str(tmp_path / "chip.toml")

    return write


def test_the_example_profile_expands_what_it_lacks():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Tanh(), nn.Unflatten(2, (2, 1, 2)), nn.Softmax(2))
    args = (torch.tensor([[1, 4, 1], [0, 1, 1]]),)
    program = exporter.export_gradients(model, args, target=NPU)
    assert program.manifest.target == "stablehlo"
    assert "restricted by the profile small-npu" in program.manifest.notices
    used = set(re.findall(r"stablehlo\.(\w+)", program.text)) - {"return"}
    assert used <= set(re.findall(r'"(\w+)"', Path(NPU).read_text()))
    assert not re.search(r"tensor<(\d+x)*[if]64|tensor<(\d+x){5}", program.text)
    assert exporter.check(program, model, args).passed


def test_the_example_profile_refuses_the_rest_by_name():
    with pytest.raises(
        UnsupportedError, match=r"aten.sin.default \(1 use\): small-npu has no stablehlo.sine"
    ):
        exporter.export(torch.sin, (torch.ones(2),), target=NPU)
    with pytest.raises(UnsupportedError, match="small-npu has no float16"):
        exporter.export(torch.exp, (torch.ones(2).half(),), target=NPU)


@pytest.mark.parametrize(
    ("target", "forbidden", "written"),
    [("onnx", "Erf", r"\bErf\b"), ("tosa", "erf", "tosa.erf"), ("linalg", "math.erf", "math.erf")],
)
def test_a_profile_on_each_target(profile, target, forbidden, written):
    def model(x):
        return x.erf().sum(1), x.argmax(1)

    args = (torch.randn(2, 3),)
    path = profile(f'target = "{target}"\nforbidden_ops = ["{forbidden}"]\ndtypes = ["float32", "int32"]')
    program = exporter.export(model, args, target=path)
    assert re.search(written, exporter.export(model, args, target=target).text)
    assert not re.search(written, program.text)
    assert exporter.check(program, model, args).passed


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ('target = "onnx"\nforbidden_ops = ["NonZero"]', lambda x: x[x > 0]),
        (
            'target = "linalg"\nforbidden_ops = ["arith.divf"]',
            lambda x: torch.while_loop(lambda y: y.sum() > 1, lambda y: (y / x,), (x * x,))[0],
        ),
    ],
    ids=["bool-only", "inside-a-loop"],
)
def test_what_a_profile_cannot_express_is_a_refusal(profile, text, model):
    with pytest.raises(UnsupportedError, match="chip has no"):
        exporter.export(model, (torch.rand(3) + 2,), target=profile(text))


def test_the_finished_module_is_held_to_the_profile(profile):
    path = profile('target = "tosa"\nforbidden_ops = ["tile"]')
    assert exporter.export(lambda x: x + 1, (torch.ones(3),), target=path).text
    with pytest.raises(UnsupportedError, match=r"chip has no tosa\.tile"):
        exporter.export(lambda x: x.expand(2, 3), (torch.ones(3),), target=path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target = ", "is not valid TOML"),
        ("ops = []", "`target` must be"),
        ('target = "cuda"', "unknown target 'cuda'"),
        ('target = "tosa"\nversion = 2', "has format version 2"),
        ('target = "tosa"\nrank = 4', "unknown key `rank`; did you mean `max_rank`"),
        ('target = "tosa"\nmax_rank = true', "`max_rank` must be"),
        ('target = "tosa"\nops = "add"', "`ops` must be a list"),
        ('target = "tosa"\nops = ["ad"]', "tosa has no operation 'ad'"),
        ('target = "onnx"\nforbidden_ops = ["erf"]', "onnx has no operation 'erf'"),
        ('target = "tosa"\ndtypes = ["float"]', "unknown dtype 'float'"),
    ],
)
def test_a_bad_profile_is_refused(profile, text, message):
    with pytest.raises(UsageError, match=message):
        get_target(profile(text))


def test_the_example_target_by_name_and_as_an_entry_point(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    model, args = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU()), (torch.randn(2, 3),)
    program = exporter.export_gradients(model, args, target="tape:Tape")
    assert exporter.check(program, model, args, runtime="tape:Machine").passed
    with pytest.raises(RuntimeUnavailable, match="name a vendor's runtime"):
        program.compile()

    (info := tmp_path / "tape-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tape\nVersion: 1.0\n")
    points = "[export_mlir.targets]\ntape = tape:Tape\n[export_mlir.runtimes]\ntape = tape:Machine\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    exporter.export(model, args, target="tape", embed_weights=True).save(tmp_path / "out")
    assert exporter.check(exporter.load(tmp_path / "out"), model, args).passed
    check_job(Job("ops", "tape"))
    assert (Job("ops", "tape").runtime_name, Job("ops", NPU).runtime_name) == ("tape", "xla")


def test_what_is_no_target_is_refused():
    with pytest.raises(UsageError, match="is not a target"):
        get_target("json:loads")
    with pytest.raises(UsageError, match=r"cannot read absent\.toml"):
        get_target("absent.toml")


class Listed(StableHLO):
    text_file = "listing.txt"

    def emit(self, entry):
        return {**super().emit(entry), "listing.txt": b"a listing"}


def test_the_text_is_the_targets_text_file_also_after_loading(tmp_path):
    program = exporter.export(torch.exp, (torch.ones(2),), target=Listed())
    program.save(tmp_path)
    assert program.text == exporter.load(tmp_path).text == "a listing"

    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"text_file": "absent.txt"}))
    with pytest.raises(ArtifactError, match=r"text_file 'absent\.txt'"):
        exporter.load(tmp_path)
    del manifest["text_file"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert "stablehlo.exponential" in exporter.load(tmp_path).text


def test_a_target_without_its_text_file_gives_the_module():
    class Renamed(StableHLO):
        module_file = "chip.mlir"

    assert "stablehlo.exponential" in exporter.export(torch.exp, (torch.ones(2),), target=Renamed()).text
