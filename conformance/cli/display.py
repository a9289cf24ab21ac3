"""Live progress and the summary in the terminal."""

from __future__ import annotations

import textwrap
import time
from collections import Counter

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from conformance.harness.run import Observer
from conformance.harness.schedule import Schedule
from conformance.reports.failures import Failure, title
from conformance.reports.files import HTML_FILE
from conformance.reports.findings import Findings, Section, count, describe
from conformance.reports.text import printable, shortened
from conformance.results import UPSTREAM_FOLDER, Result, Verdict

_STYLES = {"bad": "bold red", "good": "bold green", "note": "bold yellow"}
_MOST_LINES, _MOST_FAILURES, _MOST_DETAIL_LINES = 15, 20, 6
_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.25, 30.0


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Progress(Observer):
    """One line that changes in a terminal, or a line now and then in a log. Failures are shown as found."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._verdicts: Counter[Verdict] = Counter()
        self._shown = time.monotonic()

    def resumed(self, items: int) -> None:
        self._console.print(f"resuming after {count(items, 'item')}; pass --restart to start again")

    def result(self, result: Result) -> None:
        self._verdicts[result.verdict] += 1

    def new_failure(self, result: Result) -> None:
        self._console.print(printable(f"found {result.verdict}: {title(result)}"), style="red")

    def tick(self, schedule: Schedule) -> None:
        interactive = self._console.is_interactive
        if time.monotonic() - self._shown < (_TERMINAL_INTERVAL if interactive else _LOG_INTERVAL):
            return
        self._shown = time.monotonic()
        minutes, seconds = divmod(int(schedule.clock), 60)
        parts = [f"{self._verdicts[verdict]:,} {verdict}" for verdict in Verdict if self._verdicts[verdict]]
        if schedule.items_left is not None:
            parts.append(f"{count(schedule.items_left, 'item')} left")
        job = schedule.current.job if schedule.current else ""
        line = printable(f"{minutes}:{seconds:02} {job}: {', '.join(parts) or 'starting'}")
        if interactive:
            self._live.start()
            self._live.update(Text(line), refresh=True)
        else:
            self._console.print(line)

    def close(self) -> None:
        self._live.stop()


def show_summary(findings: Findings) -> None:
    console = _console()
    for section in findings.change_sections:
        _show_section(console, section)
    failures = findings.changes.new_failures if findings.changes else findings.failures
    unexpected = [failure for failure in failures if failure.row.unexpected]
    for failure in unexpected[:_MOST_FAILURES]:
        _show_failure(console, findings, failure)
    if len(unexpected) > _MOST_FAILURES:
        console.print(f"\nand {count(len(unexpected) - _MOST_FAILURES, 'more kind')} in the report")
    for section in findings.note_sections:
        _show_section(console, section)
    if findings.tallies:
        _show_table(console, findings.table)
    tone = "bad" if findings.exit_code else "good" if findings.verdicts[Verdict.PASS] else "note"
    console.print(f"\n{findings.headline}, in {findings.report.seconds:,.0f} s", style=_STYLES[tone])
    console.print(f"report: {findings.out / HTML_FILE}")


def _show_table(console: Console, rows: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in rows[0]:
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    # No figure may be cut to fit a narrow terminal.
    console.width = sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    console.print()
    console.print(table)


def _show_section(console: Console, section: Section) -> None:
    console.print(f"\n{section.heading}", style=_STYLES[section.tone])
    for line in shortened(section.lines, _MOST_LINES):
        console.print(textwrap.indent(printable(line), "  "))


def _show_failure(console: Console, findings: Findings, failure: Failure) -> None:
    result, command = failure.result, findings.command(failure)
    upstream = findings.out / failure.row.folder / UPSTREAM_FOLDER
    lines = [
        *shortened(result.detail.splitlines(), _MOST_DETAIL_LINES),
        *[f"blame: {result.blame}"] * bool(result.blame),
        f"repeat: {command}" if command else f"files: {findings.out / failure.row.folder}",
        *[f"upstream: {upstream}"] * upstream.is_dir(),
    ]
    _show_section(console, Section(printable(describe(failure)), "bad", lines))
