import gc
import os
import signal
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import psutil
import pytest

from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Manifest
from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeTimeout, RuntimeUnavailable
from exporter.runtimes.base import Executable, Runtime
from exporter.runtimes.isolated import IsolatedRuntime


def artifact(code):
    return Artifact(Manifest("stablehlo", "forward", "code", (), (), None, None), {"code": code.encode}, {})


def scripted_runtime():
    """A runtime whose programs are Python expressions. Local classes travel by value."""

    class Script(Executable):
        def run(self, arguments):
            names = {"os": os, "sys": sys, "time": time, "subprocess": subprocess, "np": np, "gc": gc}
            return eval(self.code, {**names, "x": arguments, "Script": type(self)})

    class Scripted(Runtime):
        name = "scripted"

        def load(self, artifact, options):
            script = Script()
            script.code = artifact.read("code")
            return script

    return Scripted()


@pytest.fixture(scope="module")
def runtime():
    runtime = IsolatedRuntime(scripted_runtime(), timeout=60, memory_limit=300 << 20)
    yield runtime
    runtime.close()


def run(runtime, code, *arrays):
    return runtime.load(artifact(code), {})(arrays)


def wait_until_gone(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_arrays_travel_unchanged_to_one_warm_process_without_torch(runtime):
    arrays = [np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T, np.zeros((0, 2), bool), np.array(3)]
    for sent, received in zip(arrays, run(runtime, "x", *arrays), strict=True):
        np.testing.assert_array_equal(sent, received, strict=True)
    assert run(runtime, "[os.getpid()]") == run(runtime, "[os.getpid()]") != [os.getpid()]
    assert run(runtime, "['torch' in sys.modules]") == [False]


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        (
            "os.write(2, b'noise\\n' * 999 + b'last words'), os.abort()",
            RuntimeCrash,
            "(?s)SIGABRT.*last words",
        ),
        ("os.kill(os.getpid(), 11)", RuntimeCrash, "SIGSEGV$"),
        ("sys.exit(7)", RuntimeCrash, "exited with code 7"),
        ("os.fork() and os.abort(), time.sleep(99)", RuntimeCrash, "SIGABRT"),
        ("np.ones(400 << 20, 'i1'), time.sleep(99)", RuntimeCrash, "more than 300 MiB"),
        ("1 / 0", RuntimeFailure, "ZeroDivisionError"),
    ],
)
def test_a_failure_is_an_error_and_earlier_executables_survive(runtime, code, kind, message):
    earlier = runtime.load(artifact("[x[0] + 1]"), {})
    with pytest.raises(kind, match=message) as raised:
        run(runtime, code)
    assert type(raised.value) is kind
    assert len(str(raised.value)) < 500
    assert earlier([np.array(1)]) == [2]


def test_a_hang_ends_with_all_that_it_started(runtime, monkeypatch):
    (child,) = run(runtime, "[subprocess.Popen(['sleep', '99'], start_new_session=True).pid]")
    hang = runtime.load(artifact("time.sleep(99)"), {})
    monkeypatch.setattr(runtime, "timeout", 0.1)
    with pytest.raises(RuntimeTimeout, match=r"within 0\.1 s"):
        hang([])
    assert not psutil.pid_exists(int(child))


def test_executables_are_freed(runtime):
    gc.collect()
    count = "[sum(type(each) is Script for each in gc.get_objects())]"
    before = run(runtime, count)
    for _ in range(5):
        run(runtime, "[]")
    assert run(runtime, count) == before


def test_isolating_twice_starts_no_second_process(runtime):
    twice = IsolatedRuntime(runtime)
    (grandparent,) = run(twice, "[__import__('psutil').Process(os.getppid()).ppid()]")
    twice.close()
    assert grandparent == os.getpid()


def test_a_runtime_that_dies_on_import_cannot_start(tmp_path, monkeypatch):
    (tmp_path / "doomed_vendor.py").write_text("import os; print('no device', flush=True); os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    runtime = IsolatedRuntime("doomed_vendor:runtime", target="stablehlo")
    with pytest.raises(RuntimeUnavailable, match=r"(?s)cannot start.*no device"):
        runtime.start()
    runtime.close()


def test_nothing_outlives_a_killed_script_that_has_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import os, sys
sys.path[:] = {sys.path!r}
from exporter.runtimes.base import Runtime
from exporter.runtimes.isolated import IsolatedRuntime
from exporter.artifact.contents import Artifact

class Stuck(Runtime):
    name = "stuck"
    def load(self, artifact, options):
        with open(options["pipe"], "w") as pipe:
            print(os.getpid(), os.getppid(), os.environ["TMPDIR"], file=pipe)
        sum(range(10**15))

IsolatedRuntime(Stuck()).load(Artifact(None, {{}}, {{}}), {{"pipe": sys.argv[1]}})
""")
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen([sys.executable, script, tmp_path / "pipe"]) as parent:
        *pids, scratch = (tmp_path / "pipe").read_text().split()
        parent.send_signal(signal.SIGKILL)
    wait_until_gone(list(map(int, pids)))
    assert not os.path.exists(scratch)
