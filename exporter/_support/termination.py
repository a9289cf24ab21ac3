"""Makes SIGTERM and SIGHUP end a command as Ctrl-C does, so that it cleans up after itself."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType

from . import processes, scratch

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# How long a command has to end by itself. Python runs no handler while native code is running.
_GRACE_SECONDS = 3.0


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


def ending_signals() -> list[int]:
    """SIGTERM and SIGHUP, less any that is ignored, as SIGHUP is under nohup. Only for the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextlib.contextmanager
def raising_on_termination() -> Iterator[None]:
    """The first signal raises Terminated. Later ones are dropped, or they would cut the cleanup short."""
    owner, raised = os.getpid(), False

    def terminate(number: int, frame: FrameType | None) -> None:
        nonlocal raised
        if os.getpid() != owner:  # A forked child, such as a data loader's, is expected to just end.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not raised:
            raised = True
            raise Terminated(number)

    previous = {number: signal.signal(number, terminate) for number in ending_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def guarantee_termination() -> None:
    """For a process of our own: after one of the signals it ends, and cleans up, even if it is stuck."""
    if not (numbers := ending_signals()):
        return
    for number in numbers:  # The default action would also cut short the cleanup at exit.
        signal.signal(number, lambda *_: None)
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach(), warn_on_full_buffer=False)
    if hasattr(os, "register_at_fork"):  # Or a child's signals would be taken for ours.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def watch() -> None:
        while (number := receiver.recv(1)[0]) not in numbers:
            pass
        time.sleep(_GRACE_SECONDS)
        try:
            processes.stop_children()
            scratch.discard_all()
        finally:
            os._exit(128 + number)

    threading.Thread(target=watch, name="termination", daemon=True).start()
