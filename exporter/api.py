"""The functions that export a model."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Unpack

import torch

from exporter.artifact.generation import GeneratorParts
from exporter.compiler.entries import EntriesStages
from exporter.compiler.options import ExportKeywords, ExportOptions
from exporter.compiler.quantizing import ONLY_FOR_INFERENCE, quantize_for
from exporter.compiler.stages import Stages, collector_paused
from exporter.errors import SizeLimit, UsageError
from exporter.execution.compiled import CompiledGradients, CompiledProgram
from exporter.execution.entries import CompiledEntries
from exporter.execution.generation.generator import Generator
from exporter.execution.program import EntriesProgram, Program
from exporter.execution.train_step import TrainStep
from exporter.frontend.capture import Captured, capture_forward, capture_gradients
from exporter.frontend.capture.entries import Example, capture_entries, examples_of
from exporter.frontend.capture.training import StepSettings, ambient_autocast, capture_train_step
from exporter.frontend.quantization import Quantized
from exporter.frontend.signatures import Arguments, DynamicShapes, LossFunction, Model
from exporter.frontend.structure import split_call
from exporter.frontend.tensors import dtype_name


def export(
    model: Model,
    args: Arguments,
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: DynamicShapes = None,
    calibration: Iterable[Arguments | Mapping[str, object]] | None = None,
    **options: Unpack[ExportKeywords],
) -> Program[CompiledProgram]:
    """Export a module, a function of tensors, an FX GraphModule or an ExportedProgram.

    `dynamic_shapes` has torch.export's form, and a size may also be given as a plain name.
    `calibration` has the calls, each a tuple of arguments or a dict of keywords, from which `quantize="int8"`
    learns the ranges of the activations. Without it, the example serves.
    """
    chosen = ExportOptions(**options)
    calls = None if calibration is None else [split_call(each) for each in calibration]
    quantized = quantize_for(model, chosen, (args, kwargs), calls, dynamic_shapes)
    model = quantized.model if quantized else model
    return _export(chosen, functools.partial(capture_forward, model, args, kwargs, dynamic_shapes), quantized)


def export_gradients(
    model: Model,
    args: Arguments,
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: DynamicShapes = None,
    loss_scale: float = 1.0,
    trust_exported_program: bool = False,
    **options: Unpack[ExportKeywords],
) -> Program[CompiledGradients]:
    """Export the outputs together with the gradients of the trainable parameters and inputs."""
    require_trust(model, trust_exported_program)
    return _export(
        ExportOptions(**options),
        functools.partial(capture_gradients, model, args, kwargs, dynamic_shapes, loss_scale),
    )


def export_train_step(
    model: Model,
    loss_fn: LossFunction | None,
    optimizer: torch.optim.Optimizer,
    args: Arguments,
    labels: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: DynamicShapes = None,
    gradients: bool = False,
    clip_grad_norm: float | None = None,
    clip_grad_value: float | None = None,
    autocast: torch.dtype | None = None,
    loss_scale: float = 1.0,
    accumulate: int = 1,
    trust_exported_program: bool = False,
    **options: Unpack[ExportKeywords],
) -> Program[TrainStep]:
    """Export `loss_fn(model(*args, **kwargs), labels)`, its backward pass and the optimizer's update as one.

    With `loss_fn=None` the model returns its loss, or an object with `.loss`. `gradients` adds the (clipped)
    gradients to the results. `autocast` covers the model and the loss, and defaults to the one in force.
    With `accumulate=N`, the optimizer steps on every Nth call, with the mean of the N calls' gradients.
    """
    require_trust(model, trust_exported_program)
    mixed = ambient_autocast() if autocast is None else dtype_name(autocast)
    settings = StepSettings(clip_grad_norm, clip_grad_value, mixed, gradients, loss_scale, accumulate)
    return _export(
        ExportOptions(**options),
        functools.partial(
            capture_train_step, model, loss_fn, optimizer, args, labels, kwargs, dynamic_shapes, settings
        ),
    )


def export_entries(
    model: torch.nn.Module,
    entries: Mapping[str, Arguments | Mapping[str, object]],
    *,
    dynamic_shapes: Mapping[str, DynamicShapes] | None = None,
    **options: Unpack[ExportKeywords],
) -> EntriesProgram[CompiledEntries]:
    """Export several methods of one module, which share its weights and its state.

    Args:
        entries: For each method's name, its example inputs: a tuple of arguments or a dict of keywords.
        dynamic_shapes: For each method that has dynamic sizes, those sizes in the form that `export` takes.
    """
    chosen = ExportOptions(**options)
    quantized = quantize_for(model, chosen)
    return _export_entries(
        chosen, examples_of(quantized.model if quantized else model, entries, dynamic_shapes), quantized
    )


def export_generator(
    model: torch.nn.Module,
    *,
    max_length: int | None = None,
    batch_size: int = 1,
    chunk: int | None = None,
    max_source_length: int | None = None,
    tokenizer: object = None,
    **options: Unpack[ExportKeywords],
) -> EntriesProgram[Generator]:
    """Export a transformers model that generates, with a cache of fixed size that is updated in place.

    Args:
        model: A decoder-only, encoder-decoder or speech model that has `generate`.
        max_length: The most tokens in a sequence, with its prompt. The default is 512, or the model's own
            limit if that is lower.
        batch_size: The rows of each call. A larger batch runs in groups, and a smaller one is filled up.
        chunk: The tokens of a prompt that one call takes. The default is 32, 8 with recurrent layers, and 4
            after an encoder.
        max_source_length: The most tokens for a text encoder. The default is `max_length`.
        tokenizer: A tokenizer or a processor, to save with the artifact for `export-mlir generate`.
    """
    from exporter.frontend.generation import Sizes, plan_generator, text_files

    chosen = ExportOptions(**options)
    _ = chosen.resolved_target
    files = {} if tokenizer is None else text_files(tokenizer)
    quantized = quantize_for(model, chosen)
    plan = plan_generator(
        quantized.model if quantized else model, Sizes(max_length, batch_size, chunk, max_source_length)
    )
    with torch.no_grad():
        return _export_entries(chosen, plan.examples, quantized, plan.parts(files))


def _export_entries(
    options: ExportOptions,
    examples: Mapping[str, Example],
    quantized: Quantized | None,
    additions: GeneratorParts | None = None,
) -> EntriesProgram:
    _ = options.resolved_target
    with collector_paused():
        captures = capture_entries(examples, options.assume_example_path)
        for captured in captures.values():
            captured.notices += quantized.notices if quantized else ()
        stages = EntriesStages(captures, options, additions)
        program: EntriesProgram = EntriesProgram(stages.artifact, stages.weights)
    program.quantized = quantized
    for limit in stages.size_limits:
        warnings.warn(limit, SizeLimit, stacklevel=3)
    return program


def _export(
    options: ExportOptions, capture: Callable[..., Captured], quantized: Quantized | None = None
) -> Program:
    if options.quantize and not quantized:
        raise UsageError(ONLY_FOR_INFERENCE)
    _ = options.resolved_target  # An unknown target is refused before the model is traced.
    with collector_paused():
        captured = capture(assume_example_path=options.assume_example_path)
        captured.notices += quantized.notices if quantized else ()
        stages = Stages(captured, options)
        program = Program.of(stages)
    program.quantized = quantized
    for limit in stages.size_limits:
        warnings.warn(limit, SizeLimit, stacklevel=3)
    return program


def require_trust(model: Model, trusted: bool, option: str = "trust_exported_program=True") -> None:
    """Refuses the gradients of an ExportedProgram. `option` is how the caller's user would allow them."""
    if isinstance(model, torch.export.ExportedProgram) and not trusted:
        raise UsageError(
            "an ExportedProgram has lost its custom backward functions and may have lost its weight tying, "
            "so its gradients can differ from the original model's, and the check cannot tell.\n"
            f"Export the original model, or pass {option} if the model has neither."
        )
