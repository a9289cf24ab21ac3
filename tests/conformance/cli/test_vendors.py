"""The suite as a vendor uses it: on a backend that is wrong, young, or of a narrower precision."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import onnx
import pytest
import torch

import exporter
from conformance.expectations import load_expectations
from exporter.cli.dispatch import main as export_mlir
from exporter.errors import UsageError
from tools import vendors

BACKEND = """
import json, sys
from pathlib import Path
import numpy as np, onnx, onnxruntime

def compile(folder, options):
    model = onnx.load(Path(folder) / "model.onnx")
    for node in model.graph.node:
        if node.op_type == options.get("lacks"):
            raise NotImplementedError(f"no {node.op_type}")
        if node.op_type == "Sub":
            node.input.reverse()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    def run(arrays):
        results = session.run(None, {it.name: a for it, a in zip(session.get_inputs(), arrays)})
        return [it[None] for it in results] if "more_axes" in options else results
    return run

class runtime:
    compile = staticmethod(compile)
"""
ON_BACKEND = ("-t", "onnx", "--runtime", "swapping:runtime", "-j1", "-o", "run")
SMALL = ("--dtypes", "float32", "--modes", "forward")
FUZZ = ("fuzz", *SMALL, "--static", "--max-operators", "4", "--no-synonyms")


@pytest.fixture
def harness(harness):
    Path("swapping.py").write_text(BACKEND)
    return harness


def only_upstream_folder():
    (folder,) = Path("run/failures").glob("*/upstream")
    assert [node.op_type for node in onnx.load(folder / "model.onnx").graph.node] == ["Sub"]
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, "1 of 1 results differ" in done.stdout) == (1, True), done.stderr
    return folder


def test_one_fault_is_one_kind_and_becomes_an_expectation(harness):
    fuzz = (*FUZZ, *ON_BACKEND, "--ops", "sub,mse_loss,lerp,sin,exp", "-n", "10")
    assert harness(*fuzz, "--write-expectations", "known.toml").exit_code == 1
    report = harness.report("run")
    (failure,) = report["failures"]
    assert failure["target_operators"] == ["Sub"] and failure["count"] > 3 and len(failure["operators"]) == 1
    only_upstream_folder()
    failed = [row for row in report["results"] if row["verdict"] == "wrong"]
    assert not {"sin", "exp"} & {name for row in failed for name in row["operators"]}
    (coverage,) = report["target_coverage"]
    rows = {row["name"]: row for row in coverage["operators"]}
    assert rows["Sub"]["failed"] == failure["count"] and "Conv" in coverage["never_ran"]
    assert rows["Sin"]["dtypes"] == ["float32"] and "float64" in rows["Sin"]["dtypes_never_run"]
    assert "Never ran" in Path("run/report.html").read_text()

    (entry,) = load_expectations([Path("known.toml")], shipped=False).entries
    assert (entry.target_operators, entry.when["dtype"]) == (("Sub",), ["float32"])
    Path("known.toml").write_text(text := Path("known.toml").read_text() + "# Mine.\n")
    assert harness(*fuzz, "--expectations", "known.toml", "--write-expectations", "known.toml").exit_code == 0
    assert Path("known.toml").read_text() == text
    verdicts = {case: verdict for _, case, verdict in harness.verdicts("run")}
    assert {verdict for case, verdict in verdicts.items() if case.startswith("example")} == {"pass"}
    assert [verdict for case, verdict in verdicts.items() if case.startswith("replay")] == ["wrong"]


def test_the_database_replays_a_failure_elsewhere_until_it_passes(harness):
    shared = (*FUZZ, *ON_BACKEND, "--ops", "sub", "--database", "shared")
    assert harness(*shared, "-n", "2").exit_code == 1
    assert harness(*shared, "-n", "0", "-o", "second").exit_code == 1
    Path("swapping.py").write_text(BACKEND.replace("node.input.reverse()", "pass"))
    assert harness(*shared, "-n", "0", "-o", "third").exit_code == 0
    assert [verdict for _, _, verdict in harness.verdicts("third")] == ["pass"]
    assert "No case was run" in harness(*shared, "-n", "0", "-o", "fourth").output


@pytest.mark.parametrize("suite", ["ops", "models", "replay"])
def test_every_suite_gives_an_upstream_folder(harness, suite):
    Path("model.py").write_text(
        "import torch\nmodel = lambda x: (x.sin() - x).exp()\nexample_inputs = (torch.ones(3),)\n"
    )
    if suite == "replay":
        harness("freeze", "corpus", "-t", "onnx", "-j1", "--suites", "models", "--models", "model.py", *SMALL)
    arguments = {
        "ops": ("sub", "--samples", "3", *SMALL, *ON_BACKEND),
        "models": ("model.py", *SMALL, *ON_BACKEND),
        "replay": ("corpus", *ON_BACKEND[2:]),
    }
    assert harness(suite, *arguments[suite]).exit_code == 1
    assert only_upstream_folder().parent.name.startswith("wrong-Sub-")


def test_a_wrong_shape_is_wrong(harness):
    assert (
        harness(*FUZZ, *ON_BACKEND, "--ops", "sin", "-n", "2", "--runtime-option", "more_axes=1").exit_code
        == 1
    )
    assert {verdict for _, _, verdict in harness.verdicts("run")} == {"wrong"}


@pytest.mark.parametrize("how", ["object", "command"])
def test_a_runtime_may_decline_but_must_pass_something(harness, how):
    runtime = ("--runtime", "swapping:runtime", "--runtime-option", "lacks=Sin")
    if how == "command":
        runtime = ("--runtime-command", "sh -c 'exit 77' {outputs}")
    done = harness(*FUZZ, "-t", "onnx", "-j1", "-o", "run", "--ops", "sin", "-n", "2", *runtime)
    assert {verdict for _, _, verdict in harness.verdicts("run")} == {"unsupported"}
    assert done.exit_code == 2 and "None of 2 cases passed" in done.output
    harness("freeze", "corpus", "-t", "onnx", "-j1", "--ops", "sin", "-n", "1", *SMALL)
    done = subprocess.run([sys.executable, "corpus/replay.py", *runtime], capture_output=True, text=True)
    assert (done.returncode, "1 unsupported" in done.stdout) == (2, True), done.stderr
    assert harness("replay", "corpus", "-j1", *runtime).exit_code == 2
    assert [verdict for _, _, verdict in harness.verdicts("out/replay")] == ["unsupported"]


def test_a_wildcard_expectation_cannot_make_a_run_without_a_pass_succeed(harness):
    Path("all.toml").write_text(
        'version = 1\n[[expect]]\noperator = "*"\nverdict = "wrong"\nreason = "young"\n'
    )
    done = harness(
        *FUZZ,
        *ON_BACKEND,
        "--ops",
        "sin",
        "-n",
        "2",
        "--runtime-option",
        "more_axes=1",
        "--expectations",
        "all.toml",
    )
    assert done.exit_code == 2


def test_after_a_probe_only_what_fits_is_generated(harness):
    young = ("--runtime", "tools.vendors:raising", "-j1")
    assert (
        harness("probe", "young.toml", "-t", "onnx", "-n", "24", "--modes", "forward", *young).exit_code == 0
    )
    profile = tomllib.loads(Path("young.toml").read_text())
    assert {"Add", "Mul", "Reshape"} <= set(profile["ops"]) <= set(vendors.YOUNG_OPERATORS)
    assert set(profile["dtypes"]) <= {"float32", "int64", "int32", "bool"} and not profile["dynamic_sizes"]
    assert (
        harness("fuzz", "-t", "young.toml", "-n", "5", "--max-operators", "4", "-o", "run", *young).exit_code
        == 0
    )
    assert harness.report("run")["counts"]["pass"] >= 4
    Path("mine.toml").write_text('target = "onnx"\n')
    assert "will not be overwritten" in harness("probe", "mine.toml", "-t", "onnx").output


def test_a_profile_can_limit_one_operators_dtypes(tmp_path):
    (profile := tmp_path / "chip.toml").write_text(
        'target = "onnx"\n[op_dtypes]\nErf = ["float16"]\nCos = []\n'
    )
    program = exporter.export(torch.erf, (x := torch.linspace(-2, 2, 9),), target=profile)
    assert "Erf" not in program.text and exporter.check(program, torch.erf, (x,)).passed


MODEL = """
import torch
torch.manual_seed(0)
weight = torch.randn(24, 16)
model = lambda x: (x @ weight).tanh() @ weight.T
example_inputs = (torch.randn(2, 3, 24) / 4,)
"""


@pytest.mark.parametrize(
    ("model", "values"),
    [
        (lambda x: x.round(decimals=1), [-2.5461, 0.3]),
        (lambda x: x.kthvalue(1).indices, [1.2345, 1.2341, 3.0]),
    ],
)
def test_a_jump_within_one_narrow_rounding_is_not_wrong(model, values):
    program = exporter.export(model, (x := torch.tensor(values),), target="onnx")
    report = exporter.check(program, model, (x,), runtime=vendors.bf16_everywhere, runtime_precision="bf16")
    assert report.verdict != "wrong"
    assert exporter.check(program, model, (x,), runtime=vendors.bf16_everywhere).verdict == "wrong"


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_narrow_runtime_is_judged_at_its_precision(harness, precision):
    Path("model.py").write_text(MODEL)
    exec(MODEL, names := {})
    program = exporter.export(names["model"], names["example_inputs"], target="onnx")

    def verdict(name, **given):
        runtime = getattr(vendors, name)
        return exporter.check(
            program, names["model"], names["example_inputs"], runtime=runtime, **given
        ).verdict

    assert verdict(precision) == "wrong"
    assert verdict(precision, runtime_precision=precision) == "pass"
    assert verdict(f"{precision}_wrong", runtime_precision=precision) == "wrong"
    scaled = exporter.export(lambda x: names["model"](x) * 1.05, names["example_inputs"], target="onnx")
    given = {"runtime": getattr(vendors, precision), "runtime_precision": precision}
    assert exporter.check(scaled, names["model"], names["example_inputs"], **given).verdict == "wrong"
    with pytest.raises(UsageError, match="unknown runtime precision 'fp4'"):
        verdict(precision, runtime_precision="fp4")

    right, wrong = (("--runtime", f"tools.vendors:{precision}{suffix}") for suffix in ("", "_wrong"))
    told = ("--runtime-precision", precision)
    for command in ([], ["trace"]):
        assert export_mlir([*command, "model.py", "-t", "onnx", *right, *told]) == 0
    harness("freeze", "corpus", "-t", "onnx", "-j1", "--suites", "models", "--models", "model.py", *SMALL)
    for suite in (("models", "model.py", "-t", "onnx", *SMALL), ("replay", "corpus")):
        codes = [
            harness(*suite, "-j1", *flags).exit_code for flags in (right, (*right, *told), (*wrong, *told))
        ]
        assert codes == [1, 0, 1]
    assert list(told) == harness.report("out/models")["failures"][0]["reproducer"]["command"][-2:]
    assert json.loads(Path("corpus/corpus.json").read_text())["version"] == 1
