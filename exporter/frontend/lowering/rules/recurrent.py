"""The recurrent layers that capture keeps whole."""

from __future__ import annotations

from exporter import ir
from exporter.frontend.capture.recurrent import RECURRENCE, RECURRENCE_BACKWARD, RECURRENT_LAYER
from exporter.frontend.lowering.registry import widened

widened(RECURRENT_LAYER)(lambda operands, kind: ir.recurrent_layer(*operands, kind=kind))
widened(RECURRENCE)(lambda operands, kind: ir.recurrence(*operands, kind=kind))
widened(RECURRENCE_BACKWARD)(lambda operands, kind: ir.recurrence_backward(*operands, kind=kind))
