"""The shared legalisations, on a target that has very little. The IR's interpreter runs the result."""

import dataclasses
import functools

import numpy as np
import pytest

from exporter import ir, passes
from exporter.errors import UnsupportedError
from exporter.ir import DType
from exporter.passes.fallbacks import ordering, writes
from exporter.passes.limits import Limits
from exporter.targets.base import Target
from tests.exporter.targets.ir_cases import CASES, F32, F64, I32, I64, Case, given, graph_of, indices, rand
from tests.exporter.targets.ir_checking import legalize_for
from tests.exporter.targets.narrow_cases import NARROW_CASES, compare, manifest_of

NARROW = frozenset(DType) - {I64, F64}
SMALL = Limits(
    NARROW, max_rank=4, scalars=False, empty_tensors=False, dynamic_sizes=False, channels_last=True
)
MOVES = {"constant", "reshape", "transpose", "broadcast", "concat", "take", "select", "bitcast"}
ARITHMETIC = set(
    "add mul reciprocal floor exp log rsqrt sin cos plain_pow whole_to_int gt eq not and or "  # noqa: SIM905
    "shift_left shift_right shift_right_logical reduce_sum reduce_max matmul conv max_pool".split()
)


class Sparse(Target):
    name = "sparse"

    def __init__(self, limits=SMALL):
        self.limits = limits

    def supports(self, node):
        name, dtypes = node.op.name, {value.dtype for value in node.inputs}
        if name == "convert":
            return DType.BOOL not in (*dtypes, node.output.dtype) and (
                node.output.dtype.is_float or not node.inputs[0].dtype.is_float
            )
        if name == "slice":
            return set(node.attrs["steps"]) == {1}
        if name == "div":
            return dtypes == {I32}
        if name in ("not", "and", "or") and dtypes == {DType.BOOL}:
            return True
        return name in MOVES or (name in ARITHMETIC and dtypes <= {I32, F32})

    def emit(self, entry):
        raise NotImplementedError


def legal_graph(function, *inputs, limits=SMALL):
    return legalize_for(Sparse(limits), passes.optimize(graph_of([Case("case", function, inputs)])[0]))


def check(cases):
    target, problems = Sparse(), []
    for case in cases:
        graph, owners = graph_of([case])
        legal = legalize_for(target, passes.optimize(graph))
        ir.verify(legal)
        for node in legal.nodes:
            assert node.has(ir.Trait.CHANNELS_LAST) or target.supports(node), (case.name, node)
            assert all(1 <= it.rank <= 4 and it.numel and it.dtype in NARROW for it in node.outputs), (
                case.name
            )
        run = functools.partial(ir.interpret, legal)
        problems += compare(run, manifest_of(target, graph, legal), graph, owners, [case])
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    "group", sorted(set(NARROW_CASES) - {"control", "elementwise-bf16", "elementwise-i16"})
)
def test_every_case_keeps_its_meaning(group):
    check(NARROW_CASES[group])


def test_large_sorts_and_writes_keep_their_meaning(monkeypatch):
    for module in (ordering, writes):
        monkeypatch.setattr(module, "LARGEST_TABLE", 0)
    check([it for it in CASES["sort"] + CASES["indexing"] if it.inputs[0].dtype is F32])


def test_high_ranks():
    def function(x, y, places):
        moved = ir.transpose(ir.exp(x) * y, (6, 0, 4, 5, 1, 3, 2))
        return [
            ir.reduce_sum(moved, (1, 3, 4)),
            ir.softmax(ir.concat([x, x], 2)[:, 1:, ::2], 3),
            ir.pad(ir.reverse(x, (0, 5)), (1,) * 7, (0,) * 7, 2.0),
            ir.put(x, places, ir.take(x, places, 4), 4, "add"),
            x @ ir.swap_axes(x),
        ]

    check(
        [Case("high", function, (rand(2, 3, 2, 2, 3, 2, 2), rand(2, 1, 2, 1, 3, 1, 2), indices(4, below=3)))]
    )


