"""Example inputs and dynamic sizes that are described on the command line."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from exporter.errors import UsageError

LARGEST_INPUT = 2**30  # Elements.
_SHORT_DTYPES = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
    "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64, "u8": torch.uint8,
    "bool": torch.bool, "c64": torch.complex64, "c128": torch.complex128,
}  # fmt: skip
_DTYPES = {
    **_SHORT_DTYPES,
    **{str(dtype).removeprefix("torch."): dtype for dtype in _SHORT_DTYPES.values()},
    **{f"fp{bits}": _SHORT_DTYPES[f"f{bits}"] for bits in (16, 32, 64)},
    "half": torch.float16, "float": torch.float32, "double": torch.float64,
    "int": torch.int32, "long": torch.int64, "i1": torch.bool,
}  # fmt: skip
_AXIS = re.compile(r"(-?\d+)=([^\W\d]\w*)(?::(\d*)\.\.(\d*))?")


def make_inputs(specs: Sequence[str]) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    """Random tensors for `[NAME=]SHAPE[:DTYPE][:LOW..HIGH][:grad]`. Those with a name are keywords."""
    args, kwargs = [], {}
    for spec in specs:
        name, _, description = "".join(spec.split()).rpartition("=")
        try:
            if name in kwargs:
                raise ValueError(f"{name} is given twice")
            tensor = _make_input(description.lower())
        except (ValueError, RuntimeError, OverflowError) as error:
            raise UsageError(f"--input {spec}: {error}") from None
        if name:
            kwargs[name] = tensor
        else:
            args.append(tensor)
    return tuple(args), kwargs


def _make_input(description: str) -> torch.Tensor:
    sizes, *details = description.split(":")
    parts = [] if sizes == "scalar" else re.split("[x,\N{MULTIPLICATION SIGN}]", sizes.strip("[](),"))
    if not all(part.isdecimal() for part in parts):
        raise ValueError("write the shape as in 2x3x224x224:f32, or scalar:f32")
    shape = [int(part) for part in parts]
    if math.prod(shape) > LARGEST_INPUT:
        raise ValueError(f"an example may have at most {LARGEST_INPUT:,} elements")
    dtype, bounds = torch.float32, None
    for detail in details:
        if ".." in detail:
            bounds = detail.split("..", 1)
        elif detail != "grad" and (dtype := _DTYPES.get(detail.removeprefix("torch."))) is None:
            raise ValueError(f"unknown dtype {detail!r}; use one of {', '.join(_SHORT_DTYPES)}")
    return _random(shape, dtype, bounds).requires_grad_("grad" in details)


def _random(shape: list[int], dtype: torch.dtype, bounds: list[str] | None) -> torch.Tensor:
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if bounds is None and not is_integer:
        return torch.randn(shape, dtype=dtype)
    try:
        # Zeros and ones are valid for any index or mask.
        low, high = map(int if is_integer else float, bounds or (0, 1))
    except ValueError:
        raise ValueError(f"write the range as LOW..HIGH, in {'whole ' * is_integer}numbers") from None
    if not low <= high:
        raise ValueError(f"the range {low}..{high} is empty")
    if is_integer:
        return torch.randint(low, high + 1, shape, dtype=dtype)
    return torch.empty(shape, dtype=dtype).uniform_(low, high)


def parse_dynamic(specs: Sequence[str], tensors: Mapping[str, torch.Tensor]) -> dict[str, dict[int, Any]]:
    """`dynamic_shapes` for `INPUT:AXIS=NAME[:MIN..MAX],...`. INPUT is a name, a position or a pattern."""
    names: dict[str, dict[int, str]] = {}
    ranges: dict[str, tuple[str, str]] = {}
    for spec in specs:
        which, _, axes = (part.strip() for part in spec.partition(":"))
        for item in "".join(axes.split()).split(","):
            if not (match := _AXIS.fullmatch(item)):
                raise UsageError(f"--dynamic {spec}: write it as in x:0=batch, or x:0=batch:1..64,1=length")
            axis, size = int(match[1]), match[2]
            if match[3] is not None and ranges.setdefault(size, (match[3], match[4])) != match.group(3, 4):
                raise UsageError(f"--dynamic {spec}: {size} is given two different ranges")
            for name in _inputs_with_axis(spec, which, axis, tensors):
                if names.setdefault(name, {}).setdefault(axis % tensors[name].dim(), size) != size:
                    raise UsageError(f"--dynamic {spec}: axis {axis} of {name} already has another name")
    dims = {size: _dim(size, *bounds) for size, bounds in ranges.items()}
    return {name: {axis: dims.get(size, size) for axis, size in axes.items()} for name, axes in names.items()}


def _inputs_with_axis(spec: str, which: str, axis: int, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    known = {str(index): [name] for index, name in enumerate(tensors)}
    known |= {name.removeprefix("input."): [name] for name in tensors} | {name: [name] for name in tensors}
    if matching := [name for name in tensors if fnmatch.fnmatchcase(name, which)]:
        known.setdefault(which, matching)
    if which not in known:
        raise UsageError(
            f"--dynamic {spec}: no input is named {which!r}; the inputs are {', '.join(tensors)}"
        )
    if not (chosen := [name for name in known[which] if -tensors[name].dim() <= axis < tensors[name].dim()]):
        shapes = ", ".join(f"{name} is {list(tensors[name].shape)}" for name in known[which])
        raise UsageError(f"--dynamic {spec}: there is no axis {axis} ({shapes})")
    return chosen


def _dim(name: str, low: str, high: str) -> Any:
    if high and int(high) <= int(low or 0):
        raise UsageError(f"--dynamic: the range {low}..{high} of {name} must hold more than one size")
    return torch.export.Dim(name, min=int(low) if low else None, max=int(high) if high else None)
