"""Targets: translations of the IR into text. Each is imported only when used."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
from typing import TYPE_CHECKING, TypeAlias

from exporter._support.imports import import_object
from exporter.departures import DEPARTURES, Departure
from exporter.errors import UsageError

if TYPE_CHECKING:
    from .base import Target

TargetSpec: TypeAlias = "str | os.PathLike[str] | Target"
# Each is a sub-package that defines TARGET.
TARGET_NAMES = ("stablehlo", "onnx", "linalg", "tosa", "tpu-top")
# Each is a module here that defines TARGET, a narrower form of one of those.
BUILT_IN_PROFILES = {"ethos-u": "tosa.ethos_u"}
ENTRY_POINT_GROUP = "export_mlir.targets"


def get_target(spec: TargetSpec) -> Target:
    """The target for a built-in name, a profile's path, an entry point or "package.module:object"."""
    from .base import Target

    if isinstance(spec, Target):
        return spec
    if isinstance(spec, str) and spec in TARGET_NAMES:
        return importlib.import_module(f"{__name__}.{spec.replace('-', '_')}").TARGET
    if isinstance(spec, str) and spec in BUILT_IN_PROFILES:
        return importlib.import_module(f"{__name__}.{BUILT_IN_PROFILES[spec]}").TARGET
    if _is_profile(spec):
        from .profiles.file import read_profile
        from .profiles.restricted import Restricted

        profile = read_profile(os.fspath(spec))
        return Restricted(get_target(profile.target), profile)
    installed = {
        point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    }
    if not isinstance(spec, str) or not (spec in installed or ":" in spec):
        known = ", ".join((*TARGET_NAMES, *BUILT_IN_PROFILES, *installed))
        raise UsageError(
            f"unknown target {spec!r}; the targets are {known}, a profile's .toml, or package.module:object"
        )
    found = import_object(installed.get(spec, spec), "target", os.getcwd())
    try:
        found = found() if isinstance(found, type) and issubclass(found, Target) else found
    except TypeError as error:
        raise UsageError(f"the target class {spec} cannot be instantiated: {error}") from error
    if not isinstance(found, Target) or not isinstance(getattr(found, "name", None), str):
        raise UsageError(f"{spec} is not a target: it must be an exporter.targets.base.Target with a name")
    return found


def all_departures() -> dict[str, Departure]:
    """Every work-around and exactness rule, by name. This imports all the built-in targets."""
    for name in TARGET_NAMES:
        get_target(name)
    return dict(sorted(DEPARTURES.items()))


def format_of(spec: TargetSpec) -> str:
    """What the manifest will call the target. Runtimes go by that. A built-in target is not imported."""
    return spec if isinstance(spec, str) and spec in TARGET_NAMES else get_target(spec).format


def _is_profile(spec: object) -> bool:
    return isinstance(spec, (str, os.PathLike)) and os.fspath(spec).lower().endswith(".toml")
