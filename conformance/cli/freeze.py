"""mlir-conformance freeze"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import click

from conformance.expectations import load_expectations
from conformance.harness.journal import JOURNAL_FILE
from conformance.harness.run import Settings, run
from conformance.jobs import GENERATING_SUITES
from conformance.reports.files import write_reports
from conformance.reports.findings import EXIT_INTERRUPTED, Findings, count
from conformance.reports.report import Ending
from conformance.results import Result
from conformance.suites.corpus.writer import RUN_FOLDER, SCRIPT_FILE, CorpusWriter
from exporter.errors import UsageError

from .display import Progress, show_summary
from .shared import case_options, comma_separated, make_job, require_start, time_option, workers_option


class _Freezing(Progress):
    def __init__(self, writer: CorpusWriter) -> None:
        super().__init__()
        self._writer = writer

    def result(self, result: Result) -> None:
        super().result(result)
        self._writer.add(result)


@click.command("freeze")
@click.argument("corpus", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--out",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    help="The corpus folder, in place of the argument CORPUS.",
)
@click.option(
    "--suites",
    "--suite",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    default=["fuzz"],
    help="The suites to take cases from: any of fuzz, ops, models, sequences.",
)
@click.option(
    "--examples",
    "-n",
    metavar="N",
    type=click.IntRange(min=1),
    default=200,
    help="How many models the fuzz and sequences suites generate.",
)
@click.option(
    "--samples",
    metavar="N",
    type=click.IntRange(min=1),
    default=3,
    help="How many samples of each entry the ops suite runs.",
)
@click.option(
    "--ops",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="Use only these operators in the fuzz and ops suites.",
)
@click.option(
    "--models",
    metavar="A,B",
    multiple=True,
    callback=comma_separated,
    help="The architectures, model files or folders for the models suite.",
)
@case_options
@workers_option
@time_option
def command(corpus: Path | None, out: Path | None, suites: tuple[str, ...], **given: Any) -> None:
    """Write cases to a folder, to replay where PyTorch is not installed.

    CORPUS (out/corpus by default) gets artifacts with inputs, expected values and tolerances, and replay.py,
    which needs only NumPy. A case is kept only if it passes here, on the target's runtime or on --runtime.
    """
    folder = corpus or out or Path("out/corpus")
    if unknown := set(suites) - set(GENERATING_SUITES):
        raise UsageError(f"unknown suite {min(unknown)!r}; use {', '.join(GENERATING_SUITES)}")
    options = {
        "fuzz": {"examples": given["examples"], "ops": given["ops"], "shrink": False},
        "ops": {"samples": given["samples"], "ops": given["ops"]},
        "models": {"models": given["models"]},
        "sequences": {"examples": given["examples"], "shrink": False},
    }
    jobs = [make_job(suite, options[suite], given, load_expectations(), freeze=True) for suite in suites]
    writer, settings = (
        CorpusWriter(folder),
        Settings(folder / RUN_FOLDER, given["jobs"], budget=given["time"], resume=None),
    )
    with contextlib.closing(_Freezing(writer)) as progress:
        report = run(jobs, settings, progress)
    require_start(report)
    findings = Findings(report, settings.out)
    write_reports(findings)
    show_summary(findings)
    if report.ending is Ending.INTERRUPTED:
        click.echo("no corpus was written; run the same command again to resume")
        raise SystemExit(EXIT_INTERRUPTED)
    if report.has_blocked_job or not (number := writer.finish(report)):
        raise UsageError("no corpus was written: a job could not run, or no case passed")
    (settings.out / JOURNAL_FILE).unlink()  # The journal holds a second copy of every case.
    click.echo(f"froze {count(number, 'case')}; replay them with: python {folder / SCRIPT_FILE} --help")
