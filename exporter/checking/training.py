"""The check of a training step.

The program runs freely, and eager repeats each of its steps from the state that the program had before it.
Two free runs would drift apart by rounding alone, until no limit could tell a fault from the drift.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from exporter._support.progress import announce
from exporter.artifact import trees
from exporter.artifact.manifest import Manifest, Role
from exporter.artifact.seed import SEED_NAME
from exporter.errors import UsageError
from exporter.execution.program import Program
from exporter.execution.write_back import model_tensors, write_state
from exporter.frontend import structure
from exporter.frontend.capture.draws import next_seed
from exporter.frontend.capture.optimizer import STARTED_KEY, parameter_names
from exporter.frontend.capture.training import LOSS_NAME, StepSettings, compute_gradients
from exporter.frontend.sandbox import Copier
from exporter.frontend.signatures import LossFunction, Model
from exporter.runtimes import RuntimeSpec

from .baseline import Baseline, Running, blaming_the_model
from .calls import Arithmetic, Calls, Key, Observed, Tensors, as_array, initial_seed, split_call
from .compare import computable
from .report import Report, Row
from .tolerance import Evidence

# The share of its own limit by which a gradient is shifted.
_SHIFT = 0.5
# The perturbed runs that leave the gradients as they come out, to show how large the true noise is.
_UNSHIFTED_RUNS = (4, 5)

Batch = tuple[tuple[Any, ...], Mapping[str, Any]]


@dataclass(frozen=True)
class Training:
    model: Model
    loss_fn: LossFunction | None
    optimizer: torch.optim.Optimizer

    @classmethod
    def of(
        cls,
        program: Program,
        model: Model,
        loss_fn: LossFunction | None,
        optimizer: torch.optim.Optimizer | None,
    ) -> Training:
        if optimizer is None or (loss_fn is None) == ("labels" in program.manifest.arguments):
            raise UsageError("to check a training step, pass the loss_fn, optimizer and labels of its export")
        return cls(model, loss_fn, optimizer)

    def batch(self, args: object, kwargs: Mapping[str, object] | None, labels: object) -> Batch:
        positional, named = split_call(args)
        return positional if self.loss_fn is None else (*positional, labels), {**named, **(kwargs or {})}


class TrainingCalls(Calls):
    """Eager steps, from the user's own state or from `start`. A batch has its labels as its last argument."""

    def __init__(
        self,
        training: Training,
        manifest: Manifest,
        batches: Sequence[Batch],
        start: Tensors | None,
        key: torch.Tensor | None,
    ) -> None:
        super().__init__(training.model, manifest, batches, key=key)
        self.training = training
        self._start = start
        self._gradients_seen: dict[str, Evidence] = {}
        self._perturbed_run: int | None = None
        known = {field.name for field in dataclasses.fields(StepSettings)}
        self.settings = StepSettings(
            **{name: value for name, value in (manifest.training or {}).items() if name in known}
        )

    def roots(self) -> tuple[object, ...]:
        return self.model, self.training.loss_fn, self.training.optimizer

    def on_plain_kernels(self) -> Self:
        calls = super().on_plain_kernels()
        calls._gradients_seen = {}
        return calls

    def run_perturbed(self, receive: Callable[[Observed], None], run: int) -> None:
        """The first two runs only shift the gradients, which is cheap and usually enough."""
        self._perturbed_run = run
        try:
            self.run_eager(receive) if run < 2 else super().run_perturbed(receive, run)
        finally:
            self._perturbed_run = None

    def is_shifted(self, run: int) -> bool:
        return run not in _UNSHIFTED_RUNS

    def _weighed(self, name: str, gradient: torch.Tensor, wide: bool) -> torch.Tensor:
        """Learn eager's own error in a gradient and, in a perturbed run, shift the gradient by that much.

        Adam and its like divide by the gradient's size, so where it is near zero its rounding moves the
        parameter far. The shift shows for each element how far a gradient within its limit can move it.
        """
        run, values = self._perturbed_run, as_array(gradient)
        evidence = self._gradients_seen.get(name)
        if evidence is None:
            self._gradients_seen[name] = Evidence(
                values.copy(), self.precision_of(gradient), self.computed_in
            )
        elif wide:
            evidence.add_reference(values.astype(computable(evidence.eager.flat[:0]).dtype))
        elif run is not None:
            if run >= 2:
                evidence.add_perturbed(values)
            if not self.is_shifted(run):
                return gradient
            shift = torch.as_tensor(evidence.expectation().absolute) * (_SHIFT if run % 2 else -_SHIFT)
            return gradient + torch.where(gradient != 0, shift, 0).to(gradient.dtype)
        return gradient

    def step(self, index: int, copier: Copier, arithmetic: Arithmetic, before: Tensors) -> Observed:
        optimizer = self.training.optimizer
        if index == 0 and self._start is not None:
            write_state({name: copier(tensor) for name, tensor in self._start.items()}, self.model, optimizer)
            before = {**before, **self._start}
        inputs = {
            name: copier(tensor).requires_grad_(tensor.requires_grad)
            for name, tensor in self.inputs[index].items()
        }
        args, kwargs = structure.unflatten_arguments(self.manifest.arguments, inputs)
        args, labels = (args, None) if self.training.loss_fn is None else (args[:-1], args[-1])
        names = parameter_names(self.model, optimizer)
        optimizer.zero_grad()
        with arithmetic(), self.same_draws(index):
            loss, predictions = compute_gradients(
                lambda: self.model(*args, **kwargs),
                self.training.loss_fn,
                labels,
                list(names),
                self.settings,
            )
            outputs, tree = structure.flatten({LOSS_NAME: loss, "output": predictions}, "")
            outputs = {name: tensor.detach().clone() for name, tensor in outputs.items()}
            wanted = names if self.settings.gradients else {}
            gradients = {
                name: parameter.grad.clone()
                for parameter, name in wanted.items()
                if parameter.grad is not None
            }
        for parameter, name in names.items() if len(self.inputs) == 1 else ():
            if parameter.grad is not None:
                parameter.grad = self._weighed(name, parameter.grad, copier.wide)
        with contextlib.nullcontext() if self.manifest.precision and not copier.wide else arithmetic():
            # The class's own method, as a scheduler's wrapper would note the step in the scheduler.
            type(optimizer).step(optimizer)
        after = {**model_tensors(self.model, optimizer), **inputs}
        after |= {
            str(name): torch.tensor(True) for name in self._updated if str(name).endswith(f".{STARTED_KEY}")
        }
        return self.observe(index, tree, outputs, self._updates(before, after, copier), gradients)


