"""Finds the Python that a toolchain needs."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from exporter._support import processes
from exporter.errors import RuntimeUnavailable, UsageError

from .catalog import Toolchain, foreign_environment

_DESCRIBE = "import sys; print('%d.%d' % sys.version_info[:2]); print(sys.executable)"


def find_python(toolchain: Toolchain, given: str | None = None) -> str:
    wanted = ".".join(map(str, toolchain.python or ()))
    if given is not None:
        version, path = _describe(os.path.expanduser(given))
        if not version:
            raise UsageError(f"--python {given} is not a working Python interpreter")
        if wanted and version != wanted:
            raise UsageError(f"--python {given} is Python {version}; {toolchain.distribution} needs {wanted}")
        return path
    if not wanted:
        return sys.executable
    for candidate in _candidates(wanted):
        version, path = _describe(candidate)
        if version == wanted:
            return path
    raise RuntimeUnavailable(
        f"{toolchain.distribution} needs Python {wanted}, and there is none on PATH, in pyenv or in uv. "
        f"Install one (`uv python install {wanted}` or `pyenv install {wanted}`), or name it with --python"
    )


def _candidates(version: str) -> Iterator[str]:
    """Each is tried by running it: a pyenv shim is on PATH even when its version is not selected."""
    for name in (f"python{version}", "python3", "python"):
        yield from filter(None, (shutil.which(name, path=folder) for folder in os.get_exec_path()))
    pyenv = Path(os.environ.get("PYENV_ROOT") or _output("pyenv", "root") or Path.home() / ".pyenv")
    yield from map(str, sorted(pyenv.glob(f"versions/{version}.*/bin/python"), reverse=True))
    if found := _output("uv", "python", "find", "--no-project", version):
        yield found


def _describe(python: str) -> tuple[str, str]:
    """The interpreter's version and its real path. Both are empty if it does not run."""
    version, _, path = _output(python, "-c", _DESCRIBE).partition("\n")
    return (version, path) if path else ("", "")


def _output(*words: str) -> str:
    try:
        finished = processes.run(words, timeout=60, separate_stdout=True, environment=foreign_environment())
    except RuntimeUnavailable:
        return ""
    return os.fsdecode(finished.stdout).strip() if finished.status == 0 else ""
