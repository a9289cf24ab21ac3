"""Looks through a broadcast, so that work is done once and not for each copy."""

from __future__ import annotations

from exporter import ir


def unbroadcast(x: ir.Value) -> ir.Value | None:
    """What was broadcast to make x, at x's rank."""
    if (node := x.made_by("broadcast")) is None:
        return None
    (source,) = node.inputs
    return ir.reshape(source, (1,) * (x.rank - source.rank) + source.shape)


def distinct_rows(x: ir.Value, axis: int) -> ir.Value:
    """The rows along the axis, without those that a broadcast repeats."""
    small = unbroadcast(x)
    return x if small is None else ir.broadcast(small, ir.replaced(small.shape, axis, x.shape[axis]))


def gather_rows(table: ir.Value, places: ir.Value, axis: int) -> ir.Value:
    """`gather`, where a row of places may serve several rows of the table."""
    return ir.gather(table, ir.broadcast(places, ir.replaced(table.shape, axis, places.shape[axis])), axis)
