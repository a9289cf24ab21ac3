"""Keeps a traced number symbolic through Python's own functions, which accept only plain numbers.

A module's functions get these stand-ins once a trace has seen one of its lines ask for a number's value.
Only the places that call a function change, so `isinstance(x, int)` and `type(x) is int` keep their `int`.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import gc
import math
import traceback
import types
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from exporter.frontend.source_files import is_model_code

from .symbolic_math import FUNCTIONS, MATH, NUMPY, tracing_numpy

Scope = dict[str, Any]

_MODULES: dict[Any, Any] = {math: MATH, np: NUMPY}
_NAMES = {
    id(stand_in): f"<symbolic {place}>" for place, stand_in in enumerate([*FUNCTIONS.values(), MATH, NUMPY])
}
_LARGEST_NAME_INDEX = 127  # A larger one needs a longer instruction.


def _sites(code: CodeType, scope: Scope) -> Iterator[tuple[dis.Instruction, Any]]:
    """The instructions that load a function for a call, or a module, that has a stand-in."""
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL" and step.arg is not None and step.arg < 256:
            value = scope.get(step.argval, getattr(builtins, step.argval, None))
            if isinstance(value, types.ModuleType) and value in _MODULES:
                yield step, _MODULES[value]
            elif step.arg & 1 and isinstance(value, (type, types.BuiltinFunctionType)) and value in FUNCTIONS:
                yield step, FUNCTIONS[value]


def _with_stand_ins(code: CodeType, scope: Scope) -> CodeType:
    names, instructions = list(code.co_names), bytearray(code.co_code)
    for step, stand_in in _sites(code, scope):
        name = _NAMES[id(stand_in)]
        names += [name] * (name not in names)
        if names.index(name) <= _LARGEST_NAME_INDEX:
            instructions[step.offset + 1] = names.index(name) << 1 | instructions[step.offset + 1] & 1
    constants = [
        _with_stand_ins(each, scope) if isinstance(each, CodeType) else each for each in code.co_consts
    ]
    return code.replace(co_code=bytes(instructions), co_names=tuple(names), co_consts=tuple(constants))


class SymbolicCalls:
    """The modules whose functions get the stand-ins, in all the traces of one export."""

    def __init__(self) -> None:
        self._scopes: dict[int, Scope] = {}
        self._codes: dict[types.FunctionType, tuple[CodeType, CodeType]] = {}
        self._wanted: dict[int, Scope] = {}

    @property
    def are_wanted(self) -> bool:
        """Whether a trace has found a module that needs the stand-ins, and should start again."""
        return bool(self._wanted)

    def ask_where(self, error: Exception) -> None:
        places = [
            place
            for place in traceback.walk_tb(error.__traceback__)
            if is_model_code(place[0].f_code.co_filename)
        ]
        for frame, line in places[-1:]:
            self.ask(frame, line)

    def ask(self, frame: FrameType, line: int | None = None) -> bool:
        """The frame's line needs a number's value. True if stand-ins may spare it that."""
        if id(frame.f_globals) in self._scopes:
            return False
        lines = {step.positions.lineno for step, _ in _sites(frame.f_code, frame.f_globals) if step.positions}
        if is_wanted := (line or frame.f_lineno) in lines:
            self._wanted[id(frame.f_globals)] = frame.f_globals
        return is_wanted

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if wanted := self._wanted:
            self._scopes, self._wanted = self._scopes | wanted, {}
            for function in gc.get_referrers(*wanted.values()):
                if type(function) is types.FunctionType and id(function.__globals__) in wanted:
                    code = function.__code__
                    self._codes[function] = code, _with_stand_ins(code, function.__globals__)
        with contextlib.ExitStack() as undo:
            if self._codes:
                # These stay, for the functions that the model makes during a trace and keeps.
                vars(builtins).update({_NAMES[id(each)]: each for each in (*FUNCTIONS.values(), MATH, NUMPY)})
                undo.enter_context(tracing_numpy())
            for function, (original, changed) in self._codes.items():
                undo.callback(setattr, function, "__code__", original)
                function.__code__ = changed
            yield
