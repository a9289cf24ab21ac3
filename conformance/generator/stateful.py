"""Modules whose methods share state, with series of calls on them, as a Hypothesis strategy.

A statement may read `x` and the state, and adds what it finds to `y`, which the method returns.
"""

from __future__ import annotations

import dataclasses
import textwrap
from dataclasses import dataclass

from hypothesis import strategies as st

RESET = -1  # In place of an entry's number.
_MOST_CALLS = 10
# Where a module may keep a tensor: how the constructor puts it there, and how a method names it.
_HOMES = (
    ('self.register_buffer("{name}", {value})', "self.{name}"),
    ("self.{name} = {value}", "self.{name}"),
    ("self.{name} = [{value}]", "self.{name}[0]"),
    ("self.{name} = types.SimpleNamespace(held={value})", "self.{name}.held"),
)
# {a} and {b} are state of [rows, width], `x` is [width], and {cursor} is a row's number.
STATEMENTS = {
    "read": "y = y + {a}.sum(0)",
    "accumulate": "{a}.add_(x)",
    "rebind": "{a} = {a} * 0.5 + x",
    "overwrite": "{a}.copy_(x)",
    "write_row": "{a}[0] = x",
    "write_view": "{a}[:, :1].mul_(-1)",
    "append": "{a}.index_copy_(0, {cursor}.reshape(1), x[None])\n{cursor}.add_(1).remainder_({rows})",
    "read_at_cursor": "y = y + {a}.index_select(0, {cursor}.reshape(1))[0]",
    "read_then_write": "old = {a}.clone()\n{a}.index_copy_(0, {cursor}.reshape(1), x[None])\n"
    "y = y + old.sum(0)",
    "attend": "seen = torch.arange({rows}) <= {cursor}\n"
    "y = y + ({a} @ x).masked_fill(~seen, -torch.inf).softmax(0) @ {b}",
    "roll": "{a} = torch.cat([{a}[1:], x[None]])",
    "swap": "{a}, {b} = {b}.clone(), {a}.clone()",
    "copy": "{a}.copy_({b}.flip(0))",
    "clear": "{a}.zero_()\n{cursor}.zero_()",
    "recur": "{a} = torch.tanh(self.linear({a}) + x)",
    "project": "y = self.linear(y)",
    "learn": "self.linear.bias.data.add_(x, alpha=0.25)",
    "count": "y = y * ({cursor} + 1)",
    "choose": "{a}.copy_(torch.where({cursor} % 2 == 0, {b} + x, {a}))",
    "draw": "y = y + torch.rand_like(y)",
}
_HEADER = """\
import types

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear({width}, {width})
"""


@dataclass(frozen=True)
class Statement:
    kind: str
    a: int
    b: int


@dataclass(frozen=True)
class Entry:
    statements: tuple[Statement, ...]
    returns_state: bool


@dataclass(frozen=True)
class Series:
    """`homes` says where each tensor is kept, the cursor last. `calls` are the entries' numbers."""

    rows: int
    width: int
    homes: tuple[int, ...]
    entries: tuple[Entry, ...]
    calls: tuple[int, ...]

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(
            sorted({each.kind for number in self._called for each in self.entries[number].statements})
        )

    @property
    def _called(self) -> list[int]:
        return sorted(set(self.calls) - {RESET})

    def with_calls(self, calls: tuple[int, ...]) -> Series:
        return dataclasses.replace(self, calls=calls)

    @property
    def source(self) -> str:
        """A model file. Only the entries that are called are in it."""
        *states, cursor = names = [f"state{at}" for at in range(len(self.homes) - 1)] + ["cursor"]
        values = [f"torch.randn({self.rows}, {self.width})"] * len(states) + ["torch.tensor(0)"]
        text, places = _HEADER.format(width=self.width), {}
        for name, value, home in zip(names, values, self.homes, strict=True):
            text += f"        {_HOMES[home][0].format(name=name, value=value)}\n"
            places[name] = _HOMES[home][1].format(name=name)
        for number in self._called:
            text += self._method(number, [places[name] for name in states], places[cursor])
        example = f"(torch.randn({self.width}),)"
        entries = "".join(f'    "entry{number}": {example},\n' for number in self._called)
        calls = "".join(
            '    ("reset()", ()),\n' if number == RESET else f'    ("entry{number}", {example}),\n'
            for number in self.calls
        )
        return (
            f"{text}\n\ntorch.manual_seed(0)\nmodel = Model().eval().requires_grad_(False)\n"
            f"example_entries = {{\n{entries}}}\nexample_calls = [\n{calls}]\n"
        )

    def _method(self, number: int, states: list[str], cursor: str) -> str:
        entry, lines = self.entries[number], ["y = x"]
        for each in entry.statements:
            a, b = states[each.a % len(states)], states[each.b % len(states)]
            lines.append(STATEMENTS[each.kind].format(a=a, b=b, cursor=cursor, rows=self.rows))
        lines.append(f"return y, {states[0]}" if entry.returns_state else "return y")
        return f"\n    def entry{number}(self, x):\n" + textwrap.indent("\n".join(lines), " " * 8) + "\n"


@st.composite
def series(draw: st.DrawFn) -> Series:
    """The calls are drawn first, so that Hypothesis shortens them before it simplifies the module."""
    first = draw(st.integers(0, 2))
    calls = (first, *draw(st.lists(st.sampled_from([0, 1, 2, 0, 1, 2, RESET]), max_size=_MOST_CALLS - 1)))
    statements = st.builds(Statement, st.sampled_from(list(STATEMENTS)), st.integers(0, 2), st.integers(0, 2))
    entry = st.builds(Entry, st.lists(statements, min_size=1, max_size=4).map(tuple), st.booleans())
    entries = tuple(draw(entry) for _ in range(3))
    homes = tuple(draw(st.lists(st.integers(0, len(_HOMES) - 1), min_size=2, max_size=4)))
    return Series(draw(st.integers(1, 4)), draw(st.integers(1, 5)), homes, entries, calls)
