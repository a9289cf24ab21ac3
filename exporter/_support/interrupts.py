"""Holds back Ctrl-C, and other signals with Python handlers, while something must not be cut in two."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

# Those whose handlers commonly raise, or save a checkpoint. Windows has only the first two.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """The handler of a signal that arrives during the block runs at the block's end."""
    if threading.current_thread() is not threading.main_thread():  # No other thread runs handlers.
        yield
        return
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    arrived: dict[int, FrameType | None] = {}
    deferring = True

    def hold(number: int, frame: FrameType | None) -> None:
        if deferring:
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, hold)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with contextlib.ExitStack() as due:  # Runs every handler, even after one has raised.
            for number, frame in reversed(arrived.items()):
                due.callback(handlers[number], number, frame)
