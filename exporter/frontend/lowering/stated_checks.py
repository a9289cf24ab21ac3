"""The model's own calls of `torch._check` on data. Tracing keeps them in its shape environment."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Sequence

import sympy
import torch

from exporter import ir
from exporter.frontend.source_files import is_model_code, portable_name

from .symbols import Symbols


def require_stated_checks(symbols: Symbols, outer: Collection[sympy.Expr]) -> None:
    """Adds the checks that can be computed now, and that need more than the `outer` symbols."""
    known, cursor = symbols.known(), ir.cursor()
    before = cursor.origin
    for group in symbols.dynamic.shape_env.deferred_runtime_asserts.values():
        for assertion in group:
            used = assertion.expr.free_symbols
            if used <= known and used.difference(outer) and (origin := _caller(assertion.stack.summary())):
                cursor.origin = origin
                ir.require(symbols.value(assertion.expr), "a torch._check fails")
    cursor.origin = before


def _caller(frames: Sequence[traceback.FrameSummary]) -> ir.Origin | None:
    """The line that called `torch._check`, if the model's own code did. The innermost frame is last."""
    for frame, called in zip(frames[-2::-1], frames[::-1], strict=False):
        if is_model_code(frame.filename):
            if called.filename != torch.__file__ or not called.name.startswith("_check"):
                return None
            return ir.Origin(portable_name(frame.filename), frame.lineno or 0, path=frame.filename)
    return None
