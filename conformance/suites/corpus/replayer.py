"""Replays a frozen conformance corpus against a runtime. Needs only Python and NumPy.

    python replay.py --runtime package.module:object
    python replay.py --runtime-command 'CMD {module} {inputs} {outputs}'

Exit codes: 0 no case failed; 1 a case failed; 2 a bad call or corpus, a runtime that cannot start, or no
case that passed.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import fnmatch
import functools
import importlib
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from exporter.checking.compare import INCONCLUSIVE, PASS, Comparison, Expectation, compare, worst_verdict

CORPUS_VERSION = 1
INDEX_FILE = "corpus.json"
EXPECTATION_FIELDS = ("values", "relative", "absolute", "doubt")
START_TIMEOUT = 600
DECLINED_STATUS = 77
RUNTIME_PRECISIONS = ("tf32", "bf16", "f16")


class IndexedCase(TypedDict):
    name: str
    folder: str  # Relative to the corpus.
    calls: int
    operators: list[str]
    dtype: str
    mode: str
    facts: list[dict[str, Any]]


class Index(TypedDict):
    """corpus.json. It is a TypedDict because this script runs where msgspec is not installed."""

    version: int
    target: str
    versions: dict[str, str]
    cases: list[IndexedCase]


class CannotReplay(Exception):
    """The corpus is damaged, or the runtime cannot start."""


class Failed(Exception):
    """A case has not passed. The arguments are its verdict and the reason."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CannotReplay(f"cannot read {path}: {type(error).__name__}: {error}") from None
    except RecursionError:
        raise CannotReplay(f"cannot read {path}: it is nested too deep") from None


def inside(folder: Path, relative: str) -> Path:
    if folder.resolve() not in (folder / relative).resolve().parents:
        raise CannotReplay(f"the path {relative!r} leads outside {folder}")
    return folder / relative


def read_index(corpus: Path, patterns: list[str]) -> Index:
    """The index, with only the cases whose name or operator fits a pattern, if any is given."""
    with reading(corpus / INDEX_FILE):
        index: Index = json.loads(inside(corpus, INDEX_FILE).read_bytes())
        if index["version"] > CORPUS_VERSION:
            raise CannotReplay(
                f"{corpus} has format version {index['version']}; this replayer reads up to {CORPUS_VERSION}"
            )
        index["target"] = str(index["target"])
        index["cases"] = [
            case
            for case in index["cases"]
            if any(fnmatch.filter([case["name"], *case["operators"]], each) for each in patterns or ["*"])
        ]
        for case in index["cases"]:
            for path in inside(corpus, case["folder"]).rglob("*"):
                inside(corpus, str(path.relative_to(corpus)))
    if not index["cases"]:
        raise CannotReplay(f"{corpus} has no case{' that fits ' * bool(patterns)}{', '.join(patterns)}")
    return index


def expected_file(call: int, precision: str | None) -> str:
    return f"expected{call}.{precision}.npz" if precision else f"expected{call}.npz"


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        return {
            name[: -len(".npy")]: np.lib.format.read_array(archive.open(name), allow_pickle=False)
            for name in archive.namelist()
        }


def widened(array: np.ndarray, dtype: str) -> np.ndarray:
    """A result as NumPy alone can compute with it. bfloat16 may come as its bits."""
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if dtype == "bfloat16" and array.dtype.name in ("bfloat16", "uint16", "void16"):
        bits = array.reshape(-1).view(np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).reshape(array.shape)
    if array.dtype.name != dtype:
        raise Failed("runtime-error", f"a result is {array.dtype}, but the manifest says {dtype}")
    return array


class Output(NamedTuple):
    name: str
    dtype: str
    padded: bool = False  # The output's size depends on data, and the padding past it means nothing.


def _compared(result: Any, output: Output, expectation: Expectation) -> Comparison:
    array, shape = widened(np.asarray(result), output.dtype), expectation.values.shape
    if output.padded and array.ndim >= len(shape):
        array = array[tuple(map(slice, shape))]
    return compare(array, expectation)


def judge(results: Any, outputs: list[Output], expected: list[Expectation]) -> tuple[str, str]:
    """The verdict on one call, and why."""
    if not isinstance(results, (list, tuple)) or len(results) != len(outputs):
        raise Failed("runtime-error", f"the runtime did not give a list of {len(outputs)} results")
    found = {output.name: _compared(results[at], output, expected[at]) for at, output in enumerate(outputs)}
    verdict = worst_verdict(each.verdict for each in found.values())
    details = [f"{name}: {each.detail}" for name, each in found.items() if each.verdict == verdict != PASS]
    return verdict, "; ".join(details[:3])


