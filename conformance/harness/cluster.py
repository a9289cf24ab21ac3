"""Worker processes on a Dask cluster. Items and results travel by value: no file system is shared."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from conformance._support.paths import inside
from conformance.jobs import Item, Job
from conformance.results import Result
from exporter.errors import UsageError

from .pool import Pool
from .slot import Slot

CONNECT_TIMEOUT = 30.0
_RECOUNT_INTERVAL = 5.0

# On a Dask worker: a slot for each run and thread, so that a crashing case never takes the worker with it.
_SLOTS: dict[tuple[str, int], Slot] = {}


class Cluster:
    """Plans are made on this machine, where the user's files are. Dask repeats what a lost worker held."""

    def __init__(self, address: str, suites: Sequence[str]) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError("--scheduler needs Dask: pip install 'export-mlir[dask]'") from None
        try:
            self._client = distributed.Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach the scheduler at {address}: {error}") from None
        try:
            self._client.wait_for_workers(1, timeout=CONNECT_TIMEOUT)
        except TimeoutError:
            self._client.close()
            raise UsageError(f"the scheduler at {address} has no workers") from None
        self._executor = self._client.get_executor(pure=False)
        self._suites, self._run = list(suites), uuid.uuid4().hex
        self._planner = Pool(1, suites)
        self._threads, self._counted = 0, 0.0

    @property
    def capacity(self) -> int:
        if not self._threads or time.monotonic() - self._counted > _RECOUNT_INTERVAL:
            try:
                self._threads, self._counted = sum(self._client.nthreads().values()), time.monotonic()
            except Exception as error:
                raise UsageError(f"lost the scheduler ({error}); --resume continues this run") from error
        # A second item for each thread hides the network's delay.
        return max(1, 2 * self._threads)

    def plan(self, job: Job, start: int, count: int) -> Future[list[Item]]:
        return self._planner.plan(job, start, count)

    def run(self, job: Job, item: Item) -> Future[list[Result]]:
        try:
            files = {name: Path(item.folder, name).read_bytes() for name in item.files}
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
        task = _Task(self._run, self._suites, job, item, files)
        future: Future[list[Result]] = self._executor.submit(_run_item, task)
        return future

    def close(self) -> None:
        self._planner.close()
        with contextlib.suppress(Exception):  # The scheduler may be gone.
            self._executor.shutdown(wait=False)
            self._client.run(_end_run, self._run, on_error="ignore")
        self._client.close()


@dataclasses.dataclass
class _Task:
    run: str
    suites: list[str]
    job: Job
    item: Item
    files: dict[str, bytes]


def _run_item(task: _Task) -> list[Result]:
    thread = threading.get_ident()
    # A killed client never ends its run, so each thread keeps only its latest slot.
    for key in [key for key in list(_SLOTS) if key[1] == thread and key[0] != task.run]:
        _SLOTS.pop(key).worker.close()
    slot = _SLOTS.setdefault((task.run, thread), Slot(task.suites))
    with with_files(task.item, task.files) as item:
        return slot.run(task.job, item)


@contextlib.contextmanager
def with_files(item: Item, files: Mapping[str, bytes]) -> Iterator[Item]:
    """The item as it is if this machine has the same files, or else pointed at a copy of them."""
    paths = {Path(item.folder, name): content for name, content in files.items()}
    if all(path.is_file() and path.read_bytes() == content for path, content in paths.items()):
        yield item
        return
    with tempfile.TemporaryDirectory(prefix="export-mlir-") as folder:
        for name, content in files.items():
            path = inside(Path(folder), name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        yield dataclasses.replace(item, folder=folder)


def _end_run(run: str) -> None:
    for key in [key for key in list(_SLOTS) if key[0] == run]:
        _SLOTS.pop(key).worker.interrupt()
