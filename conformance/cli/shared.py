"""The options that the commands share, and running a suite with them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from conformance._support import units
from conformance.expectations import Expectations, add_expectations, load_expectations
from conformance.harness.run import Settings, run
from conformance.jobs import MODES, Job, check_job
from conformance.reports.failures import expectations_of
from conformance.reports.files import write_reports
from conformance.reports.findings import Findings, count
from conformance.reports.report import Report, read_report
from exporter.compiler.options import RECIPES
from exporter.errors import UsageError
from exporter.runtimes import RUNTIME_PRECISIONS

from .display import Progress, show_summary

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]
_MOST_DEFAULT_WORKERS = 8


def comma_separated(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """A callback for an option with `multiple=True`, which may then also be given as `a,b`."""
    return tuple(dict.fromkeys(part.strip() for value in values for part in value.split(",") if part.strip()))


def _shard(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", str(value))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{value!r} is not I/N with I from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


def _key_and_value(value: str) -> tuple[str, str]:
    key, equals, text = value.partition("=")
    if not key or not equals:
        raise ValueError(f"{value!r} is not KEY=VALUE")
    return key, text


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_WORKERS)


def _default_out() -> Path:
    return Path("out", str(click.get_current_context().info_name))


def options(*decorators: Decorator) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


runtime_options = options(
    click.option(
        "--runtime",
        metavar="NAME",
        show_default="the target's own",
        help="The runtime to test: a built-in name, an entry point, or package.module:object.",
    ),
    click.option(
        "--runtime-command",
        metavar="COMMAND",
        help="Test a runtime that is a command: 'CMD {module} {inputs} {outputs}'.",
    ),
    click.option(
        "--runtime-option",
        "runtime_options",
        metavar="KEY=VALUE",
        type=_key_and_value,
        multiple=True,
        help="An option for the runtime, such as threads=4. Repeatable.",
    ),
    click.option(
        "--runtime-precision",
        type=click.Choice(list(RUNTIME_PRECISIONS)),
        help="What the runtime computes float32 in. Results are judged at that precision.",
    ),
    click.option(
        "--timeout",
        metavar="TIME",
        type=units.seconds,
        default="60s",
        help="The time limit for one compilation or run.",
    ),
    click.option(
        "--memory-limit",
        metavar="SIZE",
        type=units.size_in_bytes,
        default="4G",
        help="The limit on a runtime's resident memory, such as 512M or 4G.",
    ),
)
report_options = options(
    click.option(
        "--out",
        "-o",
        type=click.Path(file_okay=False, path_type=Path),
        default=_default_out,
        show_default="out/COMMAND",
        help="The folder for reports and reproducers.",
    ),
    click.option(
        "--baseline",
        metavar="OLD.json",
        type=click.Path(exists=True, path_type=Path),
        help="A report to compare with. Changes are listed first, and only regressions fail the run.",
    ),
)
workers_option = click.option(
    "--jobs",
    "-j",
    metavar="N",
    type=click.IntRange(min=1),
    default=_default_workers,
    show_default=f"the cores, at most {_MOST_DEFAULT_WORKERS}",
    help="How many worker processes to run.",
)
time_option = click.option(
    "--time",
    metavar="TIME",
    type=units.seconds,
    help="A time budget, such as 90, 10m or 2h. No case starts after the budget is spent.",
)
also_option = click.option(
    "--also",
    metavar="TARGET",
    multiple=True,
    callback=comma_separated,
    help="Also check TARGET, on its default runtime, from the same traces. Repeatable.",
)
run_options = options(
    workers_option,
    time_option,
    click.option(
        "--max-failures",
        metavar="N",
        type=click.IntRange(min=1),
        help="Stop after this many kinds of unexpected failure.",
    ),
    click.option(
        "--expectations",
        metavar="FILE.toml",
        type=click.Path(path_type=Path),
        multiple=True,
        help="A file of known faults, which do not fail the run. Repeatable.",
    ),
    click.option(
        "--write-expectations",
        metavar="FILE.toml",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write an entry for each kind of unexpected failure. Entries that the file has are kept.",
    ),
    click.option(
        "--known-faults/--no-known-faults",
        default=True,
        help="Expect the known faults of the built-in runtimes, which ship with the suite.",
    ),
    report_options,
    click.option(
        "--shard",
        metavar="I/N",
        type=_shard,
        default="1/1",
        help="Run only shard I of N. The merge command joins the shards' reports.",
    ),
    click.option("--resume/--restart", default=None, help="Continue the run in --out, or start it again."),
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="Run the cases on the Dask cluster whose scheduler has this address.",
    ),
)
case_options = options(
    click.option(
        "--target",
        "-t",
        metavar="NAME",
        default="stablehlo",
        help="The target to export to: a built-in name, a profile's .toml, or a vendor's target.",
    ),
    click.option("--plain", is_flag=True, help="Export without work-arounds and run-time checks."),
    click.option(
        "--without",
        metavar="NAME",
        multiple=True,
        callback=comma_separated,
        help="Export without this work-around or exactness rule. Repeatable.",
    ),
    click.option(
        "--target-option",
        "target_options",
        metavar="KEY=VALUE",
        type=_key_and_value,
        multiple=True,
        help="An option for the target, such as opset=17. Repeatable.",
    ),
    click.option("--opset", metavar="N", type=int, help="Short for --target-option opset=N."),
    runtime_options,
    click.option(
        "--dtypes",
        "--dtype",
        metavar="A,B",
        multiple=True,
        callback=comma_separated,
        help="The dtypes to test, such as float32,bfloat16,int64. Each suite has its own default.",
    ),
    click.option(
        "--modes",
        "--mode",
        metavar="A,B",
        multiple=True,
        callback=comma_separated,
        help=f"What to check: any of {', '.join(MODES)}. By default, all that the suite has but train.",
    ),
    click.option(
        "--seed",
        metavar="N",
        type=click.IntRange(min=0),
        default=0,
        help="Seeds the cases and their data. The same seed gives the same cases.",
    ),
)
quantize_option = click.option(
    "--quantize",
    type=click.Choice(RECIPES),
    help="Quantise each model with torchao, and check its forward pass.",
)
# The command gets these as keywords, to hand on to `run_suite`.
suite_options = options(case_options, run_options)


def run_suite(suite: str, options: Mapping[str, Any], shared: Mapping[str, Any]) -> NoReturn:
    """Run the suite with its own `options`, write the reports and exit."""
    job = make_job(suite, options, shared, expectations_for(shared))
    run_jobs([job], {**shared, "resume": bool(shared["resume"])})


def make_job(
    suite: str,
    options: Mapping[str, Any],
    shared: Mapping[str, Any],
    expectations: Expectations,
    freeze: bool = False,
) -> Job:
    names = ["target", "runtime", "runtime_command", "dtypes", "modes", "seed", "timeout", "memory_limit"]
    names += ["plain", "without", "runtime_precision", "quantize"]
    opset = {} if shared.get("opset") is None else {"opset": str(shared["opset"])}
    job = Job(
        suite,
        target_options=dict(shared.get("target_options", ())) | opset,
        options=options,
        runtime_options=dict(shared["runtime_options"]),
        expectations=expectations,
        freeze=freeze,
        **{name: shared[name] for name in names if name in shared},
    )
    check_job(job)
    return job


def expectations_for(shared: Mapping[str, Any], more: Sequence[Path] = ()) -> Expectations:
    return load_expectations([*shared["expectations"], *more], shipped=shared["known_faults"])


def run_jobs(
    jobs: Sequence[Job], shared: Mapping[str, Any], on_report: Callable[[Report], None] = lambda report: None
) -> NoReturn:
    # The baseline is read first, since it may be the file that this run replaces.
    baseline = shared["baseline"] and read_report(shared["baseline"])
    if (written := shared["write_expectations"]) and written.exists():
        load_expectations([written])  # A file of another kind is refused before the run.
    settings = Settings(
        shared["out"],
        workers=shared["jobs"],
        scheduler=shared["scheduler"],
        shard=shared["shard"],
        targets=shared.get("targets", ()),
        budget=shared["time"],
        max_failures=shared["max_failures"],
        resume=shared["resume"],
    )
    with contextlib.closing(Progress()) as progress:
        report = run(jobs, settings, progress)
    require_start(report)
    on_report(report)
    if written:
        added = add_expectations(written, expectations_of(report))
        click.echo(f"wrote {count(added, 'new expectation')} to {written}", err=True)
    conclude(report, settings.out, baseline)


def require_start(report: Report) -> None:
    """If no job could run, all for the same reason, that reason is the only message."""
    reasons = set(report.problems.values())
    if report.has_blocked_job and not report.rows and len(reasons) == 1:
        raise UsageError(reasons.pop())


def conclude(report: Report, out: Path, baseline: Report | None) -> NoReturn:
    findings = Findings(report, out, baseline)
    write_reports(findings)
    show_summary(findings)
    raise SystemExit(findings.exit_code)
