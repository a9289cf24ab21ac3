"""The manifest as JSON, and the validation of one that was read from disk."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from exporter.errors import ArtifactError

from .manifest import FORMAT_VERSION, INPUT_ROLES, OUTPUT_ROLES, Manifest, Role, SymbolSpec, TensorSpec
from .sizes import OPERATORS, symbols_in
from .weights import STORED_DTYPES

_KINDS = ("forward", "gradients", "train_step")
# The JSON types that a field may hold, by the beginning of its annotation.
_JSON_TYPES = {"str": str, "int": int, "bool": bool, "tuple": list, "dict": dict}
_OPERAND_COUNTS = {"floor": 1, "ceil": 1, "trunc": 1, "not": 1} | dict.fromkeys(
    ("floordiv", "mod", "truediv", "eq", "ne", "lt", "le"), 2
)


class Damage(Exception):
    """What is wrong with a stored file. The reader of the folder adds which file it is."""


def to_json(manifest: Manifest) -> dict[str, Any]:
    data = {field.name: getattr(manifest, field.name) for field in dataclasses.fields(manifest)}
    for key in ("inputs", "outputs", "symbols"):
        data[key] = [_without_defaults(spec) for spec in data[key]]
    return {"format_version": manifest.format_version, **data}


def _without_defaults(spec: Any) -> dict[str, Any]:
    values = ((field, getattr(spec, field.name)) for field in dataclasses.fields(spec))
    return {field.name: value for field, value in values if value != field.default}


def require_known_version(data: Any, name: str) -> None:
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise Damage("it has no valid format_version")
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"{name} has format version {version}, which is newer than this export-mlir reads "
            f"(up to {FORMAT_VERSION}). Upgrade export-mlir."
        )


def from_json(data: Any) -> Manifest:
    """Raises Damage unless the manifest is complete and agrees with itself. Unknown keys are ignored."""
    manifest = _record(Manifest, data, "the manifest")
    manifest = dataclasses.replace(
        manifest,
        inputs=_records(TensorSpec, manifest.inputs, "inputs"),
        outputs=_records(TensorSpec, manifest.outputs, "outputs"),
        symbols=_records(SymbolSpec, manifest.symbols, "symbols"),
    )
    if manifest.kind not in _KINDS:
        raise Damage(f"its kind is {manifest.kind!r}, not one of {', '.join(_KINDS)}")
    if not all(isinstance(notice, str) for notice in manifest.notices):
        raise Damage("a notice is not text")
    symbols = {symbol.name for symbol in manifest.symbols}
    for specs, others, roles in (
        (manifest.inputs, manifest.outputs, INPUT_ROLES),
        (manifest.outputs, manifest.inputs, OUTPUT_ROLES),
    ):
        names = {other.name for other in others}
        for spec in specs:
            _check_tensor(spec, roles, names, symbols)
    for guard in manifest.guards:
        _check_expression(guard, symbols, "a guard")
    _check_tree(manifest.arguments, {spec.name for spec in manifest.inputs}, "arguments")
    _check_tree(manifest.results, {spec.name for spec in manifest.outputs}, "results")
    return manifest


def _check_tree(tree: Any, names: set[str], where: str) -> None:
    match tree:
        case {"tensor": str(name)}:
            if name not in names:
                raise Damage(f"its {where} name the tensor {name!r}, which the entry function lacks")
        case {"kind": str(), "items": list(items)} if all(type(it) is list and len(it) == 2 for it in items):
            for _, child in items:
                _check_tree(child, names, where)
        case {"value": _}:
            pass
        case _:
            raise Damage(f"its {where} hold {tree!r:.60}, which is not a tensor, a value or a container")


def _records(kind: Callable[..., Any], items: Any, key: str) -> tuple[Any, ...]:
    records = tuple(_record(kind, item, f"{key}[{index}]") for index, item in enumerate(items))
    for name, count in Counter(record.name for record in records).items():
        if count > 1:
            raise Damage(f"{count} {key} are named {name!r}")
    return records


def _record(kind: Any, data: Any, where: str) -> Any:
    if not isinstance(data, Mapping):
        raise Damage(f"{where} is not an object")
    values = {}
    for field in dataclasses.fields(kind):
        if field.name not in data:
            if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
                raise Damage(f"{where} has no {field.name!r}")
            continue
        value, annotation = data[field.name], str(field.type)
        expected = next((cls for start, cls in _JSON_TYPES.items() if annotation.startswith(start)), None)
        if expected and type(value) is not expected and not (value is None and annotation.endswith("| None")):
            raise Damage(f"{field.name!r} of {where} cannot be {value!r:.60}")
        values[field.name] = tuple(value) if expected is list and value is not None else value
    return kind(**values)


def _check_tensor(spec: TensorSpec, roles: tuple[str, ...], others: set[str], symbols: set[str]) -> None:
    if spec.role not in roles:
        raise Damage(f"the role of {spec.name!r} is {spec.role!r}, not one of {', '.join(roles)}")
    if spec.dtype not in STORED_DTYPES:
        raise Damage(f"{spec.name!r} has the unknown dtype {spec.dtype!r}")
    if spec.logical_dtype not in (None, *STORED_DTYPES, "complex32", "complex64", "complex128"):
        raise Damage(f"{spec.name!r} has the unknown dtype {spec.logical_dtype!r}")
    if not all(isinstance(alias, str) for alias in spec.aliases):
        raise Damage(f"an alias of {spec.name!r} is not a name")
    if spec.role in (Role.GRADIENT, Role.UPDATE) and spec.of is None:
        raise Damage(f"the {spec.role} {spec.name!r} does not say what it is of")
    if spec.role == Role.UPDATE and spec.of not in others:
        raise Damage(f"{spec.name!r} updates {spec.of!r}, which is not an input")
    for size in spec.shape:
        if isinstance(size, (bool, float)) or (isinstance(size, int) and size < 0):
            raise Damage(f"{spec.name!r} has the size {size}")
        _check_expression(size, symbols, f"the shape of {spec.name!r}")
    if spec.role == Role.SIZE and (spec.of not in symbols or spec.shape not in ((), (1,))):
        raise Damage(f"the size {spec.name!r} is not a scalar that is of a symbol")
    if spec.logical_shape is not None and len(spec.logical_shape) != len(spec.shape):
        raise Damage(f"the logical_shape of {spec.name!r} has another rank than its shape")
    for size in spec.logical_shape or ():
        _check_expression(size, symbols, f"the logical_shape of {spec.name!r}")
    if spec.reshaped_from is not None and not _is_reshape(spec.reshaped_from, spec.shape):
        raise Damage(f"{spec.name!r} cannot be reshaped from {list(spec.reshaped_from)!r:.60}")
    if spec.value_range is not None and len(spec.value_range) != 2:
        raise Damage(f"the value_range of {spec.name!r} is not a pair")
    for bound in spec.value_range or ():
        _check_expression(bound, symbols, f"the value_range of {spec.name!r}")


def _is_reshape(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    is_static = all(type(size) is int and size >= 0 for size in (*old, *new))
    return is_static and math.prod(new) in (math.prod(old), max(math.prod(old), 1))


def _check_expression(expression: Any, symbols: set[str], where: str) -> None:
    if not _is_expression(expression):
        raise Damage(f"{where} holds {expression!r:.60}, which is not a size expression")
    if unknown := symbols_in(expression) - symbols:
        raise Damage(f"{where} uses {min(unknown)!r}, which is not among the symbols")


def _is_expression(expression: Any) -> bool:
    if not isinstance(expression, list):
        return isinstance(expression, (int, str)) or (
            isinstance(expression, float) and math.isfinite(expression)
        )
    if len(expression) < 2 or not isinstance(expression[0], str) or expression[0] not in OPERATORS:
        return False
    name, *operands = expression
    return len(operands) == _OPERAND_COUNTS.get(name, len(operands)) and all(map(_is_expression, operands))
