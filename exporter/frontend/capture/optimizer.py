"""Traces the user's optimizer's own `step`, on a stand-in whose parameters and state are traced tensors."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, fx

from exporter.artifact.manifest import Role
from exporter.errors import UsageError
from exporter.frontend import torch_private
from exporter.ir import Inexpressible

from .session import Session

# The ways of running an update that give the same result. Only the plain one has operators to lower.
_PLAIN = {"foreach": False, "fused": False, "capturable": False}
_LONGEST_INITIALISER = 6
# SGD takes its first gradient undamped, so a step with dampening must know whether it is the first.
STARTED_KEY = "started"


def state_name(parameter: str, key: str) -> str:
    return f"optimizer.{parameter}.{key}"


def rate_name(group: int) -> str:
    return f"optimizer.lr.{group}"


def parameter_names(model: Any, optimizer: torch.optim.Optimizer) -> dict[Tensor, str]:
    """The manifest name of each of the optimizer's parameters. Those outside the model go by their place."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"the optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    own = (
        {parameter: name for name, parameter in model.named_parameters()}
        if isinstance(model, torch.nn.Module)
        else {}
    )
    listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {parameter: own.get(parameter, f"extra.{index}") for index, parameter in enumerate(listed)}


class _State(dict[str, Any]):
    """One parameter's state. The first value stored under each key becomes an argument of the graph."""

    def __init__(self, session: Session, parameter: str) -> None:
        super().__init__()
        self._session = session
        self._parameter = parameter
        self.names: dict[str, str] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self or not isinstance(value, (Tensor, int, float)):
            super().__setitem__(key, value)
        elif isinstance(value, Tensor) and torch_private.is_traced(value):
            node = self._session.node_of(value)
            with torch_private.outside_the_trace():
                initial = self._initial_value(key, node, _LONGEST_INITIALISER)
            self.declare(key, initial)
        else:
            self.declare(key, value)

    def declare(self, key: str, initial: Any) -> None:
        with torch_private.outside_the_trace():
            if not isinstance(initial, Tensor):
                initial = torch.tensor(initial, dtype=torch.float64 if isinstance(initial, float) else None)
            initial = initial.detach()
        self.names[key] = state_name(self._parameter, key)
        traced = self._session.add_input(self.names[key], Role.STATE, initial)
        # Eager reads the count into a Python float, and computes the bias corrections from that.
        super().__setitem__(key, traced.double() if key == "step" else traced)

    def _initial_value(self, key: str, node: fx.Node, depth: int) -> Tensor:
        if node.op == "get_attr":
            return node.meta["constant"]
        slot = next((known for known in self._session.inputs.values() if known.node is node), None)
        if slot and slot.role not in (Role.INPUT, Role.COTANGENT) and slot.value is not None:
            return slot.value.detach()
        if slot or not depth:
            raise Inexpressible(f"the optimizer makes its state {key!r} from a gradient; take one step first")
        if node.name.partition("_like")[1] or node.name.startswith("new_"):
            like = node.args[0].meta["val"]
            first = torch.empty([int(size) for size in like.shape], dtype=like.dtype)
        else:
            first = fx.map_arg(node.args[0], lambda operand: self._initial_value(key, operand, depth - 1))
        rest, kwargs = fx.map_arg(
            (node.args[1:], node.kwargs), lambda operand: self._initial_value(key, operand, depth - 1)
        )
        return node.target(first, *rest, **kwargs)


class _Table(dict[Any, _State]):
    def __missing__(self, key: Any) -> _State:
        raise Inexpressible(f"the optimizer keeps state under {key!r}, which is not one of its parameters")


class TracedOptimizer:
    def __init__(self, session: Session, optimizer: torch.optim.Optimizer, names: dict[Tensor, str]) -> None:
        self._session = session
        self._real = optimizer
        self._names = names
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise Inexpressible(f"{type(optimizer).__name__} runs the model several times in a step")
        self.parameters = {
            real: session.adopt(real, name, Role.PARAMETER) for real, name in self._names.items()
        }

    def step(self) -> None:
        """Call this once the gradients are in the traced parameters."""
        stand_in = object.__new__(type(self._real))
        vars(stand_in).update({key: value for key, value in vars(self._real).items() if key != "step"})
        stand_in.state = _Table()
        stand_in.param_groups = [
            self._group(*pair, stand_in.state) for pair in enumerate(self._real.param_groups)
        ]
        if any(
            isinstance(value, OrderedDict) and value and "_step_" in key
            for key, value in vars(stand_in).items()
        ):
            raise Inexpressible("the optimizer has step hooks, which an exported step cannot run")
        inspect.unwrap(type(stand_in).step, stop=_is_past_profiler)(stand_in)
        for state in stand_in.state.values():
            for key, name in state.names.items():
                traced = self._session.traced[name]
                if state[key] is not traced:
                    self._session.rebound[name] = state[key].to(traced.dtype)

    def _group(self, index: int, real: dict[str, Any], table: _Table) -> dict[str, Any]:
        group = {**real, **{key: plain for key, plain in _PLAIN.items() if key in real}}
        group["params"] = [self.parameters[parameter] for parameter in real["params"]]
        if real.get("lr") is not None:
            wide = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in group["params"])
            with torch_private.outside_the_trace():
                rate = torch.tensor(float(real["lr"]), dtype=torch.float64 if wide else torch.float32)
            group["lr"] = self._session.add_input(rate_name(index), Role.STATE, rate).double()
        for parameter, traced in zip(real["params"], group["params"], strict=True):
            state = table[traced] = _State(self._session, self._names[parameter])
            known = self._real.state.get(parameter, {})
            for key, value in known.items():
                state[key] = value
            fresh = known.get("momentum_buffer") is None and traced.grad is not None
            if isinstance(self._real, torch.optim.SGD) and real["momentum"] and fresh:
                self._start_momentum(state, parameter, traced, real)
        return group

    def _start_momentum(self, state: _State, parameter: Tensor, traced: Any, group: dict[str, Any]) -> None:
        """SGD starts its buffer at the first gradient. From zeros, its usual update gives the same."""
        with torch_private.outside_the_trace():
            zeros = torch.zeros_like(parameter.detach())
        state.declare("momentum_buffer", zeros)
        if group["dampening"]:
            state.declare(STARTED_KEY, False)
            # The share of the first gradient that dampening takes away is put in beforehand.
            first = (-traced.grad if group["maximize"] else traced.grad) + group[
                "weight_decay"
            ] * traced.detach()
            advance = first * (group["dampening"] / group["momentum"])
            state["momentum_buffer"] = torch.where(state[STARTED_KEY], state["momentum_buffer"], advance)
            state[STARTED_KEY] = torch.ones_like(state[STARTED_KEY])


def _is_past_profiler(function: Any) -> bool:
    """PyTorch wraps every `step` to run hooks and the profiler. The decorators inside it still apply."""
    return "profile_hook_step" not in function.__code__.co_qualname
