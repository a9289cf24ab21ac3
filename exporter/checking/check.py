"""The public `check`: compares a program of any kind with the eager model."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from exporter.errors import MissingKernel, Recompiled, UsageError
from exporter.execution.program import EntriesProgram, Program
from exporter.frontend.methods import Method
from exporter.frontend.signatures import Arguments, LossFunction, Model
from exporter.runtimes import RuntimeSpec, get_runtime
from exporter.runtimes.precision import with_precision

from .baseline import Baseline, calls_of, given_calls
from .calls import Calls, initial_seed
from .cost import quantized_behind, with_costs
from .entry_calls import SeriesCalls, series_of
from .fast_path import fast_path_note
from .further_calls import FurtherCalls
from .report import Report
from .training import check_training
from .training_calls import Training

# Only ONNX Runtime lacks kernels, and the reference evaluator has them all.
SECOND_RUNTIME = "onnx-reference"
ON_SECOND_RUNTIME = f"the check ran on {SECOND_RUNTIME}"


def check(
    program: Program | EntriesProgram,
    model: Model,
    args: Arguments | Mapping[str, object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    runtime: RuntimeSpec = None,
    options: Mapping[str, str] | None = None,
    runtime_precision: str | None = None,
    other_inputs: Iterable[Arguments | Mapping[str, object]] = (),
    explore: bool = True,
    seed: int = 0,
    loss_fn: LossFunction | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    labels: object = None,
    steps: int | None = None,
) -> Report:
    """Run the program and the eager model on the same inputs, and compare outputs, gradients and updates.

    The model, the optimizer and the inputs are left unchanged.

    Args:
        program: An exported or loaded program: a forward pass, gradients, a training step, entries or a
            generator.
        model: The model that `program` was exported from.
        args: The positional arguments of the first call. For entries, a dict of each entry's inputs, which is
            gone through twice, or a list of `(name, inputs)`. For a generator, a prompt, as the tensors that
            `generate` takes; it may be left out.
        kwargs: The keyword arguments of the first call.
        runtime: A built-in runtime's name, an entry point, "package.module:object" or a vendor's runtime
            object. By default, the default runtime of the program's target. If ONNX Runtime then lacks a
            kernel, the check uses `onnx-reference`, and says so in a note.
        options: The runtime's own options.
        runtime_precision: "tf32", "bf16" or "f16", if the runtime computes float32 in that. Results are then
            judged at that precision.
        other_inputs: Further calls, each a tuple of arguments or a dict of keyword arguments. State carries
            over from call to call. For a training step, each may end with its own labels.
        explore: Adds calls at the least, an odd and a larger value of each dynamic size, and on other data
            where the model branches. A training step gets none. A generator gets a prompt of one token, a
            padded batch and a prompt that fills the cache.
        seed: Seeds the random cotangents that gradients are checked with.
        loss_fn: For a training step, the loss function that it was exported with.
        optimizer: For a training step, the optimizer that it was exported with.
        labels: For a training step with a `loss_fn`, the labels of the first batch.
        steps: How many training steps to check. By default one for each batch, and at least two. For a
            generator, how many tokens to check after each prompt; by default six.

    Returns:
        A report with one row for each compared tensor. A wrong result does not raise: read `Report.passed`.

    Raises:
        UsageError: The arguments do not fit the program.
        ModelError: The model fails in eager PyTorch.
        RuntimeFailure: The runtime cannot compile or run the program.
        RuntimeUnavailable: The runtime cannot start on this machine.
    """
    others = list(other_inputs)
    quantized = quantized_behind(program, model)
    model = quantized.model if quantized else model

    def check_on(runtime: RuntimeSpec, options: Mapping[str, str] | None) -> Report:
        if runtime_precision is not None:
            runtime = with_precision(get_runtime(runtime, program.manifest.target), runtime_precision)
        if isinstance(program, EntriesProgram):
            given = [each for each in (args, kwargs) if each is not None and not _is_empty(each)]
            several, notes = _calls_on_entries(program, model, given, others, steps, explore, seed)
            report = _with_notes(Baseline(several).check(program, runtime, options), notes)
            prompts = [((), {**each, "use_cache": False}) for each in several.inputs[:3]]
            return with_costs(report, quantized if program.manifest.generation else None, prompts)
        if program.manifest.kind != "train_step":
            calls = calls_of(program, model, args, kwargs, others, seed)
            notes = list(filter(None, [fast_path_note(calls)])) if explore else []
            if explore:
                further = FurtherCalls(calls)
                calls.add_calls(further.inputs)
                notes += further.notes
            report = _with_notes(Baseline(calls).check(program, runtime, options), notes)
            return with_costs(report, quantized, given_calls(program, args, kwargs, others))
        training = Training.of(program, model, loss_fn, optimizer)
        first = training.batch(args, kwargs, labels)
        return check_training(program, training, first, others, steps, runtime, options)

    with warnings.catch_warnings(action="ignore", category=Recompiled):  # The report has a note on that.
        try:
            return check_on(runtime, options)
        except MissingKernel as error:
            if runtime is not None:
                raise
            note = f"{ON_SECOND_RUNTIME}, since {error}"
        report = check_on(SECOND_RUNTIME, None)
    return _with_notes(report, [note])


def _with_notes(report: Report, notes: Iterable[str | None]) -> Report:
    return dataclasses.replace(report, notes=(*report.notes, *filter(None, notes)))


def _is_empty(inputs: object) -> bool:
    return isinstance(inputs, (tuple, list, Mapping)) and not inputs


def _calls_on_entries(
    program: EntriesProgram,
    model: Any,
    given: list[Any],
    others: list[Any],
    steps: int | None,
    explore: bool,
    seed: int,
) -> tuple[Calls, list[str]]:
    manifest = program.manifest
    if len(given) > 1:
        raise UsageError("give the inputs of entries or of a generator as args or as kwargs, not as both")
    if manifest.generation:
        from .generation import GenerationCalls, probes_of  # Imports transformers.

        return GenerationCalls(
            model, manifest, probes_of(manifest, model, given + others, steps, explore, seed)
        ), []
    series = [
        *series_of(manifest, given[0] if given else ()),
        *(series_of(manifest, others) if others else ()),
    ]
    methods = {name: Method.named(model, name) for name in manifest.entries}
    calls = SeriesCalls(methods, manifest, series, initial_seed(program))
    return calls, calls.explore() if explore else []
