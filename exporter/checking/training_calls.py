"""Training steps in eager PyTorch, made in the way that the exported step makes them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from exporter.artifact.manifest import Manifest, Role
from exporter.errors import UsageError
from exporter.execution.program import Program
from exporter.execution.write_back import model_tensors, write_state
from exporter.frontend import structure
from exporter.frontend.capture.accumulation import Accumulator, initial_state
from exporter.frontend.capture.draws import next_seed
from exporter.frontend.capture.optimizer import STARTED_KEY, parameter_names, rate_name, state_name
from exporter.frontend.capture.training import LOSS_NAME, StepSettings, compute_gradients
from exporter.frontend.sandbox import Copier
from exporter.frontend.signatures import LossFunction, Model
from exporter.frontend.structure import split_call

from .arithmetic import EagerMode
from .calls import Arithmetic, Calls, Key, Observed, Tensors, as_array
from .compare import computable
from .jagged_gradients import reducing_by_sequence
from .naming import name_results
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
        self.training, self._batches = training, batches
        super().__init__(training.model, manifest, batches, key=key)
        self._start = start
        if start is not None:  # A plain attribute that gave way to an input has only its manifest name.
            self._start = {
                own: start[name] for own, name in self._state_names.items() if name in start
            } | start
        self._update_is_exact = False
        self._accumulated: Tensors = {}
        self._unborn: set[str | None] = set()
        self._gradients_seen: dict[str, Evidence] = {}
        self._perturbed_run: int | None = None
        known = {field.name for field in dataclasses.fields(StepSettings)}
        self.settings = StepSettings(
            **{name: value for name, value in (manifest.training or {}).items() if name in known}
        )

    def roots(self) -> tuple[object, ...]:
        return self.model, self.training.loss_fn, self.training.optimizer

    def own_state(self) -> Tensors:
        return model_tensors(self.model, self.training.optimizer)

    def starting_state(self) -> Tensors:
        if self._start is None:
            return super().starting_state()
        # The start also has each renamed tensor under its manifest name, which must not be renamed again.
        own = {name: tensor for name, tensor in self._start.items() if name in self._state_names}
        return super().starting_state() | self._start | self.by_manifest_name(own)

    def on_kernels(self, kernels: Arithmetic) -> Self:
        calls = super().on_kernels(kernels)
        calls._gradients_seen = {}
        return calls

    def run_perturbed(self, receive: Callable[[Observed], None], run: int) -> None:
        """The first two runs only shift the gradients, which is cheap and usually enough."""
        self._perturbed_run = run
        try:
            self.run_eager(receive) if run < 2 else super().run_perturbed(receive, run)
        finally:
            self._perturbed_run = None

    def run_rough(self, receive: Callable[[Observed], None], mode: EagerMode) -> None:
        """The update is left alone, since noise in a whole weight would bury the change to it.

        A runtime that computes everything in a half type does round the weight, so that stays in.
        """
        self._update_is_exact = self.computed_in == self.manifest.precision
        try:
            super().run_rough(receive, mode)
        finally:
            self._update_is_exact = False

    def run_restarted(self, receive: Callable[[Observed], None]) -> None:
        """Like `run_eager`, but only the tensors carry over from one step to the next, as in the program."""
        own_names = {name: own for own, name in self._state_names.items()}
        state = {name: tensor.data for name, tensor in self.own_state().items()}

        def carry_over(observed: Observed) -> None:
            receive(observed)
            for key, tensor in observed.tensors.items():
                if key.role is Role.UPDATE and key.name not in self.inputs[0]:
                    state[own_names.get(key.name, key.name)] = tensor.clone()

        for index, batch in enumerate(self._batches):
            key = None if self._key is None else next_seed(self._key, index)
            start = dict(state) if index else None
            TrainingCalls(self.training, self.manifest, [batch], start, key).run_eager(carry_over)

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

    def _accumulator(self, index: int, copier: Copier) -> Accumulator | None:
        if self.settings.accumulate == 1:
            return None
        known = self._accumulated if index else self._start or {}
        return Accumulator(
            self.settings.accumulate,
            parameter_names(self.model, self.training.optimizer),
            lambda name, parameter: copier(known[name]) if name in known else initial_state(parameter),
        )

    def run_program(self, compiled: Any, manifest: Manifest) -> Iterator[dict[Key, torch.Tensor]]:
        """Before its first update, eager's optimizer has no state to compare with. Later steps use it."""
        for results in super().run_program(compiled, manifest):
            if self.settings.accumulate > 1 or manifest.branches:
                results = {
                    key: x
                    for key, x in results.items()
                    if not (key.name in self._unborn and key.role is Role.UPDATE)
                }
            yield results

    def step(self, index: int, copier: Copier, arithmetic: Arithmetic, before: Tensors) -> Observed:
        optimizer = self.training.optimizer
        if index == 0 and self._start is not None:
            write_state({name: copier(tensor) for name, tensor in self._start.items()}, self.model, optimizer)
        inputs = {
            name: copier(tensor).requires_grad_(tensor.requires_grad)
            for name, tensor in self.inputs[index].items()
        }
        args, kwargs = structure.unflatten_arguments(self.manifest.arguments, inputs)
        args, labels = (args, None) if self.training.loss_fn is None else (args[:-1], args[-1])
        names = parameter_names(self.model, optimizer)
        optimizer.zero_grad()
        accumulator = self._accumulator(index, copier)
        with arithmetic(), self.same_draws(index), reducing_by_sequence():
            loss, predictions = compute_gradients(
                lambda: self.model(*args, **kwargs),
                self.training.loss_fn,
                labels,
                list(names),
                self.settings,
                accumulator=accumulator,
            )
            outputs, difference = name_results(
                self.manifest.results, {LOSS_NAME: loss, "output": predictions}
            )
            if difference:
                return Observed(difference=difference)
            outputs = {name: tensor.detach().clone() for name, tensor in outputs.items()}
            wanted = names if self.settings.gradients else {}
            gradients = {
                name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
                for parameter, name in wanted.items()
                if parameter.grad is not None or (self.manifest.branches and name in self._differentiated)
            }
        for parameter, name in names.items() if len(self.inputs) == 1 else ():
            if parameter.grad is not None:
                parameter.grad = self._weighed(name, parameter.grad, copier.wide)
        is_exact = self._update_is_exact or (self.manifest.precision and not copier.wide)
        after = {name: flag for name, flag in (self._start or {}).items() if name.startswith("optimizer.")}
        after = after if accumulator or self.manifest.branches else {}
        if accumulator is None or accumulator.is_last:
            with contextlib.nullcontext() if is_exact else arithmetic():
                optimizer.step()
            started = (state_name(name, STARTED_KEY) for each, name in names.items() if each.grad is not None)
            after |= {name: torch.tensor(True) for name in started if name in self._updated}
        self._accumulated = accumulator.updates if accumulator else {}
        after |= self.by_manifest_name(self.own_state()) | inputs | self._accumulated
        self._unborn = {
            name for name in self._updated if str(name).startswith("optimizer.") and name not in after
        }
        for number, group in enumerate(optimizer.param_groups):
            if rate_name(number) in self._updated:  # The step changes its own learning rate.
                wide = copier.wide or any(parameter.dtype is torch.float64 for parameter in group["params"])
                after[rate_name(number)] = torch.tensor(
                    float(group["lr"]), dtype=torch.float64 if wide else None
                )
        return self.observe(
            index, outputs, self._updates(before, after, copier), self.by_manifest_name(gradients)
        )
