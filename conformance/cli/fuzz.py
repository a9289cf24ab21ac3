"""mlir-conformance fuzz"""

from __future__ import annotations

import dataclasses
import textwrap
from pathlib import Path
from typing import Any

import click

from conformance.suites.fuzz import DEFAULT_EXAMPLES
from conformance.suites.fuzz.database import Database
from conformance.suites.fuzz.replay import earlier_failures, read_recipes
from exporter.targets import get_target

from .shared import (
    also_option,
    comma_separated,
    expectations_for,
    make_job,
    quantize_option,
    run_jobs,
    suite_options,
)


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
    help="The number of the first example, to continue where an earlier run ended.",
)
@click.option(
    "--ops",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="Use only these operators, families or patterns, such as conv2d,pooling,'linalg.*'.",
)
@click.option(
    "--profiles",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="The kinds of input data: plain, ties (repeated exact values) or nonfinite (NaN and infinities). "
    "Only on request: invalid (indices, labels, divisors and lengths for which the call must raise).",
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
    help="Give every model dynamic sizes, or give none.",
)
@click.option("--train", is_flag=True, help="Generate training steps: the same as --modes train.")
@also_option
@click.option(
    "--shrink/--no-shrink",
    default=True,
    help="Reduce each failing model to a small one that fails in the same way.",
)
@click.option(
    "--replay/--no-replay", default=True, help="First run the models that failed in the earlier run in --out."
)
@click.option(
    "--database",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    show_default="examples in --out",
    help="The Hypothesis example database that failures are kept in, and replayed from until they pass.",
)
@click.option(
    "--synonyms/--no-synonyms",
    default=True,
    help="On onnx, rewrite one model in 16 with operators that the exporter never writes.",
)
@click.option(
    "--recipe",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run only the model of a failure's recipe.json.",
)
@click.option("--list-ops", is_flag=True, help="List the operators by family, and exit.")
@click.option("--sharded", is_flag=True, help="Split each case over a mesh, with shardings drawn at random.")
@quantize_option
@suite_options
def command(
    examples: int | None, train: bool, replay: bool, recipe: Path | None, list_ops: bool, **given: Any
) -> None:
    """Generate models, and check their outputs and gradients against eager PyTorch.

    Each kind of failure is shrunk, reduced to the target's operators, and written to a folder under --out.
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
    options |= {} if given["synonyms"] else {"synonyms": False}
    options |= {"sharded": True} if given["sharded"] else {}
    job, out, resume = (
        make_job("fuzz", {}, given, expectations_for(given)),
        given["out"],
        bool(given["resume"]),
    )
    database = Database(given["database"] or out / "examples", job.target, job.runtime_name)
    if recipe:
        options |= {"examples": 0, "replay": read_recipes([recipe])}
    else:
        options["replay"] = earlier_failures(out, resume, database) if replay else {}
    job = dataclasses.replace(job, options=options)
    run_jobs(
        [job], given | {"resume": resume}, lambda report: database.update(report, out, options["replay"])
    )
