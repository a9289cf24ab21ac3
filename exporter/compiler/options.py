"""The options of an export. Imports no PyTorch, so that the command line can build them from its flags."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from exporter.artifact.mesh import MOST_DEVICES
from exporter.departures import DEPARTURES
from exporter.errors import UsageError
from exporter.targets import TargetSpec, all_departures, get_target

if TYPE_CHECKING:
    import torch

    from exporter.targets.base import Target

PLANS = ("data", "fsdp", "tensor", "random")
RECIPES = ("int8", "int8-weights", "int4-weights")
_HALF_TYPES = {"f16": "float16", "bf16": "bfloat16", "float16": "float16", "bfloat16": "bfloat16"}


class ExportKeywords(TypedDict, total=False):
    """The fields of ExportOptions, in the forms that the export functions take as keywords."""

    target: TargetSpec
    embed_weights: bool
    keep: Collection[str]
    expand: Collection[str]
    precision: str | torch.dtype | None
    keep_f32: Collection[str]
    assume_example_path: bool
    plain: bool
    without: Collection[str]
    target_options: Mapping[str, object]
    quantize: str | None
    mesh: Mapping[str, int] | None
    sharding: str | Mapping[str, Sequence[str | Sequence[str] | None]] | None


@dataclass(frozen=True)
class ExportOptions:
    """How a captured graph becomes text.

    Attributes:
        target: A built-in target's name, a profile's path, an entry point, "package.module:object" or a
            `Target`.
        embed_weights: Store the read-only weights in the module, as constants.
        keep: Composites to emit whole, even where the target has no operator for them.
        expand: Composites never to emit whole.
        precision: "f16" or "bf16", to compute float32 in that type. "f32" lets a target without float64
            compute the model's float64 in float32.
        keep_f32: With a half `precision`, the modules and operators that stay float32. With `quantize`, the
            modules that are not quantised.
        quantize: "int8", "int8-weights" or "int4-weights", to export a copy of the model that torchao has
            quantised. "int8" also quantises activations: with calibrated scales in `export`, and for each
            token in entries and generators.
        mesh: The number of devices along each named axis, for `stablehlo`.
        sharding: With `mesh`: "data", "fsdp", "tensor" or "random". Or by a tensor's name or a pattern, for
            each dimension a mesh axis, several of them or None. The first match counts, and the rest is
            replicated.
        plain: Write the target's own operator wherever it equals eager PyTorch on finite, valid inputs, with
            no work-around, exactness rule or run-time check. The manifest says where results may differ.
        without: Work-arounds and exactness rules to switch off, by name.
        target_options: The target's own settings, such as ONNX's `opset`. They override a profile's.
        assume_example_path: Where Python reads a tensor's data, follow the example inputs alone. A call that
            would go another way raises InvalidValue.
    """

    target: TargetSpec = "stablehlo"
    embed_weights: bool = False
    keep: Collection[str] = ()
    expand: Collection[str] = ()
    precision: str | torch.dtype | None = None
    keep_f32: Collection[str] = ()
    plain: bool = False
    without: Collection[str] = ()
    target_options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    assume_example_path: bool = False
    quantize: str | None = None
    mesh: Mapping[str, int] | None = None
    sharding: str | Mapping[str, Sequence[str | Sequence[str] | None]] | None = None

    def __post_init__(self) -> None:
        for name in ("keep", "expand", "keep_f32", "without"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        _require_composites([*self.keep, *self.expand])
        if both := set(self.keep) & set(self.expand):
            raise UsageError(f"{min(both)} cannot be both kept and expanded")
        if self.precision is not None and self.half_dtype is None and not self.narrows_float64:
            raise UsageError(f"the precision must be f16 or bf16, or else f32, not {self.precision!r}")
        if self.quantize not in (None, *RECIPES):
            raise UsageError(f"quantize must be one of {', '.join(RECIPES)}, not {self.quantize!r}")
        if self.quantize and self.half_dtype:
            raise UsageError("give quantize or a half precision, not both")
        if self.half_dtype is None and self.keep_f32 and not self.quantize:
            raise UsageError("keep_f32 goes with a precision of f16 or bf16, or with quantize")
        if not isinstance(self.target_options, Mapping | None):
            raise UsageError(
                f'target_options must be a dict, as {{"opset": 17}}, not {self.target_options!r}'
            )
        object.__setattr__(self, "target_options", dict(self.target_options or {}))
        if self.mesh is not None or self.sharding is not None:
            _require_mesh(self.mesh, self.resolved_target)
            _require_sharding(self.sharding)
        if self.target_options or self.without:  # A mistake is refused before the model is traced.
            _require_departures(self.without, self.resolved_target)

    @property
    def narrows_float64(self) -> bool:
        """Whether a target without float64 may compute the model's own float64 in float32."""
        return str(self.precision).removeprefix("torch.") in ("f32", "float32")

    @property
    def half_dtype(self) -> str | None:
        """The NumPy name of the type that `precision` asks for."""
        return _HALF_TYPES.get(str(self.precision).removeprefix("torch."))

    @functools.cached_property
    def resolved_target(self) -> Target:
        target = get_target(self.target)
        return target.with_options(self.target_options) if self.target_options else target

    def to_json(self) -> dict[str, object]:
        """For the manifest. A profile is recorded by its name, since its path is the user's own."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        precision = "float32" if self.narrows_float64 else self.half_dtype
        values |= {"target": self.resolved_target.name, "precision": precision}
        del values["mesh"], values["sharding"]  # The manifest has them, tensor by tensor.
        settings = self.resolved_target.options.values
        values["target_options"] = {name: value for name, value in settings.items() if value}
        return {name: sorted(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _require_mesh(mesh: object, target: Target) -> None:
    if not target.shards:
        raise UsageError(f"{target.name} has no sharding; mesh and sharding are for stablehlo")
    if not isinstance(mesh, Mapping) or not mesh:
        raise UsageError('sharding needs a mesh, as in mesh={"data": 2, "model": 2} or --mesh data=2,model=2')
    for axis, size in mesh.items():
        if not (
            isinstance(axis, str)
            and axis.isascii()
            and axis.isidentifier()
            and type(size) is int
            and size > 0
        ):
            raise UsageError(
                f"a mesh's axis needs a plain name and a number of devices, not {axis!r}: {size!r}"
            )
    if (count := math.prod(mesh.values())) > MOST_DEVICES:
        raise UsageError(f"the mesh has {count:,} devices, and at most {MOST_DEVICES:,} are supported")


def _require_sharding(sharding: object) -> None:
    if not isinstance(sharding, Mapping):
        if sharding is not None and sharding not in PLANS:
            raise UsageError(f"sharding must be a dict or one of {', '.join(PLANS)}, not {sharding!r}")
        return
    for pattern, axes in sharding.items():
        is_listed = isinstance(axes, (tuple, list)) and all(
            isinstance(each, (str, tuple, list, type(None))) for each in axes
        )
        if not (isinstance(pattern, str) and is_listed):
            raise UsageError(
                f'the sharding of {pattern!r} must be a tuple such as ("model", None), not {axes!r}'
            )


def _require_departures(names: Collection[str], target: Target) -> None:
    """Takes the resolved target, since a vendor's target may bring departures of its own."""
    for name in names:
        if name not in DEPARTURES and name not in (known := all_departures()):
            close = difflib.get_close_matches(name, known)
            advice = f"did you mean {' or '.join(close)}?" if close else f"the names are {', '.join(known)}"
            raise UsageError(f"{target.name} has no work-around or exactness rule named {name!r}; {advice}")


def _require_composites(names: Collection[str]) -> None:
    if not names:
        return
    from exporter import ir  # Slow to import, and most commands name no composite.

    known = sorted(name for name, op in ir.OPS.items() if op.composite)
    for name in names:
        if name not in known:
            raise UsageError(f"{name!r} is not a composite; the composites are {', '.join(known)}")
