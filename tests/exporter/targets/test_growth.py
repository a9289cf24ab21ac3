"""Programs whose size and work grow as their job does. tools/benchmark_growth.py has the timings."""

import numpy as np
import pytest
import torch
from torch._higher_order_ops import scan

import exporter
from exporter import ir
from exporter.passes.fallbacks.positions import positions
from exporter.targets import get_target
from tests.exporter.targets.ir_checking import legalize_for


def sums_both_ways(x):
    def step(total, row):
        return total * 0.5 + row, total.sin()

    return [scan(step, torch.zeros(2), x, reverse=reverse)[1] for reverse in (False, True)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "model", [torch.nn.LSTM(2, 3, bidirectional=True), torch.nn.GRU(2, 3), sums_both_ways]
)
def test_an_onnx_loop_does_not_carry_the_rows_that_it_stacks(model, dynamic):
    x = torch.randn(40, 2, requires_grad=True)
    shapes = ({0: torch.export.Dim("steps", min=2)},) if dynamic else None
    program = exporter.export_gradients(model, (x,), target="onnx", dynamic_shapes=shapes)
    assert "Loop" in program.text and "ScatterND" not in program.text
    others = [(torch.randn(7, 2, requires_grad=True),)] * dynamic
    assert exporter.check(program, model, (x,), other_inputs=others).passed


@pytest.mark.parametrize("target", ["tosa", "tpu-top"])
def test_an_unrolled_loop_joins_its_rows_once(target):
    def stacked(x):
        def step(index, table, total):
            total = total + ir.take(x, index)
            return ir.put(table, 49 - index, total), total

        return ir.for_loop(50, step, [ir.full_like(x, 0), x[0]])[0]

    graph = ir.build(stacked, [ir.TensorType((50, 3), ir.DType.F32)])
    legal, x = legalize_for(get_target(target), graph), np.arange(150, dtype=np.float32).reshape(50, 3)
    assert sum(node.is_a("concat") for node in legal.nodes) == 1
    np.testing.assert_array_equal(ir.interpret(legal, [x])[0], (x.cumsum(0) + x[0])[::-1])


def test_the_gradient_of_many_frames_on_tosa():
    def frames(x):
        return x.unfold(0, 400, 160).square()

    signal = torch.randn(160_000, requires_grad=True)
    program = exporter.export_gradients(frames, (signal,), target="tosa")
    assert len(program.text) < 64 * len(signal)
    assert exporter.check(program, frames, (signal,)).passed


@pytest.mark.parametrize("target", ["tosa", "tpu-top"])
def test_a_long_write_at_computed_places_stores_no_table_of_that_length(target):
    count, types = 9000, (ir.DType.F32, ir.DType.I32)
    graph = ir.build(
        lambda x, places: ir.put(x, places, x, 0, "add"), [ir.TensorType((count,), dtype) for dtype in types]
    )
    legal = legalize_for(get_target(target), graph)
    assert sum(node.output.numel for node in legal.nodes if node.is_a("constant")) < count
    x, places = np.arange(count, dtype=np.float32), np.random.default_rng(0).integers(0, count, count)
    (found,) = ir.interpret(legal, [x, places.astype(legal.inputs[1].dtype.numpy)])
    np.testing.assert_array_equal(found, x + np.bincount(places, x, count))


@pytest.mark.parametrize("flipped", [0, 1, 64, 4095, 8191])
def test_long_positions(flipped):
    (found,) = ir.interpret(ir.build(lambda: positions(5001, flipped=flipped), []), [])
    np.testing.assert_array_equal(found, np.arange(5001) ^ flipped)
