"""manifest.json: all that a caller must know about the entry function.

These classes are the format's one declaration. msgspec validates a stored manifest against them, and the
JSON Schema is generated from them.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import Meta

from .dtypes import COMPLEX_DTYPES, STORED_DTYPES, dtype_named
from .sizes import Expression, Size, evaluate, symbols_in
from .trees import Tree

KINDS = ("forward", "gradients", "train_step")

if TYPE_CHECKING:
    Kind: TypeAlias = str
    StoredDType: TypeAlias = str
    LogicalDType: TypeAlias = str
    PackedDType: TypeAlias = str
else:  # A type checker cannot read a Literal that is built from a table.
    Kind = Literal[KINDS]
    StoredDType = Literal[*STORED_DTYPES]
    LogicalDType = Literal[*STORED_DTYPES, *COMPLEX_DTYPES]
    PackedDType = Literal["int4", "uint4", "float8_e4m3fn", "float8_e5m2"]


def doc(description: str) -> Meta:
    return Meta(description=description)


class Role(enum.StrEnum):
    """What an argument or a result of the entry function is."""

    INPUT = "input"
    COTANGENT = "cotangent"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    STATE = "state"
    OUTPUT = "output"
    GRADIENT = "gradient"
    UPDATE = "update"
    SIZE = "size"
    CHECK = "check"


CALLER_ROLES = (Role.INPUT, Role.COTANGENT)
INPUT_ROLES = (*CALLER_ROLES, Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.STATE)
OUTPUT_ROLES = (Role.OUTPUT, Role.GRADIENT, Role.UPDATE, Role.SIZE, Role.CHECK)


@dataclass(frozen=True)
class FailureSpec:
    """A check that a call can fail, where PyTorch would raise an error."""

    message: Annotated[str, doc("What is wrong with the values.")]
    place: Annotated[str, doc("The model's line that needs the check.")]


@dataclass(frozen=True)
class ValueCheck:
    """A range for the elements of an integer argument. The caller checks it, and the module does not."""

    low: Annotated[Expression, doc("The lowest valid value.")]
    high: Annotated[Expression, doc("The highest valid value.")]
    place: Annotated[str, doc("The model's line that uses the elements as indices.")]
    also: Annotated[tuple[int, ...], doc("Valid values outside the range, such as an ignored label.")] = ()
    part: Annotated[
        tuple[tuple[Expression, Expression, Annotated[int, Meta(ge=1)]], ...] | None,
        doc("The start, stop and step on each of the model's axes, if only those elements are checked."),
    ] = None


@dataclass(frozen=True)
class Quantization:
    """A real number is (level - zero_point) * scale. It is rounded to the nearest level, ties to even."""

    scale: Annotated[float, Meta(gt=0), doc("The distance between two levels.")]
    zero_point: Annotated[int, Meta(ge=-128, le=127), doc("The level of the real number 0.")]
    low: Annotated[int, Meta(ge=-128, le=127), doc("The lowest level, at which an input saturates.")] = -128
    high: Annotated[int, Meta(ge=-128, le=127), doc("The highest level.")] = 127


@dataclass(frozen=True)
class TensorSpec:
    """One argument or result of the entry function."""

    name: Annotated[str, doc("Unique among the inputs, or among the outputs.")]
    role: Annotated[Role, doc("The caller gives each input and cotangent. The other arguments are weights.")]
    dtype: Annotated[StoredDType, doc("The dtype that the entry function takes or gives.")]
    shape: Annotated[tuple[Size, ...], doc("For each axis: a number, a symbol's name or an operation.")]
    of: Annotated[
        str | None,
        doc("For a gradient or an update, its input. For a cotangent, its output. For a size, its symbol."),
    ] = None
    logical_dtype: Annotated[
        LogicalDType | None,
        doc("The model's dtype, where `dtype` differs. A complex tensor gains a last axis of size 2."),
    ] = None
    logical_shape: Annotated[
        tuple[Expression, ...] | None,
        doc("The real shape, where `shape` holds upper bounds. The real elements start each axis."),
    ] = None
    reshaped_from: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...] | None,
        doc("The model's shape, where the target cannot hold it. An empty tensor is stored as one zero."),
    ] = None
    value_range: Annotated[
        tuple[Expression, Expression] | None,
        doc("For an integer input that is used as an index: the lowest and the highest valid value."),
    ] = None
    value_checks: Annotated[
        tuple[ValueCheck, ...],
        doc("All the checks on an input's or a weight's elements, also those that value_range cannot state."),
    ] = ()
    strides: Annotated[
        tuple[Expression, ...] | None,
        doc("For an input whose storage the model addresses: the strides that the results hold for."),
    ] = None
    storage_offset: Annotated[
        Expression | None, doc("With `strides`: the offset that the results hold for, if it matters.")
    ] = None
    failures: Annotated[
        tuple[FailureSpec, ...],
        doc("For a check: 0 means that the call is valid, and n that it failed the nth of these, from 1."),
    ] = ()
    rebinds: Annotated[
        bool, doc("For an update of a caller's input: the result replaces the tensor in its container.")
    ] = False
    in_place: Annotated[
        bool, doc("For an update of disposable state: the result may be bound to its argument's memory.")
    ] = False
    aliases: Annotated[tuple[str, ...], doc("The other names of a tied parameter or a shared buffer.")] = ()
    packed: Annotated[
        PackedDType | None,
        doc("What each byte holds: one float8, or two int4 of the last axis, the first in the low half."),
    ] = None
    sharding: Annotated[
        tuple[tuple[str, ...], ...],
        doc("For each axis, the mesh's axes that it is split over, major first. Empty if replicated."),
    ] = ()
    quantization: Annotated[
        Quantization | None, doc("For int8 levels that stand for the model's float32: what they mean.")
    ] = None

    @property
    def numpy_dtype(self) -> np.dtype:
        """`dtype`, as NumPy's object."""
        return dtype_named(self.dtype)

    @property
    def model_dtype(self) -> str:
        """The name of the dtype that the model has for this tensor."""
        return self.logical_dtype or self.dtype

    @property
    def is_complex(self) -> bool:
        """Whether the last axis holds the real and imaginary parts of a complex tensor."""
        return self.logical_dtype in COMPLEX_DTYPES

    @property
    def is_static(self) -> bool:
        """Whether every size is a number."""
        return all(isinstance(size, int) for size in self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape of a tensor that is known to be static."""
        return tuple(evaluate(size, {}) for size in self.shape)

    def shape_at(self, sizes: Mapping[str, int]) -> list[int | None]:
        """The shape for these values of the symbols, with None for a size that they do not settle."""
        return [evaluate(size, sizes) if symbols_in(size) <= sizes.keys() else None for size in self.shape]

    def admits(self, shape: Sequence[int], sizes: Mapping[str, int]) -> bool:
        """Whether an array may have this shape. A size that `sizes` does not settle matches any."""
        return len(shape) == len(self.shape) and all(
            expected in (None, actual) for expected, actual in zip(self.shape_at(sizes), shape, strict=True)
        )


@dataclass(frozen=True)
class SymbolSpec:
    """A dynamic size and its range."""

    name: Annotated[str, doc("The name that shapes and guards use.")]
    min: Annotated[int, doc("The lowest valid value.")]
    max: Annotated[int | None, doc("The highest valid value, or null if there is no limit.")]
    data_dependent: Annotated[bool, doc("Whether the size is known only after the call.")] = False
    note: Annotated[str | None, doc("Why sizes below `min` are refused, unless the user asked for it.")] = (
        None
    )


@dataclass(frozen=True)
class Signature:
    """What an entry function takes and gives, and the sizes that it is valid for."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    symbols: tuple[SymbolSpec, ...] = ()
    guards: tuple[Expression, ...] = ()

    def with_role(self, *roles: Role) -> tuple[TensorSpec, ...]:
        """The arguments, and then the results, that have one of the roles."""
        return tuple(spec for spec in (*self.inputs, *self.outputs) if spec.role in roles)

    @cached_property
    def caller_inputs(self) -> tuple[TensorSpec, ...]:
        """The arguments that each call gives: inputs and cotangents."""
        return self.with_role(*CALLER_ROLES)

    @cached_property
    def weights(self) -> tuple[TensorSpec, ...]:
        """The arguments whose values the artifact stores: parameters, buffers, constants and state."""
        return tuple(spec for spec in self.inputs if spec.role not in CALLER_ROLES)

    @cached_property
    def updates(self) -> Mapping[str, TensorSpec]:
        """The results that are an argument's next value, by the name of that argument."""
        return {spec.of or "": spec for spec in self.with_role(Role.UPDATE)}

    @cached_property
    def input_guards(self) -> tuple[Expression, ...]:
        """The guards that can be checked before the call, since they use no data-dependent size."""
        unknown = {symbol.name for symbol in self.symbols if symbol.data_dependent}
        return tuple(guard for guard in self.guards if unknown.isdisjoint(symbols_in(guard)))

    @cached_property
    def can_refuse_results(self) -> bool:
        """Whether a call can prove invalid after it has run, as it does when a size fails a guard."""
        plain = (Role.OUTPUT, Role.GRADIENT, Role.UPDATE)
        has_verdicts = any(spec.role not in plain for spec in self.outputs)
        return has_verdicts or any(symbol.data_dependent for symbol in self.symbols)

    def sizes_from(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """Each symbol's value, from the first axis of a named argument whose size is that symbol alone."""
        sizes: dict[str, int] = {}
        for spec in self.inputs:
            for size, actual in zip(spec.shape, shapes.get(spec.name, ()), strict=False):
                if isinstance(size, str):
                    sizes.setdefault(size, actual)
        return sizes


@dataclass(frozen=True)
class Manifest:
    """All that a caller must know about an artifact's entry function."""

    target: Annotated[str, doc("The format of the module, such as stablehlo or onnx.")]
    kind: Annotated[Kind, doc("What the entry function computes.")]
    module: Annotated[str, doc("The file that holds the entry function.")]
    inputs: Annotated[tuple[TensorSpec, ...], doc("The entry function's arguments, in order.")]
    outputs: Annotated[tuple[TensorSpec, ...], doc("The entry function's results, in order.")]
    arguments: Annotated[Tree, doc("The Python structure of the model's arguments.")]
    results: Annotated[Tree, doc("The Python structure of the model's result.")]
    symbols: Annotated[tuple[SymbolSpec, ...], doc("The dynamic sizes.")] = ()
    guards: Annotated[
        tuple[Expression, ...], doc("Conditions on the symbols. Where one is false, results may be wrong.")
    ] = ()
    training: Annotated[
        dict[str, Any] | None,
        doc("For a training step: the optimizer's class, the clipping limits and the autocast dtype."),
    ] = None
    precision: Annotated[
        str | None, doc("The half type that float32 is computed in, if one was asked for.")
    ] = None
    options: Annotated[
        dict[str, Any] | None, doc("The export options. Artifacts of export-mlir 0.1.0 lack this key.")
    ] = None
    versions: Annotated[dict[str, str], doc("The versions of the packages that made the artifact.")] = field(
        default_factory=dict
    )
    notices: Annotated[
        tuple[str, ...], doc("One-line remarks for the user, such as that the model was in training mode.")
    ] = ()
    workarounds: Annotated[
        tuple[str, ...], doc("The work-arounds for runtimes' faults that the module holds, by name.")
    ] = ()
    exactness_rules: Annotated[
        tuple[str, ...], doc("The rules that make the module exact where its format promises less, by name.")
    ] = ()
    may_differ: Annotated[
        dict[str, str],
        doc("For each work-around or exactness rule that was left out: where results may differ from eager."),
    ] = field(default_factory=dict)
    branches: Annotated[
        tuple[str, ...], doc("The model's lines whose conditions on data have become branches or loops.")
    ] = ()
    path_sizes: Annotated[
        tuple[dict[str, int], ...], doc("Where the model branches on its sizes: sizes that take each path.")
    ] = ()
    half_arithmetic: Annotated[bool, doc("Whether operations take or give float16 or bfloat16.")] = False
    rounds_to_levels: Annotated[bool, doc("Whether the function quantises values that it computes.")] = False
    text_file: Annotated[
        str | None,
        doc("The file with the module as text. By default model.onnxtxt for ONNX, and else the module."),
    ] = None
    disposable_state: Annotated[
        bool, doc("Whether a call that fails may leave the state invalid, so that it can update in place.")
    ] = False
    mesh: Annotated[
        dict[str, Annotated[int, Meta(ge=1)]] | None, doc("The number of devices along each axis, in order.")
    ] = None
    format_version: Annotated[
        Literal[1, 3],
        doc("3 if a tensor has `packed` or `quantization`. A reader must refuse an unknown version."),
    ] = 1

    @cached_property
    def signature(self) -> Signature:
        """The inputs, outputs, symbols and guards, with queries on them."""
        return Signature(self.inputs, self.outputs, self.symbols, self.guards)


@dataclass(frozen=True, kw_only=True)
class FileListing:
    """The keys of manifest.json that describe the folder, and not the entry function."""

    files: Annotated[
        dict[str, int | None],
        doc("The target's files, each with its size in bytes, or with null if it may be edited."),
    ]
    missing_weights: Annotated[
        tuple[str, ...], doc("After an export from the meta device: the weights that have no value.")
    ] = ()
