"""Runs a vendor's Python code within a time limit."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeAlias, TypeVar

from exporter.errors import RuntimeTimeout

Result = TypeVar("Result")
_Tasks: TypeAlias = "queue.SimpleQueue[Callable[[], None] | None]"


class VendorThread:
    """One thread for all of a runtime's code, since a driver may be tied to the thread that opened it.

    Native code cannot be stopped, so the caller waits elsewhere, and gives up on a thread that hangs.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[[], Result], action: str, timeout: float) -> Result:
        future: Future[Result] = Future()
        in_context = functools.partial(contextvars.copy_context().run, function)
        with self._lock:
            if self._thread is None or not self._thread.is_alive():  # No thread survives a fork.
                self._start()
            self._tasks.put(functools.partial(_fulfil, future, in_context))
            try:
                finished = wait([future], min(timeout, threading.TIMEOUT_MAX)).done
            finally:
                future.cancel()
            if not finished:
                self._abandon()
                raise RuntimeTimeout(
                    f"{self._name} did not {action} in {timeout:g} s (the runtime option timeout)"
                )
        return future.result()

    def _start(self) -> None:
        self._tasks: _Tasks = queue.SimpleQueue()
        # Not an executor's thread, which Python would wait for at exit.
        self._thread = threading.Thread(target=_serve, args=(self._tasks,), name=self._name, daemon=True)
        self._thread.start()
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def _abandon(self) -> None:
        """The thread gets SystemExit when it next runs Python code, so it neither spins nor carries on."""
        thread, self._thread = self._thread, None
        if thread and thread.ident is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
            )
        self._tasks.put(None)


def _serve(tasks: _Tasks) -> None:
    while task := tasks.get():
        task()
        del task  # It refers to the runtime, which could then never be dropped.


def _fulfil(future: Future[Result], function: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
