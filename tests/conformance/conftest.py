import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from conformance.cli import cli

HERE = Path(__file__).parent


class Harness:
    """Runs mlir-conformance in a temporary folder."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [HERE, HERE.parents[1]]))}

    def matrix(self, *runs, top=""):
        """Write matrix.toml, with a run of the scripted suite for each table of options."""
        text = f'version = 1\nsuites = ["scripted_suite"]\nruntimes = ["scripted_suite:Runtime"]\n{top}\n'
        for options in runs:
            pairs = ", ".join(f"{key} = {json.dumps(value)}" for key, value in options.items())
            text += f"[[run]]\noptions = {{ {pairs} }}\n"
        (self.folder / "matrix.toml").write_text(text)
        return "matrix", "matrix.toml", "--jobs", "1"

    def __call__(self, *arguments):
        return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)

    def spawn(self, *arguments, module="conformance"):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.processes.append(
            subprocess.Popen(command, env=self.environment, start_new_session=True, **quiet)
        )
        return self.processes[-1]

    def report(self, out="out/matrix"):
        return json.loads((self.folder / out / "report.json").read_text())

    def verdicts(self, out="out/matrix"):
        return [(row["job"], row["case"], row["verdict"]) for row in self.report(out)["results"]]

    def started(self):
        """The cases that began, each with its worker's process."""
        log = self.folder / "log"
        return [line.split() for line in log.read_text().splitlines()] if log.exists() else []

    @staticmethod
    def wait_for(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(HERE.parents[1])
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.chdir(tmp_path)
    harness = Harness(tmp_path)
    yield harness
    for process in harness.processes:
        process.kill()
        process.wait()
