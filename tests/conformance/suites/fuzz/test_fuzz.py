import io
import json
import subprocess
import sys

import hypothesis
import numpy as np
import pytest
from click.testing import CliRunner

import exporter
from conformance.cli import cli
from conformance.expectations import Expectation, Expectations, load_expectations
from conformance.generator import Space, numbered_case
from conformance.jobs import Job
from conformance.results import Verdict
from conformance.strategies import assert_conforms, cases
from conformance.suites.fuzz.replay import parse_recipe
from conformance.suites.fuzz.shrink import Shrinker
from conformance.suites.fuzz.suite import space_of
from exporter.artifact.folder import read
from exporter.cli.dispatch import main as export_mlir
from exporter.errors import UsageError
from exporter.frontend.modelfile import load_model_file
from exporter.runtimes import get_runtime
from tests.conformance.in_process import run_here
from tools.faults import FAULTS
from tools.planting import in_lowering
from tools.vendors import faulty


def fuzz(target="onnx", runtime=None, expectations=None, modes=(), dtypes=(), **options):
    job = Job(
        "fuzz",
        target,
        runtime,
        modes=modes,
        dtypes=dtypes,
        options=options,
        expectations=expectations or load_expectations(),
    )
    return run_here(job, get_runtime(runtime, target))


def first_failure(results):
    return next(result for result in results if result.verdict.is_failure)


@pytest.mark.parametrize(
    ("target", "modes", "first", "count"),
    [("onnx", (), 0, 20), ("stablehlo", (), 20, 10), ("onnx", ("train",), 0, 6)],
)
def test_a_seeded_run_is_clean(target, modes, first, count):
    results = list(fuzz(target, modes=modes, examples=count, first=first))
    assert [(it.case, it.detail) for it in results if it.verdict.is_failure] == []
    assert sum(it.verdict is Verdict.PASS for it in results) >= count - 1


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("tril-off-by-one", "tril"),
        ("silu-gradient-lacks-a-term", "nn.functional.silu"),
        ("one-over-x-is-x", "reciprocal"),
        ("onnx-softmax-default-axis", "softmax"),
    ],
)
def test_a_planted_fault_is_found_shrunk_and_blamed(name, operator):
    fault = FAULTS[name]
    with fault.planted():
        result = first_failure(fuzz(ops=[operator, "add", "sin"], examples=20, dynamic=False))
    assert (result.verdict, result.operators, result.blame) == (Verdict.WRONG, (operator,), fault.place)
    assert result.mode == ("gradients" if fault.gradients_only else "forward")


def test_a_fault_in_an_optimizers_update_keeps_its_training_step(tmp_path):
    fault = in_lowering("momentum", "lerp", lambda rule, a: rule(weight=0.5))
    with fault.planted():
        result = first_failure(
            fuzz(modes=("train",), ops=["sin"], max_operators=2, examples=20, dynamic=False)
        )
        assert (result.mode, result.blame) == ("train", "lowering")
        assert result.operators in [("sin", f"optim.{name}") for name in ("Adam", "AdamW", "RMSprop")]
        assert {"inputs.npz", "expected.npz", "actual.npz"} <= result.reproducer.files.keys()
        (tmp_path / "model.py").write_text(result.reproducer.source)
        arguments = [it.format(folder=tmp_path) for it in result.reproducer.command[1:]]
        arguments += ["-o", str(tmp_path / "out")]
        assert export_mlir(arguments) == 1
    assert export_mlir(arguments) == 0


def test_a_fault_that_needs_two_operators_keeps_both():
    def fails(case):
        made = {name for step in case.steps if step.operator == "exp" for name in step.results}
        return any(step.operator == "flip" and step.operands[0] in made for step in case.steps)

    space = Space(ops=("exp", "flip", "sin", "add"), dynamic=False)
    case = next(
        it for number in range(50) if fails(it := numbered_case(0, number, space)) and len(it.steps) > 6
    )
    shrunk = Shrinker(case, fails).shrink()
    assert shrunk.operators == ("exp", "flip")
    assert shrunk.steps[0].shapes == ((1,),)


def test_a_reproducer_stands_alone_and_is_replayed(tmp_path):
    fault = FAULTS["tril-off-by-one"]
    with fault.planted():
        reproducer = first_failure(fuzz(ops=["tril", "mul"], examples=20)).reproducer
        for name, content in {**reproducer.files, "model.py": reproducer.source.encode()}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        file = load_model_file(str(tmp_path / "model.py"))
        assert not exporter.check(
            exporter.export(file.model, file.args, target="onnx"), file.model, file.args
        ).passed
        replay = {"earlier": json.loads(reproducer.files["recipe.json"])}
        again = next(fuzz(replay=replay))
    assert (again.case, again.reproducer.source) == ("replay of earlier", reproducer.source)
    assert next(fuzz(replay=replay)).verdict is Verdict.PASS
    inputs, expected, actual = (
        list(np.load(io.BytesIO(reproducer.files[f"{name}.npz"])).values())
        for name in ("inputs", "expected", "actual")
    )
    np.testing.assert_array_equal(
        get_runtime(None, "onnx").load(read(tmp_path / "artifact"), {})(inputs), actual
    )
    np.testing.assert_array_equal(expected[0], file.model(*file.args))
    assert not np.array_equal(expected, actual)


