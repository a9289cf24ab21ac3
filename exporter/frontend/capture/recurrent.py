"""Keeps recurrent layers whole. Only a short sequence that needs gradients is left for PyTorch to unroll."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from exporter import ir
from exporter.frontend import torch_private
from exporter.ir.ops.recurrent import LONGEST_UNROLLED

aten: Any = torch.ops.aten

_EXPECTS_GRADIENTS = contextvars.ContextVar("expects_gradients", default=True)
_LIBRARY = torch.library.Library("export_mlir", "FRAGMENT")


def _define(name: str, results: int, builder: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    def compute(operands: Sequence[Tensor], kind: str) -> tuple[Tensor, ...]:
        arrays = [operand.detach().double().numpy() for operand in operands]
        types = [ir.TensorType(array.shape, ir.DType.F64) for array in arrays]
        found = ir.interpret(ir.build(functools.partial(builder, kind=kind), types), arrays)
        return tuple(torch.tensor(array, dtype=operands[0].dtype) for array in found)

    def fake(operands: Sequence[Tensor], _: str) -> tuple[Tensor, ...]:
        return tuple(
            operands[0].new_empty(shape) for shape in shapes(*(operand.shape for operand in operands))
        )

    _LIBRARY.define(f"{name}(Tensor[] operands, str kind) -> ({', '.join(['Tensor'] * results)})")
    _LIBRARY.impl(name, compute, "CPU")
    op = getattr(torch.ops.export_mlir, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


RECURRENCE = _define("recurrence", 2, ir.recurrence, lambda x, hidden, *_: [(x[0], *hidden), hidden])
RECURRENT_LAYER = _define(
    "recurrent_layer",
    3,
    ir.recurrent_layer,
    lambda x, hidden, *_: [(x[0], hidden[1], hidden[0] * hidden[2]), hidden, hidden],
)
RECURRENCE_BACKWARD = _define(
    "recurrence_backward", 4, ir.recurrence_backward, lambda _, cell, gates, *rest: [gates, gates, cell, cell]
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    operands, ctx.kind = inputs
    ctx.save_for_backward(*operands, output[0])


def _backward(ctx: Any, grad: Tensor, cell_grad: Tensor) -> Any:
    if torch.is_grad_enabled():
        raise ir.Inexpressible("a long or dynamic recurrent layer has no second derivative")
    x, hidden, cell, input_weight, hidden_weight, input_bias, hidden_bias, states = ctx.saved_tensors
    before = torch.cat([hidden[None], states]).narrow(0, 0, states.shape[0])
    fed, recalled = linear(x, input_weight, input_bias), linear(before, hidden_weight, hidden_bias)
    operands = [grad, cell_grad, fed, recalled, before, states, cell, hidden_weight]
    for_fed, for_recalled, *for_start = RECURRENCE_BACKWARD(operands, ctx.kind)
    pairs = ((for_fed, x), (for_recalled, before))
    for_weights = [gates.flatten(0, 1).t() @ source.flatten(0, 1) for gates, source in pairs]
    return [
        for_fed @ input_weight,
        *for_start,
        *for_weights,
        for_fed.sum((0, 1)),
        for_recalled.sum((0, 1)),
    ], None


torch.library.register_autograd(RECURRENCE, _backward, setup_context=_save, lib=_LIBRARY)


def _differentiable_layer(operands: Sequence[Tensor], kind: str) -> tuple[Tensor, Tensor, Tensor]:
    """RECURRENT_LAYER, one direction at a time."""
    x, hidden, cell, *weights = operands
    sides, hiddens, cells = [], [], []
    for backwards in range(len(weights) // 4):
        own = [
            x.flip(0) if backwards else x,
            hidden[backwards],
            cell[backwards],
            *weights[4 * backwards :][:4],
        ]
        states, last = RECURRENCE(own, kind)
        sides.append(states.flip(0) if backwards else states)
        hiddens.append(states[-1])
        cells.append(last)
    return torch.cat(sides, 2), torch.stack(hiddens), torch.stack(cells)


class _WholeLayer(torch.autograd.Function):
    """RECURRENT_LAYER in a forward pass. A model that does differentiate it has the layer computed again."""

    @staticmethod
    def forward(ctx: Any, again: Callable[..., Any], kind: str, *operands: Tensor) -> Any:
        ctx.again = again
        ctx.save_for_backward(*operands)
        return RECURRENT_LAYER(operands, kind)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        is_differentiated_twice = torch.is_grad_enabled()
        with torch.enable_grad():
            # As views, since one operand may be computed from another.
            operands = [operand.view_as(operand) for operand in ctx.saved_tensors]
            pairs = [pair for pair in zip(ctx.again(operands), grads, strict=True) if pair[0].requires_grad]
        results, cotangents = zip(*pairs, strict=True)
        wanted = [operand for operand in operands if operand.requires_grad]
        found = iter(
            torch.autograd.grad(results, wanted, cotangents, True, is_differentiated_twice, allow_unused=True)
        )
        return None, None, *(next(found) if operand.requires_grad else None for operand in operands)


@contextlib.contextmanager
def expecting_no_gradients() -> Iterator[None]:
    token = _EXPECTS_GRADIENTS.set(False)
    try:
        yield
    finally:
        _EXPECTS_GRADIENTS.reset(token)


def _layers(kind: str, op: Any) -> Callable[..., Any]:
    unrolled = torch_private.library_decomposition(op)
    assert unrolled is not None

    def run(x: Tensor, start: Any, weights: Sequence[Tensor], *options: Any) -> Any:
        has_bias, depth, dropout, training, bidirectional, batch_first = options
        hidden, cell = start if kind == "lstm" else (start, start)
        length, each, sides = x.shape[int(batch_first)], 4 if has_bias else 2, 1 + bidirectional
        projects = len(weights) != each * hidden.shape[0]
        has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in (x, hidden, cell, *weights))
        is_short = isinstance(length, int) and length <= LONGEST_UNROLLED
        is_differentiated = torch_private.is_transformed() or (has_gradient and _EXPECTS_GRADIENTS.get())
        if (
            projects
            or torch.is_autocast_enabled(x.device.type)
            or (is_short and (is_differentiated or x.is_complex()))
        ):
            return unrolled(x, start, weights, *options)

        def differentiable(operands: Sequence[Tensor]) -> Any:
            if not is_short:
                return _differentiable_layer(operands, kind)
            x, hidden, cell, *own = operands
            states = (hidden, cell) if kind == "lstm" else hidden
            return (*unrolled(x, states, own, True, 1, 0.0, False, bidirectional, False), cell)[:3]

        x, finals = x.transpose(0, 1) if batch_first else x, []
        for first in range(0, depth * sides, sides):
            operands = [torch.dropout(x, dropout, training) if first else x]
            operands += [state[first : first + sides] for state in (hidden, cell)]
            for at in range(first, first + sides):
                own = weights[at * each : (at + 1) * each]
                operands += own if has_bias else [*own, *[x.new_zeros(own[0].shape[0])] * 2]
            x, *last = (
                differentiable(operands)
                if is_differentiated
                else _WholeLayer.apply(differentiable, kind, *operands)
            )
            finals.append(last if kind == "lstm" else last[:1])
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))

    return run


_OPERATORS = {"tanh": aten.rnn_tanh, "relu": aten.rnn_relu, "gru": aten.gru, "lstm": aten.lstm}
LAYERS = {op.input: _layers(kind, op.input) for kind, op in _OPERATORS.items()}
