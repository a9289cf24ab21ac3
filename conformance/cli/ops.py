"""mlir-conformance ops"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from conformance.results import Verdict
from conformance.suites.ops.exclusions import EXCLUDED
from exporter.targets import get_target

from .shared import also_option, comma_separated, run_suite, suite_options


def _count(ctx: click.Context, param: click.Parameter, value: Any) -> int | None:
    return None if value == "all" else click.IntRange(min=1).convert(value, param, ctx)


def _not_passed(path: Path) -> list[list[str]]:
    from conformance.reports.report import read_report

    results = [row.result for row in read_report(path).rows if row.result.suite == "ops"]
    left = {
        (result.case, result.dtype, result.mode) for result in results if result.verdict is not Verdict.PASS
    }
    if not left:
        raise click.BadParameter(
            f"{path} has no operator entry to rerun: none failed or was refused", param_hint="--rerun"
        )
    return [list(triple) for triple in sorted(left)]


@click.command()
@click.argument("names", nargs=-1, callback=comma_separated)
@click.option(
    "--ops",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="Entries to run, in addition to NAMES.",
)
@click.option(
    "--samples", default="10", callback=_count, metavar="N|all", help="How many samples of each entry to run."
)
@click.option(
    "--sample",
    type=click.IntRange(min=0),
    metavar="INDEX",
    help="Run only the sample with this index in each entry.",
)
@click.option("--first-failure", is_flag=True, help="Stop each entry at its first sample that does not pass.")
@also_option
@click.option(
    "--rerun",
    type=click.Path(exists=True, path_type=Path),
    metavar="REPORT",
    help="Run only the entries that did not pass in an earlier report.",
)
@click.option(
    "--excluded", is_flag=True, help="List the entries that the suite leaves out, with the reasons, and exit."
)
@suite_options
def command(
    names: tuple[str, ...],
    ops: tuple[str, ...],
    samples: int | None,
    sample: int | None,
    first_failure: bool,
    also: tuple[str, ...],
    rerun: Path | None,
    excluded: bool,
    **shared: Any,
) -> None:
    """Run PyTorch's own operator tests (the OpInfo database), forward and gradients.

    The mode `errors` runs the calls that PyTorch expects to raise: the export or the call must raise too.

    NAMES are entries or patterns, such as conv2d, sort or 'linalg.*'. Without them, all entries run.
    """
    if excluded:
        click.echo("\n".join(f"{name}: {reason}" for name, reason in sorted(EXCLUDED.items())))
        return
    for target in also:
        get_target(target)
    options: dict[str, Any] = {"ops": [*names, *ops], "samples": samples, "sample": sample}
    options |= {"first_failure": first_failure, "also": list(also)}
    if rerun:
        options["only"] = _not_passed(rerun)
        shared["dtypes"] = shared["dtypes"] or tuple(
            sorted({dtype for _, dtype, _ in options["only"] if dtype})
        )
    run_suite("ops", options, shared)
