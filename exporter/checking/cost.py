"""What quantising cost against the float model. This is reported, and decides no verdict."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from exporter._support.progress import announce
from exporter.errors import UsageError
from exporter.execution.program import EntriesProgram, Program
from exporter.frontend import structure
from exporter.frontend.quantization import Inputs, Quantized, is_quantized, quantize
from exporter.frontend.sandbox import sandbox

from .report import Cost, Report

# Runs a model on the check's inputs, and gives its float results by name.
Results = dict[str, list[torch.Tensor]]
Run = Callable[[Callable[..., Any]], Results]


def run_on(calls: Sequence[Inputs]) -> Run:
    def run(model: Callable[..., Any]) -> Results:
        found: Results = {}
        for call in calls:
            with sandbox(model, call), torch.no_grad():
                for name, tensor in structure.flatten(model(*call[0], **call[1]), "output")[0].items():
                    if tensor.is_floating_point() and tensor.numel():
                        found.setdefault(name, []).append(tensor.clone())
        return found

    return run


def _cost(name: str, exact: list[torch.Tensor], rounded: list[torch.Tensor]) -> Cost:
    pairs = [
        (one.double(), other.double())
        for one, other in zip(exact, rounded, strict=True)
        if one.shape == other.shape
    ]
    signal = sum(float(one.nan_to_num(0, 0, 0).square().sum()) for one, _ in pairs)
    noise = sum(float((one - other).nan_to_num(0, 0, 0).square().sum()) for one, other in pairs)
    rows = [(one.argmax(-1) == other.argmax(-1)).flatten() for one, other in pairs if one.dim() in (2, 3)]
    decibels = math.inf if not noise else 10 * math.log10(signal / noise) if signal else -math.inf
    return Cost(name, decibels, float(torch.cat(rows).double().mean()) if rows else None)


def quantized_behind(program: Program | EntriesProgram, model: Any) -> Quantized | None:
    """What the option `quantize` made of the model, unless the model is quantised already."""
    if (own := program.quantized) and (model is own.model or model is own.float_model):
        return own
    is_one = isinstance(program, Program)
    manifest = (
        program.manifest if isinstance(program, Program) else next(iter(program.manifest.entries.values()))
    )
    options = manifest.options or {}
    if not options.get("quantize") or is_quantized(model):
        return None
    if options["quantize"] == "int8" and is_one:
        raise UsageError(
            "the program was calibrated at export, so only the model that was quantised then can judge it: "
            "check the program that `export` returns, or give its `quantized.model`"
        )
    return quantize(model, options["quantize"], options["keep_f32"], None)


def with_costs(report: Report, quantized: Quantized | None, calls: Sequence[Inputs]) -> Report:
    if quantized is None:
        return report
    announce("comparing the quantised model with the float one")
    exact, rounded = map(run_on(calls), (quantized.float_model, quantized.model))
    found = (_cost(name, *pair) for name, *pair in zip(exact, exact.values(), rounded.values(), strict=False))
    return dataclasses.replace(report, costs=tuple(found))


def ranked_layers(quantized: Quantized, run: Run) -> list[Cost]:
    """What each layer costs the first result if it alone is quantised, the costliest first."""

    def each_layer(exact: list[torch.Tensor]) -> Iterator[Cost]:
        for layer in quantized.layers:
            announce(f"quantising only {layer}")
            yield _cost(layer, exact, next(iter(run(quantized.with_only(layer)).values())))

    results = list(run(quantized.float_model).values())
    return sorted(each_layer(results[0]), key=lambda cost: cost.decibels) if results else []
