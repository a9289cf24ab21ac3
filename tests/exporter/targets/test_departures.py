"""Each work-around against its reproducer, and how departures are recorded and switched off."""

import pytest
import torch

import exporter
from exporter.cli import main
from exporter.departures import WorkAround
from exporter.errors import RuntimeFailure, UsageError
from exporter.ir import DType
from exporter.modules.specifications import is_operation
from exporter.runtimes.isolated import IsolatedRuntime
from exporter.targets import all_departures, get_target

DEPARTURES = all_departures()
WORKAROUNDS = [
    pytest.param(it, id=name, marks=[pytest.mark.toolchain] * it.runtime.startswith("tpu"))
    for name, it in DEPARTURES.items()
    if isinstance(it, WorkAround)
]


def verdict_of(workaround, without):
    reproducer, names = workaround.reproducer, {}
    # A result that a runtime leaves unwritten must not find the last one in its memory.
    torch.manual_seed(len(without))
    exec(reproducer.source, names)
    export = exporter.export_gradients if reproducer.gradients else exporter.export
    program = export(
        names["model"],
        names["example_inputs"],
        target=reproducer.target,
        without=without,
        **reproducer.export,
    )
    assert workaround.name in (program.manifest.may_differ if without else program.manifest.workarounds)
    runtime = workaround.runtime
    if "crash" in workaround.differs:
        runtime = IsolatedRuntime(runtime, target=reproducer.target)
    call = {"runtime": runtime, "options": reproducer.options}
    try:
        return exporter.check(program, names["model"], names["example_inputs"], **call).verdict
    except RuntimeFailure as error:
        return str(error)


@pytest.mark.parametrize("workaround", WORKAROUNDS)
def test_a_reproducer_passes_with_its_workaround_and_fails_without(workaround):
    assert verdict_of(workaround, ()) == "pass"
    verdict, only = verdict_of(workaround, [workaround.name]), workaround.reproducer.only
    if only and verdict == "pass":
        pytest.skip(f"the fault shows only {only}")
    assert verdict != "pass", (
        f"{workaround.runtime} has lost this fault of version {workaround.version}: remove the work-around"
    )


@pytest.mark.parametrize("name", DEPARTURES)
def test_what_a_departure_needs_exists(name):
    for target, names in DEPARTURES[name].needs.items():
        module = get_target(target).module_file
        assert all(it in {dtype.value for dtype in DType} or is_operation(module, it) for it in names)


def pooled_lookup(table, places):
    return torch.max_pool1d(table[places + 1], 2).sigmoid()


LOOKUP = (torch.randn(4, 6), torch.tensor([0, 2]))


def test_the_manifest_lists_what_was_applied_and_one_can_be_switched_off(tmp_path):
    exporter.export(pooled_lookup, LOOKUP, target="onnx", without="sigmoid-tail").save(tmp_path)
    program = exporter.load(tmp_path)
    manifest = program.manifest
    assert {"nan-in-extremes", "infinite-pools"} < set(manifest.workarounds)
    assert "run-time-checks" in manifest.exactness_rules
    assert manifest.may_differ == {"sigmoid-tail": DEPARTURES["sigmoid-tail"].differs}
    assert "Sigmoid" in program.text and "AveragePool" in program.text


def test_an_unknown_name_is_refused():
    with pytest.raises(UsageError, match="did you mean sigmoid-tail"):
        exporter.export(torch.exp, (torch.ones(2),), without=["sigmoid_tail"])


@pytest.mark.parametrize("target", ["stablehlo", "onnx", "linalg", "tosa", "tpu-top"])
def test_plain_output_is_shorter_has_no_checks_and_says_where_it_may_differ(target):
    default, plain = (exporter.export(pooled_lookup, LOOKUP, target=target, plain=it) for it in (False, True))
    assert [spec.role for spec in default.manifest.outputs] == ["output", "check"]
    assert [spec.role for spec in plain.manifest.outputs] == ["output"]
    assert not plain.manifest.workarounds and not plain.manifest.exactness_rules
    assert "run-time-checks" in plain.manifest.may_differ and not default.manifest.may_differ
    assert len(plain.text.splitlines()) < len(default.text.splitlines())
    if target != "tpu-top":
        assert exporter.check(plain, pooled_lookup, LOOKUP).passed


def test_the_command_line_counts_the_nodes_that_workarounds_added(tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "import torch\nmodel = torch.nn.Sigmoid()\nexample_inputs = (torch.randn(3),)"
    )
    words = [str(tmp_path / "m.py"), "--target", "onnx", "-o", str(tmp_path / "out")]
    assert main(words) == 0
    assert "work-arounds added 3 nodes (sigmoid-tail); --plain" in capsys.readouterr().err
    assert main([*words, "--plain", "--opset", "17"]) == 0
    printed = capsys.readouterr()
    assert "work-arounds" not in printed.err and "check passed" in printed.out
    assert exporter.load(tmp_path / "out").manifest.options["target_options"] == {"opset": 17}


def test_the_check_uses_the_reference_where_onnxruntime_lacks_a_kernel():
    model, x = torch.nn.Conv1d(2, 2, 2).double(), (torch.randn(1, 2, 4).double(),)
    report = exporter.check(exporter.export(model, x, target="onnx", plain=True), model, x)
    assert report.passed and any("ran on onnx-reference" in note for note in report.notes)
