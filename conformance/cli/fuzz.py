"""mlir-conformance fuzz"""

from __future__ import annotations

import textwrap
from typing import Any

import click

from conformance.suites.fuzz import DEFAULT_EXAMPLES
from conformance.suites.fuzz.replay import earlier_failures
from exporter.targets import get_target

from .shared import comma_separated, run_suite, suite_options


def _list_operators() -> None:
    from conformance.generator import OPERATORS

    families: dict[str, set[str]] = {}
    for operator in OPERATORS.values():
        families.setdefault(operator.traits.family, set()).add(operator.name)
    for family, names in families.items():
        click.echo(textwrap.fill(f"{family}: {' '.join(sorted(names))}", 100, subsequent_indent="  "))


@click.command()
@click.option(
    "--examples",
    "-n",
    metavar="N",
    type=click.IntRange(min=0),
    show_default=f"{DEFAULT_EXAMPLES}, or no end with --time",
    help="How many models to generate.",
)
@click.option(
    "--first",
    metavar="N",
    type=click.IntRange(min=0),
    default=0,
    help="The number of the first example, to go on from an earlier run.",
)
@click.option(
    "--ops",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="Operators, families or patterns, such as conv2d,pooling,'linalg.*'.",
)
@click.option(
    "--profiles",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="Some of plain, ties, nonfinite.",
)
@click.option(
    "--max-operators",
    metavar="N",
    type=click.IntRange(1, 100),
    default=12,
    help="The most operators in one model.",
)
@click.option(
    "--dynamic/--static",
    default=None,
    show_default="one model in 16 is dynamic",
    help="Give all models dynamic sizes, or none.",
)
@click.option("--train", is_flag=True, help="Generate training steps: the same as --modes train.")
@click.option(
    "--also",
    metavar="TARGET",
    multiple=True,
    callback=comma_separated,
    help="Judge another target too, on its default runtime, from the same traces.",
)
@click.option("--shrink/--no-shrink", default=True, help="Make each failing model small.")
@click.option("--replay/--no-replay", default=True, help="Begin with the earlier failures in --out.")
@click.option("--list-ops", is_flag=True, help="List the operators by family.")
@suite_options
def command(examples: int | None, train: bool, replay: bool, list_ops: bool, **given: Any) -> None:
    """Generate models, and check their outputs and gradients against eager PyTorch.

    Each kind of failure is shrunk, blamed on a stage, and written to a folder under --out.
    """
    if list_ops:
        _list_operators()
        return
    if train:
        given["modes"] = tuple(dict.fromkeys([*given["modes"], "train"]))
    names = ("first", "ops", "profiles", "max_operators", "dynamic", "shrink", "also")
    for target in given["also"]:
        get_target(target)
    options = {name: given.pop(name) for name in names}
    options["examples"] = DEFAULT_EXAMPLES if examples is None and given["time"] is None else examples
    options["replay"] = earlier_failures(given["out"], bool(given.get("resume"))) if replay else {}
    run_suite("fuzz", options, given)
