"""Worker processes on this machine."""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from conformance.jobs import Item, Job, JobError
from conformance.results import Result

from .slot import Slot


class Workers(Protocol):
    @property
    def capacity(self) -> int:
        """How many items to keep under way."""

    def plan(self, job: Job, start: int, count: int) -> Future[list[Item]]: ...

    def run(self, job: Job, item: Item) -> Future[list[Result]]: ...

    def close(self) -> None:
        """Abandon what is under way, and leave no process behind."""


class Pool:
    """Each process is watched by a thread that does nothing but wait."""

    def __init__(self, size: int, suites: Sequence[str]) -> None:
        self.capacity = size
        self.slots = [Slot(suites) for _ in range(size)]
        self._idle: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(size)
        self._pending: set[Future[Any]] = set()
        for slot in self.slots:
            self._track(self._threads.submit(self._warm_up, slot))

    def plan(self, job: Job, start: int, count: int) -> Future[list[Item]]:
        return self._track(self._threads.submit(self._use, lambda slot: slot.plan(job, start, count)))

    def run(self, job: Job, item: Item) -> Future[list[Result]]:
        return self._track(self._threads.submit(self._use, lambda slot: slot.run(job, item)))

    def _track(self, future: Future[Any]) -> Future[Any]:
        self._pending = {each for each in self._pending if not each.done()} | {future}
        return future

    def _warm_up(self, slot: Slot) -> None:
        try:
            with contextlib.suppress(JobError):  # Its first task meets the same error, and reports it.
                slot.start()
        finally:
            self._idle.put(slot)

    def _use(self, task: Callable[[Slot], Any]) -> Any:
        slot = self._idle.get()
        try:
            return task(slot)
        finally:
            self._idle.put(slot)

    def close(self) -> None:
        running = {future for future in self._pending if not future.cancel() and not future.done()}
        while running:
            for slot in self.slots:
                slot.worker.interrupt()
            running = concurrent.futures.wait(running, timeout=0.1).not_done
        self._threads.shutdown()
        for slot in self.slots:
            slot.worker.close()
