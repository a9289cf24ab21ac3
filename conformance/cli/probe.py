"""mlir-conformance probe"""

from __future__ import annotations

import contextlib
import textwrap
from pathlib import Path
from typing import Any

import click

from conformance.expectations import Expectations
from conformance.harness.run import Settings, run
from conformance.reports.findings import EXIT_INTERRUPTED, count
from conformance.reports.report import Ending
from conformance.results import Result
from conformance.suites.probe import DEFAULT_EXAMPLES
from conformance.suites.probe.profile import HEADING, Abilities
from exporter._support.scratch import ScratchFolder
from exporter._support.stored import write_whole
from exporter.errors import UsageError

from .display import Progress
from .shared import case_options, make_job, require_start, time_option, workers_option


class _Probing(Progress):
    def new_failure(self, result: Result) -> None:
        """A refusal is an answer here, and no failure."""


@click.command("probe")
@click.argument("profile", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--out",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The profile, in place of the argument PROFILE.",
)
@click.option(
    "--examples",
    "-n",
    metavar="N",
    type=click.IntRange(min=1),
    default=DEFAULT_EXAMPLES,
    help="How many generated models to take operators from.",
)
@case_options
@workers_option
@time_option
def command(profile: Path | None, out: Path | None, examples: int, **given: Any) -> None:
    """Find which operators, dtypes and ranks a runtime takes, and write a profile.

    Each operator is offered alone. Pass PROFILE (out/profile.toml by default) as --target to the suites, or
    to export-mlir.
    """
    path = profile or out or Path("out/profile.toml")
    if path.suffix.lower() != ".toml":
        raise UsageError(f"a profile's name must end in .toml, and {path} does not")
    if path.exists() and not path.read_bytes().startswith(f"# {HEADING}".encode()):
        raise UsageError(f"{path} was not written by probe, and will not be overwritten")
    if given["target"].lower().endswith(".toml"):
        raise UsageError("probe needs a whole target, such as onnx, and not a profile")
    job = make_job("probe", {"examples": examples}, given, Expectations())
    with ScratchFolder("probe") as folder, contextlib.closing(_Probing()) as progress:
        report = run([job], Settings(folder, given["jobs"], budget=given["time"]), progress)
    if report.ending is Ending.INTERRUPTED:
        raise SystemExit(EXIT_INTERRUPTED)
    require_start(report)
    if report.problems:
        raise UsageError(report.problems[0])
    found = Abilities(row.result for row in report.rows)
    if not found.operators:
        reason = next((f": {row.result.detail}" for row in report.rows if row.result.detail), "")
        raise UsageError(f"{job.runtime_name} took none of {count(found.offers, 'operator')}{reason}")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, found.profile_text(job))
    lists = {
        f"takes {count(len(found.operators), 'operator')}": found.operators,
        "dtypes": found.dtypes,
        "highest rank": [str(found.max_rank or "no limit found")],
        "dynamic sizes": ["yes" if found.dynamic_sizes else "no"],
        "only on some dtypes": list(found.op_dtypes),
        "only in some forms": found.partly,
        "takes, but got wrong": found.wrong,
        "lacks": found.lacking,
    }
    for heading, names in lists.items():
        if names:
            click.echo(textwrap.fill(f"{heading}: {' '.join(names)}", 100, subsequent_indent="  "))
    click.echo(f"wrote {path}, from {count(found.offers, 'offer')}; use it as --target {path}")
