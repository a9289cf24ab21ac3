"""Applies the option `quantize` to a model, before it is captured."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from exporter.errors import UsageError
from exporter.frontend.quantization import Inputs, Quantized, quantize
from exporter.frontend.structure import split_call

from .options import ExportOptions

ONLY_FOR_INFERENCE = (
    "quantize is for inference. To train, prepare the model for quantisation-aware training, and export that."
)
_UNCALIBRATED = (
    "int8 was calibrated on the example inputs alone, and saturates beyond their ranges; "
    "give real data as calibration"
)


def quantize_for(
    model: Any,
    options: ExportOptions,
    example: tuple[Any, Any] | None = None,
    calibration: Iterable[Inputs] | None = None,
    dynamic_shapes: Any = None,
) -> Quantized | None:
    """`example` has the arguments and the keywords of a model with one function."""
    is_calibrated = options.quantize == "int8" and example is not None
    if calibration is not None and not is_calibrated:
        raise UsageError('calibration goes with quantize="int8", for a model with one function')
    if options.quantize is None:
        return None
    if options.quantize != "int8" and options.resolved_target.limits.holds_integers_as_floats:
        raise UsageError(
            f"{options.resolved_target.name} holds integers as float32, so {options.quantize} saves nothing"
        )
    if not is_calibrated or example is None:
        return quantize(model, options.quantize, options.keep_f32, None)
    args, kwargs = split_call(example[0])
    kwargs |= example[1] or {}
    given = list(calibration or ())
    if calibration is not None and not given:
        raise UsageError("calibration is empty")
    # A tuple has no way to repeat the example's keyword arguments.
    calls = [(positional, named or kwargs) for positional, named in given]
    quantized = quantize(
        model,
        "int8",
        options.keep_f32,
        [(args, kwargs), *calls],
        dynamic_shapes,
        options.resolved_target.largest_weight_level,
    )
    quantized.notices.extend([_UNCALIBRATED] * (not given))
    return quantized
