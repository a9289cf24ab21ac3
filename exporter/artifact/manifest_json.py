"""The manifest as JSON. msgspec checks each key's type, and this module checks that the keys agree."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from exporter.errors import ArtifactError

from .entries import EntriesManifest
from .generation import DECODE, PREFILL
from .manifest import INPUT_ROLES, OUTPUT_ROLES, Manifest, Role, SymbolSpec, TensorSpec
from .mesh import sharding_problem
from .sizes import Expression, is_expression, symbols_in
from .trees import Tree

NEWEST_VERSION = 3
Declared = TypeVar("Declared")
# Arguments and results nest up to 64 deep, and each level of their trees is three levels of JSON.
DEEPEST_MANIFEST = 210


class Damage(Exception):
    """What is wrong with a stored file. The reader of the folder adds the file's name."""


def to_json(manifest: Manifest | EntriesManifest) -> dict[str, Any]:
    data = {field.name: getattr(manifest, field.name) for field in dataclasses.fields(manifest)}
    if isinstance(manifest, EntriesManifest):
        data["entries"] = {name: to_json(entry) for name, entry in manifest.entries.items()}
        data["generation"] = msgspec.to_builtins(manifest.generation)
        return {"format_version": manifest.format_version, **data}
    for key in ("inputs", "outputs", "symbols"):
        data[key] = [_without_defaults(spec) for spec in data[key]]
    for key in (
        "text_file",
        "workarounds",
        "exactness_rules",
        "may_differ",
        "branches",
        "path_sizes",
        "half_arithmetic",
        "disposable_state",
        "rounds_to_levels",
        "mesh",
    ):
        if not data[key]:
            del data[key]
    return {"format_version": manifest.format_version, **data}


def _without_defaults(spec: TensorSpec | SymbolSpec) -> dict[str, object]:
    values = ((field, getattr(spec, field.name)) for field in dataclasses.fields(spec))
    return {field.name: msgspec.to_builtins(value) for field, value in values if value != field.default}