def test_a_reproducer_holds_values_as_a_narrow_entry_takes_them():
    with FAULTS["tril-off-by-one"].planted():
        files = first_failure(fuzz("tosa", ops=["tril"], dtypes=("int64",), examples=9)).reproducer.files
    for name in ("inputs", "expected", "actual"):
        assert {it.dtype.name for it in np.load(io.BytesIO(files[f"{name}.npz"])).values()} == {"int32"}


def test_what_a_target_lacks_is_generated_only_on_request():
    space = space_of(Job("fuzz", "tpu-top"))
    assert space.dynamic is False and "float16" not in space.dtypes and "int64" in space.dtypes
    asked = space_of(Job("fuzz", "tpu-top", dtypes=("float16",), options={"dynamic": True}))
    assert (asked.dtypes, asked.dynamic) == (("float16",), True)
    assert space_of(Job("fuzz", "onnx")) == Space(format="onnx", synonyms=True)


@pytest.mark.parametrize(
    "change", [{"dtype": "float32); import os #"}, {"shape": ["n"]}, {"operator": "nonesuch"}]
)
def test_a_damaged_recipe_is_refused(change):
    recipe = numbered_case(0, 0).recipe
    with pytest.raises(UsageError, match="damaged"):
        parse_recipe("earlier", vars(recipe) | {"moves": [vars(recipe.moves[0]) | change]})


def test_another_target_is_judged_on_its_own():
    with FAULTS["stablehlo-ceil-as-floor"].planted():
        results = list(fuzz(also=["stablehlo"], ops=["ceil"], max_operators=1, examples=1, shrink=False))
    assert [(it.target, it.verdict, it.blame) for it in results] == [
        ("onnx", Verdict.PASS, ""),
        ("stablehlo", Verdict.WRONG, "text"),
    ]


def test_listed_faults_are_steered_around():
    listed = Expectations((Expectation(("tril",), ("wrong",), "known"),))
    with FAULTS["tril-off-by-one"].planted():
        results = list(fuzz(expectations=listed, ops=["tril", "sin"], examples=4))
    assert {(it.verdict, *set(it.operators)) for it in results} == {(Verdict.PASS, "sin")}


def test_the_public_strategy_finds_a_fault():
    @hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=5, phases=["generate"])
    @hypothesis.given(cases(ops=["tril"], max_operators=1, dynamic=False))
    def conforms(case):
        assert_conforms(case, "onnx")

    conforms()
    with FAULTS["tril-off-by-one"].planted(), pytest.raises(AssertionError, match="wrong"):
        conforms()


VENDOR = """
import os, onnxruntime

def compile(folder, options):
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    if "Cos" in open(f"{folder}/model.onnxtxt").read():
        os.abort()
    return lambda arrays: session.run(None, {it.name: a for it, a in zip(session.get_inputs(), arrays)})

class runtime:
    compile = staticmethod(compile)
"""


def test_the_command_shrinks_a_vendors_crash_and_replays_it(tmp_path, monkeypatch):
    (tmp_path / "crashing_vendor.py").write_text(VENDOR)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{':'.join(sys.path)}")
    command = [sys.executable, "-m", "conformance", "fuzz", "--target", "onnx", "--jobs", "1"]
    command += [
        "--out",
        str(tmp_path / "out"),
        "--modes",
        "forward",
        "--ops",
        "cos,add",
        "--max-operators",
        "3",
    ]
    run = subprocess.run([*command, "-n", "4", "--runtime", "crashing_vendor:runtime"], capture_output=True)
    assert run.returncode == 1, run.stderr
    (folder,) = (tmp_path / "out" / "failures").iterdir()
    result = json.loads((folder / "result.json").read_text())
    assert (result["verdict"], result["operators"], result["blame"]) == ("crash", ["cos"], "runtime")
    assert subprocess.run([*command, "-n", "0"], capture_output=True).returncode == 0
    assert f"replay of {folder.name}" in (tmp_path / "out" / "report.json").read_text()


def test_the_operators_are_listed_by_family():
    assert "convolution: nn.Conv1d" in CliRunner().invoke(cli, ["fuzz", "--list-ops"]).output


def test_a_known_cause_is_not_shrunk_again():
    job = Job(
        "fuzz", "onnx", modes=("forward",), options={"ops": ["sub", "sin"], "examples": 6, "dynamic": False}
    )
    first, *others = (it for it in run_here(job, faulty("Sub")) if it.verdict.is_failure)
    assert {it.kind for it in others} == {first.kind}
    assert (
        first.reproducer.source.count("  # ") == 1 < max(it.reproducer.source.count("  # ") for it in others)
    )
