"""A vendor's runtime as a command that reads one .npz file and writes another. No shell is involved."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from exporter._support import processes
from exporter._support.disk import require_room, writing
from exporter._support.scratch import ScratchFolder
from exporter._support.settings import parse_options
from exporter.artifact.contents import Artifact
from exporter.artifact.npz import read_npz, write_npz
from exporter.errors import Declined, RuntimeCrash, RuntimeFailure, RuntimeUnavailable, UsageError

from .base import Executable, Runtime
from .options import TIMEOUT
from .vendor_folder import VendorFolder
from .vendor_results import validated

_PLACEHOLDER = re.compile(r"\{(module|inputs|outputs|folder)\}")
_SHELL_OPERATORS = {"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_LOG_TAIL_BYTES = 2000
_DECLINED_STATUS = 77  # As for a skipped test in Automake and Meson.


class CommandRuntime(Runtime):
    """Runs `template` for each call. The option `timeout`, in seconds, overrides the one given here.

    Every option reaches the command as an environment variable: `threads` as EXPORT_MLIR_OPTION_THREADS.
    """

    def __init__(self, template: str, timeout: float = TIMEOUT.default) -> None:
        try:
            self.words = shlex.split(template)
        except ValueError as error:
            raise UsageError(f"cannot read the runtime command {template!r}: {error}") from None
        if "{outputs}" not in template:
            raise UsageError(
                "the runtime command must say where it writes its results, "
                "as in 'my-runner {module} {inputs} {outputs}'"
            )
        if operators := _SHELL_OPERATORS.intersection(self.words):
            raise UsageError(f"the runtime command runs without a shell, so {min(operators)} needs a script")
        if not _PLACEHOLDER.search(self.words[0]) and not shutil.which(self.words[0]):
            problem = "is not executable" if os.path.exists(self.words[0]) else "was not found"
            raise RuntimeUnavailable(f"the runtime command {self.words[0]} {problem}")
        self.template, self.timeout, self.directory = template, timeout, os.getcwd()
        self.name = f"command {Path(self.words[0]).name}"

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        return _CommandExecutable(self, artifact, options)


class _CommandExecutable(Executable):
    def __init__(self, runtime: CommandRuntime, artifact: Artifact, options: Mapping[str, str]) -> None:
        self._runtime, self._artifact = runtime, artifact
        with_default = {"timeout": runtime.timeout, **options}
        self._timeout = parse_options(runtime.name, with_default, [TIMEOUT], flag_prefix="")[TIMEOUT]
        self._folder = VendorFolder(artifact)
        self._variables = {
            "EXPORT_MLIR_OPTION_" + re.sub(r"\W", "_", key).upper(): str(value)
            for key, value in options.items()
        }

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._folder.use(lambda folder: self._run(folder, arguments))

    def _run(self, folder: Path, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        name, manifest = self._runtime.name, self._artifact.manifest
        with ScratchFolder("call") as scratch:
            inputs, outputs = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
            with writing(inputs):
                write_npz(inputs, {f"arr_{index}": array for index, array in enumerate(arguments)})
            paths = {
                "module": folder / manifest.module,
                "folder": folder,
                "inputs": inputs,
                "outputs": outputs,
            }
            words = [
                _PLACEHOLDER.sub(lambda match: str(paths[match[1]]), word) for word in self._runtime.words
            ]
            log = self._execute(words)
            try:
                stored = read_npz(outputs)
            except FileNotFoundError:
                require_room(scratch)
                raise RuntimeFailure(f"{name} ended without writing {{outputs}}{log}") from None
            except (OSError, ValueError) as error:
                require_room(scratch)
                raise RuntimeFailure(f"cannot read the {{outputs}} of {name}: {error}{log}") from None
        keys = [f"arr_{index}" for index in range(len(stored))]
        if stored.keys() != set(keys):
            raise RuntimeFailure(f"{name} wrote {', '.join(stored)}; the results must be arr_0, arr_1, ...")
        return validated(name, manifest, arguments, [stored[key] for key in keys])

    def _execute(self, words: list[str]) -> str:
        """Run the command to a successful end. The result is the end of what it printed, for messages."""
        name = self._runtime.name
        finished = processes.run(
            words, timeout=self._timeout, log_limit=_LOG_TAIL_BYTES, cwd=self._runtime.directory,
            environment=os.environ | self._variables, detached=True,
        )  # fmt: skip
        status, printed = finished.status, finished.log.strip()
        tail = f". It printed:\n{printed}" if printed else ""
        if status is None:
            raise RuntimeFailure(
                f"{name} did not finish in {self._timeout:g} s (the runtime option timeout){tail}"
            )
        if status < 0:
            raise RuntimeCrash(f"{name} was killed by signal {-status} ({signal.strsignal(-status)}){tail}")
        if status == _DECLINED_STATUS:
            raise Declined(f"{name} declines the program{tail}")
        if status > 0:
            raise RuntimeFailure(f"{name} failed with exit code {status}{tail}")
        return tail
