"""Copies a training step's state into the model and the optimizer."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from exporter.errors import UsageError
from exporter.frontend.capture.accumulation import COUNT_NAME, total_name
from exporter.frontend.capture.module_state import ModuleState
from exporter.frontend.capture.optimizer import STARTED_KEY, parameter_names, rate_name, state_name


def model_tensors(model: object, optimizer: torch.optim.Optimizer | None = None) -> dict[str, torch.Tensor]:
    """The tensors that the model and the optimizer hold now, by their names in a step's state."""
    tensors = ModuleState(model).tensors()
    if optimizer is not None:
        for parameter, name in parameter_names(model, optimizer).items():
            tensors[name] = parameter
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, (torch.Tensor, int, float)):
                    dtype = torch.float64 if isinstance(value, float) else None
                    tensors[state_name(name, key)] = torch.as_tensor(value, dtype=dtype)
    return tensors


def write_state(
    state: Mapping[str, torch.Tensor], model: object, optimizer: torch.optim.Optimizer | None
) -> None:
    """Nothing is written unless every name and shape of the state fits the model."""
    names = parameter_names(model, optimizer) if optimizer is not None else {}
    owned = ModuleState(model).tensors() | {name: parameter for parameter, name in names.items()}
    values = {name: state[name] for name in state}
    for name, value in values.items():
        if name in owned and owned[name].shape != value.shape:
            raise UsageError(
                f"{name} is {list(owned[name].shape)} in the model, but {list(value.shape)} in the step"
            )
    if isinstance(model, torch.nn.Module) and (
        missing := dict(model.named_parameters()).keys() - values.keys()
    ):
        raise UsageError(f"the step has no parameter {min(missing)}; it was exported from another model")
    with torch.no_grad():
        for name in owned.keys() & values.keys():
            owned[name].copy_(values[name])
    if optimizer is not None:
        _write_optimizer(values, optimizer, names)
    for parameter, name in names.items() if values.get(COUNT_NAME) else ():
        if total_name(name) in values:
            parameter.grad = values[total_name(name)].to(parameter.device)


def _write_optimizer(
    values: Mapping[str, torch.Tensor], optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, str]
) -> None:
    by_parameter: dict[str, dict[str, torch.Tensor]] = {}
    for name, value in values.items():
        prefix, _, key = name.rpartition(".")
        by_parameter.setdefault(f"{prefix}.", {})[key] = value
    for parameter, name in names.items():
        entries = by_parameter.get(state_name(name, ""), {})
        if entries and entries.pop(STARTED_KEY, True):
            known = optimizer.state[parameter]
            known.update(
                {
                    key: value.item() if isinstance(known.get(key), (int, float)) else value
                    for key, value in entries.items()
                }
            )
    for index, group in enumerate(optimizer.param_groups):
        rate = values.get(rate_name(index))
        if rate is not None and rate != torch.tensor(float(group["lr"]), dtype=rate.dtype):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate.item()
