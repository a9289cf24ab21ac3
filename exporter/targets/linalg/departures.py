"""The work-arounds for IREE that only the linalg target needs."""

from __future__ import annotations

from exporter.departures import Reproducer, for_iree

ZERO_OPERANDS = for_iree(
    "zero-operands",
    "IREE takes a product's operand of zeros for the accumulator, and adds to it while it reads it.",
    "Zeros of the opposite sign.",
    "a product or a convolution with a tensor of zeros may be wrong on IREE",
    reproducer=Reproducer("linalg", "nn.RNNCell(4, 4)", "torch.randn(1, 4)"),
)
CROSSED_REDUCTIONS = for_iree(
    "crossed-reductions",
    "IREE fuses a reduction with a loop that reads it along two axes, and computes only the diagonal tiles.",
    "Two reversals after the reduction.",
    "a reduction that is read along two axes, as in `n[:, None] + n[None, :]`, is wrong on IREE",
    needs={"linalg": ["tensor.extract", "linalg.index", "arith.subi"]},
    reproducer=Reproducer(
        "linalg", "lambda x: (n := (x * x).sum(1))[:, None] + n[None, :]", "torch.randn(40, 40)"
    ),
)
BFLOAT16_ROUND_TRIPS = for_iree(
    "bfloat16-round-trips",
    "IREE cancels the widening of a bfloat16 against the rounding before it.",
    "A widening by shifting bits.",
    "IREE skips the rounding of bfloat16 values between operations",
    needs={"linalg": ["arith.bitcast", "arith.extsi", "arith.shli"]},
    reproducer=Reproducer("linalg", "lambda x: x.bfloat16().float()", "tensor([1.001, 257.0])"),
)
