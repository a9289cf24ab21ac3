"""A module that a runtime gets wrong is cut down in the target's own terms."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import exporter
from exporter.artifact.folder import read
from exporter.checking.compare import Expectation
from exporter.cli.dispatch import main as export_mlir
from exporter.debugging.reduction import (
    Bench,
    Engines,
    Launch,
    error_text,
    reduce_failure,
    upstream_files,
    write_upstream,
)
from exporter.errors import RuntimeCrash, RuntimeFailure, UsageError
from exporter.modules import read_module
from exporter.runtimes import get_runtime
from exporter.runtimes.recording import Recorder
from tools.vendors import Edited, faulty, on_nodes, through_protocol


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(16, 8)

    def forward(self, x):
        y = self.conv(x).tanh().flatten(2)
        y = torch.cat([y - y.cos(), y.sin()], 1)
        return self.linear(y).exp().floor().sum(0), x.abs()


X = torch.linspace(-2, 2, 216).view(2, 3, 6, 6).sin()


def calls_of(program, *inputs):
    run = program.compile(recorder := Recorder(get_runtime(None, program.manifest.target)))
    for x in inputs:
        run(x)
    return [arguments for arguments, _ in recorder.calls]


def reduced(runtime, target="onnx", model=None, **options):
    program = exporter.export(model or Net(), (X,), target=target, **options)
    engines = Engines(runtime, {}, get_runtime(None, target))
    return reduce_failure(program.artifact, calls_of(program, X), engines)


@pytest.mark.parametrize("dynamic_shapes", [None, ({0: "n"},)])
@pytest.mark.parametrize(
    ("fault", "target", "operators"),
    [
        ("Sub", "onnx", ("Sub",)),
        ("MatMul", "onnx", ("MatMul",)),
        ("Conv", "onnx", None),
        ("subtract", "stablehlo", ("stablehlo.subtract",)),
        ("floor", "stablehlo", ("stablehlo.floor",)),
    ],
)
def test_a_wrong_operator_is_cut_out(fault, target, operators, dynamic_shapes):
    model = nn.Conv2d(3, 2, 3, padding=1) if operators is None else None
    trial = reduced(faulty(fault), target, model, dynamic_shapes=dynamic_shapes)
    assert trial.operators == (operators or ("Conv",)) and not trial.raised
    right = get_runtime(None, target).load(trial.artifact, {})(trial.arguments)
    np.testing.assert_allclose(right[0], trial.expected[0].values, rtol=1e-5, atol=1e-6)


def test_a_fault_of_two_operators_keeps_both_and_hides_the_value_between():
    trial = reduced(
        faulty("convolution-tanh"), "stablehlo", lambda x: torch.conv2d(x + 1, X[:, :, :2, :2]).tanh() * 3
    )
    assert trial.operators == ("stablehlo.convolution", "stablehlo.tanh")
    assert [row["after"] for row in trial.facts] == [[], ["stablehlo.convolution"]]
    assert len(trial.artifact.manifest.outputs) == 1


def test_an_error_is_cut_down_to_the_operator_that_raises():
    trial = reduced(faulty("Concat"))
    assert trial.operators == ("Concat",) and trial.raised
    assert (
        error_text(trial.error)
        == "Concat failed to compile: ValueError: cannot lay out Concat_N, of shape (N)"
    )


def test_an_operator_whose_error_does_not_reach_the_result_is_not_blamed():
    def edit(g, node):
        g.keep(node, (lambda result: g.Mul(result, 1.5)) if node.op_type in ("Cos", "Sin") else None)

    runtime = Edited("two faults", "onnx", (), on_nodes(edit))
    assert reduced(runtime, model=lambda x: (x.cos() > 0) * x.sin()).operators == ("Sin",)


def test_a_wrong_value_stands_in_for_an_error_only_if_it_causes_it():
    def edit(g, node):
        if node.op_type == "Sub":
            node.op_type = "Add"
        if node.op_type == "Sin":
            raise ValueError("no Sin")
        g.keep(node)

    runtime = through_protocol(Edited("two faults", "onnx", (), on_nodes(edit)))
    assert reduced(runtime, model=lambda x: (x.sin() - x).exp()).operators == ("Sin",)
    trial = reduced(runtime, model=lambda x: x[(x.flatten()[:2] * 0 + 5).long() - 5].exp(), plain=True)
    assert trial.operators == ("Sub",) and not trial.raised


def test_terms_that_cancel_are_no_fault_in_a_part():
    def edit(g, node):  # As if the sum were taken in another order.
        g.keep(node, (lambda result: g.Add(result, 1e-7)) if node.op_type == "ReduceSum" else None)

    program = exporter.export(lambda x: (x - x.mean()).sum() + 1, (X,), target="onnx")
    (arguments,) = calls_of(program, X)
    module = read_module(program.artifact, arguments)
    engines = Engines(Edited("sum", "onnx", (), on_nodes(edit)), {}, get_runtime(None, "onnx"))
    bench = Bench(module, arguments, engines)
    sums = [node for node in module.operators if node.operation.name == "ReduceSum"]
    assert sums and not any(bench.run([node]).wrong for node in sums)


@pytest.mark.parametrize("target", ["onnx", "stablehlo"])
def test_an_operator_in_a_loop_or_a_branch_is_taken_out_of_it(target):
    def edit(binary):
        model = onnx.load_from_string(binary)
        inner = [node for outer in model.graph.node for each in outer.attribute for node in each.g.node]
        for node in [*model.graph.node, *inner]:
            node.op_type = "Ceil" if node.op_type == "Floor" else node.op_type
        return model.SerializeToString()

    def branch(x):
        return (x * 3).floor().sin() if x.sum() < 100 else x

    def loop(x):
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, (y * 3).floor().sin()), start)[1]

    runtime = Edited("inner", "onnx", (), edit) if target == "onnx" else faulty("floor")
    for model in (branch, loop):
        trial = reduced(runtime, target, model)
        assert [name.lower().rpartition(".")[2] for name in trial.operators] == ["floor"]
        assert len(trial.holders) == 1


def test_a_right_runtime_leaves_nothing_to_reduce():
    assert reduced(get_runtime("onnx-reference", "onnx")) is None


@pytest.mark.parametrize(
    ("target", "runtime"),
    [
        *(("onnx", name) for name in ("onnxruntime", "onnx-reference", "openvino")),
        *(("stablehlo", name) for name in ("xla", "interpreter", "iree")),
        ("linalg", "iree"),
        ("tosa", "iree"),
    ],
)
def test_the_script_needs_neither_torch_nor_this_package(target, runtime, tmp_path):
    program = exporter.export(Net(), (X,), target=target)
    (arguments,) = calls_of(program, X)
    module, engine = read_module(program.artifact, arguments), get_runtime(None, target)
    trial = Bench(module, arguments, Engines(engine, {}, engine)).run(module.operators[-3:])
    hidden = "import runpy, sys; sys.modules.update(torch=None, exporter=None, conformance=None); "

    def run_script():
        write_upstream(tmp_path, upstream_files(trial, Launch(runtime)))
        script = f"{hidden}runpy.run_path({str(tmp_path / 'reproduce.py')!r})"
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd="/")

    assert (done := run_script()).returncode == 0, done.stdout + done.stderr
    trial.expected[0] = Expectation(trial.expected[0].values + 1)
    assert (done := run_script()).returncode == 1 and "but should be" in done.stdout, done.stderr
    assert read(tmp_path).manifest.target == target


def test_onnx_data_has_the_layout_of_onnxs_own_tests(tmp_path):
    write_upstream(tmp_path, upstream_files(reduced(faulty("Sub")), Launch("onnxruntime")))
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    a, b, result = (
        onnx.load_tensor(tmp_path / f"test_data_set_0/{name}.pb")
        for name in ("input_0", "input_1", "output_0")
    )
    assert [a.name, b.name, result.name] == [each.name for each in (*model.graph.input, *model.graph.output)]
    a, b, result = map(onnx.numpy_helper.to_array, (a, b, result))
    np.testing.assert_array_equal(a - b, result)


def test_a_folder_of_other_files_is_not_written_to(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="holds other files"):
        write_upstream(tmp_path, {"model.onnx": b""})


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("no kernel for [2, 3] at /tmp/a1/model.onnx", "no kernel for [7,8,9] at /var/b/model.onnx", True),
        ("no kernel for int8", "no kernel for int64", False),
        ("no kernel for f16", "no kernel for f32", False),
        ("It printed:\nTraceback\nKeyError: Erf", "It printed:\nTraceback\nKeyError: Pad", False),
    ],
)
def test_errors_are_grouped_by_their_gist(one, other, is_same):
    assert (error_text(RuntimeFailure(one)) == error_text(RuntimeFailure(other))) == is_same
    assert error_text(RuntimeCrash(f"killed by SIGSEGV\n{one}")) == "killed by SIGSEGV"


@pytest.mark.parametrize("fault", ["Sub", "Concat"])
def test_trace_names_the_targets_operator(fault, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"vendor_{fault}.py").write_text(
        f"from tools.vendors import faulty\nruntime = faulty({fault!r})\n"
    )
    (tmp_path / "model.py").write_text(
        "import torch\nmodel = lambda x: torch.cat([x.sin() - x, x.cos()]).exp()\n"
        "example_inputs = (torch.linspace(0, 2, 8).view(2, 2, 2),)\n"
    )
    arguments = ["trace", "model.py", "-t", "onnx", "--runtime", f"vendor_{fault}:runtime", "-o", "found"]
    assert export_mlir(arguments) == 1
    assert f"operators that fail by themselves: {fault}\n" in "".join(capsys.readouterr())
    assert [node.op_type for node in onnx.load("found/upstream/model.onnx").graph.node] == [fault]
    if fault == "Sub":
        assert export_mlir([*arguments, "--json"]) == 1
        assert json.loads(capsys.readouterr().out)["divergence"]["target_operators"] == ["Sub"]