def check_training(
    program: Program,
    training: Training,
    first: Batch,
    others: Iterable[object],
    steps: int | None,
    runtime: RuntimeSpec,
    options: Mapping[str, str] | None,
    lazy: bool = False,
    on_step: Callable[[Baseline], None] = lambda baseline: None,
) -> Report:
    batches = batches_of(program.manifest, first, others, steps)
    compiled = program.compile(runtime, options)
    running: Any = Running(compiled)
    key = initial_seed(program)
    eager_losses = _free_losses(TrainingCalls(training, program.manifest, batches, None, key))
    rows: list[Row] = []
    notes: list[str] = []
    losses = []
    for index, batch in enumerate(batches):
        announce(f"checking step {index + 1} of {len(batches)}")
        start = (
            {name: tensor for name, tensor in compiled.state.items() if name != SEED_NAME} if index else None
        )
        baseline = Baseline(TrainingCalls(training, program.manifest, [batch], start, key))
        report = baseline.check(running, lazy=lazy)
        on_step(baseline)
        del baseline  # A baseline holds several copies of the whole state.
        rows += [dataclasses.replace(row, call=index) for row in report.rows]
        notes += [f"step {index + 1}: {note}" for note in report.notes]
        losses.append((float(running.results[program.manifest.outputs[0].name]), eager_losses[index]))
        key = None if key is None else next_seed(key)
        if report.verdict == "wrong":
            break
    return Report(tuple(rows), (*notes, *compiled.notes), tuple(losses))


def batches_of(manifest: Manifest, first: Batch, others: Iterable[object], steps: int | None) -> list[Batch]:
    """Steps go through the batches in turn. By default there is one for each, and at least two."""
    distinct = [first, *(_batch(manifest, first, inputs) for inputs in others)]
    if steps is not None and steps < 1:
        raise UsageError(f"steps must be 1 or more, not {steps}")
    return list(itertools.islice(itertools.cycle(distinct), steps or max(2, len(distinct))))


def _batch(manifest: Manifest, first: Batch, inputs: object) -> Batch:
    """Another batch may leave out its labels, and keyword arguments, to keep those of the first."""
    args, kwargs = split_call(inputs)
    named = {**trees.name_arguments(manifest.arguments, *first), **kwargs}
    return (), {**named, **dict(zip(manifest.arguments["positional"], args, strict=False))}


def _free_losses(calls: TrainingCalls) -> list[float]:
    """The losses of eager training left to itself."""
    losses: list[float] = []

    def keep(observed: Observed) -> None:
        losses.append(float(observed.tensors[Key(len(losses), Role.OUTPUT, LOSS_NAME)]))

    announce("training in eager PyTorch")
    with blaming_the_model(lambda: f"step {len(losses) + 1}"):
        calls.run_eager(keep)
    return losses
