"""Finds a way to run a model on a fixed cache, and shows in eager PyTorch that the way is right.

How a model uses its cache is Python that no trace can vouch for. So each way, from the fastest on, is
rehearsed beside the model's own `generate`, and the first that gives the same logits is exported.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from torch import Tensor

from exporter._support.progress import announce
from exporter.artifact.generation import Generation, GeneratorParts
from exporter.artifact.sequences import Sequences
from exporter.errors import ModelError, Refusal, UnsupportedError, UsageError
from exporter.frontend.capture.entries import Example
from exporter.frontend.capture.refusals import summary
from exporter.frontend.modelfile.hub import config_inputs
from exporter.frontend.tensors import resized

from .caches import has_recurrent_layers
from .configs import described, is_whisper, position_limit, require_fixed_rotation
from .probes import Probe, probes
from .reference import eager_steps, quietly
from .steps import DecoderSteps, EncoderDecoderSteps, OwnStateSteps, ShiftingSteps

_DEFAULT_LENGTH = 512
_CHUNK, _RECURRENT_CHUNK, _CHUNK_AFTER_ENCODER = 32, 8, 4
_REHEARSED_STEPS = 3
# The root-mean-square difference of two eager runs that is put down to rounding, beside the logits' spread.
_ROUNDING = {torch.bfloat16: 0.15, torch.float16: 0.02}
_FLOAT32_ROUNDING = 3e-4
_SHARE_OF_OFFSET = 0.05  # Logits that lie close together, far from zero, are rounded by their size.


@dataclass(frozen=True)
class Sizes:
    """As the user gave them. None stands for the default."""

    max_length: int | None = None
    batch_size: int = 1
    chunk: int | None = None
    max_source_length: int | None = None

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            least = 2 if name == "max_length" else 1
            if (size is not None or name == "batch_size") and (type(size) is not int or size < least):
                raise UsageError(f"{name} must be a whole number of at least {least}, not {size!r}")


@dataclass(frozen=True)
class Plan:
    examples: dict[str, Example]
    generation: Generation
    notices: tuple[str, ...]

    def parts(self, files: Mapping[str, bytes]) -> GeneratorParts:
        return GeneratorParts(self.generation, files, self.notices)


def plan_generator(model: Any, sizes: Sizes) -> Plan:
    if not (isinstance(model, transformers.GenerationMixin) and model.can_generate()):
        raise UsageError(
            f"{type(model).__name__} cannot generate. Give a transformers model with a language-model head, "
            "such as one from AutoModelForCausalLM, or export methods of your own with export_entries"
        )
    if model.device.type == "meta":
        raise UsageError("a generator is rehearsed in eager PyTorch, so it needs real weights")
    announce("rehearsing generation")
    with torch.no_grad(), torch.random.fork_rng([]), quietly():
        steps = _first_that_works(model, sizes)
    return Plan(steps.examples(), steps.generation, tuple(_notices(steps, sizes)))


def _first_that_works(model: Any, sizes: Sizes) -> DecoderSteps:
    limit = position_limit(model)
    wanted = sizes.max_length or min(_DEFAULT_LENGTH, limit or _DEFAULT_LENGTH)
    require_fixed_rotation(model, wanted)
    problems = []
    # Some models have tables and masks that end at their limit, and others go on beyond it.
    lengths = dict.fromkeys((wanted, min(wanted, limit or wanted)))
    for kind, length in itertools.product(_kinds(model), lengths):
        source = _source(model, sizes, length)
        for generation in _ways(model, sizes, length, kind):
            tests = probes(model, generation, source, _REHEARSED_STEPS, 0, fills=False)
            expected = [_reference(model, probe) for probe in tests]
            try:
                steps = kind(model, generation, source) if source else kind(model, generation)
                steps.allocate()
                found = (_difference(steps, source, *pair) for pair in zip(tests, expected, strict=True))
                problem = next(filter(None, found), "")
            except Exception as error:
                problem = f"it raises {summary(error).splitlines()[0]:.200}"
            if not problem:
                return steps
            problems.append(problem)
    # A way that ran says more about the model than one that does not fit it at all.
    _refuse(model, min(problems, key=lambda problem: problem.startswith("it raises")))


def _kinds(model: Any) -> list[Any]:
    return (
        [EncoderDecoderSteps]
        if model.config.is_encoder_decoder
        else [DecoderSteps, OwnStateSteps, ShiftingSteps]
    )


def _ways(model: Any, sizes: Sizes, length: int, kind: type) -> Iterator[Generation]:
    generation = described(model, length, sizes.batch_size)
    is_recurrent = kind is OwnStateSteps or has_recurrent_layers(model.config)
    usual = (
        _CHUNK_AFTER_ENCODER if kind is EncoderDecoderSteps else _RECURRENT_CHUNK if is_recurrent else _CHUNK
    )
    room = min(length, generation.position_limit or length)
    # The rehearsal needs room for two chunks, to show that the second goes on from the first.
    if (chunk := min(sizes.chunk or usual, (room - _REHEARSED_STEPS) // 2)) > 1:
        if not is_recurrent and kind is not ShiftingSteps:
            yield dataclasses.replace(generation, chunk=chunk, padded_until=room)
        yield dataclasses.replace(generation, chunk=chunk)
    yield generation


def _source(model: Any, sizes: Sizes, length: int) -> dict[str, Tensor] | None:
    """Example inputs of the encoder, at their exported sizes."""
    if not model.config.is_encoder_decoder:
        if sizes.max_source_length is not None:
            raise UsageError("max_source_length is for a model with an encoder; this one has only max_length")
        return None
    name, rows = model.main_input_name, sizes.batch_size
    if name == "input_ids":
        example = torch.ones(rows, sizes.max_source_length or length, dtype=torch.int64)
    else:
        example = config_inputs.working_inputs(model)[name]
        is_fixed = is_whisper(model) or name == "pixel_values"
        if is_fixed and sizes.max_source_length is not None:
            raise UsageError(f"this encoder takes {name} of one size, so leave out max_source_length")
        if not is_fixed and sizes.max_source_length is None:
            raise UsageError(f"give max_source_length: the length of {name} that the encoder is exported for")
        example = resized(example, [rows, sizes.max_source_length or example.shape[1], *example.shape[2:]])
        if is_fixed or "attention_mask" not in inspect.signature(model.get_encoder().forward).parameters:
            return {name: example.to(model.device)}
    mask = torch.ones(example.shape[:2], dtype=torch.int64)
    return {name: example.to(model.device), "attention_mask": mask.to(model.device)}


def _reference(model: Any, probe: Probe) -> tuple[Tensor, list[Tensor]]:
    try:
        return eager_steps(model, probe.inputs, probe.steps)
    except Exception as error:
        raise ModelError(f"the model's own generate fails on {probe.name}: {summary(error):.300}") from error


def _difference(
    steps: DecoderSteps,
    source: Mapping[str, Tensor] | None,
    probe: Probe,
    expected: tuple[Tensor, list[Tensor]],
) -> str:
    def start(rows: int) -> Sequences:
        return Sequences(steps.generation, rows, lambda: steps.with_own_cache().call)

    tokens, logits = expected
    limit = _ROUNDING.get(steps.model.dtype, _FLOAT32_ROUNDING)
    source_length = next(iter(source.values())).shape[1] if source else 0
    for step, actual in enumerate(probe.logits(start, tokens, source_length)):
        wanted = logits[step].double().numpy(force=True)
        is_usual = np.abs(wanted) < 1e30  # Some models rule tokens out with the lowest float.
        error, spread = (np.where(is_usual, x, 0) for x in (actual - wanted, wanted))
        scale = np.maximum(spread.std(1), _SHARE_OF_OFFSET * np.abs(spread.mean(1)))
        if not (np.sqrt((error**2).mean(1)) <= limit * scale).all():
            return f"its logits differ from those of its own generate, on {probe.name}, in step {step + 1}"
    return ""


def _refuse(model: Any, problem: str) -> NoReturn:
    reason = f"{type(model).__name__} does not work on a cache of a fixed size: {problem}"
    advice = "\nThe model is in training mode; call .eval() first." * model.training
    raise UnsupportedError(reason + advice, [Refusal("generate", reason, "an unknown line")])


def _notices(steps: DecoderSteps, sizes: Sizes) -> Iterator[str]:
    model, generation = steps.model, steps.generation
    if sizes.max_length and generation.max_length < sizes.max_length:
        yield f"max_length is {generation.max_length}, since the model has no more positions"
    if generation.chunk == 1 and sizes.chunk != 1:
        yield "a prompt is read a token at a time, since chunks do not give this model's logits"
    elif generation.chunk < (sizes.chunk or 0):
        yield f"the chunk is {generation.chunk}, so that two fit the cache"
    if isinstance(steps, ShiftingSteps):
        yield "this model takes the end of its cache for the newest token, so each step moves the cache"
    if model.dtype in _ROUNDING:
        yield (
            f"the model is {str(model.dtype).removeprefix('torch.')}, which the CPU runtimes widen in "
            "every step; for their speed, load it with dtype=torch.float32"
        )
