"""Measures export time, latency and memory, each beside its alternative in the same run.

    python -m tools.benchmark_export [--part PART ...] [--model MODEL ...] [--torch-mlir PYTHON]

docs/reference/performance.md describes the parts.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import logging
import multiprocessing
import os
import re
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import exporter
from exporter.targets import TARGET_NAMES

from .benchmark_models import BUILDERS, NODES_PER_BLOCK, REAL_MODELS, build, stack

Row = dict[str, Any]
Writer = Callable[[Any, Any, Path], None]

_TORCH_MLIR_DIALECTS = {"stablehlo": "stablehlo", "linalg": "linalg-on-tensors", "tosa": "tosa"}
_CLOCK_VARIABLE = "BENCHMARK_CLOCK"  # Takes the choice to every process that measures.


def _ours(target: str, model: Any, inputs: Any, folder: Path) -> None:
    exporter.export(model, inputs, target=target).save(folder)


def _torch_onnx(model: Any, inputs: Any, folder: Path) -> None:
    folder.mkdir()
    torch.onnx.export(model, inputs, folder / "model.onnx", verbose=False)


def _torch_mlir(dialect: str, model: Any, inputs: Any, folder: Path) -> None:
    from torch_mlir import fx

    for module in model.modules():  # It fails on a buffer that is not in the state dict, as BERT has.
        module._non_persistent_buffers_set.clear()
    folder.mkdir()
    with (folder / "model.mlirbc").open("wb") as file:
        fx.export_and_import(model, *inputs, output_type=dialect).operation.write_bytecode(file)


def _bare_trace(model: Any, inputs: Any, folder: Path) -> None:
    from torch.fx.experimental.proxy_tensor import make_fx

    from exporter.frontend.torch_private import tracing_context

    def call(weights: Any, *inputs: Any) -> Any:
        return torch.func.functional_call(model, weights, inputs)

    with tracing_context(), torch.no_grad():
        make_fx(call, tracing_mode="fake")(
            dict(model.named_parameters()) | dict(model.named_buffers()), *inputs
        )


WRITERS: dict[str, Writer] = {
    "make_fx": _bare_trace,
    "torch.onnx": _torch_onnx,
    **{
        f"torch-mlir {dialect}": functools.partial(_torch_mlir, name)
        for dialect, name in _TORCH_MLIR_DIALECTS.items()
    },
    **{target: functools.partial(_ours, target) for target in TARGET_NAMES},
}


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def _in_new_process(settings: argparse.Namespace, function: Callable[..., Any], *arguments: Any) -> Any:
    """No measurement profits from the caches of another, or pays for its memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tools.benchmark_models"])
    with concurrent.futures.ProcessPoolExecutor(1, context, _start_worker, (settings.threads,)) as pool:
        return pool.submit(function, *arguments).result()


def _seconds(call: Callable[[], Any]) -> float:
    clock = time.process_time if os.environ.get(_CLOCK_VARIABLE) == "cpu" else time.perf_counter
    start = clock()
    call()
    return clock() - start


def time_export(writer: str, model: str | int) -> float:
    """A model is a name or a number of blocks. A tiny export comes first, to pay for the imports."""
    module, inputs = stack(model) if isinstance(model, int) else build(model)
    tiny, tiny_inputs = stack(1)
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[writer](tiny, tiny_inputs, Path(folder, "first"))
        return _seconds(lambda: WRITERS[writer](module, inputs, Path(folder, "timed")))


def _time_torch_mlir(python: str, writer: str, model: str) -> float:
    code = "import sys, tools.benchmark_export as b; print(b.time_export(*sys.argv[1:]))"
    done = subprocess.run(
        [python, "-c", code, writer, model], capture_output=True, text=True, cwd=Path(__file__).parents[1]
    )
    if done.returncode:
        print(f"{writer} failed on {model}: {done.stderr.strip()[-300:]}")
        return float("nan")
    return float(done.stdout.split()[-1])


