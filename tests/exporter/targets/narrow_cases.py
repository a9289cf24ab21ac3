"""The IR-level cases for targets with limits, whose arguments and results are stored in other types.

`python -m tests.exporter.targets.narrow_cases TARGET RUNTIME [GROUP...]` runs all that fit in 32 bits.
"""

import dataclasses
import sys

import numpy as np

from exporter import ir, passes
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Manifest, TensorSpec
from exporter.artifact.storage import from_stored, to_stored
from exporter.errors import ExportError
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets.ir_cases import CASES, F64, I64, difference, graph_of
from tests.exporter.targets.ir_checking import emit, legalize_for


def _fits(case):
    wide = [it for it in case.inputs if it.dtype is I64 and it.values is not None]
    if F64 in case.dtypes or any(np.abs(np.array(it.values, float)).max() >= 2**31 for it in wide):
        return False
    return not case.name.startswith(("to f64", "bitcast[f", "bitcast[bf", "bitcast[i32"))


NARROW_CASES = {
    group: fitting
    for group, cases in CASES.items()
    if group != "dynamic" and (fitting := list(filter(_fits, cases)))
}


def _specs(names, role, stored, real):
    return tuple(
        TensorSpec(
            name,
            role,
            new.dtype.value,
            new.shape,
            logical_dtype=old.dtype.value,
            reshaped_from=None if new.shape == old.shape else old.shape,
        )
        for name, new, old in zip(names, stored, real, strict=True)
    )


def manifest_of(target, graph, legal):
    inputs = _specs([it.name for it in graph.inputs], "input", legal.inputs, graph.inputs)
    count = len(graph.outputs)
    outputs = _specs([f"y{at}" for at in range(count)], "output", legal.outputs[:count], graph.outputs)
    outputs += _specs(["check"] * (len(legal.outputs) - count), "check", *[legal.outputs[count:]] * 2)
    manifest = Manifest(target.name, "forward", target.module_file, inputs, outputs, None, None)
    return dataclasses.replace(manifest, notices=tuple(target.notices(legal)))


def artifact_of(target, graph):
    legal = legalize_for(target, passes.optimize(graph))
    manifest = manifest_of(target, graph, legal)
    return Artifact(manifest, emit(target, legal, [spec.name for spec in manifest.outputs]), {})


def compare(run, manifest, graph, owners, cases):
    """A line for each result of `run` that differs from the interpreter's."""
    arrays = []
    for case in cases:
        random = np.random.default_rng(0)
        arrays += [operand.array(random, {}) for operand in case.inputs]
    with np.errstate(all="ignore"):
        actual = list(map(from_stored, manifest.outputs, run(list(map(to_stored, manifest.inputs, arrays)))))
        actual, statuses = actual[: len(owners)], actual[len(owners) :]
        return [f"check {status} failed" for status in statuses if status] + [
            f"{owner.name} #{index - owners.index(owner)}: {problem}"
            for index, (owner, *pair) in enumerate(
                zip(owners, actual, ir.interpret(graph, arrays), strict=True)
            )
            if (problem := difference(*pair, owner.exact))
        ]


def failures(target, runtime, cases):
    graph, owners = graph_of(cases)
    artifact = artifact_of(target, graph)
    return compare(runtime.load(artifact, {}), artifact.manifest, graph, owners, cases)


if __name__ == "__main__":
    target_name, runtime_name, *groups = sys.argv[1:]
    chosen, failed = (get_target(target_name), get_runtime(runtime_name, target_name)), False
    for group in groups or NARROW_CASES:
        try:
            lines = failures(*chosen, NARROW_CASES[group])
        except ExportError as error:
            lines = [str(error)]
        print(f"{group}: {len(lines)} failures", *lines, sep="\n  ", flush=True)
        failed |= bool(lines)
    sys.exit(failed)
