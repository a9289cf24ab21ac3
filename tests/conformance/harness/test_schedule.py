from collections import Counter
from concurrent.futures import Future

import pytest

from conformance.harness import schedule
from conformance.jobs import Item, Job


class TickingWorkers:
    """Each item takes one second of a pretended clock."""

    capacity = 1
    now = 0.0

    def plan(self, job, start, count):
        return self.finished([Item(str(each)) for each in range(job.options["items"])[start : start + count]])

    def run(self, job, item):
        self.now += 1
        return self.finished([])

    def monotonic(self):
        return self.now

    def finished(self, value):
        future = Future()
        future.set_result(value)
        return future


@pytest.mark.parametrize(
    ("sizes", "spent", "least"),
    [
        ([10**9] * 3, 0, [29, 29, 29]),
        ([5, 10**9, 10**9], 0, [5, 41, 41]),
        ([10**9, 10**9, 5], 0, [41, 41, 5]),
        ([10**9], 80, [10]),
    ],
)
def test_jobs_share_the_time_and_none_is_wasted(monkeypatch, sizes, spent, least):
    workers = TickingWorkers()
    monkeypatch.setattr(schedule, "time", workers)
    jobs = [Job("fuzz", options={"items": size}) for size in sizes]
    records = list(schedule.Schedule(jobs, workers, budget=90, spent=spent).records(lambda: False))
    counts = Counter(record.job for record in records)
    assert len({(record.job, record.name) for record in records}) == len(records) == 90 - spent
    assert all(counts[job] >= number - 2 for job, number in enumerate(least)), counts


def test_a_budget_shorter_than_the_start_still_checks_something(monkeypatch):
    workers = TickingWorkers()
    monkeypatch.setattr(schedule, "time", workers)
    planned = schedule.Schedule([Job("fuzz", options={"items": 9})], workers, budget=1)
    workers.now += 5
    assert [record.name for record in planned.records(lambda: False)] == ["0"]
