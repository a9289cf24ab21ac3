"""A recurrent layer over [time, batch, features], and its gradient, as loops.

The kinds are "tanh", "relu", "gru" (gates: reset, update, new) and "lstm" (input, forget, cell, output).
The reset gate applies after the recurrent product. Only "lstm" uses the cell; the others pass it through.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..graph import Op, Value
from ..traits import Trait
from ..types import TensorType
from . import elementwise as e
from .checks import like_first
from .control import for_loop
from .indexing import put, take
from .matrix import linear
from .shape import concat, convert, full, full_like, reverse, stack

LONGEST_UNROLLED = 32


def _over_time(
    step: Callable[..., Sequence[Value]],
    state: Sequence[Value],
    series: Sequence[Value],
    fixed: Sequence[Value] = (),
    backwards: bool = False,
) -> tuple[Sequence[Value], Sequence[Value]]:
    """`step(*state, *one of each series, *fixed)` gives the next state. Gives all states, and the last."""
    count, width = series[0].shape[0], len(state)

    def body(index: Value, *values: Value) -> list[Value]:
        time, rest = (count - 1) - index if backwards else index, values[2 * width :]
        now = [take(sequence, time) for sequence in rest[: len(series)]]
        new = step(*values[width : 2 * width], *now, *rest[len(series) :])
        return [*(put(table, time, latest) for table, latest in zip(values, new, strict=False)), *new]

    tables = [full((count, *value.shape), 0, value.dtype) for value in state]
    results = for_loop(count, body, [*tables, *state], [*series, *fixed])
    return results[:width], results[width:]


def _step_by_step(
    step: Callable[..., Sequence[Value]],
    state: Sequence[Value],
    series: Sequence[Value],
    fixed: Sequence[Value],
) -> tuple[Sequence[Value], Sequence[Value]]:
    """`_over_time`, unrolled."""
    history = []
    for time in range(int(series[0].shape[0])):
        state = step(*state, *(sequence[time] for sequence in series), *fixed)
        history.append(state)
    return [stack(values, 0) for values in zip(*history, strict=True)], state


def _split(x: Value, parts: int) -> list[Value]:
    width = x.shape[-1] // parts
    return [x[..., at * width : (at + 1) * width] for at in range(parts)]


def _lstm_gates(total: Value) -> list[Value]:
    return [e.tanh(gate) if at == 2 else e.logistic(gate) for at, gate in enumerate(_split(total, 4))]


def _gru_gates(fed: Value, recalled: Value) -> tuple[Value, Value, Value]:
    a, b = _split(fed, 3), _split(recalled, 3)
    reset = e.logistic(a[0] + b[0])
    return reset, e.logistic(a[1] + b[1]), e.tanh(a[2] + reset * b[2])


def _expand(
    x: Value, hidden: Value, cell: Value, *weights: Value, kind: str, unrolled: bool = False
) -> tuple[Value, Value]:
    input_weight, hidden_weight, input_bias, hidden_bias = weights

    def step(hidden: Value, cell: Value, fed: Value, weight: Value, bias: Value) -> list[Value]:
        recalled = linear(hidden, weight, bias, transposed=True)
        if kind == "lstm":
            admit, keep, fresh, show = _lstm_gates(fed + recalled)
            cell = keep * cell + admit * fresh
            return [show * e.tanh(cell), cell]
        if kind == "gru":
            _, keep, fresh = _gru_gates(fed, recalled)
            return [(hidden - fresh) * keep + fresh, cell]
        return [e.tanh(fed + recalled) if kind == "tanh" else e.maximum(fed + recalled, 0), cell]

    fed = linear(x, input_weight, input_bias, transposed=True)
    run = _step_by_step if unrolled else _over_time
    (states, _), (_, last_cell) = run(step, [hidden, cell], [fed], [hidden_weight, hidden_bias])
    return states, last_cell


def _recurrence_type(
    x: TensorType, hidden: TensorType, cell: TensorType, *weights: TensorType, kind: str
) -> tuple[TensorType, TensorType]:
    like_first(x, hidden, cell, *weights)
    return TensorType((x.shape[0], *hidden.shape), x.dtype), cell


RECURRENCE = Op(
    "recurrence",
    _recurrence_type,
    expand=_expand,
    signature="x, hidden, cell, input_weight, hidden_weight, input_bias, hidden_bias, *, kind",
    traits={Trait.COMPOSITE},
    doc="One direction of one recurrent layer, with weights of [gates, in]. Gives every hidden state, "
    "and the last cell.",
)


def recurrence(*operands: Value, kind: str) -> tuple[Value, Value]:
    return RECURRENCE(*operands, kind=kind)


def _expand_layer(*operands: Value, kind: str) -> list[Value]:
    dtype = operands[0].dtype
    x, hidden, cell, *weights = (convert(operand, dtype.accumulator) for operand in operands)
    is_short = isinstance(x.shape[0], int) and 0 < x.shape[0] <= LONGEST_UNROLLED
    sides, hiddens, cells = [], [], []
    for backwards in range(len(weights) // 4):
        own = reverse(x, [0] * backwards), hidden[backwards], cell[backwards], *weights[4 * backwards :][:4]
        states, last = _expand(*own, kind=kind, unrolled=True) if is_short else recurrence(*own, kind=kind)
        sides.append(reverse(states, [0] * backwards))
        hiddens.append(states[-1])
        cells.append(last)
    return [convert(result, dtype) for result in (concat(sides, 2), stack(hiddens, 0), stack(cells, 0))]


def _layer_type(
    x: TensorType, hidden: TensorType, cell: TensorType, *weights: TensorType, kind: str
) -> tuple[TensorType, ...]:
    like_first(x, hidden, cell, *weights)
    directions, batch, width = hidden.shape
    return TensorType((x.shape[0], batch, directions * width), x.dtype), hidden, cell


RECURRENT_LAYER = Op(
    "recurrent_layer",
    _layer_type,
    expand=_expand_layer,
    signature="x, hidden, cell, *weights, kind",
    traits={Trait.COMPOSITE, Trait.SHORTHAND},
    doc="A `recurrence` forwards in time and, with four more weights, one backwards. The states are "
    "[directions, batch, features]. Gives both directions' outputs side by side, and the last states.",
)


def recurrent_layer(*operands: Value, kind: str) -> tuple[Value, Value, Value]:
    return RECURRENT_LAYER(*operands, kind=kind)


def _slopes(kind: str, fed: Value, recalled: Value, before: Value, states: Value, cell: Value) -> list[Value]:
    """For all times at once, the factors by which the gradients of the states reach the gates."""
    if kind == "lstm":
        admit, keep, fresh, show = _lstm_gates(fed + recalled)
        (cells,), _ = _over_time(lambda cell, keep, new: [keep * cell + new], [cell], [keep, admit * fresh])
        earlier, shown = concat([cell[None], cells[:-1]], 0), e.tanh(cells)
        gates = [fresh * admit * (1 - admit), earlier * keep * (1 - keep), admit * (1 - fresh * fresh)]
        return [concat([*gates, shown * show * (1 - show)], -1), keep, show * (1 - shown * shown)]
    if kind == "gru":
        reset, keep, fresh = _gru_gates(fed, recalled)
        new = (1 - keep) * (1 - fresh * fresh)
        gates = [new * _split(recalled, 3)[2] * reset * (1 - reset), (before - fresh) * keep * (1 - keep)]
        return [concat([*gates, new * reset], -1), keep, new]
    return [1 - states * states if kind == "tanh" else e.select(states <= 0, 0, full_like(states, 1))]


def recurrence_backward(
    grad: Value,
    cell_grad: Value,
    fed: Value,
    recalled: Value,
    before: Value,
    states: Value,
    *rest: Value,
    kind: str,
) -> list[Value]:
    """The gradients of both products that feed the gates, and of the first hidden state and cell."""
    first_cell, hidden_weight = rest
    slopes = _slopes(kind, fed, recalled, before, states, first_cell)

    def step(
        hidden: Value, cell: Value, _: Value, arriving: Value, slope: Value, *others: Value
    ) -> list[Value]:
        hidden, weight = hidden + arriving, others[-1]
        if kind == "lstm":
            cell = cell + hidden * others[1]
            gates = slope * concat([cell, cell, cell, hidden], -1)
            return [gates @ weight, cell * others[0], gates]
        if kind == "gru":
            gates = slope * concat([hidden] * 3, -1)
            return [gates @ weight + hidden * others[0], cell, gates]
        return [(slope * hidden) @ weight, cell, slope * hidden]

    start = [full_like(cell_grad, 0), cell_grad, full(fed.shape[1:], 0, fed.dtype)]
    (passed, _, gates), last = _over_time(step, start, [grad, *slopes], [hidden_weight], backwards=True)
    if kind != "gru":
        return [gates, gates, *last[:2]]
    whole = grad + concat([passed[1:], start[0][None]], 0)
    return [concat([*_split(gates, 3)[:2], whole * slopes[2]], -1), gates, *last[:2]]
