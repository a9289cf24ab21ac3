"""Times each job at one size and at ten times that size, where it should take about ten times as long."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import click
import torch

import exporter

Job: TypeAlias = Callable[[], object]
FACTOR = 10


@dataclass(frozen=True)
class Case:
    # Does the untimed preparation for a size, and gives the job to time.
    prepare: Callable[[int], Job]
    size: int
    unit: str
    repeats: int = 5


def _increment(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.add_(1)


def _separate(count: int) -> list[torch.Tensor]:
    return [torch.zeros(4) for _ in range(count)]


def _columns(count: int) -> list[torch.Tensor]:
    """Views that interleave in one storage, and share no element."""
    return list(torch.zeros(4, count).unbind(1))


def _call_in_place(tensors: list[torch.Tensor]) -> Job:
    run = exporter.export(_increment, (tensors,), target="onnx").compile()
    return lambda: run(tensors)


def _export_updated_buffers(count: int) -> Job:
    class Counters(torch.nn.Module):
        def forward(self) -> None:
            _increment(list(self.buffers()))

    model = Counters().eval()
    for index, column in enumerate(_columns(count)):
        model.register_buffer(f"counter{index}", column)
    return lambda: exporter.export(model, (), target="onnx")


def _call_lstm(length: int, gradients: bool) -> Job:
    model, x = torch.nn.LSTM(32, 64).eval(), torch.randn(length, 4, 32)
    export = exporter.export_gradients if gradients else exporter.export
    run = export(model, (x,), target="onnx").compile(options={"threads": "1"})
    return lambda: run(x)


def _export_frames(samples: int, target: str) -> Job:
    def frames(signal: torch.Tensor) -> torch.Tensor:
        return signal.unfold(0, min(400, samples), 160).square()

    signal = torch.randn(samples, requires_grad=True)
    return lambda: exporter.export_gradients(frames, (signal,), target=target).text


CASES = {
    "onnx-lstm": Case(lambda length: _call_lstm(length, gradients=False), 400, "steps"),
    "onnx-lstm-gradients": Case(lambda length: _call_lstm(length, gradients=True), 400, "steps"),
    "tosa-unfold-gradient": Case(
        lambda samples: _export_frames(samples, "tosa"), 160_000, "samples", repeats=1
    ),
    "tpu-unfold-gradient": Case(
        lambda samples: _export_frames(samples, "tpu-top"), 160_000, "samples", repeats=1
    ),
    "call-in-place": Case(lambda count: _call_in_place(_separate(count)), 200, "inputs"),
    "call-in-place-views": Case(lambda count: _call_in_place(_columns(count)), 200, "inputs"),
    "export-updated-views": Case(_export_updated_buffers, 200, "buffers", repeats=1),
}


def _seconds(case: Case, size: int) -> float:
    """The least CPU time of several runs."""
    job, times = case.prepare(size), []
    for _ in range(case.repeats):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times)


@click.command(help=__doc__)
@click.option("--case", "names", multiple=True, type=click.Choice(list(CASES)), help="By default, all.")
def main(names: tuple[str, ...]) -> None:
    for name in names or CASES:
        case = CASES[name]
        case.prepare(max(case.size // FACTOR, 2))()  # Pays for the imports.
        small, large = _seconds(case, case.size), _seconds(case, FACTOR * case.size)
        click.echo(
            f"{name:24} {case.size:>7,} {case.unit:8} {small * 1e3:9.1f} ms"
            f"   at {FACTOR} times the size {large * 1e3:9.1f} ms   {large / small:5.1f}x"
        )


if __name__ == "__main__":
    main()
