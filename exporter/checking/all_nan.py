"""Finds the outputs whose match with eager proves nothing, since they hold NaN and no number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from exporter.artifact.manifest import Role
from exporter.frontend.tensors import dtype_name

from .calls import Calls, Key, as_array
from .compare import computable
from .tolerance import PRECISIONS, Evidence


def _is_blank(values: np.ndarray) -> bool:
    if np.isfinite(computable(values.flat[:1])).any():
        return False
    values = computable(values)
    return bool(np.isnan(values).any() and not np.isfinite(values).any())


def _float_arrays(tensors: Mapping[str, torch.Tensor]) -> Iterable[tuple[str, np.ndarray]]:
    for name, tensor in tensors.items():
        is_readable = tensor.layout is torch.strided and not tensor.is_meta
        if is_readable and dtype_name(tensor.dtype) in PRECISIONS:
            yield name, computable(as_array(tensor))


def blank_outputs(calls: Calls, evidence: Mapping[Key, Evidence]) -> tuple[list[Key], str]:
    """The outputs that cannot count as compared, and a note on all that have no number in any call.

    NaN is the right answer to an input that is not finite, and may be so for one output among others.
    """
    floats = {
        key: each.eager
        for key, each in evidence.items()
        if key.role is Role.OUTPUT and each.precision and each.eager.size
    }
    compared = {key.name for key, values in floats.items() if not _is_blank(values)}
    if not (blank := [key for key in floats if key.name not in compared]):
        return [], ""
    fact = f"eager's {blank[0].name} holds NaN and no finite number"
    if spoiled := [name for name, array in _float_arrays(calls.starting_state()) if np.isnan(array).any()]:
        return blank, f"inconclusive: {fact}, so nothing was compared; the model's {spoiled[0]} holds NaN"
    if compared or all(
        any(not np.isfinite(array).all() for _, array in _float_arrays(inputs)) for inputs in calls.inputs
    ):
        return [], f"{fact}, so its values were not compared"
    return blank, f"inconclusive: {fact} for finite inputs, so nothing was compared"
