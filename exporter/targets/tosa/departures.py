"""Where the tosa target departs from the plainest form."""

from __future__ import annotations

from exporter.departures import ExactnessRule, Reproducer, for_iree

SMALL_TANH = ExactnessRule(
    "small-tanh",
    "TOSA bounds only the absolute error of `tanh`.",
    "A series below 0.25.",
    "`tanh` near zero has few correct digits",
    needs={"tosa": ["tosa.mul", "tosa.add", "tosa.sub", "tosa.greater", "tosa.select"]},
)
NESTED_BRANCHES = for_iree(
    "nested-branches",
    "IREE cannot compile a `tosa.cond_if` inside another.",
    "Both arms of the outer branch, and `tosa.select`, unless an arm holds a loop.",
    "IREE cannot compile a branch inside a branch",
    needs={"tosa": ["tosa.select"]},
    reproducer=Reproducer(
        "tosa", "lambda x: x if x.sum() > 0 else x.exp() if x.max() > 0 else -x", "torch.randn(3)"
    ),
)
INFINITE_EXTREMES = for_iree(
    "infinite-extremes",
    "IREE starts a maximum, a minimum or a max pool from the most extreme finite number.",
    "A second reduction that finds where all elements are infinite, except after a ReLU.",
    "the maximum of only -inf, or the minimum of only inf, is finite on IREE",
    needs={"tosa": ["tosa.equal", "tosa.reduce_all", "tosa.select", "tosa.greater"]},
    reproducer=Reproducer("tosa", "lambda x: x.amax(1)", "tensor([[-inf, -inf], [1.0, 2.0]])"),
)
