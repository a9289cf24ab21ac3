"""A model's forward pass as aten calls, branches and loops, apart from any one trace."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from exporter.ir import Origin


class Kind(enum.Enum):
    CALL = enum.auto()  # `detail` is a `Call`.
    INPUT = enum.auto()  # `detail` is the input's name, or the model's tensor if it has no name of its own.
    LITERAL = enum.auto()  # `detail` is a Python number or a constant tensor.
    SYMBOL = (
        enum.auto()
    )  # A number that depends on data: the operand itself, or its size on the axis `detail`.
    FILLER = enum.auto()  # Zeros, for a result that nothing reads on this path.
    DECISION = enum.auto()  # In a trace: Python asks whether the operand is true.
    KNOWN = enum.auto()  # A decision that an earlier one has settled. `detail` is the answer.
    CHECK = enum.auto()  # A decision whose other answer raises. `detail` is the answer and the message.
    BRANCH = enum.auto()  # Runs its first block if the operand is false, and else its second.
    # Runs its block while the first carried value equals `detail[0]`, which Python asks if `detail[1]`.
    LOOP = enum.auto()
    CARRIED = enum.auto()  # In a loop's block, the carried value numbered `detail`.
    RESULT = enum.auto()  # The result numbered `detail` of a branch or a loop.


class Operand(NamedTuple):
    """In a call's arguments, the operand with this index."""

    place: int


class Number(NamedTuple):
    """A symbolic number. Its symbols are the inputs' sizes, and `#0`, `#1` and so on for operands."""

    expr: Any
    pytype: type


class Call(NamedTuple):
    target: Callable[..., Any]
    args: Any
    kwargs: Any
    has_gradient: bool


class Type(NamedTuple):
    """Of a tensor, or of a Python number if there is no shape."""

    dtype: Any
    shape: tuple[int | Number, ...] | None = None
    # How many of a step's last operands are symbols of the shape.
    sizes: int = 0


class Role(enum.Enum):
    """What the results at the end of a path are."""

    OUTPUT = enum.auto()
    UPDATE = enum.auto()  # An input's value after the call.
    NEXT = enum.auto()  # A carried value, for the next turn of an open loop.
    GOES_ON = enum.auto()  # Whether that loop has a next turn.


# A result's number inside a step. At the end of a path: a role, and what the result is of.
Key = Any

FLAG = Type(torch.bool, ())


@dataclass(frozen=True)
class Form:
    """All of a step but its operands. Steps with equal forms compute the same function."""

    kind: Kind
    text: str = ""  # Stands for `detail`, in which 1, 1.0 and True would be equal.
    type: Type | None = None  # None for what cannot leave a branch, such as a list of tensors.
    origin: Origin = field(default_factory=Origin)
    detail: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, kind: Kind, detail: Any, type: Type | None = None, origin: Origin | None = None) -> Form:
        return cls(kind, repr(detail), type, origin or Origin(), detail)


@dataclass(eq=False)
class Step:
    form: Form
    operands: tuple[Step, ...] = ()
    blocks: tuple[Block, ...] = ()

    @property
    def sizes(self) -> tuple[Step, ...]:
        count = self.form.type.sizes if self.form.type else 0
        return self.operands[len(self.operands) - count :]

    def has_type_of(self, other: Step) -> bool:
        return self.form.type is not None and (self.form.type, self.sizes) == (other.form.type, other.sizes)

    def of_its_type(self, kind: Kind, detail: Any = None, *operands: Step) -> Step:
        return Step(Form.of(kind, detail, self.form.type), (*operands, *self.sizes))

    def walk(self) -> Iterator[Step]:
        """The step and those inside it."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def uses(self) -> list[Step]:
        """Its own operands, and its blocks' results."""
        return [*self.operands, *(value for block in self.blocks for value in block.results.values())]


@dataclass(eq=False)
class Block:
    """Steps may use the values of the blocks around them. Inside a step, results go by number."""

    steps: list[Step]
    results: dict[Key, Step]

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.walk()

    def outer_values(self) -> list[Step]:
        own = set(self.walk())
        used = [*(value for step in self.walk() for value in step.uses()), *self.results.values()]
        return [value for value in dict.fromkeys(used) if value not in own and value not in (TRUE, FALSE)]

    def copy(self, values: Mapping[Step, Step]) -> Block:
        """With `values` in place of outer ones."""
        new = dict(values)

        def copied(block: Block) -> Block:
            for step in block.steps:
                operands = tuple(new.get(value, value) for value in step.operands)
                new[step] = Step(step.form, operands, tuple(map(copied, step.blocks)))
            results = {key: new.get(value, value) for key, value in block.results.items()}
            return Block([new[step] for step in block.steps], results)

        return copied(self)

    @property
    def depth(self) -> int:
        return max((1 + block.depth for step in self.steps for block in step.blocks), default=0)


TRUE, FALSE = (Step(Form.of(Kind.LITERAL, flag, FLAG)) for flag in (True, False))


def branch(flag: Step, origin: Origin, arms: list[list[Step]], pairs: list[tuple[Step, Step]]) -> list[Step]:
    """The branch, followed by a result for each pair of values. The arm for false comes first."""
    blocks = (Block(arms[side], dict(enumerate(pair[side] for pair in pairs))) for side in (0, 1))
    step = Step(Form.of(Kind.BRANCH, None, origin=origin), (flag,), tuple(blocks))
    results = (
        one.of_its_type(Kind.RESULT, place, step)
        if one.has_type_of(other)
        else Step(Form.of(Kind.RESULT, place), (step,))
        for place, (one, other) in enumerate(pairs)
    )
    return [step, *results]
