"""Branches and loops. A complex tensor crosses a region's boundary with a last axis of 2."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from exporter import ir
from exporter.frontend.capture import regions
from exporter.frontend.capture.regions import Region
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.pairs import packed, unpacked
from exporter.frontend.lowering.registry import rule
from exporter.ir import DType, Value


def _function(region: Region, site: Site) -> Callable[..., list[Value]]:
    def run(*stored: Value) -> list[Value]:
        arguments = [
            unpacked(value, node.meta["val"]) for value, node in zip(stored, region.inputs, strict=True)
        ]
        return _stored(site.lowering.run_region(region, arguments, site.values))

    return run


def _stored(values: Sequence[Any]) -> list[Value]:
    return [packed(value) for value in values]


def _results(stored: Sequence[Any], site: Site) -> list[Any]:
    fakes = site.node.meta["val"]
    return [
        None if value is None else unpacked(value, fake) for value, fake in zip(stored, fakes, strict=True)
    ]


def _flag(flag: Any) -> Value:
    return ir.reshape(ir.as_value(flag, DType.BOOL), ())


@rule(regions.call)
def call(region: Region, operands: Sequence[Any], *, site: Site) -> Any:
    return site.lowering.run_region(region, operands, site.values)


@rule(regions.cond)
def cond(flag: Any, then: Region, otherwise: Region, operands: Sequence[Any], *, site: Site) -> Any:
    stored = ir.cond_of_any_sizes(
        _flag(flag), _function(then, site), _function(otherwise, site), _stored(operands)
    )
    return _results(stored, site)


@rule(regions.while_loop)
def while_loop(test: Region, body: Region, carried: Sequence[Any], *, site: Site) -> Any:
    decide = _function(test, site)
    stored = ir.while_loop(lambda *state: _flag(*decide(*state)), _function(body, site), _stored(carried))
    return _results(stored, site)


def _used_results(node: fx.Node) -> set[int]:
    return {user.args[1] for user in node.users if user.users or user.meta.get("returned")}


@rule(regions.scan)
def scan(body: Region, carried: Sequence[Any], sequences: Sequence[Any], reverse: bool, *, site: Site) -> Any:
    sequences, count, fakes = _stored(sequences), len(carried), site.node.meta["val"]
    length = sequences[0].shape[0]
    kept = sorted(_used_results(site.node) - set(range(count)))

    def step(done: Value, *state: Value) -> list[Value]:
        index = (length - 1) - done if reverse else done
        results = _function(body, site)(*state[:count], *(ir.take(sequence, index) for sequence in sequences))
        stacks = [
            ir.put(stack, index, results[place]) for stack, place in zip(state[count:], kept, strict=True)
        ]
        return [*results[:count], *stacks]

    types = [site.lowering.stored_type(fakes[place]) for place in kept]
    final = ir.for_loop(
        length, step, [*_stored(carried), *(ir.full(stack.shape, 0, stack.dtype) for stack in types)]
    )
    found = dict(zip([*range(count), *kept], final, strict=True))
    return _results([found.get(place) for place in range(len(fakes))], site)
