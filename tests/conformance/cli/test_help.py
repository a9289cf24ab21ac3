"""The reference pages are generated from the commands' help, so none may be missing."""

import importlib

import click
import pytest

from conformance.cli import COMMANDS
from exporter.cli.dispatch import COMMANDS as EXPORTER_COMMANDS

MODULES = [f"conformance.cli.{name}" for name in COMMANDS] + [f"exporter.cli.{n}" for n in EXPORTER_COMMANDS]


@pytest.mark.parametrize("module", MODULES)
def test_the_command_and_each_option_have_help(module):
    command = importlib.import_module(module).command
    options = [option for option in command.params if isinstance(option, click.Option)]
    assert command.help and [option.name for option in options if not option.help] == []
