"""The toolchains that can be installed, and where an installed one is."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from exporter.errors import RuntimeUnavailable

from .cache import cache_folder


@dataclass(frozen=True)
class Toolchain:
    name: str
    distribution: str
    version: str
    # The only dependencies that are installed. The package's others serve parts that are not used here.
    requirements: tuple[str, ...]
    # The one Python that the package runs on, or None for the one that runs this package.
    python: tuple[int, int] | None
    # (sys.platform, platform.machine()), where the package's own tags do not say.
    platform: tuple[str, str] | None
    programs: tuple[str, ...]
    runtimes: tuple[str, ...]
    size: str
    variables: Callable[[Path], dict[str, str]] = lambda package: {}
    # For a program in Python: the module to run. Its script would name the folder that it was installed in.
    module: str = ""

    @property
    def folder(self) -> Path:
        return cache_folder() / "toolchains" / f"{self.name}-{self.version}"

    @property
    def install_command(self) -> str:
        return f"export-mlir toolchain install {self.name}"

    def found_in(self, folder: Path) -> Installation | None:
        path = (self.module or self.distribution).replace("-", "_").replace(".", "/")
        for package in folder.glob(f"lib/python*/site-packages/{path}"):
            found = Installation(self, folder / "bin" / "python", package)
            if all(os.access(path, os.X_OK) for path in (found.python, *map(found.program, self.programs))):
                return found
        return None

    def installation(self) -> Installation | None:
        return self.found_in(self.folder)


@dataclass(frozen=True)
class Installation:
    toolchain: Toolchain
    python: Path
    package: Path

    def program(self, name: str) -> Path:
        return self.python if self.toolchain.module else self.package / "bin" / name

    def command(self, name: str) -> list[str | Path]:
        return [self.program(name), *(("-m", self.toolchain.module) if self.toolchain.module else ())]

    @property
    def environment(self) -> dict[str, str]:
        """The whole environment for the toolchain's programs and its Python."""
        return foreign_environment() | self.toolchain.variables(self.package)


def foreign_environment() -> dict[str, str]:
    """This process's variables, without those that would lead another Python to this one's packages."""
    ours = ("PYTHONPATH", "PYTHONHOME", "PYTHONSTARTUP", "PYTHONINSPECT", "VIRTUAL_ENV")
    return {name: value for name, value in os.environ.items() if name not in ours}


def _tpu_variables(package: Path) -> dict[str, str]:
    # The package bundles a C library that crashes under a newer loader, so the system's must come first.
    multiarch = sysconfig.get_config_var("MULTIARCH") or "x86_64-linux-gnu"
    system = [Path("/usr/lib", multiarch), Path("/lib", multiarch), Path("/usr/lib64"), Path("/lib64")]
    libraries = [*filter(Path.is_dir, system), package / "lib", package / "lib" / "third_party"]
    return {
        "TPUC_ROOT": str(package),
        "PYTHONPATH": str(package / "python"),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }


TOOLCHAINS = {
    "tosa": Toolchain(
        name="tosa",
        distribution="tosa-tools",
        version="2026.11.0",
        requirements=(),
        python=None,
        platform=None,
        programs=("tosa-opt", "tosa-translate", "tosa_reference_model"),
        runtimes=("tosa-reference",),
        size="240 MB",
    ),
    "vela": Toolchain(
        name="vela",
        distribution="ethos-u-vela",
        version="5.2.0",
        requirements=("flatbuffers", "numpy"),
        python=None,
        platform=None,
        programs=("vela",),
        runtimes=(),
        size="100 MB",
        module="ethosu.vela",
    ),
    "tpu": Toolchain(
        name="tpu",
        distribution="tpu-mlir",
        version="1.30.2",
        requirements=("numpy==1.24.3",),
        python=(3, 10),
        platform=("linux", "x86_64"),
        programs=("tpuc-opt",),
        runtimes=("tpu-interpreter", "tpu-simulator"),
        size="1 GB",
        variables=_tpu_variables,
    ),
}


def locate(name: str) -> Installation:
    toolchain = TOOLCHAINS[name]
    if found := toolchain.installation():
        return found
    raise RuntimeUnavailable(
        f"the {name} toolchain ({toolchain.distribution} {toolchain.version}) is not installed; "
        f"run `{toolchain.install_command}`"
    )
