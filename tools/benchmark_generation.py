"""Measures how fast a language model decodes, and its memory, beside the alternatives in the same run.

    python -m tools.benchmark_generation [--model NAME] [--rounds N]

docs/reference/performance.md describes the method.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import exporter

TARGETS = ("onnx", "stablehlo")
PROMPT_LENGTH, MAX_LENGTH = 32, 256
NEW_TOKENS = MAX_LENGTH - PROMPT_LENGTH
_EARLY = 48  # Steps. A growing cache is cheapest at the start, and a fixed one costs the same throughout.
_GREEDY = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
# Runs in a process without torch. The runtime's own memory is its peak for the same layers with tiny weights.
_PEAK = """
import json, sys, numpy, exporter
exporter.load(sys.argv[1]).compile().generate(numpy.arange(3, 35)[None], **json.loads(sys.argv[2]))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""

# Gives each step's token, and the time at which it was known.
Decoder = Callable[[], Iterator[tuple[int, float]]]


class _Clock:
    """A streamer."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, float]] = []

    def put(self, tokens: Any) -> None:
        if tokens.ndim == 1:
            self.steps.append((int(tokens[0]), time.perf_counter()))

    def end(self) -> None: ...


def by_generate(generator: Any, prompt: torch.Tensor) -> Decoder:
    def decode() -> Iterator[tuple[int, float]]:
        generator.generate(
            prompt, attention_mask=torch.ones_like(prompt), streamer=(clock := _Clock()), **_GREEDY
        )
        return iter(clock.steps)

    return decode


def by_transformers_onnx(model: Any, prompt: torch.Tensor) -> Decoder:
    """Its decode graph on ONNX Runtime, in a bare loop that hands each result's cache back without a copy."""
    import onnxruntime
    from transformers.exporters import OnnxConfig, OnnxExporter

    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    exported = OnnxExporter().export_for_generation(model, inputs, OnnxConfig(dynamic=True))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # Leaves the cores to the next in turn.
    session = exported.to(session_options=options).runners["decode"].session
    names = [spec.name for spec in session.get_inputs()]
    cached = [name for name in names if "layers" in name]
    results = [spec.name for spec in session.get_outputs()]
    with torch.no_grad():
        first = model(prompt, use_cache=True)
    start = [tensor.numpy() for layer in first.cache.layers for tensor in (layer.keys, layer.values)]

    def decode() -> Iterator[tuple[int, float]]:
        logits, cache = first.logits.numpy(), start
        for length in range(PROMPT_LENGTH, PROMPT_LENGTH + NEW_TOKENS):
            scores = logits[0, -1].copy()
            scores[model.generation_config.eos_token_id] = -np.inf
            yield (token := int(scores.argmax())), time.perf_counter()
            feeds = {"input_ids": np.array([[token]]), "position_ids": np.array([[length]])}
            feeds |= {
                "attention_mask": np.ones((1, length + 1), np.int64),
                **dict(zip(cached, cache, strict=True)),
            }
            logits, *cache = session.run(results, {name: feeds[name] for name in names})

    return decode


def reading_weights(model: torch.nn.Module) -> Decoder:
    """No step can be faster than one pass over the weights."""
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])

    def read() -> Iterator[tuple[int, float]]:
        for _ in range(NEW_TOKENS):
            weights.sum()
            yield -1, time.perf_counter()

    return read


def step_seconds(decoders: dict[str, Decoder], rounds: int) -> dict[str, np.ndarray]:
    """Each step's median over the rounds. The decoders take turns, so that a busy spell falls on all."""
    gaps: dict[str, list[np.ndarray]] = {name: [] for name in decoders}
    expected = None
    for _ in range(rounds):
        for name, decode in decoders.items():
            tokens, times = zip(*decode(), strict=True)
            if tokens[0] >= 0 and tokens != (expected := expected or tokens):
                raise SystemExit(f"{name} gives other tokens than eager")
            gaps[name].append(np.diff(times))
    return {name: np.median(each, 0) for name, each in gaps.items()}


def peak_bytes(folder: Path) -> int:
    command = [sys.executable, "-c", _PEAK, str(folder), json.dumps(_GREEDY)]
    return int(subprocess.run(command, capture_output=True, check=True).stdout) << 10


def with_tiny_weights(model: Any) -> Any:
    sizes = {"hidden_size": 2 * model.config.num_attention_heads, "head_dim": 2, "intermediate_size": 2}
    return type(model)(
        type(model.config).from_dict(model.config.to_dict() | sizes | {"vocab_size": 64})
    ).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model like Llama")
    parser.add_argument("--rounds", type=int, default=5)
    settings = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32).eval()
    prompt = torch.randint(100, 5000, (1, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    size = sum(weight.nbytes for weight in model.parameters())
    decoders = {"eager": by_generate(model, prompt), "reading the weights": reading_weights(model)}
    decoders["transformers' ONNX"] = by_transformers_onnx(model, prompt)
    memory = {}
    for target in TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            folder, tiny = Path(scratch, "real"), Path(scratch, "tiny")
            exporter.export_generator(model, max_length=MAX_LENGTH, target=target).save(folder)
            exporter.export_generator(with_tiny_weights(model), max_length=MAX_LENGTH, target=target).save(
                tiny
            )
            memory[target] = peak_bytes(folder), peak_bytes(tiny)
            decoders[target] = by_generate(exporter.load(folder).compile(), prompt)
    steps = step_seconds(decoders, settings.rounds)
    for span, count in ((f"all {NEW_TOKENS} tokens", None), (f"the first {_EARLY}", _EARLY)):
        seconds = {name: each[:count].mean() for name, each in steps.items()}
        print(f"{span:22}{'ms a token':>12}{'x eager':>10}{'x their ONNX':>14}")
        for name, each in seconds.items():
            ratios = seconds["eager"] / each, seconds["transformers' ONNX"] / each
            print(f"{name:22}{each * 1e3:12.1f}{ratios[0]:10.2f}{ratios[1]:14.2f}")
    for target, (peak, own) in memory.items():
        share = (peak - own) / size
        print(
            f"{target}: peak {peak >> 20} MiB, {own >> 20} of them the runtime's: {share:.2f} x the weights"
        )


if __name__ == "__main__":
    main()
