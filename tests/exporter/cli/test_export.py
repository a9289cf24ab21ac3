import json
import os
import subprocess
import sys

import pytest
import torch

import exporter
from exporter._support.progress import announce
from exporter.cli.terminal import Terminal

LINEAR = "model = torch.nn.Linear(3, 2).eval()\nexample_inputs = torch.randn(4, 3)\n"
VENDOR = """
import numpy as np
class zeros:
    compile = staticmethod(lambda folder, options: lambda arrays: [np.zeros((4, 2), options["dtype"])])
"""


def test_export_saves_checks_and_says_so(cli, model_file, tmp_path):
    run = cli(model_file(LINEAR))
    assert (run.code, run.err) == (0, "")
    assert "wrote out/model-stablehlo: model.mlir" in run.out
    assert run.out.splitlines()[2].split()[:4] == ["output", "[4,", "2]", "float32"]
    assert "check passed: xla" in run.out
    assert "dot_general" in exporter.load(tmp_path / "out" / "model-stablehlo").text


def test_dynamic_gradients_as_json(cli, model_file):
    file = model_file(LINEAR + "other_inputs = [torch.randn(1, 3)]")
    result = cli("--json", "--target", "onnx", file, "--gradients", "--dynamic", "input:0=batch").json
    assert (result["exit_code"], result["kind"], result["runtime"]) == (0, "gradients", "onnxruntime")
    assert result["inputs"][0]["shape"] == ["batch", 3]
    checked = {(row["call"], row["name"]) for row in result["check"]["rows"]}
    assert checked >= {(call, name) for call in (0, 1) for name in ("output", "weight", "bias")}


def test_a_check_says_what_it_covered(cli, model_file):
    assert "also ran with n = 1;" in cli(model_file(LINEAR), "-t", "onnx", "--dynamic", "0:0=n").out
    run = cli(model_file("def model(x): x + 1\nexample_inputs = torch.ones(2)"))
    assert run.code == 4 and "returns no tensor" in run.err


def test_options_shape_the_text(cli, model_file, tmp_path):
    file = model_file("model = torch.nn.LayerNorm(3).eval()\nexample_inputs = torch.randn(4, 3)")
    text = lambda *options: cli(file, "-o", "-", "--no-check", *options).out  # noqa: E731
    assert "stablehlo.composite" in text("--keep", "layer_norm") and "stablehlo.composite" not in text()
    assert '"weight"' in text() and "%weight: " not in text("--embed-weights")
    assert "LayerNorm" in text("-t", "onnx") and "LayerNormalization" not in text(
        "-t", "onnx", "--expand", "layer_norm"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--runtime", "zero_vendor:zeros", "--runtime-option", "dtype=f4"], 1, "check FAILED"),
        (
            ["--runtime", "zero_vendor:zeros", "--runtime-option", "dtype=f8"],
            1,
            "the runtime failed: result 0",
        ),
        (["--runtime-command", "./absent {outputs}"], 4, "exported, but not checked: the runtime command"),
    ],
)
def test_the_artifact_is_kept_when_the_check_does_not_pass(
    cli, model_file, monkeypatch, options, code, message
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    model_file(VENDOR, "zero_vendor.py")
    run = cli(model_file(LINEAR), "-o", "saved", *options)
    assert run.code == code and message in run.out + run.err
    assert "check passed" not in run.out and exporter.load("saved").manifest.kind == "forward"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Missing argument 'MODEL'"),
        (["absent.py"], "absent.py does not exist"),
        (["model"], "did you mean model.py"),
        (["rnu", "out"], "did you mean 'run'"),
        (["model.py", "--target", "cuda"], "unknown target 'cuda'"),
        (["model.py", "--runtime", "onnxruntime"], "runs onnx, not stablehlo"),
        (["model.py", "--runtime", "xla", "--runtime-command", "x {outputs}"], "not both"),
        (["model.py", "--runtime-option", "threads"], "KEY=VALUE"),
        (["model.py", "-o", "."], "will not be overwritten"),
    ],
)
def test_a_bad_call_is_refused_before_the_file_runs(cli, model_file, words, message):
    model_file("print('it ran')")
    run = cli(*words, "--json")
    assert run.code == run.json["exit_code"] == 2
    assert message in run.err and message in run.json["error"]["message"] and "it ran" not in run.err


@pytest.mark.parametrize("ending", ["model(1)", "example_inputs = torch.ones(2)"], ids=["loading", "tracing"])
def test_a_mistake_shows_the_users_frames_only(cli, model_file, ending):
    file = model_file(f"def model(x):\n    return torch.nn.Softmax(0)(x).no_such_method()\n{ending}")
    run = cli(file)
    assert run.code == 2 and 'model.py", line 3, in model' in run.err
    assert all("model.py" in line for line in run.err.splitlines() if line.startswith("  File"))
    assert f"exporter{os.sep}cli" in cli(file, "--debug").err


