"""The work-arounds for TPU-MLIR's interpreter and for the chip."""

from __future__ import annotations

from exporter.departures import Reproducer, for_tpu_interpreter

COMPARED_NAN = for_tpu_interpreter(
    "compared-nan",
    "The interpreter's `Greater` and the chip's `Less` are true for NaN. The chip's `Equal` compares bits.",
    "Up to five operations for a comparison.",
    "a comparison with NaN may be true, and on the chip -0.0 differs from 0.0",
    needs={"tpu-top": ["top.CompareConst", "top.Sub", "top.Abs", "top.MulConst", "top.Mul", "top.Max"]},
    reproducer=Reproducer("tpu-top", "lambda x, y: x > y", "tensor([nan, 1.0]), tensor([0.0, nan])"),
)
LOST_NAN = for_tpu_interpreter(
    "lost-nan",
    "`Relu`, `Max`, `Min`, `Reduce` and `MaxPool` skip NaN, and reductions start from a finite number.",
    "Comparisons and `Where`, and two more reductions for a reduction or a pool.",
    "ReLU, extremes and max pools lose NaN, and the maximum of only -inf is finite",
    needs={"tpu-top": ["top.CompareConst", "top.Where", "top.MulConst"]},
    reproducer=Reproducer("tpu-top", "lambda x: (x.relu(), x.amax())", "tensor([1.0, nan, -1.0])"),
)
