"""Times eager PyTorch and compiled programs on the same call."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Role
from exporter.checking.calls import Calls
from exporter.checking.training_calls import Training, TrainingCalls
from exporter.execution.program import Program
from exporter.frontend import structure
from exporter.frontend.capture.training import compute_gradients
from exporter.frontend.sandbox import Copier, sandbox
from exporter.frontend.signatures import Model
from exporter.runtimes.base import Executable, Runtime

_FEWEST_RUNS, _MOST_RUNS = 5, 10_000


@dataclass(frozen=True)
class Plan:
    """Without `runs`, calls are repeated for about `seconds`."""

    warmup: int = 3
    runs: int | None = None
    seconds: float = 2.0


def time_calls(call: Callable[[], object], plan: Plan) -> dict[str, Any]:
    """All in seconds. The first call stands apart, since a runtime may compile during it."""
    first = _timed(call)
    for _ in range(plan.warmup):
        call()
    times, end = list[float](), time.perf_counter() + plan.seconds
    while len(times) < (plan.runs or (_MOST_RUNS if time.perf_counter() < end else _FEWEST_RUNS)):
        times.append(_timed(call))
    fastest, low, median, high = map(float, np.percentile(times, [0, 25, 50, 75]))
    return {
        "first_call": first,
        "median": median,
        "quartiles": [low, high],
        "fastest": fastest,
        "runs": len(times),
    }


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def example_call(
    program: Program,
    model: Model,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    labels: object = None,
    **training: Any,
) -> Calls:
    """A training step also takes its `labels`, `loss_fn` and `optimizer`."""
    if not training:
        return Calls(model, program.manifest, [(args, kwargs)])
    setup = Training.of(program, model, **training)
    return TrainingCalls(setup, program.manifest, [setup.batch(args, kwargs, labels)], None, None)


def time_eager(calls: Calls, plan: Plan) -> dict[str, Any]:
    """The call as a user would make it, on a copy of the model's state. Cotangents are ones."""
    model, manifest = calls.model, calls.manifest
    written = {spec.of for spec in manifest.outputs if spec.role == Role.UPDATE}
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    with sandbox(*calls.roots()), torch.set_grad_enabled(manifest.kind != "forward"):
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        copy = Copier(wide=False)
        leaves = {
            name: copy(leaf).requires_grad_(leaf.requires_grad) for name, leaf in calls.inputs[0].items()
        }
        parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
        wanted = [tensor for tensor in (*parameters, *leaves.values()) if tensor.requires_grad]

        def call() -> None:
            inputs = {name: leaf.clone() if name in written else leaf for name, leaf in leaves.items()}
            args, kwargs = structure.unflatten_arguments(manifest.arguments, inputs)
            if isinstance(calls, TrainingCalls):
                return _train(calls, args, kwargs)
            result = model(*args, **kwargs)
            if manifest.kind == "gradients" and wanted:
                outputs = [
                    output
                    for output in structure.flatten(result, "output")[0].values()
                    if output.requires_grad
                ]
                torch.autograd.grad(outputs, wanted, list(map(torch.ones_like, outputs)), allow_unused=True)

        return time_calls(call, plan)


def _train(calls: TrainingCalls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    loss_fn, optimizer = calls.training.loss_fn, calls.training.optimizer
    args, labels = (args, None) if loss_fn is None else (args[:-1], args[-1])
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    optimizer.zero_grad()
    compute_gradients(lambda: calls.model(*args, **kwargs), loss_fn, labels, parameters, calls.settings)
    type(optimizer).step(optimizer)


class CompiledOnce(Runtime):
    """Lets the check judge the very executable that was timed."""

    def __init__(self, runtime: Runtime) -> None:
        self.name, self._runtime = runtime.name, runtime
        self._executable: Executable | None = None

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        self._executable = self._executable or self._runtime.load(artifact, options)
        return self._executable


def time_program(
    program: Program, runtime: Runtime, options: Mapping[str, str], calls: Calls, plan: Plan
) -> dict[str, Any]:
    """A call takes torch tensors and gives them, so it includes the copies in and out of the runtime."""
    start = time.perf_counter()
    compiled = program.compile(runtime, options)
    seconds, inputs = (
        time.perf_counter() - start,
        {name: tensor.detach() for name, tensor in calls.inputs[0].items()},
    )
    return {"compile": seconds, **time_calls(lambda: compiled.run_named(inputs), plan)}
