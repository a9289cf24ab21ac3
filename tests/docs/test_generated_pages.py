"""The docs that tools/reference_pages writes are current and complete."""

import os
import subprocess
import sys

import click
import pytest

import exporter
from conformance.cli import cli
from exporter import ir
from tests.paths import ROOT

DOCS = ROOT / "docs"


@pytest.mark.parametrize(("columns", "hash_seed"), [("30", "1"), ("300", "2")])
def test_the_generated_files_are_current(columns, hash_seed, tmp_path):
    environment = os.environ | {"COLUMNS": columns, "PYTHONHASHSEED": hash_seed}
    command = [sys.executable, "-m", "tools.reference_pages", "--output", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    written = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")]
    assert len(written) == 5
    for name in written:
        assert (DOCS / name).read_text("utf-8") == (tmp_path / name).read_text("utf-8"), (
            f"docs/{name} is stale: run `make docs`"
        )


def test_the_api_page_has_every_public_name_and_the_exit_codes():
    page = (DOCS / "reference" / "python-api.md").read_text("utf-8")
    assert [name for name in exporter.__all__ if f"`exporter.{name}`" not in page] == []
    assert "| `exporter.UnsupportedError` | `ExportError` | 3 |" in page


def test_the_ir_page_has_every_operation():
    page = (DOCS / "reference" / "ir.md").read_text("utf-8")
    assert [name for name in ir.OPS if f"| `{name}(" not in page] == []


def test_the_command_page_has_every_option_under_its_command():
    page = (DOCS / "reference" / "mlir-conformance.md").read_text("utf-8")
    context = click.Context(cli)
    for name in cli.list_commands(context):
        section = page.split(f"\n## `{name}`\n")[1].split("\n## ")[0]
        options = [
            param for param in cli.get_command(context, name).params if isinstance(param, click.Option)
        ]
        assert [flag for option in options for flag in option.opts if f"`{flag}" not in section] == []
