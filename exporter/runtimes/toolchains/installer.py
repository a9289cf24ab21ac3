"""Installs a toolchain. It is built and tested in a staging folder, and then renamed into place."""

from __future__ import annotations

import contextlib
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from exporter._support.progress import announce
from exporter.errors import RuntimeFailure, RuntimeUnavailable, UsageError

from .catalog import Toolchain, foreign_environment
from .programs import run_program
from .pythons import find_python

_DOWNLOAD_TIME_LIMIT = 3600.0


def install(toolchain: Toolchain, python: str | None = None, *, force: bool = False) -> bool:
    """Returns whether there was anything to do."""
    here = (sys.platform, platform.machine())
    if toolchain.platform not in (None, here) or sys.platform == "win32":
        raise RuntimeUnavailable(f"{toolchain.distribution} does not run on {' '.join(here)}")
    python = python and find_python(toolchain, python)
    if toolchain.installation() and not force:
        return False
    python = python or find_python(toolchain)
    try:
        with _only_installer(toolchain):
            if toolchain.installation() and not force:
                return False
            with _staging(toolchain) as staging:
                _build(toolchain, python, staging / "new")
                if toolchain.folder.exists():
                    toolchain.folder.rename(staging / "old")
                (staging / "new").rename(toolchain.folder)
    except OSError as error:
        advice = "EXPORT_MLIR_CACHE chooses another place"
        raise UsageError(f"cannot install in {toolchain.folder.parent}: {error.strerror}; {advice}") from None
    return True


@contextlib.contextmanager
def _only_installer(toolchain: Toolchain) -> Iterator[None]:
    import fcntl

    toolchain.folder.parent.mkdir(parents=True, exist_ok=True)
    with (toolchain.folder.parent / f".{toolchain.name}.lock").open("w") as lock:
        announce(f"waiting for another installation of {toolchain.name}")
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _staging(toolchain: Toolchain) -> Iterator[Path]:
    parent, prefix = toolchain.folder.parent, f".{toolchain.name}-partial-"
    for abandoned in parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _build(toolchain: Toolchain, python: str, folder: Path) -> None:
    # pip's downloads go beside the environment, so that they too are cleared after an interruption.
    environment = foreign_environment() | {"TMPDIR": str(folder.parent)}

    def run(name: str, *words: str | Path) -> None:
        run_program(
            words, timeout=_DOWNLOAD_TIME_LIMIT, cwd=folder.parent, environment=environment, name=name
        )

    announce(f"making an environment with {python}")
    run("venv", python, "-m", "venv", "--without-pip", folder)
    inner = folder / "bin" / "python"
    pip: list[str | Path] = [inner, "-m", "pip"]
    try:
        run("ensurepip", inner, "-m", "ensurepip")
    except RuntimeFailure:
        # Debian's Python comes without ensurepip.
        pip = [sys.executable, "-m", "pip", "--python", inner]
    announce(f"installing {toolchain.distribution} {toolchain.version} ({toolchain.size})")
    packages = [f"{toolchain.distribution}=={toolchain.version}", *toolchain.requirements]
    flags = ["--no-deps", "--no-compile", "--no-input", "--only-binary=:all:", "--progress-bar=off"]
    run("pip", *pip, "install", *flags, *packages)
    announce(f"testing {toolchain.programs[0]}")
    found = toolchain.found_in(folder)
    if found is None:
        raise RuntimeFailure(f"{packages[0]} was installed, but lacks one of {', '.join(toolchain.programs)}")
    run_program([*found.command(toolchain.programs[0]), "--version"], environment=found.environment)
