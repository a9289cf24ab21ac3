"""Generates with pretrained models on each target, and compares the tokens with the model's own.

    python -m tools.compare_generation [--model NAME ...] [--target TARGET ...]

Each model gets three prompts of different lengths, alone and as a padded batch. Whisper's are spoken by
espeak-ng, which must be installed.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from scipy import signal
from scipy.io import wavfile

import exporter

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}
TEXTS = (
    "Good morning.",
    "The bridge over the river was closed for repairs, so the bus took the long road through the hills.",
    "A compiler turns a program into instructions for a machine. It reads the text, checks that the text "
    "makes sense, and then looks for a faster way to get the same answer. When the machine is new, the "
    "compiler is new too, and so its makers test it on many small programs before they trust it with a "
    "large one. The best of these tests",
)
NEW_TOKENS, MAX_LENGTH, SAMPLING_RATE = 40, 160, 16_000


def spoken(text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-w", file := Path(folder, "speech.wav"), text], check=True)
        rate, samples = wavfile.read(file)
    return signal.resample_poly(samples / 2**15, SAMPLING_RATE, rate)


def preparation(name: str, model: Any) -> Callable[[list[str]], Any]:
    if model.main_input_name != "input_ids":
        processor = transformers.AutoProcessor.from_pretrained(name)
        return lambda texts: processor(
            list(map(spoken, texts)), sampling_rate=SAMPLING_RATE, return_tensors="pt"
        )
    side, task = (
        ("right", "translate English to German: ") if model.config.is_encoder_decoder else ("left", "")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return lambda texts: tokenizer([task + text for text in texts], padding=True, return_tensors="pt")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--target", nargs="+", default=["onnx", "stablehlo"])
    settings, failures = parser.parse_args(), 0
    transformers.logging.set_verbosity_error()
    for name in settings.model:
        model = MODELS[name].from_pretrained(name, dtype=torch.float32).eval()
        prompts = list(map(preparation(name, model), [*([text] for text in TEXTS), list(TEXTS)]))
        expected = [
            model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False) for prompt in prompts
        ]
        for target in settings.target:
            program = exporter.export_generator(model, max_length=MAX_LENGTH, target=target)
            generator = program.compile()
            found = [
                generator.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False) for prompt in prompts
            ]
            equal = sum(map(torch.equal, found, expected))
            verdict = exporter.check(program, model, prompts[1]).verdict
            failures += equal < len(prompts) or verdict != "pass"
            shapes = [list(tokens.shape) for tokens in expected]
            print(
                f"{name} on {target}: {equal} of {len(prompts)} equal {shapes}; the check: {verdict}",
                flush=True,
            )
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
