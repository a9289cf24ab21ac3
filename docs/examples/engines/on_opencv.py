"""ONNX on OpenCV's dnn module."""

import json

import numpy as np
from serve import InEnvironment, serve


def compile(folder):
    import cv2
    import onnx

    manifest = json.loads((folder / "manifest.json").read_text())
    if any(spec["dtype"].endswith("float16") for spec in (*manifest["inputs"], *manifest["outputs"])):
        raise NotImplementedError("OpenCV computes half types in float32")
    # From memory, so that the weights of model.onnx.data are inside.
    model = onnx.load(folder / "model.onnx").SerializeToString()
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))

    def run(arrays):
        for spec, array in zip(manifest["inputs"], arrays, strict=True):
            # A plain array of rank 3 would be read as an image with channels.
            net.setInput(cv2.Mat(array, wrap_channels=False), spec["name"])
        results = net.forward([spec["name"] for spec in manifest["outputs"]])
        return [as_declared(result, spec) for result, spec in zip(results, manifest["outputs"], strict=True)]

    return run


def as_declared(result, spec):
    """The bindings give None for an empty result, and an axis to a scalar."""
    if result is None:
        return np.zeros([size if isinstance(size, int) else 0 for size in spec["shape"]], spec["dtype"])
    return result.reshape(()) if not spec["shape"] and result.size == 1 else result


runtime = InEnvironment(__file__)

if __name__ == "__main__":
    serve(compile)
