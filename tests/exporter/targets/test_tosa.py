import re

import numpy as np
import pytest
import torch

import exporter
from conformance.results import Verdict
from exporter.artifact.input_files import inputs_from_files
from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages
from exporter.debugging.stage_runtimes import STAGES, stage_runtime
from exporter.errors import RuntimeUnavailable, UnsupportedError, UsageError
from exporter.execution.program import Program
from exporter.frontend.capture import capture_gradients
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets import small_models
from tests.exporter.targets.ir_cases import graph_of
from tests.exporter.targets.narrow_cases import NARROW_CASES, artifact_of, failures

TARGET = get_target("tosa")
# IREE takes a tenth of a second for each kernel. The toolchain's tests run every case on the reference model.
SAMPLE = {
    "elementwise-f32": "pow|round|div",
    "elementwise-u8": "lt",
    "convert": "negative",
    "reduce": r"extremes\[f32",
    "indexing": r"(gather|scatter add)\[f32",
    "pool": r"pools \(\(2,\), \(1,\)",
    "liberties": "whole",
    "control": "nested",
}


class Table(torch.nn.Module):
    def __init__(self, largest=7):
        super().__init__()
        self.register_buffer("offsets", torch.tensor([1, largest]))

    def forward(self, ids):
        self.offsets += 1
        return ids + self.offsets


def test_every_case_verifies_and_uses_only_tosa():
    graph, _ = graph_of([case for cases in NARROW_CASES.values() for case in cases])
    artifact = artifact_of(TARGET, graph)
    text = artifact.read("model.mlir").decode()
    assert set(re.findall(r'= "(\w+)\.\w+"\(', text)) == {"tosa"}
    assert not re.search(r"[x<](i64|f64|ui8)>|[x<]0x\d*[if]\d+>", re.sub(r"array<i64", "", text))
    assert [it.split()[-2] for it in artifact.manifest.notices] == ["bf16", "controlflow"]


def test_a_sample_of_the_cases_on_iree():
    cases = [it for group, names in SAMPLE.items() for it in NARROW_CASES[group] if re.match(names, it.name)]
    assert not failures(TARGET, get_runtime("iree", "tosa"), cases)


def test_a_cnn_trains_on_iree():
    small_models.check_training(small_models.cnn, "tosa")


def test_int64_is_narrowed_openly_and_what_does_not_fit_is_an_error(tmp_path):
    program = exporter.export(Table(), (torch.tensor([3, 4]),), target="tosa")
    assert {(it.dtype, it.logical_dtype) for it in program.manifest.inputs} == {("int32", "int64")}
    assert program.artifact.weights["offsets"].dtype == np.int32
    assert any("narrows int64 to int32" in it and "ids" in it for it in program.manifest.notices)
    run = program.compile()
    result = run(torch.tensor([-(2**31), 4]))
    assert (result.dtype, result.tolist()) == (torch.int64, [2 - 2**31, 12])
    assert run.state["offsets"].dtype is torch.int64
    with pytest.raises(UsageError, match=r"ids is int64.*cannot hold its value 2147483648") as misfit:
        run(torch.tensor([2**31, 4]))
    assert Verdict.of_error(misfit.value) is Verdict.UNSUPPORTED
    with pytest.raises(UsageError, match="cannot hold"):
        run.state["offsets"] = torch.tensor([0, 2**40])
    np.save(tmp_path / "ids.npy", np.array([2**31, 4]))
    with pytest.raises(UsageError, match="cannot hold"):
        inputs_from_files(program.manifest.signature, [str(tmp_path / "ids.npy")])
    with pytest.raises(UsageError, match=r"offsets is int64.*cannot hold its value 1099511627776"):
        exporter.export(Table(2**40), (torch.tensor([3, 4]),), target="tosa")


def test_a_float64_model_passes_only_with_a_note():
    model, x = torch.nn.Linear(30, 3).double(), torch.randn(2, 30, dtype=torch.float64)
    program = exporter.export(model, (x,), target="tosa", precision="f32")
    assert any("narrows float64 to float32" in it for it in program.manifest.notices)
    report = exporter.check(program, model, (x,))
    assert report.passed
    assert any("judged at float32's precision" in it for it in report.notes)
    assert not exporter.check(program, lambda x: model(x) * 1.001, (x,)).passed


def test_empty_tensors_and_high_ranks_cross_the_entry_reshaped(tmp_path):
    def model(nothing, deep):
        return nothing * 2, deep.transpose(0, 6) + nothing.sum()

    args = torch.zeros(3, 0, requires_grad=True), torch.randn(2, 1, 2, 1, 2, 1, 3, requires_grad=True)
    stages = Stages(capture_gradients(model, args, {}, None), ExportOptions("tosa"))
    Program.of(stages).save(tmp_path / "out")
    program = exporter.load(tmp_path / "out")
    stored = [(it.shape, it.reshaped_from) for it in program.manifest.inputs if it.role == "input"]
    assert stored == [((1,), (3, 0)), ((24,), (2, 1, 2, 1, 2, 1, 3))]
    for runtime in (None, *(stage_runtime(stages, name) for name in STAGES)):
        assert exporter.check(program, model, args, runtime=runtime).passed


def test_short_loops_are_unrolled():
    program = exporter.export(torch.nn.GRU(3, 4), (torch.randn(5, 2, 3),), target="tosa")
    assert not re.search("while_loop|gather", program.text)


def test_dynamic_shapes_are_refused():
    with pytest.raises(UnsupportedError, match="tosa has only static shapes"):
        exporter.export(lambda x: x + 1, (torch.ones(3),), target="tosa", dynamic_shapes={"x": {0: "n"}})


def test_without_the_toolchain_the_message_names_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPORT_MLIR_CACHE", str(tmp_path))
    program = exporter.export(lambda x: x + 1, (torch.ones(3),), target="tosa")
    with pytest.raises(RuntimeUnavailable, match="export-mlir toolchain install tosa"):
        program.compile("tosa-reference")
