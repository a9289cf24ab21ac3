"""A portable artifact: the module as bytecode that every StableHLO from a stated version on can read."""

from __future__ import annotations

import re

from exporter._support.settings import Option
from exporter.errors import UnsupportedError
from exporter.runtimes.refinement import parse

PORTABLE_FILE = "model.mlirbc"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _known_version(text: str) -> str:
    from jaxlib.mlir.dialects import stablehlo

    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    version = {"current": newest}.get(text, text)
    is_version = re.fullmatch(r"\d+\.\d+\.\d+", version, re.ASCII)
    if not (is_version and _numbers(oldest) <= _numbers(version) <= _numbers(newest)):
        raise ValueError(f"a StableHLO version from {oldest} to {newest}, or current")
    return version


VERSION: Option[str | None] = Option("version", None, _known_version)


def serialize(text: bytes, version: str) -> bytes:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    module, problems = parse(text), list[str]()

    def note(diagnostic: ir.Diagnostic) -> bool:
        problems.append(diagnostic.message)
        return True

    with module.context.attach_diagnostic_handler(note):
        try:
            return stablehlo.serialize_portable_artifact(module, version)
        except (ValueError, ir.MLIRError) as error:
            problem = next(iter(problems), str(error)).partition(" that was explicitly")[0][:300]
    raise UnsupportedError(
        f"StableHLO {version} cannot hold this module ({problem}). Ask for a later version."
    )