class FrozenCase:
    def __init__(self, folder: Path, calls: int, precision: str | None = None) -> None:
        self.artifact, self._precision = folder / "artifact", precision
        self.deciding_call = 0  # In the latest replay, the call that raised or that gave the verdict.
        if precision and not (folder / expected_file(0, precision)).exists():
            raise CannotReplay(f"{folder} has no tolerances for {precision}; freeze the corpus again")
        with reading(folder):
            manifest = json.loads((self.artifact / "manifest.json").read_bytes())
            self.module = inside(self.artifact, manifest["module"])
            self.input_dtypes = [spec["dtype"] for spec in manifest["inputs"]]
            self._outputs = [
                Output(spec["name"], spec["dtype"], spec.get("logical_shape") is not None)
                for spec in manifest["outputs"]
            ]
            self.calls = [self._read_call(folder, call) for call in range(calls)]
        if not self.calls:
            raise CannotReplay(f"{folder} has no call to check")

    def _read_call(self, folder: Path, call: int) -> tuple[list[np.ndarray], list[Expectation]]:
        inputs = read_npz(folder / f"inputs{call}.npz")
        stored = read_npz(folder / expected_file(call, self._precision))
        expected = [
            Expectation.from_arrays({field: stored[f"{field}_{position}"] for field in EXPECTATION_FIELDS})
            for position in range(len(self._outputs))
        ]
        return [inputs[f"arr_{position}"] for position in range(len(self.input_dtypes))], expected

    def replay(self, function: Callable[[list[np.ndarray]], Any]) -> tuple[str, str]:
        """`function` gets the entry's arguments as they are stored: bfloat16 as its uint16 bits."""
        found = []
        for call, (inputs, expected) in enumerate(self.calls):
            self.deciding_call = call
            found.append(judge(function(inputs), self._outputs, expected))
        verdicts = [verdict for verdict, _ in found]
        self.deciding_call = verdicts.index(worst_verdict(verdicts))
        return found[self.deciding_call]


def command_function(words: list[str], options: dict[str, str], case: FrozenCase) -> Callable[..., Any]:
    variables = {"EXPORT_MLIR_OPTION_" + re.sub(r"\W", "_", key).upper(): options[key] for key in options}

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory() as scratch:
            inputs, outputs = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
            np.savez(inputs, *arrays)
            paths = {"module": case.module, "folder": case.artifact, "inputs": inputs, "outputs": outputs}
            pattern = r"\{(module|folder|inputs|outputs)\}"
            command = [re.sub(pattern, lambda match: str(paths[match[1]]), word) for word in words]
            done = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env={**os.environ, **variables}
            )
            if done.returncode:
                reason = f"exit status {done.returncode}: {done.stdout[-500:].decode(errors='replace')}"
                verdict = "unsupported" if done.returncode == DECLINED_STATUS else "runtime-error"
                raise Failed("crash" if done.returncode < 0 else verdict, reason.strip())
            stored = read_npz(outputs)
            return [stored[f"arr_{position}"] for position in range(len(stored))]

    return run


def object_function(vendor: Any, options: dict[str, str], case: FrozenCase) -> Callable[..., Any]:
    function = vendor.compile(case.artifact, dict(options))

    def typed(array: np.ndarray, dtype: str) -> np.ndarray:
        with contextlib.suppress(ImportError):
            if dtype == "bfloat16":
                return array.view(importlib.import_module("ml_dtypes").bfloat16)
        return array

    return lambda arrays: function([typed(arrays[at], dtype) for at, dtype in enumerate(case.input_dtypes)])


def open_runtime(arguments: argparse.Namespace) -> Callable[[FrozenCase], Callable[..., Any]]:
    options = dict(option.partition("=")[::2] for option in arguments.runtime_option)
    if arguments.runtime_command:
        words = shlex.split(arguments.runtime_command)
        if "{outputs}" not in arguments.runtime_command or not shutil.which(words[0]):
            raise ValueError("the command must begin with a program that exists, and name {outputs}")
        return functools.partial(command_function, words, options)
    sys.path.append(os.getcwd())
    module, _, attributes = arguments.runtime.partition(":")
    vendor: Any = functools.reduce(
        getattr, filter(None, attributes.split(".")), importlib.import_module(module)
    )
    vendor = vendor() if isinstance(vendor, type) else vendor
    if not hasattr(vendor, "compile"):
        raise ValueError("the runtime has no method compile(folder, options)")
    return functools.partial(object_function, vendor, options)


def end_group(leader: int) -> None:
    with contextlib.suppress(OSError, AttributeError):
        os.killpg(leader, signal.SIGKILL)


