"""The parts of a generated model as plain data, and the recipe that builds the model again."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

Shape = tuple[int, ...]

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DTYPES = (*FLOATS, *INTEGERS, "bool")

MODES = ("forward", "gradients", "train")

# "plain" keeps clear of ties and domain edges, "ties" draws from a few exact values, and "nonfinite" adds
# NaN, infinities and signed zeros.
PROFILES = ("plain", "ties", "nonfinite")
# This profile is drawn only when it is asked for. Its data is plain, and it adds calls that should raise.
INVALID = "invalid"
ALL_PROFILES = (*PROFILES, INVALID)

# How a model is exported. "finite" leaves out what only guards against NaN and infinities, since that stands
# between the operators that an engine would fuse. "synonyms" also rewrites ONNX with other operators.
FORMS = ("exact", "finite", "synonyms")

# In a dynamic case, an input's axis of one of these sizes is symbolic. No other size is drawn equal to them.
SYMBOLS = {7: "n", 11: "m"}

# Recipes are stored, and these bounds refuse a damaged one before it can build a huge model.
_Draw = Annotated[int, Meta(ge=0, lt=10**6)]
_Size = Annotated[int, Meta(ge=0, lt=10**4)]
_SymbolSize = Annotated[int, Meta(ge=0, lt=100)]
_SymbolSizes = Annotated[tuple[_SymbolSize, ...], Meta(min_length=len(SYMBOLS), max_length=len(SYMBOLS))]


def kind_of(dtype: str) -> str:
    """ "f" for floats, "i" for integers and "b" for bool."""
    return "f" if dtype in FLOATS else "b" if dtype == "bool" else "i"


@dataclass(frozen=True)
class Move:
    """All that was drawn for one step. Any sequence of moves builds a valid model."""

    label: _Draw  # Names the step's values, and stays when other moves go.
    operator: str
    operand: str | None  # An earlier value. Without it, a new input of this dtype and shape stands in.
    dtype: str
    shape: tuple[_Size, ...]
    seed: _Draw
    exposed: bool = False  # Whether the results are returned even if later steps use them.
    choices: tuple[_Draw, ...] = ()  # The operator's own draws; 0 is always the simplest.

    @property
    def maker(self) -> int | None:
        """The label of the move that made the operand."""
        label = (self.operand or "").removeprefix("_").partition("_")[0]
        return int(label) if label.isdecimal() else None


@dataclass(frozen=True)
class Recipe:
    mode: str = "gradients"
    profile: str = "plain"
    dtypes: tuple[str, ...] = DTYPES
    other_sizes: tuple[_SymbolSizes, ...] = ()  # More values for the symbols. Empty in a static case.
    moves: tuple[Move, ...] = ()
    training: tuple[_Draw, ...] = ()  # The draws for the loss and the optimizer.
    form: str = "exact"  # One of FORMS.

    @property
    def facts(self) -> dict[str, Any]:
        return {"mode": self.mode, "profile": self.profile, "dynamic": bool(self.other_sizes)}


@dataclass(frozen=True)
class Leaf:
    """An input, parameter, buffer or layer."""

    name: str
    role: str
    source: str  # An expression. An input's may use the symbols.
    symbols: tuple[tuple[int, str], ...] = ()  # (axis, symbol)
    spoils: tuple[tuple[str, float], ...] = ()  # For each invalid call, a flat subscript and its value.


@dataclass(frozen=True)
class Step:
    operator: str
    lines: tuple[str, ...]
    results: tuple[str, ...]
    operands: tuple[str, ...]
    dtypes: tuple[str, ...]  # Of the operands, like the shapes.
    shapes: tuple[Shape, ...]
    note: str  # The types of the results.
    keywords: tuple[tuple[str, Any], ...] = ()  # Of the call or the layer, apart from tensors.
    overrun: int = 0  # Dynamic sizes that are this much past the largest valid ones should raise. 0: none do.

    @property
    def facts(self) -> dict[str, Any]:
        """What a condition in an expectations file can ask about."""
        return {
            **{
                name: str(value) if value in (math.inf, -math.inf) else value for name, value in self.keywords
            },
            "operator": self.operator,
            "dtype": self.dtypes[0],
            "dtypes": self.dtypes,
            "shape": self.shapes[0],
            "rank": len(self.shapes[0]),
            "empty": any(0 in shape for shape in self.shapes),
            "source": "\n".join(self.lines),
        }


@dataclass(frozen=True)
class Training:
    optimizer: str
    source: str  # Defines loss_fn, example_labels and optimizer.
    settings: tuple[tuple[str, float], ...]  # Keywords of export_train_step.
    keywords: tuple[tuple[str, Any], ...]  # The optimizer's.
    invalid_labels: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelParts:
    """All that a model file is written from."""

    recipe: Recipe
    leaves: tuple[Leaf, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    training: Training | None = None

    @property
    def has_invalid_calls(self) -> bool:
        return self.recipe.profile == INVALID and (
            any(leaf.spoils for leaf in self.leaves)
            or any(step.overrun for step in self.steps)
            or bool(self.training and self.training.invalid_labels)
        )
