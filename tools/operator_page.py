"""Writes docs/reference/operators.md from reports of `make nightly` or `mlir-conformance ops`.

    python -m tools.operator_page out/nightly

Where several reports judge the same entry, target, dtype and mode, the last one counts.
"""

from __future__ import annotations

import collections
import html
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from conformance.jobs import ERRORS
from conformance.reports.report import Ending, Report, read_report
from conformance.results import Result, Verdict
from conformance.suites.ops.exclusions import EXCLUDED
from exporter.errors import ExportError

_MAIN = "float32"
_INTRODUCTION = """\
# Supported operators

`make nightly-matrix`, then `python -m tools.operator_page out/nightly`, writes this page. An entry is one
of PyTorch's OpInfo tests, and passes only if every sample that was run passes. [The runs](#the-runs) gives
the number of samples, and [Checking](checking.md) says how they are judged. An unsupported entry has at least
one sample that is refused; other uses of that operator may work.
"""


def _cell(text: str) -> str:
    return re.sub(r"([\\|*_`\[\]])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _backend(result: Result) -> str:
    return f"{result.target} on {result.runtime}"


def _share(results: list[Result]) -> str:
    passed = sum(result.verdict is Verdict.PASS for result in results)
    return f"{passed} of {len(results)} ({100 * passed / len(results):.1f}%)" if results else ""


def _totals(results: list[Result], backends: list[str]) -> str:
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.dtype, result.mode, _backend(result)].append(result)
    kinds = sorted({key[:2] for key in groups}, key=lambda kind: (kind[0] != _MAIN, kind))
    rows = [[*kind, *(_share(groups[(*kind, backend)]) for backend in backends)] for kind in kinds]
    return _table(["dtype", "mode", *backends], rows)


def _status(results: list[Result]) -> str:
    """One entry on one back end: "yes", or what does not pass."""
    missing = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: (result.dtype != _MAIN, result.dtype, result.mode)):
        if result.verdict is not Verdict.PASS:
            missing[result.verdict].append(result.dtype + " gradients" * (result.mode == "gradients"))
    if not missing:
        return "yes" if results else ""
    if len(missing) == 1 and sum(map(len, missing.values())) == len(results):
        return min(missing).value
    return "; ".join(f"{verdict}: {', '.join(kinds)}" for verdict, kinds in missing.items())


def _reasons(results: list[Result]) -> str:
    """Why one entry is refused: a reason for each target, and each reason once."""
    by_target: dict[str, str] = {}
    for result in sorted(results, key=lambda result: result.dtype != _MAIN):
        if result.verdict is Verdict.UNSUPPORTED:
            by_target.setdefault(result.target, re.split(r"\n|, at ", result.detail)[0][:140])
    targets = collections.defaultdict(list)
    for target, reason in sorted(by_target.items()):
        targets[reason].append(target)
    return "<br>".join(f"{', '.join(names)}: {_cell(reason)}" for reason, names in targets.items())


def _entries(results: list[Result], backends: list[str]) -> str:
    by_name = collections.defaultdict(list)
    for result in results:
        by_name[result.case].append(result)
    rows = []
    for name, own in sorted(by_name.items()):
        statuses = [
            _status([result for result in own if _backend(result) == backend]) for backend in backends
        ]
        gradients = "yes" if any(result.mode == "gradients" for result in own) else ""
        rows.append([f"`{name}`", gradients, *statuses, _reasons(own)])
    return _table(["entry", "has gradients", *backends, "reason for a refusal"], rows)


def _errors(results: list[Result], backends: list[str]) -> str:
    """The entries with error inputs: how many raise as eager does, and which do not."""
    rows = []
    for backend in backends:
        judged = [
            each for each in results if _backend(each) == backend and each.verdict is not Verdict.SKIPPED
        ]
        others = [f"`{each.case}` ({each.verdict})" for each in judged if each.verdict is not Verdict.PASS]
        rows += [[backend, _share(judged), ", ".join(sorted(others))]] * bool(judged)
    return _table(["back end", "entries that raise wherever eager does", "the others"], rows)


def _runs(reports: Sequence[Report]) -> str:
    rows = []
    for report in reports:
        for job in (job for job in report.jobs if job.suite == "ops"):
            targets = ", ".join(dict.fromkeys([job.target, *job.options.get("also", ())]))
            is_part = job.options.get("only") or job.options.get("ops") or report.shard != (1, 1)
            entries = "some" if is_part or report.ending is not Ending.COMPLETE else "all"
            samples = str(job.options.get("samples", 10) or "all")
            dtypes, torch = ", ".join(job.dtypes or [_MAIN]), report.versions.get("torch", "")
            rows.append((targets, dtypes, entries, samples, str(job.seed), torch))
    return _table(["targets", "dtypes", "entries", "samples of each", "seed", "torch"], dict.fromkeys(rows))


def _exclusions() -> str:
    by_reason = collections.defaultdict(list)
    for name, reason in EXCLUDED.items():
        by_reason[reason].append(f"`{name}`")
    return _table(
        ["left out because", "entries"], [[why, ", ".join(names)] for why, names in by_reason.items()]
    )


def page(reports: Sequence[Report]) -> str:
    latest = {
        row.result.key: row.result for report in reports for row in report.rows if row.result.suite == "ops"
    }
    results = list(latest.values())
    if not results:
        raise click.UsageError("the reports hold no result of `mlir-conformance ops`")
    backends = sorted({_backend(result) for result in results})
    errors = [result for result in results if result.mode == ERRORS]
    results = [result for result in results if result.mode != ERRORS]
    sections = {
        "Entries that pass": _totals(results, backends),
        **({"Invalid calls": _errors(errors, backends)} if errors else {}),
        "The runs": _runs(reports),
        "Left out": _exclusions(),
        "Each entry": _entries(results, backends),
    }
    return _INTRODUCTION + "".join(f"\n## {title}\n\n{body}" for title, body in sections.items())


@click.command(help=__doc__)
@click.argument("reports", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), default="docs/reference/operators.md")
def main(reports: tuple[Path, ...], output: Path) -> None:
    try:
        output.write_text(page([read_report(path) for path in reports]), encoding="utf-8")
    except (ExportError, OSError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
