"""What runs inside a worker process."""

from __future__ import annotations

import dataclasses
import itertools
import time
import traceback
from collections.abc import Callable
from typing import Any

from conformance._support.plain import through_json
from conformance.harness.work import Context, get_suite
from conformance.jobs import GENERATING_SUITES, Item, Job, JobError
from conformance.results import Result, Verdict
from exporter._support.stored import convert
from exporter.errors import Declined, ExportError, RuntimeFailure, UnsupportedError
from exporter.runtimes.isolated import IsolatedRuntime

_TRACEBACK_FRAMES = 6


class Server:
    """Answers a request with any number of "begin", "result" and "raised", then "done" or "error"."""

    def __init__(self) -> None:
        self._context: Context | None = None

    def __call__(self, request: tuple[Any, ...], reply: Callable[[Any], None]) -> None:
        self._reply = reply
        method, *arguments = request
        try:
            reply(("done", getattr(self, method)(*arguments)))
        except Exception as error:
            reply(("error", describe(error)))

    def plan(self, job: Job, start: int, count: int) -> list[Item]:
        return list(itertools.islice(get_suite(job.suite).plan(job), start, start + count))

    def open(self, job: Job, probe: bool) -> None:
        if self._context:
            self._context.close()
        self._context = context = Context(job, on_begin=lambda result: self._send("begin", result))
        assert isinstance(context.untold_runtime, IsolatedRuntime)
        context.untold_runtime.start()
        if probe and job.suite in GENERATING_SUITES:
            _probe(context)

    def run(self, item: Item) -> None:
        context = self._context
        assert context
        suite = get_suite("conformance.suites.corpus.freezing" if context.job.freeze else context.job.suite)
        started = time.perf_counter()
        try:
            for result in suite.run(item, context):
                started, before = time.perf_counter(), started
                seconds = round(result.seconds or started - before, 4)
                self._send("result", dataclasses.replace(result, seconds=seconds))
        except JobError:
            raise
        except Exception as error:
            self._reply(("raised", (Verdict.of_error(error), describe(error))))

    def _send(self, kind: str, result: Result) -> None:
        # Going through JSON makes the result plain data, and the same as what a resumed run reads back.
        self._reply((kind, convert(through_json(result.to_json()), Result, "the suite's result")))


def _probe(context: Context) -> None:
    """Raises if the toolchain is missing, which would otherwise make every case look unsupported."""
    import torch

    import exporter

    x = torch.ones(2, 2)
    try:
        program = exporter.export(lambda x: x + x, (x,), target=context.job.target)
        program.compile(context.runtime, context.runtime_options)(x)
    except (RuntimeFailure, Declined, UnsupportedError):
        return  # The runtime starts, so the cases will show what it gets wrong.


def describe(error: Exception) -> str:
    if isinstance(error, ExportError):
        return str(error)
    frames = traceback.format_tb(error.__traceback__, -_TRACEBACK_FRAMES)
    return f"{type(error).__name__}: {error}\n{''.join(frames)}".rstrip()
