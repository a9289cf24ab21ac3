"""Keeps an engine warm in an environment of its own. The engine's side needs only NumPy.

A command would do, but would import the engine and compile the module again for every call.
"""

import os
import pickle
import signal
import subprocess
import sys
import weakref
from pathlib import Path


class InEnvironment:
    """A runtime that hands each module to `script`, run by the Python in `environments/NAME`.

    The option `python` names another Python.
    """

    def __init__(self, script):
        self._script, self._process, self._dropped = Path(script), None, []

    def compile(self, folder, options):
        name = self._script.stem.removeprefix("on_")
        python = options.get("python") or self._script.with_name("environments") / name / "bin" / "python"
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([python, self._script], **pipes)
        key = self._ask("compile", str(folder))

        def run(arrays):
            return self._ask("run", key, arrays)

        weakref.finalize(run, self._dropped.append, key)
        return run

    def _ask(self, *request):
        dropped = [self._dropped.pop() for _ in list(self._dropped)]
        try:
            pickle.dump((dropped, *request), self._process.stdin)
            self._process.stdin.flush()
            error, value = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            # The engine has crashed. Dying of the same signal gets the case the verdict `crash`.
            status = self._process.wait()
            os.kill(os.getpid(), -status if status < 0 else signal.SIGABRT)
        if error:
            raise error(value)
        return value


def serve(compile):
    """`compile(folder)` gives the function. It raises NotImplementedError to decline."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the engine prints must not get among the replies.
    functions, count = {}, 0
    while requests.peek(1):
        dropped, action, *arguments = pickle.load(requests)
        for key in dropped:
            functions.pop(key, None)
        try:
            if action == "compile":
                count += 1
                functions[count] = compile(Path(arguments[0]))
            reply = None, count if action == "compile" else functions[arguments[0]](arguments[1])
        except NotImplementedError as error:
            reply = NotImplementedError, str(error)
        except BaseException as error:  # A panic in Rust is no Exception.
            reply = RuntimeError, f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()
