"""Traces the user's optimizer's own `step`, with traced tensors for its parameters and state."""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from exporter.artifact.manifest import Role
from exporter.errors import UsageError
from exporter.frontend import torch_private
from exporter.frontend.reach import is_library
from exporter.frontend.tensors import untouched_zeros
from exporter.ir import Inexpressible

from .session import Session

# The ways of running an update that give the same result. Only the plain one has operators to lower.
_PLAIN = {"foreach": False, "fused": False, "capturable": False}
# These branch on their state, except in the form that is meant for CUDA graphs.
_BRANCHING = (torch.optim.RAdam, torch.optim.ASGD)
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

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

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
            shape, weight = [int(size) for size in like.shape], self._session.inputs[self._parameter].value
            if node.target is torch.ops.aten.zeros_like.default and weight is not None:
                return untouched_zeros(shape, node.meta["val"].dtype, weight.is_meta)
            first = torch.empty(shape, dtype=like.dtype)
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
        self._is_sgd = any(
            isinstance(each, torch.optim.SGD) and each.state is optimizer.state
            for each in _with_wrapped(optimizer)
        )
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise Inexpressible(f"{type(optimizer).__name__} runs the model several times in a step")
        self.parameters = {
            real: session.adopt(real, name, Role.PARAMETER) for real, name in self._names.items()
        }

    def step(self) -> None:
        """Call this once the gradients are in the traced parameters."""
        real, table = self._real, _Table()
        optimizers = _with_wrapped(real)
        if any(
            isinstance(value, OrderedDict) and value and "_step_" in key for key, value in vars(real).items()
        ):
            raise Inexpressible("the optimizer has step hooks, which an exported step cannot run")
        groups = [self._group(*pair, table) for pair in enumerate(real.param_groups)]
        before = [{**group, "params": list(group["params"])} for group in groups]
        known = {traced: set(state) for traced, state in table.items()}
        with _stepping_on(optimizers, groups, table):
            # A scheduler wraps the step only to note that it was called.
            if "step" in vars(real) and not _is_schedulers_wrapper(real.step):
                real.step()
            else:
                inspect.unwrap(type(real).step, stop=_is_past_profiler)(real)
            if list(map(id, real.param_groups)) != list(map(id, groups)) or real.state is not table:
                raise Inexpressible("the optimizer's step replaces its parameter groups or its state")
        for index, pair in enumerate(zip(before, groups, strict=True)):
            self._keep_group(index, *pair)
        # PyTorch's own optimizers take the step that makes their state as they take every other.
        is_plain = is_library(type(real)) and "step" not in vars(real)
        for parameter, traced in self.parameters.items():
            self._keep_state(parameter, table.get(traced), None if is_plain else known[traced])

    def keep_only_if(self, flag: Tensor, parameter: str | None = None) -> None:
        """Undoes the step, or that of one parameter, in the calls where the flag is false."""
        session = self._session
        stepped = {session.name_of(real) for real in self.parameters} if parameter is None else {parameter}
        prefix = "optimizer." if parameter is None else state_name(parameter, "")
        for name, slot in session.inputs.items():
            if name in stepped or (slot.role is Role.STATE and name.startswith(prefix)):
                final = session.rebound.get(name, session.traced[name]).detach()
                if session.node_of(final) is not slot.node and (
                    name in session.rebound or torch_private.version_of(final)
                ):
                    session.rebound[name] = torch.where(flag, final, torch_private.to_functional(slot.fake))

    def _keep_group(self, index: int, before: dict[str, Any], after: dict[str, Any]) -> None:
        """The program follows the learning rate. Other changes go to the real group, as Python state."""
        real, name = self._real.param_groups[index], rate_name(index)
        if list(map(id, before["params"])) != list(map(id, after["params"])):
            raise Inexpressible(f"the optimizer's step changes the parameters of its group {index}")
        for key in before.keys() - after.keys():
            del real[key]
        for key, value in after.items():
            if key == "lr" and name in self._session.traced:
                rate = self._session.traced[name]
                if value is not before[key] or torch_private.version_of(value):
                    value = (
                        value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=rate.dtype)
                    )
                    self._session.rebound[name] = value.to(rate.dtype)
            elif key != "params" and (key not in before or value is not before[key]):
                real[key] = value

    def _keep_state(self, parameter: Tensor, state: _State | None, known: set[str] | None) -> None:
        """The program follows tensors and numbers. Anything else goes to the real state, as Python state.

        So does each entry that is not `known`, so that a step which finds the entry is traced too.
        """
        if not isinstance(state, _State) or state.names.keys() - state.keys():
            raise Inexpressible(f"the optimizer's step discards state of {self._names[parameter]}")
        real = self._real.state.get(parameter, {})
        for key in real.keys() - state.keys():
            del real[key]
        for key, value in state.items():
            if key not in state.names:
                if key not in real or real[key] is not value:
                    self._real.state[parameter][key] = value
                continue
            name = state.names[key]
            traced = self._session.traced[name]
            if value is not traced:
                value = value if isinstance(value, Tensor) else torch.full_like(traced, value)
                self._session.rebound[name] = value.to(traced.dtype)
            if known is not None and key not in known:
                self._real.state[parameter][key] = self._session.inputs[name].value

    def _group(self, index: int, real: dict[str, Any], table: _Table) -> dict[str, Any]:
        group = {**real, **{key: plain for key, plain in _PLAIN.items() if key in real}}
        if isinstance(self._real, _BRANCHING):
            group["capturable"] = True
        group["params"] = [self.parameters[parameter] for parameter in real["params"]]
        # Rprop uses its rate only to fill the step sizes at the start.
        if real.get("lr") is not None and not isinstance(self._real, torch.optim.Rprop):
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
            if self._is_sgd and real["momentum"] and fresh:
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


