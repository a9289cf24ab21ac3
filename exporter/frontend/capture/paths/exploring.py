"""Traces a model along as many paths as it takes to build one program for all of them."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exporter.artifact.trees import Tree
from exporter.ir import Inexpressible, Origin

from . import joining
from .matching import match
from .program import TRUE, Block, Form, Kind, Role, Step
from .trace import Decision, Reference, Trace

Script = tuple[bool, ...]

MOST_DECISIONS = 400  # Along one path.
_MOST_TRACES = 600
_MOST_CASES = 64
# The first turns of a loop often differ from the rest, as when two variables start as one tensor.
_MOST_UNROLLED_TURNS = 3
# A `while` loop whose Python variables have changed this often is taken to have no end in Python.
_MOST_CHANGED_TURNS = 6
_FRAMES_PER_DECISION = 12
_NOT_REPEATING = "the turns of this loop do not repeat: a shape or a constant keeps changing"


class Unjoinable(Inexpressible):
    """The paths from the decision at `origin` do not fit into one program."""

    def __init__(self, reason: str, origin: Origin) -> None:
        super().__init__(reason)
        self.origin = origin


class KeepsCounting(Unjoinable):
    pass


@dataclass
class Joined:
    """The program for all paths."""

    block: Block
    tree: Tree
    guards: list[Any]
    # The traces that came to an end without an error.
    complete: list[Trace]


@dataclass(frozen=True)
class _Failure:
    """The model raises an error on every path from here."""

    message: str
    is_index_error: bool = False


@dataclass
class _OpenLoop:
    """A decision that may come again. The values that the loop carries are found in a first round."""

    returns: list[tuple[Script, list[Step]]]
    turn: Block | None = None
    carried: Sequence[Step] = ()


class Explorer:
    def __init__(self, trace: Callable[[Script], Trace]) -> None:
        self._trace_anew = trace
        self._by_script: dict[Script, Trace] = {}
        self.traces: list[Trace] = []
        self._rests: dict[Hashable, list[Block]] = collections.defaultdict(list)
        self._open: dict[Hashable, _OpenLoop] = {}

    def explore(self) -> Joined | None:
        """None if every path raises."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _FRAMES_PER_DECISION * MOST_DECISIONS)
        try:
            if isinstance(block := self._rest((), []), _Failure):
                return None
            block = joining.flattened(block)
        finally:
            sys.setrecursionlimit(limit)
        complete = [trace for trace in self.traces if trace.tree is not None]
        tree = complete[0].tree
        for trace in complete:
            if trace.tree != tree:
                origin = trace.entries[trace.decisions[0].position].form.origin
                raise Unjoinable("the paths of this branch return different structures", origin)
        assert tree is not None
        guards = list(dict.fromkeys(guard for trace in self.traces for guard in trace.guards))
        return Joined(block, tree, guards, complete)

    def trace(self, script: Script) -> Trace:
        if script not in self._by_script:
            if len(self.traces) >= _MOST_TRACES:
                last = self.traces[-1]
                origin = last.entries[last.decisions[-1].position].form.origin
                raise Unjoinable(f"the paths do not come together again within {_MOST_TRACES} traces", origin)
            self.traces.append(trace := self._trace_anew(script))
            answers = trace.answers
            for count in range(len(answers) + 1):
                self._by_script.setdefault(answers[:count], trace)
            self._by_script.setdefault(script, trace)
        return self._by_script[script]

    def _rest(self, script: Script, path: list[Step]) -> Block | _Failure:
        """All that follows the last answer of the script. `path` has a step for each entry so far."""
        trace, path, done = self.trace(script), list(path), len(path)
        if len(trace.decisions) < len(script) or len(trace.entries) < done:
            raise Inexpressible("the model takes another path on each call, whatever its data")
        decision = next(iter(trace.decisions[len(script) :]), None)
        for form, operands in trace.entries[done : decision and decision.position]:
            path.append(Step(form, tuple(_step(operand, path) for operand in operands)))
        rest: Block | _Failure
        if decision is not None:
            rest = self._from_decision(script, path, decision)
        elif trace.results is None:
            rest = _Failure(str(trace.error), trace.is_index_error)
        else:
            rest = Block([], {key: _step(value, path) for key, value in trace.results.items()})
        return rest if isinstance(rest, _Failure) else Block([*path[done:], *rest.steps], rest.results)

    def _from_decision(self, script: Script, path: list[Step], decision: Decision) -> Block | _Failure:
        key = decision.continuation
        if key in self._open and decision.known is None:
            return self._next_turn(key, script, path)
        for known in reversed(self._rests[key]):
            if (values := match(known, script, self)) is not None:
                return known.copy({old: _step(new, path) for old, new in values.items()})
        self._refuse_endless(script, decision)
        rest = self._loop(script, path, decision) if decision.may_repeat and decision.known is None else None
        rest = rest or self._branch(script, path, decision)
        if isinstance(rest, Block) and not _turns_of(rest):
            self._rests[key].append(rest)
        return rest

    def _refuse_endless(self, script: Script, decision: Decision) -> None:
        trace = self.trace(script)
        origin = trace.entries[decision.position].form.origin
        alike = [
            earlier
            for earlier in trace.decisions[: len(script)]
            if trace.entries[earlier.position].form.origin == origin and earlier.is_case == decision.is_case
        ]
        if sum(earlier.continuation == decision.continuation for earlier in alike) > _MOST_UNROLLED_TURNS:
            raise Unjoinable(_NOT_REPEATING, origin)
        if (
            decision.is_case
            and len(alike) > _MOST_CASES
            and not any(each.answer for each in alike[-_MOST_CASES:])
        ):
            raise Unjoinable(f"Python needs this number itself, and it has over {_MOST_CASES} values", origin)
        changed_turns = len(alike) - len(set(map(_turn_counts, alike)))
        if decision.may_repeat and not decision.is_case and changed_turns > _MOST_CHANGED_TURNS:
            raise KeepsCounting("this loop's Python variables are different on every turn", origin)
        if len(script) >= MOST_DECISIONS:
            raise Unjoinable(f"one path has more than {MOST_DECISIONS} decisions on data", origin)

    def _arms(self, script: Script, path: list[Step], decision: Decision) -> dict[bool, Block | _Failure]:
        inside = [*path, TRUE]  # The decision's own entry has no value.
        if decision.known is not None:
            return {decision.known: self._rest((*script, decision.known), inside)}
        first = True if decision.is_case else bool(decision.answer)
        arms = {first: self._rest((*script, first), inside)}
        if decision.is_case and isinstance(failure := arms[True], _Failure) and failure.is_index_error:
            return {True: _Failure("an index is negative, out of range, or past a gap in the keys")}
        return arms | {not first: self._rest((*script, not first), inside)}

    def _asked(self, script: Script, path: list[Step], decision: Decision) -> tuple[Step, Origin]:
        form, (flag,) = self.trace(script).entries[decision.position]
        return _step(flag, path), form.origin

    def _branch(self, script: Script, path: list[Step], decision: Decision) -> Block | _Failure:
        return self._joined(*self._asked(script, path, decision), self._arms(script, path, decision))

    def _joined(self, flag: Step, origin: Origin, arms: Mapping[bool, Block | _Failure]) -> Block | _Failure:
        blocks = {answer: arm for answer, arm in arms.items() if isinstance(arm, Block)}
        failures = [arm for arm in arms.values() if isinstance(arm, _Failure)]
        if not blocks:
            return failures[0]
        if len(blocks) == 2:
            try:
                return joining.join(flag, origin, blocks[False], blocks[True])
            except Inexpressible as error:
                raise Unjoinable(str(error), origin) from error
        ((answer, block),) = blocks.items()
        kind, detail = (Kind.CHECK, (answer, failures[0].message)) if failures else (Kind.KNOWN, answer)
        return Block([Step(Form.of(kind, detail, origin=origin), (flag,)), *block.steps], block.results)

    def carried_into(self, loop: Hashable, script: Script) -> list[Reference] | None:
        turn, carried = self._open[loop].turn, self._open[loop].carried
        if turn is None:
            return []
        self._open[loop].turn = None  # The first round's turn carries nothing.
        values = match(turn, script, self)
        self._open[loop].turn = turn
        return None if values is None else [values[value] for value in carried]

    def _next_turn(self, key: Hashable, script: Script, path: list[Step]) -> Block:
        self._open[key].returns.append((script, path))
        if (following := self.carried_into(key, script)) is None:
            trace = self.trace(script)
            raise Unjoinable(_NOT_REPEATING, trace.entries[trace.decisions[len(script)].position].form.origin)
        results = {(Role.NEXT, key, place): _step(value, path) for place, value in enumerate(following)}
        return Block([], {(Role.GOES_ON, key): TRUE, **results})

    def _loop(self, script: Script, path: list[Step], decision: Decision) -> Block | _Failure | None:
        """None if the decision comes again, but the next turn is not like this one."""
        key, (flag, origin) = decision.continuation, self._asked(script, path, decision)
        loop = self._open[key] = _OpenLoop([])
        try:
            turn = self._branch(script, path, decision)
            if not loop.returns or isinstance(turn, _Failure):
                return turn
            found = {}
            for back, _ in loop.returns:
                if (values := match(turn, back, self)) is None:
                    return None
                found[back] = values
            changing = [
                value
                for value in turn.outer_values()
                if any(_step(found[back][value], steps) is not value for back, steps in loop.returns)
            ]
            carried = list(dict.fromkeys([flag, *changing]))
            nexts = (
                (value, _step(found[back][value], steps)) for value in carried for back, steps in loop.returns
            )
            if not all(value.has_type_of(following) for value, following in nexts):
                return None
            loop.turn, loop.carried = turn, carried
            arms = self._arms(script, path, decision)
            block = self._rolled(key, carried, arms, origin)
        finally:
            del self._open[key]
        # Several turns in a row show a value that passes through more than one variable.
        values = match(block, script, self)
        return block if values and all(_step(new, path) is old for old, new in values.items()) else None

    def _rolled(
        self, key: Hashable, carried: list[Step], arms: Mapping[bool, Block | _Failure], origin: Origin
    ) -> Block:
        for answer, turn in arms.items():
            after = arms[not answer]
            if not (isinstance(turn, Block) and isinstance(after, Block)):
                continue
            if turn.results.get((Role.GOES_ON, key)) is TRUE and key not in _turns_of(after):
                return joining.loop_while(answer, origin, carried, turn, key, after)
        whole = self._joined(carried[0], origin, arms)
        assert isinstance(whole, Block)
        if whole.results[Role.GOES_ON, key] is TRUE:
            raise Unjoinable("this loop never ends", origin)
        try:
            return joining.loop_with_exits(origin, carried, whole, key)
        except Inexpressible as error:
            raise Unjoinable(str(error), origin) from error


def _step(reference: Reference, path: list[Step]) -> Step:
    return path[reference] if isinstance(reference, int) else reference


def _turns_of(block: Block) -> list[Hashable]:
    """The open loops that the block may go on with."""
    return [key[1] for key in block.results if isinstance(key, tuple) and key[0] is Role.GOES_ON]


def _turn_counts(decision: Decision) -> Hashable:
    """The frames' places and the turns of their `for` loops, without their variables."""
    frames = decision.continuation[0]  # type: ignore[index]
    return tuple(frame[:3] for frame in frames)
