"""The IR-level cases that float32 can hold."""

import numpy as np

from exporter.ir import DType
from tests.exporter.targets.narrow_cases import NARROW_CASES

_REFUSED = ("shift_right_logical", "bitcast", "to f16", "to bf16", "via ", "overflow[", "nested", "no turn")
_TOO_LARGE = ("mul[i16]", "reduce_prod[u8]")


def _fits(case):
    given = [it for it in case.inputs if it.dtype in (DType.I32, DType.I64) and it.values is not None]
    if any(np.abs(np.array(it.values, float)).max() >= 2**24 for it in given):
        return False
    return not any(dtype.is_half for dtype in case.dtypes) and not case.name.startswith(_REFUSED + _TOO_LARGE)


TPU_CASES = {
    group: fitting for group, cases in NARROW_CASES.items() if (fitting := list(filter(_fits, cases)))
}
