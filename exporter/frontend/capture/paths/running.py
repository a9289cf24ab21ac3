"""Runs a joined program in a trace, in place of the model's Python."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from exporter.artifact import trees
from exporter.artifact.manifest import Role as SlotRole
from exporter.artifact.seed import SEED_NAME
from exporter.frontend import torch_private
from exporter.frontend.capture.devices import without_autocast
from exporter.frontend.capture.origins import located_at
from exporter.frontend.capture.regions import Control
from exporter.frontend.raising import require
from exporter.ir import Inexpressible

from .decisions import Decisions
from .exploring import Joined
from .program import FLAG, Block, Call, Key, Kind, Number, Operand, Role, Step
from .trace import STRIDES, leaf_of, placeholder

aten: Any = torch.ops.aten
Values = ChainMap[Step, Any]

_USES = "which of the optional parameters were used"
# A branch's results have another layout than they were traced with, and `copy` has no derivative.
_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), torch.reshape),
    **dict.fromkeys((aten.lift_fresh.default, aten.lift_fresh_copy.default), lambda constant: constant),
    aten.copy.default: lambda old, new, *_: new.to(old.dtype).expand(old.shape).contiguous(),
    aten.view_as_complex.default: lambda pairs: torch.view_as_complex(pairs.contiguous()),
}


class Replaying(Decisions):
    def __init__(self, joined: Joined, has_gradients: bool, optional: list[Step]) -> None:
        super().__init__()
        self._joined, self._has_gradients, self._optional = joined, has_gradients, optional
        self.branches = [str(step.form.origin) for step in joined.block.walk() if step.blocks]

    def run(self, forward: Callable[[], Any]) -> Any:
        session = self._session
        for guard in self._joined.guards:
            session.fake_mode.shape_env.evaluate_expr(guard)
        # The calls have the casts that autocast made.
        with without_autocast(session.accelerator), torch.set_grad_enabled(self._has_gradients):
            results = self._block(self._joined.block, ChainMap(), ())
            if self._optional:
                flags = results.pop(_USES).unbind()
                self.is_used = {
                    step.form.text: flag for step, flag in zip(self._optional, flags, strict=True)
                }
        for (role, step), value in results.items():
            if role is Role.UPDATE and value is not self._input(step):
                self._update(self._input(step), value)
        outputs = {path: value for (role, path), value in results.items() if role is Role.OUTPUT}
        return trees.unflatten(self._joined.tree, outputs)

    def _update(self, traced: Tensor, value: Tensor) -> None:
        session = self._session
        name = next(name for name, each in session.traced.items() if each is traced)
        if session.inputs[name].role is SlotRole.PARAMETER and self._has_gradients:
            raise Inexpressible(f"the model writes to its parameter {name}, and branches on data")
        session.written[name] = value.detach()

    def _input(self, step: Step) -> Tensor:
        held = step.form.detail
        if isinstance(held, Tensor):
            return self._session.stand_in_of(held)
        if held == SEED_NAME:
            self._session.seed()
        return self._session.traced[held]

    def _value(self, step: Step, values: Values) -> Any:
        if step.form.kind is Kind.INPUT:
            return self._input(step)
        return values[step] if step in values else torch.full((), step.form.detail)  # TRUE or FALSE.

    def _block(self, block: Block, outer: Values, carried: Sequence[Any]) -> dict[Key, Any]:
        values = outer.new_child()
        for step in block.steps:
            operands = [self._value(operand, values) for operand in step.operands]
            with located_at(step.form.origin):
                is_carried = step.form.kind is Kind.CARRIED
                values[step] = carried[step.form.detail] if is_carried else self._step(step, operands, values)
        results = {key: self._value(value, values) for key, value in block.results.items()}
        if self._optional:  # The flags leave each branch and loop as its last result.
            own = {*block.results.values(), *(operand for step in block.steps for operand in step.operands)}
            inner = [*(values[step][-1] for step in block.steps if step.blocks), *carried[-1:]]
            results[_USES] = functools.reduce(
                operator.or_, inner, torch.tensor([each in own for each in self._optional])
            )
        return results

    def _step(self, step: Step, operands: list[Any], values: Values) -> Any:
        detail, control = step.form.detail, torch.ops.higher_order

        def results(block: Block, *carried: Any) -> tuple[Any, ...]:
            return tuple(self._block(block, values, carried).values())

        match step.form.kind:
            case Kind.CALL:
                return self._call(step, detail, operands, values)
            case Kind.LITERAL:
                return torch_private.lifted(detail) if isinstance(detail, Tensor) else detail
            case Kind.SYMBOL:
                return torch_private.symbol_behind(
                    operands[0] if detail is None else operands[0].shape[detail]
                )
            case Kind.FILLER:
                dtype, shape, _ = step.form.type or FLAG
                if shape is None:
                    return dtype()
                return torch.zeros([self._number(size, operands) for size in shape], dtype=dtype)
            case Kind.CHECK:
                return require(operands[0] if detail[0] else ~operands[0], detail[1])
            case Kind.BRANCH:
                return control.cond(
                    operands[0], lambda: results(step.blocks[1]), lambda: results(step.blocks[0]), ()
                )
            case Kind.LOOP:
                unused = [torch.zeros(len(self._optional), dtype=torch.bool)] * bool(self._optional)
                return control.while_loop(
                    lambda flag, *_: flag if detail[0] else ~flag,
                    lambda *carried: results(step.blocks[0], *carried),
                    (*operands, *unused),
                    (),
                )
            case Kind.RESULT:
                return operands[0][detail]
        return None

    def _number(self, number: Any, operands: Sequence[Any]) -> Any:
        if not isinstance(number, Number):
            return number
        symbols = {
            placeholder(place): torch_private.expression_of(value)
            for place, value in enumerate(operands)
            if placeholder(place) in number.expr.free_symbols
        }
        return torch_private.number_of(
            self._session.fake_mode.shape_env, number.expr.xreplace(symbols), number.pytype
        )

    def _call(self, step: Step, call: Call, operands: list[Any], values: Values) -> Any:
        def argument(item: Any) -> Any:
            if isinstance(leaf := leaf_of(item), Operand):
                return operands[leaf.place]
            return item if leaf is None else self._number(leaf, operands)

        if isinstance(call.target, Control):
            raise Inexpressible("the model uses torch.cond or a loop operator, and also branches in Python")
        args, kwargs = fx.node.map_aggregate((call.args, call.kwargs), argument)
        kwargs = dict(kwargs)
        if STRIDES in kwargs and kwargs.pop(STRIDES) != str(args[0].stride()):
            raise Inexpressible("as_strided reads a tensor whose layout a branch on data changes")
        if call.target is operator.getitem:
            return args[0][args[1]]
        # Inside a branch, a fact about an outer number would be taken to hold outside as well.
        if call.target is aten._assert_scalar.default and all(
            each in values.maps[0] for each in step.operands
        ):
            torch_private.assume(args[0])
        with torch.set_grad_enabled(self._has_gradients and call.has_gradient):
            result = _SUBSTITUTES.get(call.target, call.target)(*args, **kwargs)
        is_view = not call.has_gradient and isinstance(result, Tensor) and result.requires_grad
        return result.detach() if is_view else result
