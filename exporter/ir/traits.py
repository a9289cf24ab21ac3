"""Properties that several operations share. A pass asks for a trait instead of listing names."""

from __future__ import annotations

import enum


class Trait(enum.StrEnum):
    """Each value states what the trait promises."""

    COMPOSITE = "Means its expansion into primitives. A target may keep it whole."
    SHORTHAND = "A composite that is expanded before all other legalisation, unless the target has it."
    ELEMENTWISE = "Each element of the result depends only on the operands' elements at the same index."
    COMPARISON = "Compares two operands, element by element, and gives bool."
    REDUCTION = "Combines the elements along `axes`, and drops those axes."
    ACCUMULATES = "May keep a running sum or product, which a target need not hold in float32 for half types."
    SOURCE = "Has no operands: the attributes alone give the result."
    MOVES_DATA = "Each element of the result is a copy of an operand's element."
    VIEW = "Moves the data of its one operand by a fixed map of indices, so it needs no memory of its own."
    INDEXED = "The second operand holds indices into the first operand's `axis`."
    WRITES = "Gives its first operand with the third operand's elements set or combined into it."
    WINDOWED = "Slides a window over the spatial axes of [batch, channels, *spatial]."
    ROW_WISE = "Treats each index of its first operand's first axis independently, if the rank is 2 or more."
    INT64_RESULT = "Gives positions or a size as int64, whatever the operands' dtypes are."
    HAS_EFFECTS = "Two equal nodes may give different results, so none is merged or folded."
    CHECKS = "Has the effect of failing the call on some values, so it stays even if its result is unused."
    NARROWED = "A variant that gives 32 bits where the original operation gives 64."
    FILLS_ROW = "A variant of `put` that sets one row of a loop's table, which nothing else reads."
    WRITES_RUN = "A variant of `put` whose indices count up by one, so that it writes one block."
    CHANNELS_LAST = "A variant of a windowed operation, over [batch, *spatial, channels]."
