"""Which item runs when: shards, the time budget, and stopping."""

from __future__ import annotations

import concurrent.futures
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from conformance.jobs import Item, Job, JobError
from exporter._support.disk import full_disk_behind, full_disk_in
from exporter.errors import DiskFull

from .journal import Record
from .pool import Workers

PAGE = 10_000  # A plan may be endless, so it is fetched in parts.
_TICK = 0.1


@dataclass
class Backlog:
    """What is left of one job."""

    number: int
    job: Job
    waiting: deque[tuple[int, Item]] = field(default_factory=deque)
    planned: int = 0
    complete_plan: bool = False
    planning: bool = False
    problem: str = ""

    @property
    def open(self) -> bool:
        return not self.problem and (bool(self.waiting) or not self.complete_plan)


def _stop_for(full_disk: DiskFull | None) -> None:
    """A full disk ends the run. The item that met it gets no verdict, and runs again on a resume."""
    if full_disk:
        raise full_disk


class Schedule:
    """Jobs run one after another, so that their runtimes stay warm.

    Under a time budget, each gets an equal share of what remains, and those that are cut short take turns
    again with what the others left. Items that are under way when the time ends are finished.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        workers: Workers,
        *,
        shard: tuple[int, int] = (1, 1),
        targets: Collection[str] = (),
        done: Collection[tuple[int, str]] = (),
        budget: float | None = None,
        spent: float = 0.0,
    ) -> None:
        self.backlogs = [
            Backlog(number, job) for number, job in enumerate(jobs) if job.target in targets or not targets
        ]
        self._workers, self._shard, self._done = workers, shard, done
        self._budget = math.inf if budget is None else budget
        self._origin = time.monotonic() - spent
        self._under_way: dict[Future[Any], tuple[Backlog, tuple[int, Item] | None]] = {}
        self._turns: deque[Backlog] = deque()
        self._turn_ends = self._turn_length = math.inf
        self._has_results = bool(spent)
        self.current: Backlog | None = None

    @property
    def clock(self) -> float:
        return time.monotonic() - self._origin

    @property
    def items_left(self) -> int | None:
        """Of the current job, if its plan has an end."""
        if self.current is None or not self.current.complete_plan:
            return None
        return len(self.current.waiting) + len(self._under_way)

    def records(self, should_stop: Callable[[], bool]) -> Iterator[Record]:
        """Finished items as they come. `should_stop` is asked several times a second."""
        while not should_stop():
            self._submit()
            if not self._under_way:
                return
            finished, _ = concurrent.futures.wait(self._under_way, _TICK, concurrent.futures.FIRST_COMPLETED)
            for future in finished:
                yield from self._collect(future)

    def _submit(self) -> None:
        while len(self._under_way) < self._workers.capacity and (backlog := self._choose()):
            if backlog.waiting:
                entry = backlog.waiting.popleft()
                self._under_way[self._workers.run(backlog.job, entry[1])] = backlog, entry
            elif backlog.planning:
                return
            else:
                backlog.planning = True
                self._under_way[self._workers.plan(backlog.job, backlog.planned, PAGE)] = backlog, None

    def _choose(self) -> Backlog | None:
        # However long the workers take to start, something is checked.
        if self.clock >= self._budget and self._has_results:
            return None
        if self.current and self.current.open and self.clock < self._turn_ends:
            return self.current
        self._turns = deque(each for each in self._turns if each.open) or deque(
            each for each in self.backlogs if each.open
        )
        if not self._turns:
            return None
        # A turn is timed from its first result, so that even a short one gets past the runtime's start.
        self._turn_length, self._turn_ends = (self._budget - self.clock) / len(self._turns), math.inf
        self.current = self._turns.popleft()
        return self.current

    def _collect(self, future: Future[Any]) -> Iterator[Record]:
        backlog, entry = self._under_way.pop(future)
        try:
            value = future.result()
        except Exception as error:
            _stop_for(full_disk_behind(error))
            # Any other error than a JobError is the cluster's.
            problem = str(error) if isinstance(error, JobError) else f"{type(error).__name__}: {error}"
            backlog.problem = backlog.problem or problem
        else:
            if entry is None:
                self._extend(backlog, value)
                return
            for result in value:
                _stop_for(full_disk_in(result.detail))
            self._has_results = True
            if backlog is self.current:
                self._turn_ends = min(self._turn_ends, self.clock + self._turn_length)
            yield Record(backlog.number, entry[0], entry[1].name, value, round(self.clock, 3))

    def _extend(self, backlog: Backlog, items: list[Item]) -> None:
        index, count = self._shard
        for position, item in enumerate(items, backlog.planned):
            # The job's number spreads short plans over the shards.
            ours = (position + backlog.number) % count == index - 1
            if ours and (backlog.number, item.name) not in self._done:
                backlog.waiting.append((position, item))
        backlog.planned += len(items)
        backlog.complete_plan, backlog.planning = len(items) < PAGE, False
