"""Python's operators on IR values, so that rules read as array code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .graph import Value


def _method(builder: str, reflected: bool = False) -> Callable[..., Value]:
    def method(*operands: object) -> Value:
        # Looked up late: the builders are defined in terms of values.
        function = getattr(sys.modules[__package__], builder)
        return function(*(reversed(operands) if reflected else operands))

    return method


class ArrayOperators:
    __slots__ = ()
    __array_ufunc__ = None  # An array on the left defers to the reflected method.

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __and__, __rand__ = _method("and_"), _method("and_", True)
    __or__, __ror__ = _method("or_"), _method("or_", True)
    __xor__, __rxor__ = _method("xor"), _method("xor", True)
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __neg__, __invert__ = _method("neg"), _method("not_")
    __matmul__ = _method("matmul")
    __getitem__ = _method("subscript")
    __iter__ = None
