import numpy as np
import pytest

from exporter import ir, passes
from exporter.ir import DType, TensorType
from exporter.passes.ranges import Ranges
from exporter.targets import get_target
from exporter.targets.translate import legalization

VECTOR = TensorType((3,), DType.I32)
TARGETS = ("stablehlo", "linalg", "tosa", "onnx", "tpu-top")


def outcome(function, target, *numbers):
    """The message of the failed check in the target's legal graph, or else its first result."""
    failures = []
    graph = passes.optimize(ir.build(function, [VECTOR]))
    legal = passes.run_passes(legalization(get_target(target), failures=failures), graph)
    assert not any(node.can_fail for node in legal.nodes)
    results = ir.interpret(legal, [np.array(numbers, legal.inputs[0].dtype.numpy)])
    status = int(results[-1].item())
    return failures[status - 1].message if status else results[0].tolist()


@pytest.mark.parametrize("target", TARGETS)
def test_the_first_failure_is_reported(target):
    def function(x):
        ir.require(x > 0, "not positive")
        ir.in_range(x, 0, 5, "too large")
        return x + 1

    assert outcome(function, target, 1, 2, 3) == [2, 3, 4]
    assert outcome(function, target, 1, 9, 3) == "too large"
    assert outcome(function, target, 1, 9, -3) == "not positive"


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_branch_that_runs_can_fail(target):
    def function(x):
        def checked():
            ir.require(x < 5, "too large")
            return x

        ir.cond(x[0] > 0, checked, lambda: x)
        return x

    assert outcome(function, target, 0, 9, 0) == [0, 9, 0]
    assert outcome(function, target, 1, 9, 0) == "too large"


@pytest.mark.parametrize("target", TARGETS)
def test_each_step_of_a_loop_is_checked(target):
    def function(x):
        def step(_, total):
            ir.require(ir.ne(total, 4), "four")
            return total + 1

        return ir.for_loop(3, step, [x])

    assert outcome(function, target, 0, 1, 5) == [3, 4, 8]
    assert outcome(function, target, 0, 3, 5) == "four"


def test_a_failure_ends_a_loop_that_would_never_end():
    def function(x):
        def test(left):
            ir.require(left >= 0, "negative")
            return ir.reduce_any(left)

        return ir.while_loop(test, lambda left: left - 2, [x])

    assert outcome(function, "stablehlo", 4, 4, 4) == [0, 0, 0]
    assert outcome(function, "stablehlo", 4, 4, 3) == "negative"
    assert outcome(function, "stablehlo", -1, 0, 0) == "negative"


@pytest.mark.parametrize("target", TARGETS)
def test_padding_is_not_checked(target):
    def function(x):
        ir.require(ir.take(x, ir.nonzero(x > 0)) > 1, "one")
        return x

    assert outcome(function, target, 0, 2, 0) == [0, 2, 0]
    assert outcome(function, target, 0, 2, 1) == "one"


def test_the_interpreter_raises_with_the_place():
    graph = ir.Graph()
    with ir.building(graph, ir.Origin("model.py", 7)):
        ir.require(graph.add_input(VECTOR) > 0, "not positive")
    with pytest.raises(ir.CheckFailure, match="not positive") as caught:
        ir.interpret(graph, [np.zeros(3, np.int32)])
    assert caught.value.place == "model.py:7"


def test_unchecked_indices_and_divisors_are_made_safe():
    graph = ir.build(lambda x: [ir.take(ir.iota(4), x), x[:1] / x], [VECTOR])
    legal = passes.run_passes(legalization(get_target("linalg")), graph)
    with np.errstate(all="raise"):
        taken, quotient = ir.interpret(legal, [np.array([9, 0, -1], np.int32)])
    assert (taken.tolist(), quotient.tolist()) == ([3, 0, 0], [1, 9, -9])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ir.modulo(x, 7), (0, 6)),
        (lambda x: ir.clamp(x, -2, 3) * -4 + 1, (-11, 9)),
        (lambda x: ir.argmax(x, 0), (0, 2)),
        (lambda x: ir.sort(x, 0)[1] / 2, (0, 1)),
        (lambda x: ir.cumsum(ir.convert(x > 0, DType.I64), 0), (0, 3)),
        (lambda x: ir.select((y := ir.clamp(x, -5, 4)) < 0, y + 5, y), (0, 4)),
        (lambda x: ir.maximum(x, 0) + 1, (-(2**31), 2**31 - 1)),
        (lambda x: ir.abs_(x), (-(2**31), 2**31 - 1)),
    ],
)
def test_ranges(function, expected):
    assert Ranges()[ir.build(function, [VECTOR]).outputs[0]] == expected


def test_a_range_holds_every_value_of_random_expressions():
    random = np.random.default_rng(0)
    ways = [ir.add, ir.sub, ir.mul, ir.maximum, ir.minimum, ir.and_, ir.or_, ir.xor]
    ways += [lambda a, b, op=op: op(a, ir.select(ir.eq(b, 0), 3, b)) for op in (ir.div, ir.rem, ir.modulo)]
    ways += [lambda a, b, op=op: ir.select(op(a, b), a - 1, -b) for op in (ir.lt, ir.le, ir.gt, ir.ge, ir.ne)]
    ways += [lambda a, b: ir.shift_right(~a, b & 7), lambda a, b: ir.shift_left(ir.abs_(a), b & 3)]

    def function(x):
        leaves = [ir.clamp(x, -4, 6), ir.clamp(ir.reverse(x, [0]), 2, 9), x & 3, ir.full_like(x, -3)]
        values = list(leaves)
        for step in range(600):
            pool = values if step % 2 else leaves
            values.append(random.choice(ways)(*(pool[at] for at in random.integers(len(pool), size=2))))
        return values

    graph, ranges = ir.build(function, [TensorType((400,), DType.I8)]), Ranges()
    arrays = ir.interpret(graph, [random.integers(-10, 10, 400).astype(np.int8)])
    for value, array in zip(graph.outputs, arrays, strict=True):
        assert ranges[value].low <= array.min() <= array.max() <= ranges[value].high, value
