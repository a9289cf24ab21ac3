import re

import numpy as np
import pytest

from exporter import ir
from exporter.errors import UnsupportedError
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets import ir_cases, small_models
from tests.exporter.targets.ir_cases import CASES, Case, artifact_of, check, given, graph_of, indices, rand

TARGET, IREE = get_target("linalg"), get_runtime("iree", "linalg")
# IREE takes a tenth of a second for each kernel, so these stand for the rest. ir_cases.py can run them all.
SAMPLE = {
    "elementwise-f32": "pow|atan2|max|ne|round",
    "elementwise-u8": "div|shift_right|lt",
    "convert": r"via bf16|to (u8|bool)\[bf16",
    "shape": r"(pad by|concat|reverse|constant)\[bool",
    "indexing": r"(take one|gather|put|scatter add)\[f32",
    "matrix": r"linear\[bf16",
    "conv": r"conv \(2,\)",
    "pool": r"pools \(\(2,\), ",
    "liberties": "far angles",
    "dynamic": "reshape|cond|cumsum",
}


def text_of(cases):
    return artifact_of(TARGET, graph_of(cases)[0]).read("model.mlir").decode()


def operations(function, *inputs):
    return re.findall(r"= (linalg\.\w+)", text_of([Case("case", function, inputs)]))


def test_every_case_verifies_and_uses_only_upstream_dialects():
    text = text_of([case for cases in CASES.values() for case in cases])
    assert set(re.findall(r"%\S+ = (\w+)\.\w+", text)) == {"linalg", "tensor", "arith", "math", "scf"}


def test_a_sample_of_the_cases_on_iree():
    cases = [it for group, names in SAMPLE.items() for it in CASES[group] if re.match(names, it.name)]
    check(TARGET, IREE, cases)


def test_long_sums_and_many_updates_on_iree():
    def put(x, places, updates):
        return ir.put(x, places, updates, 0, "add")

    long_sum = Case("long sum", ir.reduce_sum, (given(np.full(100_003, 0.1)),))
    many = Case("many", put, (rand(9000, 2), indices(2000, below=900), rand(2000, 2)))
    assert "scf.while" in text_of([many])
    check(TARGET, IREE, [long_sum, many])


def test_expanded_indices_are_sorted_once_on_iree():
    add, assign = ir_cases.expanded_scatter("add"), ir_cases.expanded_scatter("set")
    x, updates = rand(2, 3000, 3), rand(2, 1000, 3)
    distinct = given(np.random.default_rng(0).permutation(3000)[:1000, None], ir.DType.I64)
    cases = [
        Case("add", add, (x, indices(2, 1000, 1, below=300), updates)),
        Case("set", assign, (x, distinct, updates)),
        Case("dynamic", add, (rand("n", 4, 3), indices("m", 1, below=4), rand("n", "m", 3))),
    ]
    loops = re.findall(r"scf\.while.*", text_of(cases[:1]))
    assert "tensor<2x1000x1xi64>, tensor<2x1000x1xi64>" in loops[0]
    check(TARGET, IREE, cases)


@pytest.mark.parametrize("make", [small_models.cnn, small_models.transformer])
def test_five_steps_of_training(make):
    small_models.check_training(make, "linalg")


def test_a_chain_with_broadcasts_is_one_generic():
    def chain(x, bias, gain):
        hidden = ir.gelu(x + bias) * gain[:, None] + ir.positions(x.shape, 1, x.dtype)
        return hidden, ir.select(hidden > 0, hidden, x * x.shape[0])

    assert operations(chain, rand("n", 4), rand(4), rand("n")) == ["linalg.generic"]


def test_a_loop_with_two_results_before_a_transpose_on_iree():
    def both(x):
        hidden = ir.exp(x)
        return ir.swap_axes(hidden * x), hidden

    check(TARGET, IREE, [Case("both", both, (rand(2, 3),))])


def test_what_iree_gets_wrong_with_constant_operands_is_avoided():
    def zeros(*shape):
        return ir.full(shape, 0, ir.DType.F32)

    cases = [
        Case("zero state", lambda w: ir.tanh(ir.matmul(zeros(1, 4), ir.swap_axes(w)) + w[0]), (rand(4, 4),)),
        Case("zero weights", lambda x: ir.matmul(x, zeros(4, 4)), (given(np.diag([1, np.inf, 2, 3])),)),
        Case("zero image", lambda w: ir.conv(zeros(1, 3, 4, 4), w), (rand(3, 3, 1, 1),)),
        Case("count", lambda x: ir.reduce_sum(ir.convert(ir.eq(x, x), x.dtype)), (indices(5, below=9),)),
        Case("dynamic count", lambda x: ir.reduce_sum(ir.full_like(x, 1), 0), (rand("n", 2),)),
    ]
    check(TARGET, IREE, cases)


def test_taking_from_a_slice_with_gaps_on_iree():
    x, places = rand(3, 2, 4), indices(2, 2, below=3)
    cases = [
        Case("column", lambda x, it: ir.take(ir.slice_axis(x, 2, 1, 2), it, 0), (x, places)),
        Case("squeezed", lambda x, it: ir.take(ir.squeeze(ir.slice_axis(x, 2, 1, 2), 2), it, 0), (x, places)),
        Case("reversed", lambda x: ir.reverse(ir.squeeze(ir.slice_axis(x, 2, 1, 2), 2), (0,)), (x,)),
        Case("dynamic", lambda x: ir.reverse(ir.slice_axis(x, 0, 1, x.shape[0]), (0,)), (rand("n", 2),)),
        Case("stepped", lambda x, it: ir.take(ir.slice_axis(x, 2, 1, 4, 2), it, 2), (x, indices(5, below=2))),
    ]
    check(TARGET, IREE, cases)


def test_products_convolutions_and_pools_are_named():
    def layers(x, filters, weight):
        pooled = ir.max_pool(ir.conv(x, filters), (2, 2))
        return ir.linear(ir.flatten(pooled, 1), weight, transposed=True)

    found = [
        it for it in operations(layers, rand(2, 1, 4, 4), rand(3, 1, 2, 2), rand(5, 12)) if "fill" not in it
    ]
    assert found == ["linalg.conv_2d_nchw_fchw", "linalg.pooling_nchw_max", "linalg.matmul"]


def test_a_custom_call_is_refused():
    with pytest.raises(UnsupportedError, match="linalg has no custom_call"):
        operations(lambda x: ir.custom_call("mine", [x], [x.type], {}), rand(2))