def _with_wrapped(outermost: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """The optimizer, and those that it holds, as Lookahead holds the one that makes its fast steps."""
    found = [outermost]
    for optimizer in found:
        for value in vars(optimizer).values():
            for held in value if isinstance(value, (list, tuple)) else [value]:
                if isinstance(held, torch.optim.Optimizer) and held not in found:
                    found.append(held)
    return found


@contextlib.contextmanager
def _stepping_on(
    optimizers: list[torch.optim.Optimizer], groups: list[dict[str, Any]], table: _Table
) -> Iterator[None]:
    """Inside, each optimizer has the traced groups and state in place of those it shares with the first."""
    traced = dict(zip(map(id, optimizers[0].param_groups), groups, strict=True))
    shared = optimizers[0].state
    with contextlib.ExitStack() as undo:
        for optimizer in optimizers:
            attributes = vars(optimizer)  # A wrapper may have properties that lead to the optimizer inside.
            real = {key: attributes[key] for key in ("state", "param_groups") if key in attributes}
            undo.callback(attributes.update, real)
            if real.get("state") is shared:
                attributes["state"] = table
            if "param_groups" in real:
                groups = [traced.get(id(group), group) for group in real["param_groups"]]
                if optimizer.state is not table and optimizer.state is not shared:
                    # State that the optimizer keeps to itself is keyed by the real parameters.
                    pairs = zip(groups, real["param_groups"], strict=True)
                    groups = [{**group, "params": own["params"]} for group, own in pairs]
                attributes["param_groups"] = groups
        yield


def _is_schedulers_wrapper(step: Any) -> bool:
    code = getattr(step, "__code__", None)
    return code is not None and code.co_filename == torch.optim.lr_scheduler.__file__


def _is_past_profiler(function: Any) -> bool:
    """PyTorch wraps every `step` to run hooks and the profiler. The decorators inside it still apply."""
    return "profile_hook_step" not in function.__code__.co_qualname
