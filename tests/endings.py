"""Runs either command line in a process of its own, to see how it ends and what it leaves."""

import contextlib
import os
import resource
import shlex
import signal
import subprocess
import sys
import time

import psutil

from tests.paths import ROOT

# A vendor's command that starts a helper in another session, says that it has begun, and hangs.
HANGING = "setsid sleep 600 & touch begun; sleep 600"
HANGING_COMMAND = shlex.join(["sh", "-c", HANGING, "{module}", "{inputs}", "{outputs}"])


def start(words, folder, largest_file=None, output=None):
    """`python -m WORDS` in the folder, with `tmp` there as its temporary folder."""

    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the child would inherit "ignore".
        if largest_file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    (folder / "tmp").mkdir(exist_ok=True)
    environment = {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", *words], cwd=folder, env=os.environ | environment, text=True,
        stdout=output or subprocess.DEVNULL, stderr=output or subprocess.PIPE,
        preexec_fn=prepare,
    )  # fmt: skip


def stop_once_begun(process, folder, number):
    """The exit code after the signal, and the processes and temporary files that are left."""
    while not (folder / "begun").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    family = psutil.Process(process.pid).children(recursive=True)
    try:
        process.send_signal(number)
        code = process.wait(120)
        deadline = time.monotonic() + 30
        while (alive := list(filter(_is_alive, family))) and time.monotonic() < deadline:
            time.sleep(0.02)
        return code, alive, os.listdir(folder / "tmp")
    finally:
        process.kill()
        for member in filter(_is_alive, family):
            member.kill()


def _is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
