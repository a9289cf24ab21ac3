"""Measures how `fuzz` scales from one worker to two, and whether a worker's memory stays flat.

    python -m tools.benchmark_workers speed [--examples 600]
    python -m tools.benchmark_workers memory [--examples 10000]

Speed is wall-clock, so it needs two idle cores. Both runs check the same cases, without shrinking. The
steady rate leaves out the first tenth of them, when workers import PyTorch and fill their caches.
Memory is the resident size of the worker's process and of the runtime's, at each tenth of the run.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import tempfile
import time
from pathlib import Path

import psutil

from conformance.expectations import load_expectations
from conformance.harness.run import Observer, Settings, run
from conformance.jobs import Job
from conformance.results import Result, Verdict


class _Watch(Observer):
    def __init__(self, examples: int, sample_memory: bool) -> None:
        self.started = time.monotonic()
        self.times: list[float] = []
        self.verdicts: collections.Counter[Verdict] = collections.Counter()
        # At each tenth: the id and the resident bytes of the worker, then of its runtime.
        self.memory: list[list[tuple[int, int]]] = []
        self._step = examples // 10 if sample_memory else None

    def result(self, result: Result) -> None:
        self.times.append(time.monotonic())
        self.verdicts[result.verdict] += 1
        if result.verdict.is_failure:
            print(f"{result.case}: {result.verdict}", flush=True)
        if self._step and len(self.times) % self._step == 0:
            self.memory.append(_forked_processes(psutil.Process()))
            sizes = " + ".join(f"{size / 2**20:.0f} MiB (process {pid})" for pid, size in self.memory[-1])
            print(f"{len(self.times):6} cases: {sizes}", flush=True)


def _forked_processes(owner: psutil.Process) -> list[tuple[int, int]]:
    """Every second generation: between an owner and its worker stands an idle supervisor."""
    found = []
    with contextlib.suppress(psutil.Error):
        for supervisor in owner.children():
            for worker in supervisor.children():
                found += [(worker.pid, worker.memory_info().rss), *_forked_processes(worker)]
    return found


def _run(options: argparse.Namespace, workers: int) -> _Watch:
    suite_options = {"examples": options.examples, "shrink": False}
    job = Job(
        "fuzz", options.target, options.runtime, options=suite_options, expectations=load_expectations()
    )
    watch = _Watch(options.examples, options.measure == "memory")
    with tempfile.TemporaryDirectory() as out:
        report = run([job], Settings(Path(out), workers), watch)
    if len(watch.times) != options.examples:
        raise SystemExit(f"the run did not finish: {report.problems or report.ending}")
    print(", ".join(f"{count} {verdict}" for verdict, count in watch.verdicts.most_common()))
    return watch


def speed(options: argparse.Namespace) -> None:
    steady, whole = [], []
    for workers in (1, 2):
        watch = _run(options, workers)
        warm = watch.times[len(watch.times) // 10 - 1 :]
        steady.append((len(warm) - 1) / (warm[-1] - warm[0]))
        whole.append(len(watch.times) / (warm[-1] - watch.started))
        print(f"--jobs {workers}: {steady[-1]:.1f} cases a second, {whole[-1]:.1f} with the start")
    print(f"two workers against one: {steady[1] / steady[0]:.2f}x, {whole[1] / whole[0]:.2f}x with the start")


def memory(options: argparse.Namespace) -> None:
    samples = _run(options, 1).memory
    totals = [sum(size for _, size in sample) for sample in samples]
    print(
        f"at the end: {totals[-1] / totals[0]:.2f}x of the first tenth, "
        f"{totals[-1] / totals[4]:.2f}x of halfway"
    )
    if len({tuple(pid for pid, _ in sample) for sample in samples}) > 1:
        print("a process was restarted on the way, which can hide a leak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--examples", type=int)
    parser.add_argument("--target", default="onnx")
    parser.add_argument("--runtime")
    options = parser.parse_args()
    options.examples = max(10, options.examples or {"speed": 600, "memory": 10_000}[options.measure])
    (speed if options.measure == "speed" else memory)(options)


if __name__ == "__main__":
    main()
