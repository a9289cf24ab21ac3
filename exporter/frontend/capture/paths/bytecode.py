"""What a running function's bytecode says about its future."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

_ENDS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_GOTOS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})


class Span(NamedTuple):
    """The offsets of a loop's first and last instruction."""

    first: int
    last: int

    def holds(self, offset: int) -> bool:
        return self.first <= offset <= self.last


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _index(code: CodeType, offset: int) -> int:
    return bisect.bisect_right(_instructions(code), offset, key=lambda step: step.offset) - 1


def operation_at(code: CodeType, offset: int) -> str:
    return _instructions(code)[_index(code, offset)].opname


@functools.lru_cache(maxsize=1024)
def for_loops(code: CodeType) -> list[Span]:
    """A loop starts at its FOR_ITER, or at the prefix that a long jump gives that instruction."""
    steps = _instructions(code)
    return [
        Span(before.offset if before.opname == "EXTENDED_ARG" else step.offset, step.argval - 1)
        for before, step in itertools.pairwise(steps)
        if step.opname == "FOR_ITER"
    ]


@functools.lru_cache(maxsize=1024)
def while_loops(code: CodeType) -> list[Span]:
    starts = {loop.first for loop in for_loops(code)}
    jumps = (
        step for step in _instructions(code) if step.opcode in dis.hasjrel and step.argval <= step.offset
    )
    return [Span(jump.argval, jump.offset) for jump in jumps if jump.argval not in starts]


def counters(code: CodeType, offset: int) -> list[str]:
    """The local variables that a `while` loop around the offset adds to or subtracts from."""
    loops = [loop for loop in while_loops(code) if loop.holds(offset)]
    return sorted(
        {
            store.argval
            for step, store in itertools.pairwise(_instructions(code))
            if step.argrepr in ("+=", "-=", "+", "-", "*=") and store.opname == "STORE_FAST"
            if any(loop.holds(store.offset) for loop in loops)
        }
    )


@functools.lru_cache(maxsize=4096)
def live_variables(code: CodeType, offset: int) -> frozenset[str]:
    """The variables that the function may read after this instruction, before it assigns them."""
    steps, handlers = _instructions(code), dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def following(at: int) -> list[int]:
        step = steps[at]
        targets = [entry.target for entry in handlers if entry.start <= step.offset < entry.end]
        targets += [step.argval] * (step.opcode in dis.hasjrel)
        goes_on = step.opname not in _ENDS and step.opname not in _GOTOS and at + 1 < len(steps)
        return [*(_index(code, target) for target in targets), *[at + 1] * goes_on]

    def is_live(name: str) -> bool:
        pending = following(_index(code, offset))
        seen = set(pending)
        while pending:
            step = steps[at := pending.pop()]
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if "LOAD_FAST" in step.opname and name in names:
                return True
            if not (step.opname == "STORE_FAST" and name in names):
                pending += (fresh := set(following(at)) - seen)
                seen |= fresh
        return False

    reads_all = not {"locals", "vars", "eval"}.isdisjoint(code.co_names)
    live = (name for name in code.co_varnames if reads_all or is_live(name))
    return frozenset({*live, *code.co_cellvars, *code.co_freevars})


def is_bound_to_raise(code: CodeType, offset: int) -> bool:
    """Whether the instructions from this one on come to a `raise` without a jump."""
    for step in _instructions(code)[_index(code, offset) :]:
        if step.opname in _ENDS or step.opcode in dis.hasjrel:
            return step.opname == "RAISE_VARARGS"
    return False


def loop_after(code: CodeType, offset: int) -> Span | None:
    """The `for` loop that starts with the iterator which the instruction at this offset makes."""
    iterator, start = _instructions(code)[_index(code, offset) :][:2]
    loops = (loop for loop in for_loops(code) if loop.first == start.offset)
    return next(loops, None) if iterator.opname == "GET_ITER" else None


def loop_over_result(code: CodeType, offset: int) -> Span | None:
    """The `for` loop that iterates over the result of the call at this offset."""
    following = next(
        step for step in _instructions(code)[_index(code, offset) + 1 :] if step.opname != "CALL"
    )
    return loop_after(code, following.offset) if following.opname == "GET_ITER" else None
