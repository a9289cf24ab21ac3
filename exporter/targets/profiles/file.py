"""The format of a profile, and its reader."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from exporter._support.stored import read_stored

FORMAT_VERSION = 1
_Names = Annotated[tuple[str, ...], Meta(description="a list of names")]
_BaseTarget = Annotated[
    str,
    Meta(
        pattern=r"(?i)(?<!\.toml)\Z",  # A profile cannot restrict another profile.
        description='the name of the target that the profile restricts, such as "stablehlo"',
    ),
]


class _ProfileFile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A limit that is None allows all that the target has."""

    version: int = FORMAT_VERSION
    name: Annotated[str, Meta(description="a string")] = ""
    target: _BaseTarget
    ops: _Names | None = None
    forbidden_ops: _Names = ()
    dtypes: _Names | None = None
    op_dtypes: Annotated[dict[str, _Names], Meta(description="a table from operations to their dtypes")] = {}
    max_rank: Annotated[int, Meta(gt=0, description="a positive integer")] | None = None
    dynamic_sizes: Annotated[bool, Meta(description="true or false")] = True
    target_options: Annotated[dict[str, Any], Meta(description="a table of the target's options")] = {}


class Profile(_ProfileFile, frozen=True, kw_only=True):
    path: str


def read_profile(path: str) -> Profile:
    stored = read_stored(Path(path).expanduser(), _ProfileFile, "TOML", FORMAT_VERSION, needs_version=False)
    named = msgspec.structs.replace(stored, name=stored.name or Path(path).stem)
    return Profile(**msgspec.structs.asdict(named), path=path)