def export_part(settings: argparse.Namespace) -> Iterator[Row]:
    for model in settings.model or REAL_MODELS:
        runs = {
            writer: functools.partial(_in_new_process, settings, time_export, writer, model)
            for writer in ("make_fx", "torch.onnx", *settings.target)
        }
        if settings.torch_mlir:
            for writer in (
                f"torch-mlir {target}" for target in settings.target if target in _TORCH_MLIR_DIALECTS
            ):
                runs[writer] = functools.partial(_time_torch_mlir, settings.torch_mlir, writer, model)
        rounds = [{writer: run() for writer, run in runs.items()} for _ in range(settings.repeats)]
        times = {writer: statistics.median(timings[writer] for timings in rounds) for writer in runs}
        for target in settings.target:
            row = {"model": model, "target": target, "ours s": times[target], "make_fx s": times["make_fx"]}
            rivals = {"torch.onnx": times["torch.onnx"], "torch-mlir": times.get(f"torch-mlir {target}")}
            for rival, seconds in rivals.items():
                row |= {
                    f"{rival} s": seconds or "",
                    f"{rival} / ours": seconds / times[target] if seconds else "",
                }
            yield row


def _interleaved(ours: Callable[[], Any], theirs: Callable[[], Any], runs: int) -> list[tuple[float, float]]:
    """Pairs of times. The two take turns to go first, after two runs each that do not count."""
    pairs = []
    for run in range(runs + 2):
        times = {call: _seconds(call) for call in ((ours, theirs) if run % 2 else (theirs, ours))}
        pairs.append((times[ours], times[theirs]))
    return pairs[2:]


def _summary(pairs: list[tuple[float, float]], rival: str) -> Row:
    ours, theirs = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles([a / b for a, b in pairs])
    return {"ours ms": ours, f"{rival} ms": theirs, "ratio": middle, "quartiles": f"{low:.3f}-{high:.3f}"}


def _require_agreement(ours: Any, theirs: Any) -> None:
    ours, theirs = torch.as_tensor(ours), torch.as_tensor(theirs).detach()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))


def _onnx_latency(name: str, settings: argparse.Namespace) -> Row:
    import onnxruntime

    model, inputs = build(name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or each slows the other down.

    def runner(folder: Path) -> Callable[[], Any]:
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feeds)[0]

    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        folders = {writer: Path(scratch, writer) for writer in ("onnx", "torch.onnx")}
        for writer, folder in folders.items():
            WRITERS[writer](model, inputs, folder)
        # Where a session's memory happens to lie changes its speed, so each round makes new ones.
        for turn in range(settings.repeats + 1):
            runners = {writer: runner(folders[writer]) for writer in sorted(folders, reverse=turn % 2 == 1)}
            _require_agreement(runners["onnx"](), runners["torch.onnx"]())
            pairs += _interleaved(runners["onnx"], runners["torch.onnx"], settings.runs)
    return {"model": name, **_summary(pairs, "torch.onnx")}


def latency_part(settings: argparse.Namespace) -> Iterator[Row]:
    rows = [
        _in_new_process(settings, _onnx_latency, name, settings) for name in settings.model or REAL_MODELS
    ]
    yield from rows
    mean = statistics.geometric_mean(row["ratio"] for row in rows)
    yield dict.fromkeys(rows[0], "") | {"model": "geometric mean", "ratio": mean}


def _against_eager(name: str, target: str, gradients: bool, settings: argparse.Namespace) -> Row:
    model, inputs = build(name)
    program = (exporter.export_gradients if gradients else exporter.export)(model, inputs, target=target)
    compiled = program.compile(options={"threads": str(settings.threads)})

    def eager() -> Any:
        with torch.set_grad_enabled(gradients):
            result = model(*inputs)
        if gradients:
            return result, torch.autograd.grad(result, list(model.parameters()), torch.ones_like(result))
        return result

    _require_agreement(*(result[0] if gradients else result for result in (compiled(*inputs), eager())))
    pairs = _interleaved(lambda: compiled(*inputs), eager, settings.runs)
    return {"model": name, "target": target, **_summary(pairs, "eager")}


def eager_part(settings: argparse.Namespace, gradients: bool = False) -> Iterator[Row]:
    for name in settings.model or REAL_MODELS:
        for target in settings.target:
            yield _in_new_process(settings, _against_eager, name, target, gradients, settings)


