import random
import warnings

import hypothesis
import pytest
import torch

from conformance.generator import OPERATORS, Move, Recipe, Space, numbered_case, rebuild
from conformance.generator.builder import Builder
from conformance.generator.margins import Unfit
from conformance.generator.plan import Plan
from conformance.generator.values import Value
from conformance.strategies import cases
from exporter.errors import UsageError

QUICK = hypothesis.settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)


def run_in_eager(case):
    names = case.load()
    for inputs in [names["example_inputs"], *names.get("other_inputs", ())]:
        with warnings.catch_warnings(action="ignore"):
            outputs = names["model"](*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert len(outputs) == len(case.outputs)
        assert case.recipe.profile == "nonfinite" or all(it.isfinite().all() for it in outputs)
        if case.gradients:
            sum(it.sum() for it in outputs if it.requires_grad).backward()


def test_every_declared_operator_makes_a_model_that_runs():
    assert len({operator.name for operator in OPERATORS.values()}) >= 250
    below = random.Random(0).randrange
    for operator in OPERATORS.values():
        plan = Plan(below, Space(dtypes=("float32", "int64"), profiles=("plain",), dynamic=False))
        plan.operators, plan.blocks = [operator], []
        for _ in range(5):
            if not plan.builder.steps:
                plan.extend(below)
        assert plan.builder.steps, operator.key
        run_in_eager(plan.builder.finish())


def test_a_case_depends_on_its_seed_and_number_alone():
    state = torch.get_rng_state()
    sources = [numbered_case(3, number).source for number in range(6)]
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(99)
    assert [numbered_case(3, number).source for number in reversed(range(6))] == sources[::-1]
    assert len({*sources, numbered_case(4, 0).source}) == 7


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_step_can_be_deleted(dynamic):
    for number in range(12):
        case = numbered_case(1, number, Space(dynamic=dynamic, max_operators=6))
        run_in_eager(case)
        assert rebuild(case.recipe).steps == case.steps
        moves = case.recipe.moves
        rest = Recipe(**vars(case.recipe) | {"moves": moves[1:]})
        run_in_eager(rebuild(rest))


def test_operators_dtypes_and_avoided_uses_are_honoured():
    space = Space(ops=("cum*", "relu", "logic"), dtypes=("float64", "int32"))
    steps = [
        step
        for number in range(15)
        for step in numbered_case(0, number, space, lambda operator, rank, **_: rank == 2).steps
    ]
    families = {it.name: it.traits.family for it in OPERATORS.values()}
    assert {it.operator for it in steps if families[it.operator] != "logic"} <= {
        *("cumsum", "cumprod", "cummax", "cummin", "nn.functional.relu")
    }
    assert {it.dtypes[0] for it in steps} == {"float64", "int32"}
    assert all(len(it.shapes[0]) != 2 for it in steps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": ["nonesuch"]}, "no operator or family matches 'nonesuch'"),
        ({"dtypes": ["float8"]}, "unknown dtype 'float8'"),
        ({"ops": ["conv2d"], "dtypes": ["bool"]}, "none of the chosen operators"),
    ],
)
def test_a_bad_choice_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        cases(**options)


@pytest.mark.parametrize(
    ("operator", "near", "far"),
    [
        ("floor", [0.5, 2.0000002], [0.5, 2.1]),
        ("nn.functional.relu", [1.0, 1e-8], [1.0, 0.01]),
        ("argmax", [1.0, 1.0000001] * 4, [1.0, 1.1]),
        ("tan", [0.5, 1.5707], [0.5, 1.2]),
    ],
)
def test_a_computed_value_is_kept_clear_of_jumps(operator, near, far):
    def apply(elements):
        builder, tensor = Builder(Recipe()), torch.tensor(elements)
        builder.pool.append(Value("_9_9", [(tensor, tensor, tensor)], flows=True))
        (computed,) = builder.add(Move(0, "mul:scalar", "_9_9", "float32", (), 0), lambda bound: 1)
        builder.fits = lambda operator, value: True
        builder.add(Move(1, operator, computed.name, "float32", (), 0), lambda bound: 0)

    apply(far)
    with pytest.raises(Unfit):
        apply(near)


@hypothesis.settings(QUICK, max_examples=30)
@hypothesis.given(cases())
def test_the_strategy_gives_models_that_run(case):
    run_in_eager(case)


def test_hypothesis_deletes_the_steps_that_do_not_matter():
    strategy = cases(ops=["sin", "cos", "flip", "exp"], dynamic=False, max_operators=5)
    assert hypothesis.find(strategy, lambda case: "flip" in case.operators[1:], settings=QUICK).operators == (
        "sin",
        "flip",
    )


def test_no_result_hangs_on_the_sign_of_a_nan():
    space = Space(ops=("signbit",), dtypes=("bfloat16",), profiles=("nonfinite",), max_operators=1)
    inputs = [it for number in range(12) for it in numbered_case(0, number, space).load()["example_inputs"]]
    assert any(it.isinf().any() for it in inputs) and not any(it.isnan().any() for it in inputs)