def serve(connection: Any, arguments: argparse.Namespace, scratch: str) -> None:
    """The runtime lives in a process of its own, so that its crash or hang is a verdict."""

    def follow_parent(parent: Any) -> None:
        parent.join()
        end_group(os.getpid())

    if hasattr(os, "setsid"):
        os.setsid()
    tempfile.tempdir = scratch
    threading.Thread(target=follow_parent, args=[multiprocessing.parent_process()], daemon=True).start()
    try:
        compile_case = open_runtime(arguments)
    except Exception as error:
        connection.send(("fatal", f"the runtime cannot start: {type(error).__name__}: {error}"))
        return
    connection.send((PASS, ""))
    while True:
        folder, calls = connection.recv()
        try:
            case = FrozenCase(folder, calls, arguments.runtime_precision)
            connection.send(case.replay(compile_case(case)))
        except CannotReplay as error:
            connection.send(("fatal", str(error)))
        except Failed as error:
            connection.send(error.args)
        except NotImplementedError as error:
            connection.send(("unsupported", f"the runtime declines the program: {error}"))
        except Exception as error:
            connection.send(("runtime-error", f"{type(error).__name__}: {error}"))


class RuntimeProcess:
    def __init__(self, arguments: argparse.Namespace, scratch: str) -> None:
        self._arguments, self._scratch = arguments, scratch
        self._process: Any = None

    def replay(self, folder: Path, calls: int) -> tuple[str, str]:
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(target=serve, args=(theirs, self._arguments, self._scratch))
            process.start()
            self._process = process
            theirs.close()
            verdict, detail = self._receive(START_TIMEOUT)
            if verdict != PASS:
                raise CannotReplay(f"the runtime cannot start: {detail}")
        self._connection.send((folder, calls))
        return self._receive(self._arguments.timeout)

    def _receive(self, timeout: float) -> tuple[str, str]:
        try:
            if not self._connection.poll(timeout):
                self.stop()
                return "timeout", f"no answer within {timeout:g} s"
            verdict, detail = self._connection.recv()
        except (EOFError, OSError):
            return "crash", f"the runtime's process ended with status {self.stop()}"
        if verdict == "fatal":
            raise CannotReplay(detail)
        return verdict, detail

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        end_group(process.pid)
        process.kill()
        process.join()
        return int(process.exitcode)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "corpus",
        nargs="?",
        type=Path,
        default=Path(__file__).parent,
        help="the corpus (default: this folder)",
    )
    runtime = parser.add_mutually_exclusive_group(required=True)
    runtime.add_argument(
        "--runtime", metavar="package.module:object", help="an object with compile(folder, options)"
    )
    runtime.add_argument("--runtime-command", metavar="COMMAND", help="a command that runs one call")
    parser.add_argument(
        "--runtime-option",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="an option for the runtime; repeatable",
    )
    parser.add_argument(
        "--runtime-precision", choices=RUNTIME_PRECISIONS, help="what the runtime computes float32 in"
    )
    parser.add_argument(
        "--only",
        metavar="PATTERN",
        action="append",
        default=[],
        help="run only the cases or operators that match",
    )
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=60, help="the limit for each case (default: 60)"
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="write each case's verdict here")
    return parser.parse_args()


def replay_corpus(arguments: argparse.Namespace, results: list[dict[str, str]]) -> None:
    corpus = arguments.corpus.absolute()
    cases = read_index(corpus, arguments.only)["cases"]
    with tempfile.TemporaryDirectory() as scratch:
        runtime = RuntimeProcess(arguments, scratch)
        try:
            for case in cases:
                verdict, detail = runtime.replay(corpus / case["folder"], case.get("calls", 0))
                results.append(
                    {"case": case["name"], "folder": case["folder"], "verdict": verdict, "detail": detail}
                )
                if verdict != PASS:
                    print(f"{verdict}: {case['name']} ({case['folder']}): {detail}", flush=True)
        finally:
            runtime.stop()


def main() -> int:
    arguments = parse_arguments()
    results: list[dict[str, str]] = []
    status = 0
    try:
        replay_corpus(arguments, results)
    except CannotReplay as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        status = 130
    counts = collections.Counter(result["verdict"] for result in results)
    others = [f", {number} {verdict}" for verdict, number in sorted(counts.items()) if verdict != PASS]
    print(f"{counts[PASS]} of {len(results)} cases passed{''.join(others)}{' (interrupted)' * bool(status)}")
    if arguments.json:
        document = {"version": CORPUS_VERSION, "complete": not status, "results": results}
        arguments.json.write_text(json.dumps(document, indent=1))
    has_failure = bool(counts.keys() - {PASS, INCONCLUSIVE, "unsupported"})
    return status or (1 if has_failure else 0 if counts[PASS] else 2)


if __name__ == "__main__":
    sys.exit(main())
