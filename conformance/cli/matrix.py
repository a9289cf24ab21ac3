"""mlir-conformance matrix"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from conformance.harness.journal import earlier_run
from conformance.harness.matrix import NO_SEED, read_matrix
from conformance.jobs import Job
from exporter.errors import UsageError

from .shared import comma_separated, expectations_for, run_jobs, run_options


@click.command("matrix")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--targets",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="Run only the jobs on these targets. The merge command joins the parts' reports.",
)
@click.option(
    "--seed",
    metavar="N",
    type=click.IntRange(min=0),
    show_default="the file's, or the date in UTC",
    help="The seed of each run that sets none itself.",
)
@run_options
def command(file: Path, targets: tuple[str, ...], seed: int | None, **shared: Any) -> None:
    """Run many suites, targets and runtimes, into one report.

    FILE is a matrix file, in TOML. An unfinished run of the same matrix in --out is resumed.
    """
    matrix = read_matrix(file)
    if absent := set(targets) - {job.target for job in matrix.jobs}:
        raise UsageError(f"{file} has no run on the target {min(absent)}")
    expectations = expectations_for(shared, matrix.expectations)
    seed = next(each for each in (seed, matrix.seed, _date_seed(matrix.jobs, shared)) if each is not None)
    jobs = [dataclasses.replace(job, expectations=expectations) for job in _seeded(matrix.jobs, seed)]
    run_jobs(jobs, {**shared, "targets": targets, "time": shared["time"] or matrix.budget})


def _date_seed(jobs: Sequence[Job], shared: Mapping[str, Any]) -> int:
    """Today's date, unless the command resumes a run that began on another day."""
    if shared["resume"] is not False and (earlier := earlier_run(shared["out"])):
        identity, finished = earlier
        for seed in {job["seed"] for job in identity["jobs"]} if shared["resume"] or not finished else ():
            if identity["jobs"] == [job.to_json() for job in _seeded(jobs, seed)]:
                return int(seed)
    return int(datetime.now(UTC).strftime("%Y%m%d"))


def _seeded(jobs: Sequence[Job], seed: int) -> list[Job]:
    return [dataclasses.replace(job, seed=seed) if job.seed == NO_SEED else job for job in jobs]
