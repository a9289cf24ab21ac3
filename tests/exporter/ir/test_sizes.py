import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter import ir
from exporter.artifact.sizes import evaluate
from exporter.ir import sizes

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ir.smin, ir.smax]
TERMS = st.recursive(
    st.integers(-6, 6) | st.sampled_from("ab"),
    lambda it: st.tuples(st.sampled_from(OPERATORS), it, it),
    max_leaves=6,
)


def compute(term, symbols):
    if isinstance(term, tuple):
        return term[0](compute(term[1], symbols), compute(term[2], symbols))
    return symbols.get(term, term)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(TERMS, st.integers(1, 9), st.integers(1, 40))
def test_simplified_sizes_keep_their_value_and_stay_in_their_bounds(term, a, b):
    try:
        expected = compute(term, {"a": a, "b": b})
    except ZeroDivisionError:
        return
    scope = ir.Scope()
    size = compute(term, {"a": scope.declare("a", high=9), "b": scope.declare("b")})
    assert (
        evaluate(sizes.to_json(size), {"a": a, "b": b})
        == sizes.substitute(size, {"a": a, "b": b})
        == expected
    )
    low, high = sizes.bounds(size)
    assert low <= expected <= high


def test_a_comparison_guards_only_what_the_ranges_leave_open():
    scope = ir.Scope()
    n = scope.declare("n", example=4, high=10)
    assert n > 0 and n < 11 and n != 4 and not scope.guards
    assert not n > 6
    assert [evaluate(scope.guards[0], {"n": it}) for it in (6, 7)] == [True, False]
    with pytest.raises(ir.Inexpressible, match="data-dependent"):
        bool(scope.declare("found", low=0) > 2)
