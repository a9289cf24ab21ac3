"""mlir-conformance: arguments and display only. Nothing here imports PyTorch."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from typing import Any

import click

from exporter._support.disk import drop_unwritable_output, full_disk_behind
from exporter._support.termination import raising_on_termination
from exporter.errors import ExportError

# Each is a module of this package that defines `command`.
COMMANDS = ("fuzz", "ops", "models", "sequences", "probe", "matrix", "merge", "freeze", "replay")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in COMMANDS if importlib.util.find_spec(f"{__name__}.{name}")]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with raising_on_termination():
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ExportError, OSError) as error:
                # A failure of the runtime under test is a verdict, so whatever arrives here stopped the run.
                with contextlib.suppress(OSError):  # Standard error may be a file on the full disk.
                    click.echo(f"error: {full_disk_behind(error) or error}", err=True)
                drop_unwritable_output()
                ctx.exit(2)
            except KeyboardInterrupt:
                ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def cli() -> None:
    """Find what a compiler or runtime gets wrong, by comparing it with eager PyTorch.

    Exit codes: 0 no unexpected failure; 1 an unexpected failure; 2 a bad call or file, a full disk, a
    runtime that cannot start, or a run in which nothing passes; 130 interrupted.
    """


def main() -> None:
    cli(prog_name="mlir-conformance")
