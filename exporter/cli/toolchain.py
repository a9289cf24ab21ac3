"""`export-mlir toolchain install NAME` and `export-mlir toolchain list`."""

from __future__ import annotations

import click

from exporter.runtimes.toolchains import TOOLCHAINS, Toolchain
from exporter.runtimes.toolchains.installer import install

from .options import subcommand
from .terminal import Terminal


@subcommand()
@click.argument("action", type=click.Choice(["install", "list"]), metavar="install|list")
@click.argument(
    "names", nargs=-1, type=click.Choice(list(TOOLCHAINS)), metavar=f"[{'|'.join(TOOLCHAINS)}]..."
)
@click.option("--python", metavar="PROGRAM", help="The Python to install with; tpu needs 3.10.")
@click.option("--force", is_flag=True, help="Reinstall a toolchain that is already installed.")
def command(terminal: Terminal, action: str, names: tuple[str, ...], python: str | None, force: bool) -> int:
    """Install a vendor's toolchain in an environment of its own, or list what is installed.

    Toolchains are kept in ~/.cache/export-mlir, or in the folder that EXPORT_MLIR_CACHE names.
    """
    chosen = [TOOLCHAINS[name] for name in dict.fromkeys(names or TOOLCHAINS)]
    if action == "list":
        if python is not None or force:
            raise click.UsageError("--python and --force can be used only with `toolchain install`")
        terminal.table(["toolchain", "package", "runtimes", "status"], map(_row, chosen))
    elif not names:
        raise click.UsageError(f"say which toolchain to install: {' or '.join(TOOLCHAINS)}")
    else:
        for toolchain in chosen:
            state = "is now" if install(toolchain, python, force=force) else "is already"
            terminal.say(
                f"{toolchain.distribution} {toolchain.version} {state} installed in {toolchain.folder}"
            )
    terminal.result({"toolchains": list(map(_describe, chosen)), "exit_code": 0})
    return 0


def _row(toolchain: Toolchain) -> list[str]:
    if toolchain.installation():
        status = f"installed in {toolchain.folder}"
    else:
        status = f"{'damaged' if toolchain.folder.exists() else 'not installed'}: {toolchain.install_command}"
    return [
        toolchain.name,
        f"{toolchain.distribution} {toolchain.version}",
        ", ".join(toolchain.runtimes),
        status,
    ]


def _describe(toolchain: Toolchain) -> dict[str, object]:
    installed = toolchain.installation() is not None
    return {
        "name": toolchain.name,
        "package": toolchain.distribution,
        "version": toolchain.version,
        "runtimes": list(toolchain.runtimes),
        "installed": installed,
        "folder": str(toolchain.folder) if installed else None,
    }
