"""Tests whether a block that was traced after one decision also holds after another."""

from __future__ import annotations

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .program import FALSE, TRUE, Block, Form, Key, Kind, Role, Step
from .trace import Reference, Trace

_MOST_TURNS = 40
_SPARE_WALKS = 6

# A block's result: the block and the result's number.
Exit = tuple[Block, Hashable]


@dataclass
class Walk:
    """What a trace would record along one path through a block. A step stands for an outer value."""

    entries: list[tuple[Form, list[Reference]]] = field(default_factory=list)
    answers: list[bool] = field(default_factory=list)
    settled: set[int] = field(default_factory=set)  # The answers that an earlier decision gives.
    results: dict[Key, Reference] = field(default_factory=dict)


class _Endless(Exception):
    pass


class Walker:
    """Walks a block until every arm has run, and every value that an arm only passes on has been used."""

    def __init__(self, block: Block) -> None:
        self._block, self._chance = block, random.Random(0)
        inner = [arm for step in block.walk() for arm in step.blocks]
        self._unvisited = set(inner)
        used = {value for step in block.walk() for value in step.uses()} | {*block.results.values()}
        used &= {*block.walk()}
        self._unused: set[Exit] = {
            (arm, step.form.detail)
            for step in used
            if step.form.kind is Kind.RESULT
            for arm in step.operands[0].blocks
            if arm.results[step.form.detail] not in (*arm.steps, TRUE, FALSE)
        }
        self._spare = _SPARE_WALKS

    def walks(self) -> list[Walk]:
        found: list[Walk] = []
        while not found or ((self._unvisited or self._unused) and self._spare):
            left = len(self._unvisited) + len(self._unused)
            self._walk, self._values = Walk(), dict[Step, tuple[Reference, tuple[Exit, ...]]]()
            try:
                self._run(self._block)
                self._walk.results = {key: self._use(value) for key, value in self._block.results.items()}
                found.append(self._walk)
            except _Endless:
                pass
            self._spare -= bool(found) and left == len(self._unvisited) + len(self._unused)
        return found

    def _use(self, step: Step) -> Reference:
        reference, exits = self._values.get(step, (step, ()))
        self._unused.difference_update(exits)
        return reference

    def _leaving(self, block: Block) -> list[tuple[Reference, tuple[Exit, ...]]]:
        pairs = ((key, self._values.get(value, (value, ()))) for key, value in block.results.items())
        return [(reference, (*exits, (block, key))) for key, (reference, exits) in pairs]

    def _decide(self, step: Step, flag: Reference, answer: bool) -> bool:
        self._walk.entries.append((Form(Kind.DECISION, origin=step.form.origin), [flag]))
        self._walk.answers.append(answer)
        return answer

    def _run(self, block: Block, carried: Sequence[tuple[Reference, tuple[Exit, ...]]] = ()) -> None:
        self._unvisited.discard(block)
        finals: dict[Step, list[tuple[Reference, tuple[Exit, ...]]]] = {}
        for step in block.steps:
            kind, detail = step.form.kind, step.form.detail
            if kind is Kind.RESULT:
                self._values[step] = finals[step.operands[0]][detail]
            elif kind is Kind.CARRIED:
                self._values[step] = carried[detail]
            elif kind is Kind.BRANCH:
                arm = step.blocks[self._decide(step, self._use(step.operands[0]), self._choose(step))]
                self._run(arm)
                finals[step] = self._leaving(arm)
            elif kind is Kind.LOOP:
                finals[step] = self._repeat(step)
            elif kind is Kind.CHECK:
                self._decide(step, self._use(step.operands[0]), detail[0])
            elif kind is Kind.KNOWN:
                self._walk.settled.add(len(self._walk.answers))
                self._decide(step, self._use(step.operands[0]), detail)
            elif kind is not Kind.FILLER:
                self._walk.entries.append((step.form, [*map(self._use, step.operands)]))
                self._values[step] = len(self._walk.entries) - 1, ()

    def _choose(self, step: Step) -> bool:
        def need(arm: Block) -> tuple[bool, float]:
            inner = (block for each in arm.walk() for block in each.blocks)
            return not self._unvisited.isdisjoint((arm, *inner)), self._chance.random()

        if self._unvisited.issuperset(step.blocks):  # Runs of one answer are what a trace tries by itself.
            return bool(self._walk.answers and self._walk.answers[-1])
        return need(step.blocks[1]) > need(step.blocks[0])

    def _repeat(self, step: Step) -> list[tuple[Reference, tuple[Exit, ...]]]:
        (answer, is_asked), (body,) = step.form.detail, step.blocks
        carried = [self._values.get(value, (value, ())) for value in step.operands]
        wanted = 3 if body in self._unvisited else self._chance.randrange(3)
        for turn in range(_MOST_TURNS):
            if is_asked:
                self._unused.difference_update(carried[0][1])
                self._decide(step, carried[0][0], answer == (turn < wanted))
            if not (turn < wanted if is_asked else carried[0][0] is TRUE):
                return carried
            self._run(body, carried)
            carried = self._leaving(body)
        raise _Endless


class Traces(Protocol):
    def trace(self, script: tuple[bool, ...]) -> Trace: ...

    def carried_into(self, loop: Hashable, script: tuple[bool, ...]) -> list[Reference] | None:
        """What an open loop carries into the turn that starts after the script."""


def match(block: Block, script: Sequence[bool], traces: Traces) -> dict[Step, Reference] | None:
    """What the block's outer values are at the decision that follows `script`, if the block holds there."""
    values: dict[Step, Reference] = {}
    for walk in Walker(block).walks():
        if not _agrees(walk, (*script, *walk.answers), traces, values):
            return None
    return values if values.keys() >= set(block.outer_values()) else None


def _agrees(walk: Walk, script: tuple[bool, ...], traces: Traces, values: dict[Step, Reference]) -> bool:
    trace = traces.trace(script)
    decisions = trace.decisions[len(script) - len(walk.answers) :]
    start = decisions[0].position

    def is_same(ours: Reference, theirs: Reference) -> bool:
        if isinstance(ours, int):
            return start + ours == theirs
        is_outer = isinstance(theirs, Step) or theirs < start
        return is_outer and values.setdefault(ours, theirs) == theirs

    recorded = trace.entries[start:]
    for (form, operands), entry in zip(walk.entries, recorded, strict=False):
        if form != entry.form or len(operands) != len(entry.operands):
            return False
        if not all(map(is_same, operands, entry.operands)):
            return False
    if len(recorded) < len(walk.entries) or any(
        decisions[at].known != walk.answers[at] for at in walk.settled
    ):
        return False
    for (role, loop, *_), flag in walk.results.items():
        if role is Role.GOES_ON and flag is TRUE:
            following = [(each.position, each.continuation) for each in decisions[len(walk.answers) :][:1]]
            if following != [(start + len(walk.entries), loop)]:
                return False
            carried = traces.carried_into(loop, script)
            return carried is not None and all(
                is_same(walk.results[Role.NEXT, loop, place], value) for place, value in enumerate(carried)
            )
    if trace.results is None or len(recorded) > len(walk.entries):
        return False
    ours = {key: value for key, value in walk.results.items() if key[0] in (Role.OUTPUT, Role.UPDATE)}
    # An input that only one of the two knows must be left as it was.
    return all(
        is_same(ours[key], trace.results[key]) if key in ours and key in trace.results else value is key[1]
        for key, value in (ours | trace.results).items()
    )
