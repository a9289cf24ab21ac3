"""Calls with torch tensors. `libraries.Library` describes the methods."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from exporter._support.overlap import Region
from exporter.artifact.manifest import TensorSpec
from exporter.artifact.sizes import evaluate
from exporter.errors import UsageError
from exporter.frontend.tensors import dtype_name, region_of, to_array, to_tensor


class Torch:
    def to_session(self, spec: TensorSpec, tensor: torch.Tensor) -> np.ndarray:
        if tensor.layout is not torch.strided or tensor.is_meta:
            found = "on the meta device" if tensor.is_meta else f"of the layout {tensor.layout}"
            raise UsageError(f"{spec.name} must be a dense tensor with data, not one {found}")
        if (dtype := dtype_name(tensor.dtype)) != spec.model_dtype:
            raise UsageError(f"{spec.name} is {dtype}, but the program takes {spec.model_dtype}")
        return to_array(tensor)

    def from_session(self, spec: TensorSpec, array: np.ndarray) -> torch.Tensor:
        return to_tensor(array, spec.logical_dtype)

    def require_layout(self, spec: TensorSpec, tensor: torch.Tensor, sizes: Mapping[str, int]) -> None:
        strides = [evaluate(stride, sizes) for stride in spec.strides or ()]
        offset = (
            tensor.storage_offset() if spec.storage_offset is None else evaluate(spec.storage_offset, sizes)
        )
        axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
        is_same = offset == tensor.storage_offset() and all(size == 1 or a == b for size, a, b in axes)
        if tensor.numel() and not is_same:
            raise UsageError(
                f"{spec.name} has the strides {list(tensor.stride())} and the offset "
                f"{tensor.storage_offset()}, but the model calls as_strided, "
                f"so the program holds only for {strides} and {offset}"
            )

    def region_of(self, tensor: torch.Tensor) -> Region:
        return region_of(tensor)

    def is_writable(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_inference() or torch.is_inference_mode_enabled()

    def copy_into(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        with torch.no_grad():
            destination.copy_(source)
