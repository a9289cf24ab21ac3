"""Turns a graph's checks into its last result: 0 if all passed, or else the number of the first failure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from exporter import ir
from exporter.ir import DType, Value

from ..limits import Limits
from ..ranges import counter_limit
from ..rewrite import rewrite
from .departures import RUN_TIME_CHECKS
from .proofs import drop_checks


class Failure(NamedTuple):
    message: str
    place: str


def gather_checks(graph: ir.Graph, limits: Limits, failures: list[Failure]) -> ir.Graph:
    """Fills `failures` with the meanings of the numbers from 1 on. A graph without checks stays as it is."""
    failures.clear()
    if not any(node.can_fail for node in graph.nodes):
        return graph
    if not RUN_TIME_CHECKS.applies():
        return drop_checks(graph)
    graph = rewrite(graph, _as_require)
    has_integers = DType.I32 in limits.dtypes and DType.I32 not in limits.passed_as
    gatherer, result = _Gatherer(DType.I32 if has_integers else DType.F32), ir.Graph(graph.scope)
    with ir.building(result):
        arguments = [result.add_input(value.type, value.name) for value in graph.inputs]
        *outputs, status = gatherer.copy(graph, arguments, None)
        result.outputs = [*outputs, ir.reshape(status, limits.entry_shape(()))]
    failures += gatherer.numbers
    return result


def _as_require(node: ir.Node) -> Value | None:
    return node.op.expand(*node.inputs, **node.attrs) if node.is_a("in_range") and node.op.expand else None


class _Gatherer:
    """The status is a scalar. None stands for a status that is known to be 0."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self.numbers: dict[Failure, int] = {}

    def _value(self, status: Value | None) -> Value:
        return ir.constant(0, self._dtype) if status is None else status

    def copy(self, graph: ir.Graph, arguments: Sequence[Value], status: Value | None) -> list[Value]:
        """Builds the graph without its checks. Gives its results, and then the status."""
        new = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            ir.cursor().origin = node.origin
            operands = [new[value] for value in node.inputs]
            if node.is_a("require"):
                status = self._after(node, operands[0], status)
                continue
            if node.can_fail:
                thread = self._branch if node.is_a("cond") else self._loop
                *results, status = thread(node, operands, self._value(status))
            else:
                copied = ir.Node(node.op, tuple(operands), node.attrs, node.origin)
                results = [Value(value.type, copied) for value in node.outputs]
                copied.outputs = tuple(results)
                ir.cursor().graph.nodes.append(copied)
            new.update(zip(node.outputs, results, strict=True))
        return [*(new[value] for value in graph.outputs), self._value(status)]

    def _after(self, check: ir.Node, condition: Value, status: Value | None) -> Value:
        failure = Failure(check.attrs["message"], str(check.origin))
        number = self.numbers.setdefault(failure, len(self.numbers) + 1)
        if condition.rank > 1:  # The target may lack the condition's rank.
            condition = ir.flatten(condition)
        own = ir.reduce_max(ir.select(condition, ir.constant(0, self._dtype), number))
        if not condition.type.is_static:  # An empty maximum is the dtype's lowest value.
            own = ir.maximum(own, 0)
        return own if status is None else ir.select(status > 0, status, own)

    def _branch(self, node: ir.Node, operands: list[Value], status: Value) -> Sequence[Value]:
        def side(name: str) -> Callable[..., list[Value]]:
            return lambda before, *arguments: self.copy(node.attrs[name], arguments, before)

        return ir.cond(operands[0], side("then"), side("otherwise"), [status, *operands[1:]])

    def _loop(self, node: ir.Node, operands: list[Value], status: Value) -> Sequence[Value]:
        count, test, body = len(node.outputs), node.attrs["test"], node.attrs["body"]
        test_can_fail = any(inner.can_fail for inner in test.nodes)
        # After a failure, a loop that waits for a value might never end. A counted loop stays unrollable.
        stops_early = counter_limit(node) is None

        def run(region: ir.Graph, state: Sequence[Value]) -> list[Value]:
            return self.copy(region, [*state[:count], *state[count + 1 :]], state[count])

        def tested(carried: Sequence[Value], fixed: Sequence[Value]) -> list[Value]:
            """A test cannot change the status, so its checks run wherever its operands are made."""
            return [*carried[:count], run(test, [*carried, *fixed])[-1] if test_can_fail else carried[count]]

        def goes_on(*state: Value) -> Value:
            flag = run(test, state)[0]
            return flag & ir.eq(state[count], 0) if stops_early else flag

        first = tested([*operands[:count], status], operands[count:])
        return ir.while_loop(
            goes_on, lambda *state: tested(run(body, state), state[count + 1 :]), first, operands[count:]
        )
