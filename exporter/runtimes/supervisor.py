"""The supervisor of a Worker: a small process that forks the worker, and cleans up after it.

It imports the heavy libraries once, so a restart costs only a fork. It runs nothing else, so it is always
free to notice that its owner has gone, even when the worker is stuck in native code.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

START, STOP = b"+", b"-"
NUMBER = struct.Struct("i")
_PR_SET_CHILD_SUBREAPER = 36


def supervise(control_descriptor: int, owner: int, preload: Sequence[str]) -> NoReturn:
    """START comes with the worker's socket and is answered with its id; STOP, with its exit status."""
    control = socket.socket(fileno=control_descriptor)
    control.set_inheritable(False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for module in preload:
        # The worker meets the same error when it needs the module, and can report it.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGTERM, lambda *_: _stop_listening(control))
    worker, scratch = 0, ""
    try:
        while os.getppid() == owner:
            if not select.select([control], [], [], 1.0)[0]:
                continue
            request, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if request == START:
                scratch = tempfile.mkdtemp(prefix="export-mlir-")
                if (worker := os.fork()) == 0:
                    control.close()
                    _work(descriptors[0], scratch)
                os.close(descriptors[0])
                control.sendall(NUMBER.pack(worker))
            elif request == STOP:
                status, worker = _end(worker, scratch), 0
                control.sendall(NUMBER.pack(status))
            else:
                break
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if worker:
            _end(worker, scratch)
        os._exit(0)


def _stop_listening(control: socket.socket) -> None:
    """Ends the loop after the request in hand. An exception could cut the cleanup of a worker short."""
    with contextlib.suppress(OSError):
        control.shutdown(socket.SHUT_RD)


def _end(worker: int, scratch: str) -> int:
    """Kill the worker and all that it started. Returns its exit code, or minus its signal."""
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    os.kill(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    # Descendants that left the worker's group are adopted by this process, a generation at a time.
    while orphans := psutil.Process().children():
        for orphan in orphans:
            with contextlib.suppress(psutil.Error, OSError):
                orphan.kill()
                os.waitpid(orphan.pid, 0)
    shutil.rmtree(scratch, ignore_errors=True)
    return status


def _work(descriptor: int, scratch: str) -> NoReturn:
    """The first message makes the handler. It gets each later one, and a function to send replies."""
    status = 1
    try:
        os.setpgid(0, 0)
        os.set_inheritable(descriptor, False)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        connection = Connection(descriptor)

        def send(reply: object) -> None:
            connection.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))

        handler = connection.recv()()
        send(None)
        while True:
            handler(connection.recv(), send)
    except SystemExit as request:
        print(request.code if isinstance(request.code, str) else "", file=sys.stderr)
        status = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
