import sys

import pytest

from exporter.targets import TARGET_NAMES, get_target

MLP = """
model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()).eval()
example_inputs, example_labels = torch.ones(4, 3), torch.zeros(4, 2)
loss_fn, optimizer = torch.nn.MSELoss(), torch.optim.Adam(model.parameters())
"""
OPAQUE = """
@torch.library.custom_op("inspected::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
opaque.register_fake(torch.empty_like)
model = lambda x: opaque(x).sin()
example_inputs = torch.ones(2)
"""
VENDOR = """
import time
import numpy as np
class slow_and_wrong:
    def compile(self, folder, options):
        time.sleep(0.05)
        return lambda arrays: time.sleep(0.01) or [np.zeros((4, 2), "f4")]
class broken:
    def compile(self, folder, options):
        raise OSError("no device")
"""


def test_inspect_prints_tables_and_writes_the_picture(cli, model_file, tmp_path):
    run = cli("inspect", model_file(MLP), "--nodes", "-o", "new/graph.html")
    rows = [line.split() for line in run.out.splitlines()]
    assert run.code == 0 and ["(model)", "2", "64", "100.0%", "64", "B", "32", "B"] in rows
    assert ["%4", "tanh", "f32[4,2]", "8"] in [row[:4] for row in rows]
    assert set(TARGET_NAMES) <= {row[0] for row in rows if row}
    assert '"operator":"tanh"' in (tmp_path / "new" / "graph.html").read_text("utf-8")
    assert cli("inspect", "model.py", "-o", "model.py").code == 2


def test_inspect_prints_each_stage(cli, model_file):
    file = model_file(
        "model = lambda x: torch.nn.functional.tanhshrink(x).rot90()\nexample_inputs = torch.ones(2, 3)"
    )
    texts = cli("inspect", file, "--stage", "all", "--json", "-t", "stablehlo").json["listings"]
    assert "= aten.rot90" in texts["aten"] and "= aten.rot90" not in texts["decomposed"]
    assert "= tanh(" in texts["optimized"] and "stablehlo.tanh" in texts["text"]
    assert cli("inspect", file, "--stage", "aten").out == texts["aten"] + "\n"


def test_inspect_lists_the_passes_and_prints_the_ir_after_any(cli, model_file):
    file = model_file(
        "model = lambda x, y: torch.softmax(x @ y, 1)\nexample_inputs = (torch.ones(3, 3),) * 2"
    )
    runs = cli("inspect", file, "-t", "stablehlo", "--json").json["passes"]
    names = [run["name"] for run in runs]
    assert (names[0], names[-1]) == ("simplify", "stablehlo-forms")
    assert all(run["seconds"] >= 0 and run["nodes"] > 0 for run in runs)
    assert [line.split()[0] for line in cli("inspect", file, "--passes").out.splitlines()] == ["pass", *names]
    assert "= softmax(" in cli("inspect", file, "--after", "fuse").out
    texts = cli(
        "inspect", file, "-t", "stablehlo", "--json", "--after", "legalize", "--after", names[-1]
    ).json["after"]
    assert "= softmax(" not in texts["legalize"] and "= matmul(" in texts["legalize"]
    assert "= dot_general(" in texts["stablehlo-forms"]
    assert "group=[" in cli("inspect", file, "-t", "linalg", "--after", "fuse-groups").out
    unknown = cli("inspect", file, "--after", "fusion", "--json")
    assert unknown.code == 2 and ", ".join(names) in unknown.json["error"]["message"]


def test_inspect_shows_the_passes_before_a_refusal(cli, model_file):
    file = model_file("model = torch.sin\nexample_inputs = torch.ones(2).half()")
    listed = cli("inspect", file, "-t", "tpu-top", "--passes")
    assert listed.code == 0 and "adapt-entry" in listed.out and "tpu-top has no float16" in listed.out
    assert "= sin(" in cli("inspect", file, "-t", "tpu-top", "--after", "adapt-entry").out


def test_inspect_says_what_one_target_lacks(cli, model_file, monkeypatch):
    target = get_target("onnx")
    supports = target.supports
    monkeypatch.setattr(target, "supports", lambda node: node.op.name != "sin" and supports(node))
    monkeypatch.setattr(target, "rewrite", lambda node: None)
    file = model_file("model = lambda x: x.sin()\nexample_inputs = torch.ones(2)")
    verdicts = {it["target"]: it for it in cli("inspect", file, "--json").json["targets"]}
    assert verdicts["stablehlo"]["accepts"] and not verdicts["onnx"]["accepts"]
    assert verdicts["onnx"]["lacks"][0]["operator"] == "aten.sin.default"


def test_inspect_still_counts_operators_that_cannot_be_lowered(cli, model_file):
    run = cli("inspect", model_file(OPAQUE))
    assert run.code == 0 and "1 inspected.opaque.default" in run.out and "model.py:7" in run.out


@pytest.mark.parametrize("mode", [[], ["--gradients"], ["--train"]])
def test_bench_times_and_checks_each_runtime(cli, model_file, mode):
    result = cli(
        "bench", model_file(MLP), "-r", "xla", "-r", "onnxruntime", "--runs", "3", "--json", *mode
    ).json
    eager, *rows = result["rows"]
    assert (result["exit_code"], eager["runtime"], eager["runs"]) == (0, "eager", 3)
    assert [(it["runtime"], it["check"]) for it in rows] == [("xla", "pass"), ("onnxruntime", "pass")]
    assert all(it["quartiles"][0] <= it["median"] <= it["quartiles"][1] for it in rows)


def test_bench_reports_a_wrong_and_a_broken_runtime(cli, model_file, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    model_file(VENDOR, "benched.py")
    words = "bench", model_file(MLP), "-r", "benched:broken", "-r", "benched:slow_and_wrong", "--runs", "2"
    run = cli(*words, "--json")
    _, broken, wrong = run.json["rows"]
    assert run.code == 1 and "no device" in broken["error"]["message"] and wrong["check"] == "wrong"
    assert wrong["compile"] >= 0.05 and wrong["median"] >= 0.01
    assert [line.split()[-1] for line in cli(*words).out.splitlines()[-2:]] == ["timed", "wrong"]
