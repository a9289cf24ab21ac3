"""The draft of the profile "invalid": each index comes from an input, which some calls put out of range."""

from __future__ import annotations

from collections.abc import Sequence

from .draft import Draft
from .values import Value

_IGNORED_LABEL = -100


class InvalidDraft(Draft):
    def index(self, shape: Sequence[int], below: int, low: int = 0) -> Value:
        past, before = self._outside(below)
        below, low = self.at_every_size(below, low)
        form = self.pick("direct", "direct", "plus one", "cumsum", "argmax", "floored", "capped", "modulo")
        if form == "plus one":
            source = self._integers(shape, low - 1, below - 2, past - 1, before - 1)
            return self._computed(f"{source} + 1", source)
        if form == "cumsum" and shape:
            source = self._integers(shape, 0, (below - 1) // max(shape[-1], 1), past, before)
            return self._computed(f"{source}.cumsum(-1)", source)
        if form == "argmax":
            choices = self.integer(1, min(below, 5))
            scores = self._integers([*shape, choices], 0, 9)
            offset = self._integers([], 0, below - choices, past, before)
            return self._computed(f"{scores}.argmax(-1) + {offset}", self._integers(shape, 0, 0))
        source = self._integers(shape, 0 if form == "modulo" else low, below - 1, past, before)
        # Each of these leaves a valid index as it is, and proves one bound at most.
        bounded = {"floored": f".clamp(min={low})", "capped": f".clamp(max={below - 1})"}
        bounded["modulo"] = f" % {abs(past) + 1}"
        return self._computed(f"{source}{bounded[form]}", source) if form in bounded else source

    def distinct_index(self, shape: Sequence[int], axis: int, below: int) -> Value:
        past, before = self._outside(below)
        # A negative index that wraps around could repeat another, and PyTorch leaves that write open.
        before = -below - 1 if self.operator.name == "index_put" else before
        source = super().distinct_index(shape, axis, below)
        if self.flag():
            self.spoil(source, past, before)
            return source
        self.spoil(source)
        return self._computed(f"{source} + {self._integers([], 0, 0, past, before)}", source)

    def _outside(self, size: int) -> tuple[int, int]:
        """An index past the end, and one before the start. Some are in range once cut to 32 bits."""
        past = self.pick(size, size, size, size + 1, 10**6, 2**31 - 1, 2**32)
        return past, self.pick(-1, -1, -size - 1, -size - 1, -size, _IGNORED_LABEL, -(2**32))

    def _integers(self, shape: Sequence[int], low: int, high: int, *invalid: int) -> Value:
        return self.spoil(self._leaf("integers", shape, (low, high), "int64", "input"), *invalid)

    def _computed(self, expression: str, like: Value) -> Value:
        """The expression as an operand of the shape of `like`."""
        return Value(self.let(expression), like.runs)
