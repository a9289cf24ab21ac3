"""`--quantize` and `--calibration`, and what the commands show of a quantised model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.checking.cost import ranked_layers, run_on
from exporter.compiler.options import ExportOptions
from exporter.compiler.quantizing import ONLY_FOR_INFERENCE, quantize_for
from exporter.errors import RuntimeUnavailable, UsageError
from exporter.frontend.modelfile.calibration import calibration_calls
from exporter.frontend.structure import split_call
from exporter.runtimes.vela import compile_with_vela

from .terminal import Terminal

if TYPE_CHECKING:
    from exporter.artifact.contents import Artifact
    from exporter.frontend.modelfile import ModelFile

    from .options import Mode

_MOST_LAYERS = 20


def quantize_file(file: ModelFile, mode: Mode, options: ExportOptions, path: str | None) -> None:
    if options.quantize and mode.kind != "forward":
        raise UsageError(ONLY_FOR_INFERENCE)
    example = None if mode.has_entries(file) else (file.args, file.kwargs)
    calls = None
    if path is not None:
        calls = calibration_calls(Path(path).expanduser(), file)
    elif example and options.quantize == "int8" and file.calibration_inputs is not None:
        calls = [split_call(each) for each in file.calibration_inputs]
    if quantized := quantize_for(file.model, options, example, calls, file.dynamic_shapes):
        file.model, file.quantized = quantized.model, quantized
        file.notices += quantized.notices


def show_ranking(terminal: Terminal, file: ModelFile) -> list[dict[str, Any]]:
    """A generator is ranked on a prompt of its first tokens."""
    import torch

    assert file.quantized
    model, call = file.quantized.float_model, (file.args, file.kwargs)
    if not (file.args or file.kwargs):
        if getattr(model, "main_input_name", "") != "input_ids" or model.config.is_encoder_decoder:
            return []
        call = (), {"input_ids": torch.arange(16)[None], "use_cache": False}
    ranking = ranked_layers(file.quantized, run_on([call]))
    terminal.say("\nthe first output against float, with one layer quantised at a time, the costliest first")
    rows = [(cost.name, f"{cost.decibels:.1f}") for cost in ranking[:_MOST_LAYERS]]
    terminal.table(("layer", "signal to noise (dB)"), rows, numeric=(1,))
    terminal.say("--keep-f32 NAME leaves a layer in float")
    return [cost.to_json() for cost in ranking]


def show_vela(terminal: Terminal, artifact: Artifact) -> dict[str, Any] | None:
    try:
        compiled = compile_with_vela(artifact)
    except RuntimeUnavailable as error:
        terminal.notices([f"not compiled for the NPU, since {error}"])
        return None
    terminal.say(str(compiled))
    return {name: value for name, value in vars(compiled).items() if name != "files"}