def require_known_version(data: object, name: str) -> None:
    """Comes before all other checks, since a newer format may have other keys."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise Damage("it has no valid format_version")
    if version > NEWEST_VERSION:
        raise ArtifactError(
            f"{name} has format version {version}, which is newer than this export-mlir reads "
            f"(up to {NEWEST_VERSION}). Upgrade export-mlir."
        )


def convert(data: object, declaration: type[Declared]) -> Declared:
    """Parsed JSON as an instance of the declaration. Unknown keys are ignored."""
    try:
        return msgspec.convert(data, declaration)
    except msgspec.ValidationError as error:
        raise Damage(str(error)) from None


def from_json(data: object) -> Manifest:
    """Raises Damage unless the manifest is complete and agrees with itself."""
    return _checked(convert(data, Manifest))


def entries_from_json(data: object) -> EntriesManifest:
    """As `from_json`, for version 2."""
    manifest = convert(data, EntriesManifest)
    if not manifest.entries:
        raise Damage("it has no entries")
    merged = {spec.name: spec for spec in manifest.weights}
    for name, entry in manifest.entries.items():
        if not name.isidentifier() or not entry.module.startswith(f"{name}."):
            raise Damage(f"the entry {name!r} must have a plain name, which its module's file starts with")
        if (entry.target, entry.kind) != (manifest.target, "forward"):
            raise Damage(f"the entry {name!r} is not a forward function for {manifest.target}")
        for spec in _checked(entry).signature.weights:
            other = merged[spec.name]
            if not spec.is_static or (spec.dtype, spec.shape) != (other.dtype, other.shape):
                raise Damage(f"its entries do not agree on one fixed type for {spec.name!r}")
    if unknown := set(manifest.zeros) - merged.keys():
        raise Damage(f"its zeros name {min(unknown)!r}, which no entry takes")
    if (manifest.kind == "generator") != (manifest.generation is not None):
        raise Damage("a generator, and nothing else, has the key `generation`")
    if generation := manifest.generation:
        needed = {DECODE, PREFILL} if generation.chunk > 1 else {DECODE}
        if lacking := needed - manifest.entries.keys():
            raise Damage(f"the generator lacks the entry {min(lacking)!r}")
    return manifest


def _checked(manifest: Manifest) -> Manifest:
    for spec in (*manifest.inputs, *manifest.outputs):
        if spec.sharding and (
            problem := sharding_problem(spec.name, spec.shape, spec.sharding, manifest.mesh or {})
        ):
            raise Damage(problem)
    inputs = _unique_names(manifest.inputs, "inputs")
    outputs = _unique_names(manifest.outputs, "outputs")
    symbols = _unique_names(manifest.symbols, "symbols")
    for specs, roles in ((manifest.inputs, INPUT_ROLES), (manifest.outputs, OUTPUT_ROLES)):
        for spec in specs:
            _check_role(spec, roles, inputs, symbols)
            _check_shapes(spec, symbols)
    if any(spec.role == Role.CHECK for spec in manifest.outputs[:-1]):
        raise Damage("a result with the role check must be the last result")
    _check_expressions(manifest.guards, symbols, "a guard")
    _check_tree(manifest.arguments, inputs, "arguments")
    _check_tree(manifest.results, outputs, "results")
    return manifest


def _unique_names(specs: Sequence[TensorSpec | SymbolSpec], key: str) -> set[str]:
    counts = Counter(spec.name for spec in specs)
    for name, count in counts.items():
        if count > 1:
            raise Damage(f"{count} {key} are named {name!r}")
    return set(counts)


def _check_role(spec: TensorSpec, roles: Sequence[Role], inputs: set[str], symbols: set[str]) -> None:
    if spec.role not in roles:
        raise Damage(f"the role of {spec.name!r} is '{spec.role}', not one of {', '.join(roles)}")
    if spec.role in (Role.GRADIENT, Role.UPDATE) and spec.of is None:
        raise Damage(f"the {spec.role} {spec.name!r} lacks the key `of`, which names its input")
    if spec.role == Role.UPDATE and spec.of not in inputs:
        raise Damage(f"{spec.name!r} updates {spec.of!r}, which is not an input")
    if spec.role == Role.SIZE and (spec.of not in symbols or spec.shape not in ((), (1,))):
        raise Damage(f"the size {spec.name!r} must be a scalar whose key `of` names a symbol")
    if spec.role == Role.CHECK and (not spec.failures or spec.shape not in ((), (1,))):
        raise Damage(f"the check {spec.name!r} must be a scalar with a list of `failures`")


def _check_shapes(spec: TensorSpec, symbols: set[str]) -> None:
    for key in ("shape", "logical_shape", "value_range"):
        _check_expressions(getattr(spec, key) or (), symbols, f"the {key} of {spec.name!r}")
    for check in spec.value_checks:
        ends = [check.low, check.high, *(end for axis in check.part or () for end in axis)]
        _check_expressions(ends, symbols, f"a value check of {spec.name!r}")
        rank = len(spec.shape if spec.reshaped_from is None else spec.reshaped_from)
        if check.part is not None and len(check.part) != rank:
            raise Damage(f"a value check of {spec.name!r} has a part of another rank")
    if spec.logical_shape is not None and len(spec.logical_shape) != len(spec.shape):
        raise Damage(f"the logical_shape and the shape of {spec.name!r} differ in rank")
    if spec.reshaped_from is not None:
        count = math.prod(spec.reshaped_from)
        if not spec.is_static or math.prod(spec.static_shape) not in (count, max(count, 1)):
            raise Damage(f"{spec.name!r} cannot be reshaped from {list(spec.reshaped_from)!r:.60}")


def _check_expressions(expressions: Iterable[Expression], symbols: set[str], where: str) -> None:
    for expression in expressions:
        if not is_expression(expression):
            raise Damage(f"{where} holds {expression!r:.60}, which is not a size expression")
        if unknown := symbols_in(expression) - symbols:
            raise Damage(f"{where} uses {min(unknown)!r}, which is not among the symbols")


def _check_tree(tree: Tree, names: set[str], key: str) -> None:
    if "tensor" in tree:
        if tree["tensor"] not in names:
            raise Damage(f"its {key} name the tensor {tree['tensor']!r}, which the entry function lacks")
    elif "kind" in tree and "items" in tree:
        for _, child in tree["items"]:
            _check_tree(child, names, key)
    elif "value" not in tree:
        raise Damage(f"its {key} hold {tree!r:.60}, which is not a tensor, a value or a container")
