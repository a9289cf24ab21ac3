"""The reference page of `mlir-conformance`. Tables are used, since click wraps its help to the terminal."""

from __future__ import annotations

from collections.abc import Iterator

import click

from conformance.cli import cli

from .definitions import Docstring
from .markdown import code, document, prose, table

_PROGRAM = "mlir-conformance"


def page() -> str:
    return document(code(_PROGRAM), _blocks())


def _blocks() -> Iterator[str]:
    yield from _help(cli)
    yield (
        "The guides are [Testing your backend](../how-to/backend.md), [Fuzzing](../how-to/fuzzing.md) and "
        "[Running every night](../how-to/nightly.md). `python -m conformance` is the same program."
    )
    root = click.Context(cli, info_name=_PROGRAM)
    commands = {name: command for name in cli.list_commands(root) if (command := cli.get_command(root, name))}
    yield table(
        ["command", "purpose"],
        [[f"[{code(name)}](#{name})", _help(command)[0]] for name, command in commands.items()],
    )
    for name, command in commands.items():
        context = click.Context(command, root, name)
        yield f"## {code(name)}"
        yield f"```text\n{' '.join([_PROGRAM, name, *command.collect_usage_pieces(context)])}\n```"
        yield from _help(command)
        options = [param for param in command.params if isinstance(param, click.Option) and not param.hidden]
        yield table(["option", "default", "meaning"], [_row(option, context) for option in options])


def _help(command: click.Command) -> list[str]:
    return Docstring.parse(command.help).paragraphs


def _row(option: click.Option, context: click.Context) -> list[str]:
    value = "" if option.is_flag else f" {option.make_metavar(context)}"
    spellings = ", ".join(code(flag + value) for flag in (*option.opts, *option.secondary_opts))
    return [spellings, _default(option), prose(option.help or "")]


def _default(option: click.Option) -> str:
    if isinstance(option.show_default, str):
        return prose(option.show_default)
    if isinstance(option.default, bool):
        flags = option.opts if option.default else option.secondary_opts
        return code(flags[0]) if flags else ""
    return code(str(option.default)) if isinstance(option.default, (str, int, float)) else ""
