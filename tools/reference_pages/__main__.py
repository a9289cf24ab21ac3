"""Writes the generated reference pages and the manifest's JSON Schema. `make docs` runs this."""

from __future__ import annotations

from pathlib import Path

import click

from exporter.artifact.schema import schema_text

from . import conformance_commands, departures, ir_operations, python_api

_GENERATORS = {
    "manifest.schema.json": schema_text,
    "reference/python-api.md": python_api.page,
    "reference/ir.md": ir_operations.page,
    "reference/workarounds.md": departures.page,
    "reference/mlir-conformance.md": conformance_commands.page,
}


@click.command(help=__doc__)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(__file__).parents[2] / "docs",
    help="The folder to write into. The default is the repository's docs.",
)
def main(output: Path) -> None:
    for name, generate in _GENERATORS.items():
        path = output / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(generate(), encoding="utf-8", newline="\n")
        click.echo(f"wrote {path}")


if __name__ == "__main__":
    main()
