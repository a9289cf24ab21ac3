"""What a program does with a check: where it is made, what it costs, and what a failure leaves behind."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import exporter
from exporter import InvalidValue
from exporter.backend import compile_graph
from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages
from exporter.debugging.stage_runtimes import STAGES, stage_runtime
from exporter.execution.program import Program
from exporter.frontend.capture import capture_forward
from exporter.runtimes import get_runtime
from tests.paths import ROOT

T = torch.tensor


class Shifted(nn.Embedding):
    def forward(self, ids, divisor):
        return super().forward(ids + 1), ids // divisor


def roles(program):
    return {spec.role for spec in program.manifest.outputs}


@pytest.mark.parametrize("target", ["stablehlo", "linalg", "tosa", "onnx"])
def test_a_computed_index_and_a_divisor_are_checked(target, tmp_path):
    model, valid = Shifted(10, 64).eval(), (T([-1, 8]), T([-1, 3]))
    exporter.export(model, valid, target=target).save(tmp_path / "program")
    program = exporter.load(tmp_path / "program")
    assert program.manifest.outputs[-1].role == "check"
    run = program.compile()
    for index in (9, -2, 50_000, 5_000_000):
        with pytest.raises(InvalidValue, match=r"axis of size 10, at .*test_invalid_values\.py:\d+"):
            run(T([1, index]), valid[1])
    with pytest.raises(InvalidValue, match="divided by zero"):
        run(valid[0], T([1, 0]))
    torch.testing.assert_close(run(*valid), model(*valid))


@pytest.mark.parametrize("target", ["linalg", "tosa"])
def test_the_module_stays_in_bounds_for_a_caller_that_ignores_the_manifest(target):
    model = nn.Embedding(10, 64).eval()
    artifact = exporter.export(model, (T([1, 2]),), target=target).artifact
    ids, weight = artifact.manifest.inputs
    assert (ids.value_range, len(artifact.manifest.outputs)) == ((0, 9), 1)
    executable = get_runtime(None, target).load(artifact, {})
    (rows,) = executable([np.array([-5_000_000, 5_000_000], ids.numpy_dtype), artifact.weights[weight.name]])
    assert np.array_equal(rows, model.weight.detach()[[0, 9]])


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_labels_are_checked_by_the_manifest(target):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    program = exporter.export_train_step(
        model, nn.CrossEntropyLoss(), optimizer, (x,), T([0, 1]), target=target
    )
    assert "check" not in roles(program)
    assert all(spec.value_range is None for spec in program.manifest.inputs)  # That would refuse -100.
    step = program.compile()
    for label in (3, -1):
        with pytest.raises(InvalidValue, match=f"holds {label}, .* from 0 to 2, or -100"):
            step(x, T([0, label]))
    torch.testing.assert_close(step(x, T([2, -100])), functional.cross_entropy(model(x), T([2, -100])))


def test_only_the_part_of_an_input_that_is_used_is_checked():
    def loss(scores, labels):
        return functional.cross_entropy(scores, functional.pad(labels, (0, 1), value=-100)[:, 1:].flatten())

    scores = torch.randn(4, 3)
    program = exporter.export(loss, (scores, T([[0, 1], [1, 2]])), target="onnx")
    run, labels = program.compile(), T([[77, 1], [-5, -100]])
    assert roles(program) == {"output"}
    torch.testing.assert_close(run(scores, labels), loss(scores, labels))
    with pytest.raises(InvalidValue, match="holds 3"):
        run(scores, T([[0, 1], [1, 3]]))


def test_a_failed_check_changes_no_state():
    model, x = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), torch.randn(2, 4)
    optimizer, labels = torch.optim.Adam(model.parameters()), T([[0.0], [1.0]])
    step = exporter.export_train_step(model, nn.BCELoss(), optimizer, (x,), labels).compile()
    for _ in range(2):
        step(x, labels)
    before = dict(step.state)
    with pytest.raises(InvalidValue, match="a target of binary_cross_entropy"):
        step(x, labels * 2)
    torch.testing.assert_close(dict(step.state), before, rtol=0, atol=0)


def test_a_table_of_positions_limits_the_length():
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=20, n_positions=8, use_cache=False,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (1, 12))
    program = exporter.export(model, (ids[:, :4].clone(),), dynamic_shapes={"input_ids": {1: "length"}})
    assert [symbol.max for symbol in program.manifest.symbols] == [8] and roles(program) == {"output"}
    run = program.compile()
    torch.testing.assert_close(run(ids[:, :8])["logits"], model(ids[:, :8]).logits)
    with pytest.raises(exporter.UsageError, match="length is 9"):
        run(ids[:, :9])


def test_indices_that_cannot_be_out_of_range_are_not_checked():
    def model(x, n):
        rows = [x.argmax(0), x[:, 0].topk(2).indices, n % 4, n.clamp(-4, 3), (x[:, 0] > 0).nonzero()[:, 0]]
        return (
            [x[index] for index in rows],
            n // 3,
            n % n.clamp(min=1),
            x[torch.arange(300).sqrt().long() // 5],
        )

    program = exporter.export(model, (torch.randn(4, 3), T([5, -9])), target="onnx")
    assert "check" not in roles(program) and not any(spec.value_checks for spec in program.manifest.inputs)


def test_indices_in_a_buffer_are_checked_when_it_is_set():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("order", T([[2, 0], [1, 1]]))

        def forward(self, x):
            return x[self.order.view(-1)]

    x = torch.arange(3.0)
    program = exporter.export(Table(), (x,))
    run = program.compile()
    run.state["order"] = T([[0, 0], [-1, 1]])
    with pytest.raises(InvalidValue, match="order holds 3"):
        run.state["order"] = T([[0, 0], [3, 1]])
    assert roles(program) == {"output"} and run(x).tolist() == [0, 0, 2, 1]


def positive(x):
    torch._assert_async(x.sum() > 0, "the sum must be positive")
    return x * 2


def test_the_compile_backend_keeps_checks():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: torch.linalg.inv(positive(x)), backend=compile_graph, fullgraph=True)
    torch.testing.assert_close(compiled(torch.eye(2)), torch.eye(2) / 2)
    for x, problem in ((-torch.eye(2), "must be positive"), (torch.ones(2, 2), "singular")):
        with pytest.raises(InvalidValue, match=problem):
            compiled(x)


def test_a_target_with_few_operations_can_hold_a_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/examples/targets")
    run = exporter.export(positive, (torch.ones(2),), target="tape:Tape").compile("tape:Machine")
    assert run(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(InvalidValue, match="must be positive"):
        run(-torch.ones(2))


@pytest.mark.parametrize("target", ["tpu-top", str(ROOT / "docs/examples/targets/small_npu.toml")])
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_runs_a_graph_with_checks(stage, target):
    model, valid = Shifted(10, 2).eval(), (T([-1, 8]), T([-1, 3]))
    stages = Stages(capture_forward(model, valid, None, None), ExportOptions(target))
    program, runtime = Program.of(stages), stage_runtime(stages, stage)
    assert exporter.check(program, model, valid, runtime=runtime).passed
    if stage != "fx":  # That stage is eager, and raises eager's own error.
        with pytest.raises(InvalidValue, match="out of range"):
            program.compile(runtime)(T([1, 9]), valid[1])
