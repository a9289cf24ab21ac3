"""Operations, nodes, values and graphs, and the context that new nodes go into."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from .errors import IRError
from .operators import ArrayOperators
from .sizes import Attribute, Scope, Shape, Size, SymSize, map_sizes
from .traits import Trait
from .types import DType, TensorType

# The operations of the IR, by name.
OPS: dict[str, Op] = {}
# The names of those, and of every internal operation.
_NAMES: set[str] = set()


# What an operation gives: a value or a tuple of values, as its type rule decides.
Results: TypeAlias = Any


def require_op_names(names: Collection[str]) -> None:
    if not _NAMES.issuperset(names):
        raise IRError(f"there is no operation named {min(set(names) - _NAMES)!r}")


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a node came from: the user's line, the module path, and the aten operator and its FX node."""

    file: str = ""
    line: int = 0
    module: str = ""
    aten: str = ""
    fx_node: str = ""
    backward: bool = False
    # Never computed in a half type: an optimizer's update, a random draw or the loss scale.
    full_precision: bool = False
    # The full path of `file`, for quoting the line. Only `file`, which is relative, may go into an artifact.
    path: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unknown line"
        place += f" in {self.module}" if self.module else ""
        return f"the gradient of {place}" if self.backward else place


@dataclass(eq=False)
class Op:
    """One operation: its type rule, its NumPy meaning and, if it has one, its expansion.

    All three take the operands by position (as types, arrays and values) and the attributes by name.
    A composite means its expansion. A primitive's expansion serves the targets that lack it.

    Attributes:
        signature: The operands and, after a `*`, the attributes, as a Python parameter list.
        doc: What the operation means.
        combine: For a reduction, how it joins two elements: "add", "mul", "max" or "min".
        internal: Only a pass or a target builds the operation, so it is not in `OPS`.
        variant_of: The operation that `variant` made this one from.
    """

    name: str
    infer: Callable[..., TensorType | tuple[TensorType, ...]]
    evaluate: Callable[..., ArrayLike | Sequence[ArrayLike]] | None = None
    expand: Callable[..., Results] | None = None
    _: dataclasses.KW_ONLY
    signature: str = ""
    doc: str = ""
    traits: Collection[Trait] = ()
    combine: str = ""
    internal: bool = False
    variant_of: Op | None = None

    def __post_init__(self) -> None:
        if self.name in (OPS if self.internal else _NAMES) and self.variant_of is None:
            raise IRError(f"there is already an operation named {self.name!r}")
        self.traits = frozenset(self.traits)
        # Passes ask for these two traits at nearly every node.
        self.elementwise = Trait.ELEMENTWISE in self.traits
        self.composite = Trait.COMPOSITE in self.traits
        _NAMES.add(self.name)
        if not self.internal:
            OPS[self.name] = self

    def variant(self, trait: Trait, **changes: Any) -> Op:
        """An internal copy with one more trait and some fields changed. It may keep the name."""
        return dataclasses.replace(
            self, traits={*self.traits, trait}, internal=True, variant_of=self, **changes
        )

    def __call__(self, *inputs: Value, **attrs: Attribute) -> Results:
        """Add a node. The result is a value, or a tuple when the type rule gives a tuple."""
        cursor = _CURSOR.get()
        try:
            inferred = self.infer(*[value.type for value in inputs], **attrs)
        except IRError as error:
            raise IRError(f"{self.name}{tuple(value.type for value in inputs)}: {error}") from error
        node = Node(self, inputs, attrs, cursor.origin)
        node.outputs = tuple(
            Value(type, node) for type in (inferred if isinstance(inferred, tuple) else (inferred,))
        )
        cursor.graph.nodes.append(node)
        return node.outputs if isinstance(inferred, tuple) else node.outputs[0]

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    attrs: dict[str, Attribute]
    origin: Origin
    outputs: tuple[Value, ...] = ()

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def regions(self) -> list[Graph]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)] if self.attrs else []

    def is_a(self, *names: str) -> bool:
        """Whether the operation has one of these names. A name that no operation has is an error."""
        if not _NAMES.issuperset(names):
            require_op_names(names)
        return self.op.name in names

    def has(self, trait: Trait) -> bool:
        return trait in self.op.traits

    @property
    def can_fail(self) -> bool:
        """Whether the node is a check, or has one in a region."""
        return Trait.CHECKS in self.op.traits or any(
            node.can_fail for region in self.regions for node in region.nodes
        )

    def symbolic_sizes(self) -> list[SymSize]:
        """The symbolic sizes in the node's types and attributes."""
        found: list[SymSize] = []
        map_sizes(
            (*(value.shape for value in (*self.inputs, *self.outputs)), *self.attrs.values()), found.append
        )
        return found

    def __repr__(self) -> str:
        return f"<{self.op.name} at {self.origin}>"


class Value(ArrayOperators):
    """An SSA value. `==` is identity; the other operators build nodes. Only graph inputs have names."""

    __slots__ = ("name", "node", "type")

    def __init__(self, type: TensorType, node: Node | None = None, name: str = "") -> None:
        self.type = type
        self.node = node
        self.name = name

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def numel(self) -> Size:
        return self.type.numel

    def made_by(self, op_name: str) -> Node | None:
        """The node that defines this value, if it is that operation."""
        if op_name not in _NAMES:
            require_op_names([op_name])
        return self.node if self.node is not None and self.node.op.name == op_name else None

    def __bool__(self) -> bool:
        raise IRError("an IR value cannot be used as a Python bool; use `is None`, `ir.select` or `ir.cond`")

    def __repr__(self) -> str:
        return f"<{self.name or (self.node.op.name if self.node else 'input')}: {self.type}>"


# What a builder takes in the place of a value. A number, an array or a size becomes a constant.
Operand: TypeAlias = Value | SymSize | ArrayLike


@dataclass(eq=False)
class Graph:
    """Nodes in execution order. A region is a graph that uses no outer value, but shares the scope."""

    scope: Scope = field(default_factory=Scope)
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def add_input(self, type: TensorType, name: str = "") -> Value:
        self.inputs.append(Value(type, name=name))
        return self.inputs[-1]

    def walk(self) -> Iterator[Node]:
        """Every node, those inside regions included."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


@dataclass(slots=True)
class Cursor:
    """Where new nodes go, and the origin that they get."""

    graph: Graph
    origin: Origin


_CURSOR: contextvars.ContextVar[Cursor] = contextvars.ContextVar("ir_cursor")


def cursor() -> Cursor:
    return _CURSOR.get()


@contextlib.contextmanager
def building(graph: Graph, origin: Origin | None = None) -> Iterator[Cursor]:
    position = Cursor(graph, origin or Origin())
    token = _CURSOR.set(position)
    try:
        yield position
    finally:
        _CURSOR.reset(token)


def as_values(result: Value | Sequence[Value]) -> list[Value]:
    return [result] if isinstance(result, Value) else list(result)


def build(
    function: Callable[..., Value | Sequence[Value]], types: Sequence[TensorType], scope: Scope | None = None
) -> Graph:
    """The graph of a function of values. Inside another graph, this makes a region of it."""
    outer = _CURSOR.get(None)
    graph = Graph(scope or (outer.graph.scope if outer else Scope()))
    with building(graph, outer.origin if outer else None):
        graph.outputs = as_values(function(*[graph.add_input(type) for type in types]))
    return graph