def test_a_syntax_error_shows_its_line(cli, model_file):
    run = cli(model_file("model = (1 +* 2)"))
    assert run.code == 2 and "model = (1 +* 2)" in run.err and "line 2" in run.err


def test_a_refused_model_leaves_the_earlier_export(cli, model_file, tmp_path):
    assert cli(model_file(LINEAR), "-o", "saved", "--no-check").code == 0
    before = {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    file = model_file("def model(x):\n    return x * x.numpy().sum()\nexample_inputs = torch.ones(2)")
    run = cli(file, "-o", "saved", "--json")
    assert run.code == 3 and "model.py:3" in run.json["error"]["refusals"][0]["place"]
    assert {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()} == before


def test_names_stay_text(cli, model_file, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    file = model_file("model = lambda x: {'[/red]:smile:\\x1b[2J': -x}\nexample_inputs = torch.ones(2)")
    run = cli(file, "-t", "onnx", "-o", "[bold]")
    assert run.code == 0 and "output.[/red]:smile:\\x1b[2J" in run.out and "wrote [bold]" in run.out


def test_training_mode_gets_a_notice_unless_eval_is_given(cli, model_file):
    file = model_file(LINEAR.replace(".eval()", ""))
    assert "training mode" in cli(file, "--no-check").err
    assert cli(file, "--no-check", "--eval").err == ""


def test_a_pt2_takes_weights_and_needs_a_flag_for_gradients(cli):
    model, batch = torch.nn.Linear(3, 2), torch.export.Dim("batch")
    torch.export.save(torch.export.export(model, (torch.ones(4, 3),), dynamic_shapes=[{0: batch}]), "m.pt2")
    torch.save({"weight": torch.ones(2, 3), "bias": torch.full([2], 0.5)}, "w.pt")
    assert cli("m.pt2", "-t", "onnx", "--weights", "w.pt", "-o", "saved").code == 0
    assert exporter.load("saved").compile()(torch.ones(5, 3)).tolist() == [[3.5, 3.5]] * 5
    refused = cli("m.pt2", "--gradients")
    assert refused.code == 2 and "--trust-exported-program" in refused.err
    assert cli("m.pt2", "-t", "onnx", "--gradients", "--trust-exported-program").code == 0


def test_a_meta_model_exports_but_cannot_be_checked_or_run(cli, model_file):
    file = model_file("torch.set_default_device('meta')\n" + LINEAR)
    assert cli(file, "--no-check", "-o", "saved").code == 0
    assert torch.ones(1).device.type == "cpu"
    assert cli(file).code == 4
    run = cli("run", "saved")
    assert run.code == 2 and "exported without weights" in run.err


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    def shown():
        with Terminal(json=False).working():
            announce("tracing [bold]")
        return capsys.readouterr().err

    assert shown() == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "tracing [bold]" in shown()


def in_a_process(request, *arguments):
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True
    )


def test_nothing_that_a_model_prints_reaches_standard_output(cli, model_file, request):
    noise = "import atexit, os\nprint('python')\nos.system('echo child')\natexit.register(print, 'late')\n"
    run = in_a_process(
        request, "-m", "exporter", model_file(noise + LINEAR), "--json", "-t", "onnx", "-o", "-"
    )
    assert "Gemm" in json.loads(run.stdout)["text"] or "MatMul" in json.loads(run.stdout)["text"]
    assert {"python", "child", "late"} <= set(run.stderr.split())


def test_help_and_run_do_not_import_torch(cli, model_file, request):
    cli(
        model_file("model = lambda: torch.ones(2)\nexample_inputs = ()"),
        "-t",
        "onnx",
        "-o",
        "saved",
        "--no-check",
    )
    code = (
        "import sys; from exporter.cli.dispatch import COMMANDS, main\n"
        "assert [main([name, '--help']) for name in COMMANDS] == [0] * len(COMMANDS)\n"
        "assert main(['--help']) == main(['run', 'saved']) == 0 and 'torch' not in sys.modules"
    )
    assert "ran on onnxruntime" in in_a_process(request, "-c", code).stdout


def test_the_seed_decides_the_dropout(cli, model_file, tmp_path):
    file = model_file("model = torch.nn.Dropout()\nexample_inputs = torch.ones(64)")
    masks = []
    for process_seed, seed in enumerate((0, 0, 1)):
        torch.manual_seed(process_seed)
        assert cli(file, "-t", "onnx", "-o", "artifact", "--seed", seed).code == 0
        masks.append(exporter.load(tmp_path / "artifact").compile()(torch.ones(64)).tolist())
    assert masks[0] == masks[1] != masks[2]
