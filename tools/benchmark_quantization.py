"""Measures quantised exports beside float and beside ONNX Runtime's own quantiser, in the same run.

    python -m tools.benchmark_quantization [resnet] [npu] [language]

This needs pillow, and `npu` needs the toolchains tosa and vela. docs/reference/performance.md has the method.
"""

from __future__ import annotations

import argparse
import runpy
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from sklearn import datasets, model_selection

import exporter
from exporter.runtimes.vela import compile_with_vela

from .benchmark_generation import MAX_LENGTH, PROMPT_LENGTH, by_generate

_SIDE = 224
_EPOCHS, _BATCH = 12, 32


def crops(count: int, seed: int) -> list[tuple[torch.Tensor]]:
    """Of the two photographs in scikit-learn."""
    photos, generator, found = datasets.load_sample_images().images, np.random.default_rng(seed), []
    for place in range(count):
        photo = photos[place % 2]
        top, left = (generator.integers(size - _SIDE) for size in photo.shape[:2])
        pixels = torch.tensor(photo[top : top + _SIDE, left : left + _SIDE]).permute(2, 0, 1)
        found.append(((pixels[None].contiguous() / 255 - 0.45) / 0.225,))
    return found


def classifier(name: str) -> Any:
    return transformers.AutoModelForImageClassification.from_pretrained(name).eval()


def mobilenet() -> Any:
    """With random weights, and statistics that keep each layer's results in range."""
    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.cat([x for (x,) in crops(8, 0)]))
    return model.eval()


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix != ".onnxtxt")


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The calls take turns, so that a busy spell falls on all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return {name: float(np.median(each)) for name, each in times.items()}


def verdict_of(report: Any) -> str:
    return f"check: {report.verdict}; {report.costs[0]}"


def resnet(scratch: Path) -> None:
    from onnxruntime import quantization

    model, calibration, (example, *others) = classifier("microsoft/resnet-50"), crops(16, 0), crops(4, 1)
    program = exporter.export(model, example, quantize="int8", calibration=calibration, target="onnx")
    print("ResNet-50,", verdict_of(exporter.check(program, model, example, other_inputs=others)))
    program.save(scratch / "int8")
    exporter.export(model, example, target="onnx", plain=True).save(scratch / "float")

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = ({"pixel_values": x.numpy()} for (x,) in calibration)

        def get_next(self) -> Any:
            return next(self.batches, None)

    # Its default has int8 activations, and its manual advises uint8 for x86.
    theirs = {"theirs, int8": quantization.QuantType.QInt8, "theirs, uint8": quantization.QuantType.QUInt8}
    for name, kind in theirs.items():
        (scratch / name).mkdir()
        paths = scratch / "float/model.onnx", scratch / name / "model.onnx"
        quantization.quantize_static(*paths, Reader(), per_channel=True, activation_type=kind)
    options, feeds = onnxruntime.SessionOptions(), {"pixel_values": example[0].numpy()}
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = {
        path.name: onnxruntime.InferenceSession(path / "model.onnx", options) for path in scratch.iterdir()
    }
    seconds = median_seconds({name: lambda s=s: s.run(None, feeds) for name, s in sessions.items()}, 100)
    fastest = min(seconds[name] for name in theirs)
    for name, each in seconds.items():
        share = bytes_in(scratch / name) / bytes_in(scratch / "float")
        print(f"{name:14}{share:7.1%} of float{each * 1e3:8.1f} ms{fastest / each:6.2f} x their fastest")


def digits() -> None:
    torch.manual_seed(0)
    file, data = (
        runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/digits/model.py")),
        datasets.load_digits(),
    )
    model, optimizer = file["model"], file["optimizer"]
    parts = model_selection.train_test_split(
        data.images[:, None].astype(np.float32) / 16, data.target, random_state=0
    )
    train_x, test_x, train_y, test_y = map(torch.tensor, parts)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(train_x)).split(_BATCH):
            optimizer.zero_grad()
            file["loss_fn"](model(train_x[rows]), train_y[rows]).backward()
            optimizer.step()
    program = on_npu(
        "digits", model.eval(), [(x[None],) for x in train_x[:256]], [(x[None],) for x in test_x[:4]]
    )
    run = program.compile("tosa-reference")
    guesses = model(test_x), torch.cat([run(x[None]) for x in test_x])
    print(
        "  accuracy in float and in int8:",
        *(f"{(each.argmax(1) == test_y).float().mean():.1%}" for each in guesses),
    )


def on_npu(name: str, model: Any, calibration: list[Any], inputs: list[Any]) -> Any:
    program = exporter.export(model, inputs[0], quantize="int8", calibration=calibration, target="ethos-u")
    report = exporter.check(program, model, inputs[0], other_inputs=inputs[1:], runtime="tosa-reference")
    print(f"{name}, {verdict_of(report)}", *report.notes, compile_with_vela(program.artifact), sep="\n  ")
    return program


def npu(_: Path) -> None:
    digits()
    on_npu("ResNet-18", classifier("microsoft/resnet-18"), crops(16, 0), crops(2, 1))
    on_npu("MobileNetV2", mobilenet(), crops(16, 0), crops(2, 1))


def language(scratch: Path) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, decoders = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), {}
    prompt = torch.randint(100, 5000, (1, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    for recipe in (None, "int4-weights"):
        program = exporter.export_generator(model, max_length=MAX_LENGTH, target="onnx", quantize=recipe)
        program.save(scratch / (label := recipe or "float32"))
        if recipe:
            print("SmolLM2,", verdict_of(exporter.check(program, model, prompt)))
        decoders[label] = by_generate(program.compile(), prompt)
    rounding = {"int4_products": "int8"}
    decoders[f"{label}, with int8 products"] = by_generate(program.compile(options=rounding), prompt)
    seconds = median_seconds(decoders, 3)
    for label, each in seconds.items():
        share = bytes_in(scratch / label.partition(",")[0]) / bytes_in(scratch / "float32")
        print(f"{label:34}{share:7.1%} of float32{each:7.2f} s{seconds['float32'] / each:6.2f} x its speed")


def main() -> None:
    parts = {part.__name__: part for part in (resnet, npu, language)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