def test_rounded_quotients_roots_and_remainders_are_exact():
    random = np.random.default_rng(0)
    whole, divisors = random.integers(1, 3000, (2, 4000))
    a, b = (random.standard_normal(4000) * 10.0 ** random.integers(-30, 30, 4000) for _ in range(2))
    cases = [
        Case(
            "quotient", lambda a, b: ir.floor(a / b), (given(whole * divisors), given(divisors)), exact=True
        ),
        Case("root", lambda x: ir.convert(ir.sqrt(x), I32), (given(whole**2),)),
        Case("mean", lambda x: ir.floor(ir.reduce_mean(x, 1)), (given(np.tile(whole[:99, None], 41)),)),
        Case("remainder", ir.rem, (given(a), given(b)), exact=True),
        Case("near remainder", ir.rem, (given(a), given(a * random.uniform(1e-7, 2, 4000))), exact=True),
    ]
    check(cases)


def test_transposes_stay_only_at_the_ends_and_on_weights():
    def block(x, first, second, gain):
        hidden = ir.maximum(ir.batch_norm(ir.conv(x, first), gain, gain, gain, gain * gain, 0.1), 0)
        summed = hidden + ir.conv(ir.pad_spatial(hidden, ((1, 1), (1, 1))), second)
        return ir.max_pool(summed - ir.reduce_mean(summed, (2, 3), keepdims=True), (2, 2))

    inputs = rand(2, 3, 7, 6), rand(4, 3, 2, 2), rand(4, 4, 3, 3), rand(4)
    names = [node.op.name for node in legal_graph(block, *inputs).nodes]
    assert names.count("conv_channels_last") == 2
    assert names.count("transpose") == 4
    check([Case("block", block, inputs)])


def test_an_optimizers_bias_correction_stays_accurate():
    def correction(step):
        return ir.convert(1 - ir.pow_(0.999, ir.convert(step, F64)), F32)

    steps = np.float32([1, 2, 5, 100, 10_000])
    (actual,) = ir.interpret(legal_graph(correction, given(steps)), [steps])
    np.testing.assert_allclose(actual, 1 - 0.999 ** steps.astype(float), 3e-7)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: x + 2**31, I64, "the constant 2147483648 does not fit"),
        (lambda x: ir.select(x > 0, x, I64.lowest), I64, "the constant -9223372036854775808 does not fit"),
        (lambda x: ir.maximum(x, 2**40), I64, "does not fit"),
        (lambda x: x * 100_000 * 100_000, I64, "a product reaches 1e\\+10"),
        (lambda x: ir.shift_left(x, 31), I64, "a product reaches"),
        (lambda x: x * 1e300, F64, "the constant 1e\\+300 does not fit"),
        (lambda x: ir.bitcast(x, I64), F64, "the result of bitcast depends on the dtype's width"),
    ],
)
def test_what_does_not_fit_is_refused(function, dtype, message):
    with pytest.raises(UnsupportedError, match=message):
        legal_graph(function, rand(3, dtype=dtype))


def test_bounds_past_the_narrow_range_still_hold():
    def function(x):
        return [ir.clamp(x, I64.lowest, 2**40), x > I64.lowest, ir.eq(x, 2**40), ir.shift_right(x, 40)]

    check([Case("bounds", function, (given([I32.lowest, I32.highest, 0, -5], I64),))])


def test_missing_dtypes_sizes_and_primitives_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="sparse has no float16"):
        legal_graph(
            ir.exp, rand(2, dtype=DType.F16), limits=dataclasses.replace(SMALL, dtypes=frozenset([F32]))
        )
    with pytest.raises(UnsupportedError, match="only static shapes"):
        legal_graph(ir.exp, rand("n"))
    with pytest.raises(UnsupportedError, match="depends on the data"):
        legal_graph(lambda x: ir.while_loop(lambda it: it < 9, lambda it: it * 2, [x]), rand())
