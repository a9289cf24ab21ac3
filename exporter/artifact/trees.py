"""The nested arguments and results of a model, as a JSON tree whose tensors are names."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias, TypedDict

from msgspec import Meta

# A Python constant as JSON. A constant that JSON lacks is a tagged object, such as {"float": "inf"}.
Constant: TypeAlias = bool | int | float | str | dict[str, Any] | None

# The functional form, because "class" is a keyword.
Tree = TypedDict(
    "Tree",
    {
        "tensor": Annotated[str, Meta(description="A tensor: the name of an input or an output.")],
        "number": Annotated[bool, Meta(description="Whether the model has the tensor as a Python number.")],
        "value": Annotated[
            Constant, Meta(description="A constant. An object stands for one that JSON lacks.")
        ],
        "kind": Annotated[str, Meta(description="A container: tuple, list, dict, namedtuple or object.")],
        "class": Annotated[str, Meta(description="The container's class, as module:name, unless built in.")],
        "items": Annotated[
            list[tuple[Any, "Tree"]], Meta(description="Each key, as a constant, with its tree.")
        ],
        "positional": Annotated[
            list[str], Meta(description="At the root of the arguments: their names, by position.")
        ],
        "by_position": Annotated[
            int, Meta(description="At the root of the arguments: how many the example gave by position.")
        ],
        "labels": Annotated[
            str, Meta(description="At the root of a training step's arguments: the name of the labels.")
        ],
    },
    total=False,
)
