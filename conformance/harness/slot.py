"""One worker process, seen from outside: whatever becomes of it, an item gets its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from conformance.harness.work import SUITES
from conformance.jobs import GENERATING_SUITES, Item, Job, JobError
from conformance.results import Result, Verdict
from exporter.errors import RuntimeFailure
from exporter.runtimes.worker import START_TIMEOUT, Worker

from .server import Server

# A case makes several calls of its runtime, each within the job's timeout, and is exported and run in eager.
TIMEOUTS_PER_CASE = 5
LEAST_PATIENCE = 30.0
_MEMORY_FOR_PYTORCH = 2 << 30
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    # Eager's compiled kernels, which no later case can use. By default it keeps 1,024 in each cache.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


class Slot:
    def __init__(self, suites: Iterable[str]) -> None:
        ours = [SUITES[suite] for suite in suites if suite in (*GENERATING_SUITES, "probe")]
        preload = [Server.__module__, *(["conformance.harness.oracle", *ours] if ours else [])]
        self.worker = Worker("the worker", Server, preload, _ENVIRONMENT)
        self._open: Job | None = None
        self._probed: Job | None = None

    def start(self) -> None:
        if not self.worker.running:
            self._open = None
            try:
                self.worker.start()
            except RuntimeFailure as error:
                raise JobError(str(error)) from None

    def plan(self, job: Job, start: int, count: int) -> list[Item]:
        self.start()
        return list(self._prepare("plan", job, start, count))

    def run(self, job: Job, item: Item) -> list[Result]:
        self.start()
        if job != self._open:
            self._open = None
            self._prepare("open", job, job != self._probed)
            self._open = self._probed = job
        unnamed = Result(job.suite, item.name, Verdict.CRASH, job.target, job.runtime_name)
        results, current = [], unnamed
        patience = max(TIMEOUTS_PER_CASE * job.timeout, LEAST_PATIENCE)
        try:
            self.worker.send(("run", item))
            while True:
                kind, value = self.worker.receive(patience, 2 * job.memory_limit + _MEMORY_FOR_PYTORCH)
                if kind == "done":
                    break
                if kind == "begin":
                    current = value
                elif kind == "result":
                    results.append(value)
                    current = unnamed if value.key == current.key else current
                elif kind == "raised":
                    results.append(dataclasses.replace(current, verdict=value[0], detail=value[1]))
                else:
                    raise JobError(value)
        except RuntimeFailure as error:
            verdict = Verdict.of_error(error)
            results.append(
                dataclasses.replace(current, verdict=verdict, detail=str(error), blame="export or eager")
            )
        else:
            # Restart early, or what earlier cases leaked would be held against an innocent one.
            if self.worker.memory() > job.memory_limit + _MEMORY_FOR_PYTORCH:
                self.worker.stop()
        return results

    def _prepare(self, *request: Any) -> Any:
        try:
            self.worker.send(request)
            kind, value = self.worker.receive(START_TIMEOUT)
        except RuntimeFailure as error:
            raise JobError(str(error)) from None
        if kind == "error":
            raise JobError(value)
        return value