def _cost_of_checks(name: str, target: str, settings: argparse.Namespace) -> Row:
    from .unchecked import export_unchecked  # torch-mlir's environment lacks what this imports.

    model, inputs = build(name)
    programs = [exporter.export(model, inputs, target=target), export_unchecked(model, inputs, target)]
    pairs = []
    for turn in range(settings.repeats + 1):  # New sessions in each round, as in `_onnx_latency`.
        order = slice(None, None, -1 if turn % 2 else 1)
        compiled = [
            program.compile(options={"threads": str(settings.threads)}) for program in programs[order]
        ]
        checked, unchecked = (functools.partial(run, *inputs) for run in compiled[order])
        _require_agreement(checked(), unchecked())
        pairs += _interleaved(checked, unchecked, settings.runs)
    return {"model": name, "target": target, **_summary(pairs, "unchecked")}


def checks_part(settings: argparse.Namespace) -> Iterator[Row]:
    for name in settings.model or REAL_MODELS:
        for target in settings.target:
            yield _in_new_process(settings, _cost_of_checks, name, target, settings)


def depth_part(settings: argparse.Namespace) -> Iterator[Row]:
    for target in settings.target:
        before = None
        for nodes in (settings.nodes // 100, settings.nodes // 10, settings.nodes):
            seconds = _in_new_process(settings, time_export, target, nodes // NODES_PER_BLOCK)
            yield {
                "target": target,
                "nodes": nodes,
                "s": seconds,
                "growth": seconds / before if before else "",
            }
            before = seconds


def _resident_megabytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) // 1024


def _memory(name: str, target: str) -> Row:
    model, inputs = build(name)
    with tempfile.TemporaryDirectory() as scratch:
        loaded = _resident_megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        _ours(target, model, inputs, Path(scratch, "artifact"))
        peak = _resident_megabytes("VmHWM")
        program = exporter.load(Path(scratch, "artifact"))
        if runs := not program.artifact.missing_weights:
            with torch.no_grad():
                _require_agreement(program.compile()(*inputs), model(*inputs))
    row = {"model": name, "target": target, "loaded MB": loaded, "peak MB": peak, "extra MB": peak - loaded}
    return row | {"run": "agrees" if runs else "no weights"}


def memory_part(settings: argparse.Namespace) -> Iterator[Row]:
    for name in settings.model or (*REAL_MODELS, "3gb", "llama-7b-meta"):
        for target in settings.target:
            yield _in_new_process(settings, _memory, name, target)


PARTS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "export": export_part,
    "latency": latency_part,
    "eager": eager_part,
    "gradients": functools.partial(eager_part, gradients=True),
    "checks": checks_part,
    "depth": depth_part,
    "memory": memory_part,
}


def _print_table(rows: Iterator[Row]) -> None:
    for index, row in enumerate(rows):
        if index == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        cells = (
            f"{cell:#.4g}".rstrip(".") if isinstance(cell, float) else str(cell) for cell in row.values()
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS), help="the tables to make")
    parser.add_argument("--model", nargs="+", choices=BUILDERS, help="the models to measure")
    parser.add_argument(
        "--target",
        nargs="+",
        choices=TARGET_NAMES,
        default=["stablehlo", "onnx"],
        help="the targets to export to",
    )
    parser.add_argument(
        "--torch-mlir", metavar="PYTHON", help="the interpreter of an environment that has torch-mlir"
    )
    parser.add_argument(
        "--threads", type=int, default=os.cpu_count(), help="threads for eager and for each runtime"
    )
    parser.add_argument("--repeats", type=int, default=3, help="how often to time each export")
    parser.add_argument("--runs", type=int, default=10, help="timed calls of each compiled model")
    parser.add_argument("--nodes", type=int, default=50_000, help="the size of the deepest model")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy machine")
    settings = parser.parse_args()
    os.environ[_CLOCK_VARIABLE] = settings.clock
    if min(settings.threads, settings.repeats) < 1 or settings.runs < 2 or settings.nodes < 500:
        parser.error("it takes at least 1 thread, 1 repeat, 2 runs and 500 nodes")
    for part in settings.part:
        print(f"\n## {part}\n")
        _print_table(PARTS[part](settings))


if __name__ == "__main__":
    main()
