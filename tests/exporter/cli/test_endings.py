import os
import shlex
import signal

import numpy as np
import pytest
import torch

import exporter
from exporter.cli import main
from tests.endings import HANGING, HANGING_COMMAND, start, stop_once_begun

RUN = ["exporter", "run", "saved", "--inputs", "x.npy"]
VENDOR = f"""
import subprocess

class Hanging:
    def compile(self, folder, options):
        return lambda arrays: subprocess.run(["sh", "-c", {HANGING!r}])
"""
# While it is imported in the main thread, this stands for native code, which lets no handler run.
DEAF = f"""
import signal, subprocess, time
from exporter._support.scratch import ScratchFolder

scratch = ScratchFolder()
subprocess.Popen(["sh", "-c", "sleep 0.2; " + {HANGING!r}])
signal.signal(signal.SIGTERM, lambda *_: None)
time.sleep(600)
"""


@pytest.fixture
def folder(tmp_path):
    exporter.export(torch.neg, (torch.ones(1000),), target="onnx").save(tmp_path / "saved")
    np.save(tmp_path / "x.npy", np.ones(1000, np.float32))
    (tmp_path / "acme.py").write_text(VENDOR)
    (tmp_path / "deaf.py").write_text(DEAF)
    return tmp_path


@pytest.mark.parametrize(
    ("runtime", "number"),
    [
        (["--runtime-command", HANGING_COMMAND], signal.SIGTERM),
        (["--runtime-command", HANGING_COMMAND], signal.SIGHUP),
        (["--runtime", "acme:Hanging"], signal.SIGTERM),
        (["--runtime", "deaf:runtime"], signal.SIGTERM),
    ],
)
def test_a_terminated_run_leaves_nothing(folder, runtime, number):
    assert stop_once_begun(start([*RUN, *runtime], folder), folder, number) == (128 + number, [], [])


def test_an_export_that_is_terminated_while_saving_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text("import torch\nmodel, example_inputs = torch.nn.ReLU(), (torch.ones(2),)")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert main(["m.py", "-t", "onnx", "-o", "new/folder", "--no-check"]) == 143
    assert set(os.listdir()) - {"__pycache__"} == {"m.py"}


@pytest.mark.parametrize(
    ("words", "largest_file"),
    [
        (["-o", "y.npz"], 1000),
        (["--runtime-command", "cp {inputs} {outputs}"], 1000),
        # The vendor's own write fails, and the command does not say why.
        (
            [
                "--runtime-command",
                shlex.join(["sh", "-c", "exec 2>&-; head -c 9000 /dev/zero > $0", "{outputs}"]),
            ],
            8000,
        ),
    ],
)
def test_a_full_disk_is_an_error_of_its_own(folder, words, largest_file):
    process = start([*RUN, *words], folder, largest_file)
    message = process.communicate()[1]
    assert (process.returncode, list(folder.glob("**/*export-mlir*"))) == (2, [])
    assert message.startswith("error: cannot write") and message.endswith("File too large\n")


def test_a_log_on_a_full_disk_gives_the_same_exit_code(folder):
    with (folder / "log").open("w") as log:
        assert start([*RUN, "--json"], folder, largest_file=10, output=log).wait() == 2
