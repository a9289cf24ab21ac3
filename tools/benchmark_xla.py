"""Times ResNet-50 on the `xla` runtime, against the same network and weights written in JAX.

    python -m tools.benchmark_xla [--batch N]

JAX gets the channels last and XLA's default flags. Both take their weights as arguments.
"""

from __future__ import annotations

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import exporter

from .compare_onnx import fastest_seconds
from .peer_models import build


def _layer_weights(layer: Any) -> dict[str, Any]:
    norm = layer.normalization
    tensors = {
        "kernel": layer.convolution.weight.permute(2, 3, 1, 0),
        "scale": norm.weight, "shift": norm.bias, "mean": norm.running_mean, "variance": norm.running_var,
    }  # fmt: skip
    return {name: jnp.asarray(tensor.detach().numpy()) for name, tensor in tensors.items()}


def resnet_in_jax(model: Any) -> tuple[Any, Any]:
    """The compiled function of the weights and an image, and the weights."""
    stem, head = model.resnet.embedder.embedder, model.classifier[1]
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    layers = [stem, *(layer for block in blocks for layer in (*block.layer, block.shortcut))]
    layers = [layer for layer in layers if hasattr(layer, "convolution")]

    def forward(weights: Any, image: Any) -> Any:
        def convolved(layer: Any, x: Any) -> Any:
            if layer not in layers:
                return x
            own, conv = weights["layers"][layers.index(layer)], layer.convolution
            padding, layout = [(side, side) for side in conv.padding], ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, own["kernel"], conv.stride, padding, dimension_numbers=layout)
            gain = own["scale"] * jax.lax.rsqrt(own["variance"] + layer.normalization.eps)
            return (x - own["mean"]) * gain + own["shift"]

        x = jax.nn.relu(convolved(stem, image.transpose(0, 2, 3, 1)))
        around = ((0, 0), (1, 1), (1, 1), (0, 0))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), around)
        for block in blocks:
            inner = jax.nn.relu(convolved(block.layer[1], jax.nn.relu(convolved(block.layer[0], x))))
            x = jax.nn.relu(convolved(block.layer[2], inner) + convolved(block.shortcut, x))
        return x.mean((1, 2)) @ weights["head"] + weights["bias"]

    last = {"head": head.weight.T, "bias": head.bias}
    weights = {name: jnp.asarray(tensor.detach().numpy()) for name, tensor in last.items()}
    return jax.jit(forward), weights | {"layers": [_layer_weights(layer) for layer in layers]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    model, _ = build("resnet-50")
    image = torch.randn(parser.parse_args().batch, 3, 224, 224)
    function, weights = resnet_in_jax(model.model)
    compiled = exporter.export(model, (image,)).compile("xla")
    runs = {
        "JAX": lambda: np.asarray(function(weights, image.numpy())),
        "exported": lambda: compiled(image).numpy(),
        "eager": lambda: model(image).numpy(),
    }
    with torch.no_grad():
        wanted = runs["eager"]()
        for name, run in runs.items():
            np.testing.assert_allclose(run(), wanted, atol=1e-3 * np.abs(wanted).max(), err_msg=name)
        seconds = fastest_seconds(runs)
    for name, taken in seconds.items():
        print(f"{name:9} {taken * 1e3:7.1f} ms  {taken / seconds['JAX']:.2f} times JAX")


if __name__ == "__main__":
    main()
