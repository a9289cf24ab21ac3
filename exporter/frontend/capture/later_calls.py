"""Shows that every later call computes what the first one does, whatever the calls leave in Python.

Each further trace starts from the state that the last one left, and must have the first one's effects. That
is enough once a state comes round again. A value that keeps changing, such as a count of calls, is replaced
by a watched stand-in: a trace that never reads the stand-in holds for every value.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from exporter.errors import ExportError, Refusal, UnsupportedError
from exporter.frontend.snapshot import SHARED_GENERATORS
from exporter.ir import Origin

from .origins import quoted
from .python_state import Start, State

_MOST_CALLS = 8
_NAMES_SHOWN = 3
_GENERATOR_NAMES = {module.__name__ for module in SHARED_GENERATORS}


@dataclass
class Outcome:
    """What one traced call did."""

    effects: dict[str, str]
    guards: set[str]
    origins: dict[str, Origin]  # By digest.
    before: State
    after: State


def follow(
    first: Outcome, trace: Callable[[Start], Outcome], is_only_a_cache: Callable[[], bool] = lambda: False
) -> list[str]:
    """Raises UnsupportedError unless the later calls equal the first. Returns the notices for the user.

    A call of another size may compute the same in another way, which `is_only_a_cache` can vouch for.
    """
    _LaterCalls(first, trace, 0).run()
    try:
        for shift in (-1, 1) if first.after.has_sizes else ():
            _LaterCalls(first, trace, shift).run()
    except UnsupportedError:
        if first.after.has_data or not is_only_a_cache():
            raise
        return []
    before, after = first.before, first.after
    changes = after.changes_since(before)
    names = _names([path for path in changes if not after.only_fills(path, before)], after)
    notices = []
    if written := [name for name in names if name not in _GENERATOR_NAMES]:
        listed = ", ".join(written[:_NAMES_SHOWN])
        notices.append(f"the model sets Python attributes ({listed}); the exported program does not")
    if _GENERATOR_NAMES.intersection(names):
        notices.append("the model draws from Python's or NumPy's generator; the exported program does not")
    return notices


def _names(paths: Iterable[Hashable], *states: State) -> list[str]:
    """What a new object holds goes by the name of the object."""
    names = dict.fromkeys(
        next(filter(None, (state.names.get(path) for state in states)), "") for path in paths
    )
    names.pop("", None)
    return [
        name
        for name in names
        if not any(name[:end] in names for end, letter in enumerate(name) if letter == ".")
    ]


class _LaterCalls:
    def __init__(self, first: Outcome, trace: Callable[[Start], Outcome], shift: int) -> None:
        self._first, self._trace, self._shift = first, trace, shift
        self._varying: set[Hashable] = set()
        self._read: dict[Hashable, Origin] = {}  # The varying places that a stand-in cannot take.

    def run(self) -> None:
        states = [self._first.before, self._first.after]
        for number in range(2, _MOST_CALLS + 2):
            state, changes = states[-1], states[-1].changes_since(states[-2])
            if any(state.tokens() == earlier.tokens() for earlier in states[:-1]):
                return
            self._varying.update(path for path in changes if state.can_watch(path, states[-2]))
            if self._holds_for_any_value(state):
                return
            if number > _MOST_CALLS:
                consequence = (
                    "which changes at every call and is read, so a later call may differ from the first"
                )
                self._refuse(changes, states, consequence, Origin())
            consequence = f"so call {number} differs from the first"
            changes = list({**dict.fromkeys(changes), **dict.fromkeys(state.changes_since(states[0]))})
            try:
                outcome = self._trace(Start(state, (), self._shift))
            except ExportError as error:
                self._refuse(changes, states, f"{consequence} ({str(error).splitlines()[0]})", Origin())
            if not self._agrees(outcome):
                fresh = (
                    origin for digest, origin in outcome.origins.items() if digest not in self._first.origins
                )
                self._refuse(changes, states, consequence, next(fresh, Origin()))
            states.append(outcome.after)

    def _agrees(self, outcome: Outcome) -> bool:
        """After a call of another size, the comparison of the two sizes is a guard of its own."""
        is_guarded = bool(self._shift) or outcome.guards <= self._first.guards
        return is_guarded and outcome.effects == self._first.effects

    def _holds_for_any_value(self, state: State) -> bool:
        """Whether a call from the state leads to the same state, but for values that the call never reads."""
        while watched := self._varying - self._read.keys():
            start = Start(state, watched, self._shift)
            try:
                outcome = self._trace(start)
            except ExportError:
                outcome = None
            if start.reads.in_python or outcome is None or not self._agrees(outcome):
                self._read |= (
                    start.reads.in_python or start.reads.by_torch or dict.fromkeys(watched, Origin())
                )
                continue
            after = outcome.after
            # The trace started with shifted sizes, and ends with the sizes of the state.
            unlike_state = set(after.changes_since(state))
            changes = [path for path in after.changes_since(outcome.before) if path in unlike_state]
            if not changes:
                return True
            known = len(self._varying), len(self._read)
            for path in changes:
                if path not in self._read and after.can_watch(path, state):
                    self._varying.add(path)
                elif path in self._read:  # A place that is read gets its value from watched ones.
                    self._read |= dict.fromkeys(after.watched_sources.get(path, ()), self._read[path])
            if known == (len(self._varying), len(self._read)):
                break
        return False

    def _refuse(
        self, changes: Collection[Hashable], states: list[State], consequence: str, origin: Origin
    ) -> NoReturn:
        unread = self._varying - self._read.keys()
        paths = sorted(
            (path for path in changes if path not in unread), key=lambda path: path not in self._read
        )
        names = ", ".join(_names(paths or changes, *reversed(states))[:_NAMES_SHOWN])
        origins = (*(self._read[path] for path in paths if path in self._read), origin)
        origin = next((found for found in origins if found.file), origin)
        reason = f"the model keeps state in Python ({names}), {consequence}"
        advice = (
            "Keep that state in a buffer (register_buffer) and choose with torch.where, or pass it in and "
            "return it. Draw random numbers with torch. Fill a cache by calling the model before the export."
        )
        place = f", at {quoted(origin)}" if origin.file else ""
        raise UnsupportedError(f"{reason}{place}\n{advice}", [Refusal("capture", reason, str(origin))])
