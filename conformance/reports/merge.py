"""The shards of a run, put back together."""

from __future__ import annotations

import dataclasses
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

from conformance._support.paths import inside
from exporter.errors import UsageError

from .failures import command_line, group_failures
from .report import Ending, Report, read_report, report_file

_MOST_NAMED = 40


def merge(paths: Sequence[Path], out: Path) -> Report:
    """The report of the whole run. Each failure's folder is copied to `out` from the shard that has it."""
    shards = _complete_set(paths)
    reports = [report for report, _ in shards]
    merged = dataclasses.replace(
        reports[0],
        shard=(1, 1),
        targets=sorted({job.target for job in reports[0].jobs}),
        started=min(report.started for report in reports),
        seconds=sum(report.seconds for report in reports),
        ending=max((report.ending for report in reports), key=list(Ending).index),
        problems={job: message for report in reports for job, message in report.problems.items()},
        unfinished=sorted({job for report in reports for job in report.unfinished}),
        _rows=[row for report in reports for row in report.rows],
    )
    homes = {id(row): home for report, home in shards for row in report.rows}
    if any(home.resolve() == out.resolve() for _, home in shards):
        raise UsageError(f"{out} holds one of the shards; choose another --out")
    for failure in group_failures(merged.rows):
        folder = failure.row.folder
        _copy(homes[id(failure.row)], folder, out)
        if (out / folder / "command.txt").exists():
            (out / folder / "command.txt").write_text(command_line(failure.result, out / folder) + "\n")
    return merged


def _complete_set(paths: Sequence[Path]) -> list[tuple[Report, Path]]:
    """Each report with its folder, if together they hold each shard of each target once."""
    shards = [(read_report(path), report_file(path)) for path in paths]
    first, first_path = shards[0]
    count, targets = first.shard[1], sorted({job.target for job in first.jobs})
    by_target = any(report.targets != targets for report, _ in shards)

    def name(index: int, target: str) -> str:
        return f"{index}/{count}" + f" of {target}" * by_target

    seen: dict[tuple[int, str], Path] = {}
    for report, path in shards:
        if differing := _differences(first, report):
            raise UsageError(f"{first_path} and {path} are not of one run: they differ in {differing}")
        for part in itertools.product(report.shard[:1], report.targets):
            if part in seen:
                raise UsageError(f"shard {name(*part)} is given twice: {seen[part]} and {path}")
            if report.ending is Ending.INTERRUPTED:
                raise UsageError(f"shard {name(*part)} in {path} was interrupted; finish it with --resume")
            seen[part] = path
    parts = ((index, target) for index in range(1, count + 1) for target in targets)
    absent = itertools.islice((part for part in parts if part not in seen), _MOST_NAMED)
    if missing := list(dict.fromkeys(name(*part) for part in absent)):
        raise UsageError(f"missing shard{'s' * (len(missing) > 1)}: {', '.join(missing)}")
    return [(report, path.parent) for report, path in shards]


def _differences(one: Report, other: Report) -> str:
    aspects = {
        "seed": lambda report: {job.seed for job in report.jobs},
        "jobs": lambda report: [job.to_json() | {"seed": 0} for job in report.jobs],
        "expectations": lambda report: report.expectations,
        "versions": lambda report: report.versions,
        "number of shards": lambda report: report.shard[1],
    }
    return ", ".join(aspect for aspect, value in aspects.items() if value(one) != value(other))


def _copy(home: Path, folder: str, out: Path) -> None:
    shutil.rmtree(out / folder, ignore_errors=True)
    # A shard may have been fetched as its report alone.
    for path in (home / folder).rglob("*"):
        name = path.relative_to(home)
        if inside(home, str(name)).is_file():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, out / name)
