"""Reads the calls that `--calibration` names."""

from __future__ import annotations

from pathlib import Path

import torch

from exporter.artifact.npz import read_npy, read_npz, typed
from exporter.errors import UsageError
from exporter.frontend import structure
from exporter.frontend.tensors import dtype_name, to_tensor

from .loader import ModelFile


def calibration_calls(path: Path, file: ModelFile) -> list[tuple[tuple[object, ...], dict[str, object]]]:
    """The file's rows, cut into batches of the example's size. The last batch is filled from the start."""
    examples, arguments = structure.flatten_arguments(file.model, file.args, file.kwargs)
    try:
        arrays = {"": read_npy(path)} if path.suffix.lower() == ".npy" else read_npz(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} as NumPy's .npz or .npy: {error}") from error
    if len(arrays) == len(examples) == 1:
        arrays = dict(zip(examples, arrays.values(), strict=True))
    if arrays.keys() != examples.keys():
        raise UsageError(f"{path} must hold one array for each input: {', '.join(examples)}")
    rows, counts = {}, set()
    for name, example in examples.items():
        tensor = to_tensor(typed(arrays[name], dtype_name(example.dtype)))
        if not (example.dim() and tensor.dim() and tensor.numel()) or tensor.shape[1:] != example.shape[1:]:
            raise UsageError(
                f"{path}: {name} is {list(tensor.shape)}, not rows of the example's {list(example.shape)}"
            )
        if tensor.is_floating_point() and not example.is_floating_point():
            raise UsageError(f"{path}: {name} holds floats, but the model takes {dtype_name(example.dtype)}")
        rows[name] = tensor.to(example.dtype)
        counts.add(-(-len(tensor) // len(example)))
    if len(counts) != 1:
        raise UsageError(f"{path}: the inputs have different numbers of rows")

    def batch(place: int) -> dict[str, torch.Tensor]:
        spans = {
            name: torch.arange(len(example)) + place * len(example) for name, example in examples.items()
        }
        return {name: rows[name][span % len(rows[name])] for name, span in spans.items()}

    return [structure.unflatten_arguments(arguments, batch(place)) for place in range(counts.pop())]
