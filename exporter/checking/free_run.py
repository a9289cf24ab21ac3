"""Compares where a training run ends up with where eager ends up when it is left to itself.

Each step has been checked from the program's own state. That cannot show state that eager keeps outside its
tensors, or errors that are small in each step and add up.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from exporter._support.progress import announce
from exporter.artifact.manifest import Role
from exporter.errors import ModelError

from .arithmetic import EagerMode
from .baseline import blaming_the_model
from .calls import EagerRun, Key, Observed, as_array
from .compare import PASS, WRONG, distances, magnitudes, pieces
from .report import Row
from .tolerance import PRECISIONS
from .training_calls import TrainingCalls

# Drift has a long tail, so it gets a larger multiple than the error of one step does.
_DRIFT_MULTIPLE = 8
# The share of the losses, or of the run's whole change to the weights, that may drift without evidence.
_DRIFT_SHARE = 0.1
# A tensor that is off by this share of its change makes the check look for state outside the tensors.
_SUSPICIOUS_SHARE = 2**-10
_LOSSES = Key(0, Role.OUTPUT, "losses")

# The losses, and the last value of each floating-point tensor that the run has updated.
Run = dict[Key, np.ndarray]


def _distance(one: np.ndarray, other: np.ndarray | None = None) -> float:
    """The norm of the finite differences, or of `one` alone."""
    parts = (
        magnitudes(piece if other is None else distances(piece, rest)).astype(np.float64)
        for piece, rest in pieces(one, 0.0 if other is None else other)
    )
    with np.errstate(over="ignore"):
        return math.sqrt(sum(float(part @ part) for part in parts))


class FreeRun:
    """Eager's training on all the batches, from the user's own model and optimizer."""

    def __init__(self, calls: TrainingCalls) -> None:
        self._calls = calls
        weights = calls.manifest.signature.weights
        dtypes = {spec.name: calls.judged_as(spec.model_dtype) for spec in weights}
        self._precisions = {name: PRECISIONS[dtype] for name, dtype in dtypes.items() if dtype in PRECISIONS}
        self._parameters = {spec.name for spec in weights if spec.role is Role.PARAMETER}
        announce("training in eager PyTorch")
        self._eager = self._record(calls.run_eager)
        self.losses: list[float] = self._eager[_LOSSES].tolist()

    def _record(self, run: EagerRun) -> Run:
        losses: list[float] = []
        found: Run = {}
        loss_name = self._calls.manifest.outputs[0].name

        def keep(observed: Observed) -> None:
            if observed.difference:  # The check of the step reports it.
                losses.append(math.nan)
                return
            is_last = len(losses) == len(self._calls.inputs) - 1
            for key, tensor in observed.tensors.items():
                if key.role is Role.OUTPUT and key.name == loss_name:
                    losses.append(float(tensor))
                elif is_last and key.role is Role.UPDATE and key.name in self._precisions:
                    found[key._replace(call=0)] = as_array(tensor).copy()

        with blaming_the_model(lambda: f"step {len(losses) + 1}"):
            run(keep)
        return {_LOSSES: np.array(losses), **found}

    def judge(self, losses: Sequence[float], state: Mapping[str, torch.Tensor]) -> list[Row]:
        """One row for the program's losses, and one for its final state."""
        start = self._calls.starting_state()
        program: Run = {_LOSSES: np.array(losses)}
        changes = {_LOSSES: _distance(self._eager[_LOSSES])}
        roundings = {_LOSSES: self._calls.coarsest_step * changes[_LOSSES]}
        for key, values in self._eager.items():
            if key.role is Role.UPDATE:
                program[key] = as_array(state[key.name]).reshape(values.shape)
                changes[key] = _distance(values, as_array(start[key.name]) if key.name in start else None)
                roundings[key] = 2 * self._precisions[key.name].step * _distance(values)
        errors = {key: _distance(program[key], values) for key, values in self._eager.items()}
        suspects = [key for key in errors if errors[key] > _SUSPICIOUS_SHARE * changes[key] + roundings[key]]
        if suspects and (row := self._hidden_state(program, {key: errors[key] for key in suspects})):
            return [row]
        parameters = [key for key in errors if key.role is Role.UPDATE and key.name in self._parameters]
        groups = {"losses": [_LOSSES], "parameters": parameters}
        error = _pooled(errors, groups)
        limit = floor = _pooled({key: _DRIFT_SHARE * changes[key] + roundings[key] for key in errors}, groups)
        for mode, _ in self._calls.rough_arithmetics():
            if all(error[name] <= limit[name] for name in groups):
                break
            announce("measuring how far eager's training drifts")
            drift = _pooled(self._drift(mode), groups)
            limit = {name: max(limit[name], floor[name] + _DRIFT_MULTIPLE * drift[name]) for name in groups}
        detail = "the program ends further from a free eager run than rounding makes that run drift"
        return [_row(name, error[name], limit[name], detail) for name in groups]

    def _drift(self, mode: EagerMode) -> dict[Key, float]:
        """How far a free run with other roundings ends from eager's. A run that blows up sets no limit."""
        try:
            run = self._record(lambda keep: self._calls.run_rough(keep, mode))
        except ModelError:
            run = {}
        if not np.isfinite(run.get(_LOSSES, np.nan)).all():
            return dict.fromkeys(self._eager, math.inf)
        return {key: _distance(run.get(key, values), values) for key, values in self._eager.items()}

    def _hidden_state(self, program: Run, errors: Mapping[Key, float]) -> Row | None:
        """Whether eager trains otherwise when only its tensors carry over, and the program follows that."""
        announce("training in eager PyTorch, with only the tensors carrying over")
        restarted, start = self._record(self._calls.run_restarted), self._calls.starting_state()
        for key, error in errors.items():
            if key not in restarted and key.name not in start:
                continue
            values = restarted[key] if key in restarted else as_array(start[key.name])
            if 2 * (own := _distance(program[key], values)) < error:
                # Kernels that add in no fixed order make two eager runs differ too.
                if _distance(self._record(self._calls.run_eager)[key], self._eager[key]) > error / 16:
                    return None
                detail = (
                    "eager's steps depend on state outside the tensors, such as a counter in the optimizer,"
                    " and the program does not follow it"
                )
                return _row(key.name, error, 2 * own, detail)
        return None


def _pooled(norms: Mapping[Key, float], groups: Mapping[str, Iterable[Key]]) -> dict[str, float]:
    return {name: math.hypot(*(norms[key] for key in keys)) for name, keys in groups.items()}


def _row(name: str, error: float, limit: float, detail: str) -> Row:
    verdict, detail = (WRONG, detail) if error > limit else (PASS, "")
    return Row(f"{name} of the free run", Role.OUTPUT, (), "", error, limit, verdict, detail=detail)
