"""Explores a model that reads data, and chooses how its last trace will answer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from exporter._support.progress import announce
from exporter.errors import UnsupportedError
from exporter.frontend.capture import later_calls
from exporter.frontend.capture.later_calls import Outcome
from exporter.frontend.capture.python_state import Start, State

from .decisions import Decisions, ReadsData, Scripted
from .exploring import Explorer, KeepsCounting, Script, Unjoinable
from .one_path import OnePath
from .program import Kind, Step
from .running import Replaying
from .trace import Inputs, Trace

TraceWith = Callable[[Start, Decisions], tuple[object, Outcome | None]]


def plan(trace_with: TraceWith, state: State, kind: str) -> tuple[Callable[[], Decisions] | None, list[str]]:
    """Gives None if every path raises. The list has notices for the user."""
    announce("tracing the model's other paths")
    has_gradients = kind != "forward"
    paths = _Paths(trace_with, state, has_gradients, Inputs())
    try:
        joined = Explorer(paths.trace).explore()
    except KeepsCounting:
        paths.counts_in_graph = True
        joined = Explorer(paths.trace).explore()
    if joined is None:
        return None, []
    if not joined.block.depth and not paths.counts_in_graph:
        asked = (step.form for step in joined.block.steps if step.form.kind in (Kind.CHECK, Kind.KNOWN))
        answers = [form.detail if form.kind is Kind.CHECK else (form.detail, None) for form in asked]
        return functools.partial(Scripted, answers), []
    for trace in joined.complete:
        if trace.hides_gradient:
            reason, origin = trace.hides_gradient
            raise Unjoinable(f"the gradient of a model that branches on data cannot follow {reason}", origin)
    optional = _optional_parameters(joined.complete) if kind == "train_step" else []
    return functools.partial(Replaying, joined, has_gradients, optional), paths.follow_later_calls(
        joined.complete
    )


def _optional_parameters(complete: list[Trace]) -> list[Step]:
    """Those with a gradient on some paths only. An optimizer leaves them alone on the others."""
    reached = [trace.reached for trace in complete]
    optional = set.union(*reached) - set.intersection(*reached)
    for trace in complete:
        used = {operand for entry in trace.entries for operand in entry.operands if operand in optional}
        if idle := used - trace.reached:
            name, origin = (
                min(step.form.text for step in idle),
                trace.entries[trace.decisions[0].position].form.origin,
            )
            raise Unjoinable(f"on some paths, {name} is used but gets no gradient", origin)
    return sorted(optional, key=lambda step: step.form.text)


@dataclasses.dataclass
class _Paths:
    trace_with: TraceWith
    state: State
    has_gradients: bool
    inputs: Inputs
    counts_in_graph: bool = False

    def _run(self, script: Script, start: Start) -> tuple[Trace, Outcome | None]:
        path = OnePath(script, self.inputs, self.state.snapshot, self.has_gradients, self.counts_in_graph)
        try:
            _, outcome = self.trace_with(start, path)
        except ReadsData:
            if not path.has_stopped:
                raise
            outcome = None
        return path.trace, outcome

    def trace(self, script: Script) -> Trace:
        trace, outcome = self._run(script, Start(self.state))
        trace.leaves_state = outcome is not None
        return trace

    def follow_later_calls(self, complete: list[Trace]) -> list[str]:
        """Whichever path an earlier call has taken, each path must do what it does in a first call."""
        scripts = [trace.answers for trace in complete]

        def outcomes(start: Start) -> dict[Script, Outcome]:
            found = {}
            for script in scripts:
                trace, outcome = self._run(script, start)
                if outcome is None or trace.answers != script:
                    raise UnsupportedError("it takes another path")
                found[script] = outcome
            return found

        def together(each: dict[Script, Outcome], last: Script) -> Outcome:
            effects = {
                f"{script} {name}": text for script, one in each.items() for name, text in one.effects.items()
            }
            return dataclasses.replace(
                each[last], effects=effects, guards=set().union(*(one.guards for one in each.values()))
            )

        if not any(trace.leaves_state for trace in complete):
            return []
        first, seen, notices = outcomes(Start(self.state, is_described=True)), [self.state.tokens()], []
        for script, outcome in first.items():
            if outcome.after.tokens() not in seen:
                seen.append(outcome.after.tokens())
                later = functools.partial(lambda last, start: together(outcomes(start), last), script)
                notices += later_calls.follow(together(first, script), later)
        return notices
