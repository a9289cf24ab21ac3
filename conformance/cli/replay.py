"""mlir-conformance replay"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from conformance.suites.corpus.replayer import CannotReplay, read_index
from exporter.errors import UsageError

from .shared import comma_separated, run_options, run_suite, runtime_options


@click.command("replay")
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--only",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="Run only the cases whose name or operator matches one of these patterns.",
)
@runtime_options
@run_options
def command(corpus: Path, only: tuple[str, ...], **shared: Any) -> None:
    """Run a frozen corpus against a runtime. PyTorch is not imported."""
    try:
        target = read_index(corpus, list(only))["target"]
    except CannotReplay as error:
        raise UsageError(str(error)) from None
    run_suite("replay", {"corpus": str(corpus), "only": list(only)}, {**shared, "target": target})
