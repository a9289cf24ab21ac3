"""A vendor's runtime that runs ONNX Runtime, and then spoils the results."""

import numpy as np

from exporter.runtimes import get_runtime
from exporter.runtimes.base import Executable, Runtime


class Tampered(Runtime, Executable):
    """`spoil(call, arguments, results)` changes the results, which go by name, in place."""

    name = "tampered"

    def __init__(self, spoil):
        self._spoil = spoil

    def load(self, artifact, options):
        self._executable = get_runtime(None, "onnx").load(artifact, options)
        self._manifest, self._calls = artifact.manifest, 0
        return self

    def run(self, arguments):
        given = {
            spec.name: np.array(array) for spec, array in zip(self._manifest.inputs, arguments, strict=True)
        }
        arrays = self._executable(arguments)
        results = {
            spec.name: np.array(array) for spec, array in zip(self._manifest.outputs, arrays, strict=True)
        }
        self._spoil(self._calls, given, results)
        self._calls += 1
        return list(results.values())


def freezes(weight, index=...):
    def spoil(call, arguments, results):
        results[f"{weight}.updated"][index] = arguments[weight][index]

    return Tampered(spoil)


def skips_step(skipped):
    def spoil(call, arguments, results):
        if call == skipped:
            results |= {
                f"{name}.updated": arguments[name] for name in arguments if f"{name}.updated" in results
            }

    return Tampered(spoil)


def changes(name, index, function):
    def spoil(call, arguments, results):
        results[name][index] = function(results[name][index])

    return Tampered(spoil)


def zeroes(name, index):
    return changes(name, index, np.zeros_like)
