"""The exactness rules that make a call with invalid values an error, and never undefined behaviour."""

from __future__ import annotations

from exporter.departures import ExactnessRule

RUN_TIME_CHECKS = ExactnessRule(
    "run-time-checks",
    "PyTorch raises an error on some values, and a module cannot.",
    "A last result with the role `check`. It also reports integers that overflow a target's narrower type.",
    "a call that eager PyTorch refuses, or whose integers overflow the target's type, gets an answer",
)
SAFE_OPERANDS = ExactnessRule(
    "safe-operands",
    "An index out of range, or an integer divisor of zero, is undefined behaviour in every format.",
    "Clamped indices and replaced divisors, unless their ranges prove that needless.",
    "an index out of range or an integer division by zero is undefined, and can crash the runtime",
)
WRAPPING_SUMS = ExactnessRule(
    "wrapping-sums",
    "TOSA leaves the overflow of an int32 sum undefined, and PyTorch wraps.",
    "A form that wraps, unless the operands' ranges rule out an overflow.",
    "an int32 sum or difference that overflows is undefined",
)
SIGN_OF_NAN = ExactnessRule(
    "sign-of-nan",
    "`copysign` and `signbit` read the sign of a NaN, which arithmetic cannot see.",
    "A reinterpretation of the bits.",
    "`copysign` and `signbit` take every NaN for positive",
)
