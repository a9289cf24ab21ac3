"""mlir-conformance sequences"""

from __future__ import annotations

from typing import Any

import click

from conformance.suites.sequences import DEFAULT_EXAMPLES

from .shared import run_suite, suite_options


@click.command("sequences")
@click.option(
    "--examples",
    "-n",
    metavar="N",
    type=click.IntRange(min=1),
    show_default=f"{DEFAULT_EXAMPLES}, or no end with --time",
    help="How many series to generate.",
)
@click.option(
    "--first",
    metavar="N",
    type=click.IntRange(min=0),
    default=0,
    help="The number of the first series, to continue where an earlier run ended.",
)
@click.option(
    "--shrink/--no-shrink", default=True, help="Reduce each failure to the shortest series that fails."
)
@suite_options
def command(examples: int | None, first: int, shrink: bool, **shared: Any) -> None:
    """Generate modules whose methods share state, and check series of calls on them.

    After each call, the results and the state are compared with eager PyTorch's.
    """
    count = DEFAULT_EXAMPLES if examples is None and shared["time"] is None else examples
    run_suite("sequences", {"examples": count, "first": first, "shrink": shrink}, shared)
