"""Judges a program that rounds to levels: is it the quantised model, but for ties in the rounding?

A value that lies almost halfway between two levels may go to either, and one that does moves all that follows
by whole steps. So eager is run again with such ties sent the other way, and the program may differ as much.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from exporter._support.progress import announce
from exporter.frontend.capture.quantized_tensors import Simulated

from .arithmetic import EagerMode
from .calls import Calls, Key, Observed, as_array
from .compare import PASS, WRONG, Comparison, Expectation, compare, computable
from .tolerance import Evidence

# The share of a step within which a value counts as a tie. An integer kernel rounds its bias by about this.
TIE = 1 / 64
# Every tie up, every tie down, and then each either way.
_DIRECTIONS = (1, -1, 0, 0, 0, 0)
# How many times the largest and the root-mean-square movement of those runs a program may differ by.
_MULTIPLE = 2
_PER_TENSOR = (
    "quantize_per_tensor", "fake_quantize_per_tensor_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "quantize_per_token",
)  # fmt: skip
_PER_CHANNEL = ("quantize_per_channel", "fake_quantize_per_channel_affine_cachemask")


class _Tied(EagerMode):
    """Moves each value that is about to be rounded to a level by up to `TIE` steps."""

    def __init__(self, direction: int, seed: int) -> None:
        super().__init__()
        self._direction, self._generator = direction, torch.Generator().manual_seed(seed)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        if name == "round" and len(args) == 1 and not kwargs:  # torchao's tensors round by plain arithmetic.
            step: Any = 1.0
        elif name in _PER_TENSOR:
            step = (
                args[1].reshape(()) if isinstance(args[1], torch.Tensor) and args[1].numel() == 1 else args[1]
            )
        elif name in _PER_CHANNEL:
            step = args[1].reshape(
                [-1 if axis == args[3] % args[0].dim() else 1 for axis in range(args[0].dim())]
            )
        elif name == "_fused_moving_avg_obs_fq_helper":
            return self._observed(op, args, kwargs)
        else:
            return op(*args, **kwargs)
        x = args[0]
        if not x.is_floating_point() or isinstance(x, torch.nn.Parameter):
            return op(*args, **kwargs)
        return op(self._shifted(x, step), *args[1:], **kwargs)

    def _shifted(self, x: torch.Tensor, step: Any) -> torch.Tensor:
        shift = self._direction or torch.rand(x.shape, generator=self._generator) * 2 - 1
        return (x + shift * TIE * step).to(x.dtype)

    def _observed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The observer sees the values as they are, and then rests while they are rounded."""
        op(*args, **kwargs)
        x, observes, scale, axis = args[0], args[1], args[5], args[10]
        step = scale.reshape(
            [-1 if each == axis % x.dim() else 1 for each in range(x.dim())] if x.dim() else []
        )
        return op(self._shifted(x, step), torch.zeros_like(observes), *args[2:], **kwargs)


@contextlib.contextmanager
def _tied(run: int) -> Iterator[None]:
    with _Tied(_DIRECTIONS[run], run), Simulated():
        yield


def judge_in_steps(
    calls: Calls, evidence: Mapping[Key, Evidence], actuals: Mapping[Key, np.ndarray]
) -> tuple[dict[Key, Comparison], list[str]]:
    """The verdict on each of these tensors that ties move, and notes. The others are no matter of ties."""
    largest, typical = dict.fromkeys(actuals, 0.0), dict.fromkeys(actuals, 0.0)

    def keep(observed: Observed) -> None:
        for key in observed.tensors.keys() & actuals.keys():
            values = as_array(observed.tensors[key])
            if values.shape == evidence[key].eager.shape and _has_steps(values):
                moved = _differences(values, evidence[key].eager)
                largest[key] = max(largest[key], float(moved.max(initial=0)))
                typical[key] = max(typical[key], _root_mean_square(moved))

    announce("running eager PyTorch with ties rounded the other way")
    for run in range(len(_DIRECTIONS)):
        with contextlib.suppress(Exception):  # Without these runs, the limits are only tighter.
            calls.run_eager(keep, lambda run=run: _tied(run))  # type: ignore[misc]
    found, most_steps = {}, 0.0
    for key, actual in actuals.items():
        own = evidence[key]
        rounding = own.precision.plausible * own.scale if own.precision else 0.0
        if largest[key] > rounding and actual.shape == own.eager.shape:
            found[key] = _judge(actual, own.eager, _MULTIPLE * largest[key], _MULTIPLE * typical[key])
            most_steps = max(most_steps, found[key].error / step if (step := step_of(own.eager)) else 0.0)
    count = (
        f"{len(found)} tensor{'s were' if len(found) != 1 else ' was'} judged allowing for ties in rounding"
    )
    steps = f"; the largest error is {most_steps:.0f} quantisation step{'s' * (round(most_steps) != 1)}"
    return found, [count + steps * bool(most_steps)] * bool(found)


def _has_steps(values: np.ndarray) -> bool:
    """Wider integers are indices, which are either right or wrong."""
    return values.dtype.kind not in "bc" and (values.dtype.kind not in "iu" or values.itemsize == 1)


def _differences(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(computable(one).astype(np.float64) - computable(other)), posinf=0)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).sum() / max(values.size, 1)))


def _judge(actual: np.ndarray, eager: np.ndarray, most: float, most_on_average: float) -> Comparison:
    """Each element is limited, and so is the whole: a fault of one step everywhere is no tie."""
    actual, eager = (array.astype(np.float64) for array in (actual, eager))
    found = compare(actual, Expectation(eager, absolute=most))
    average, step = _root_mean_square(_differences(actual, eager)), step_of(eager)
    unit, size = (" steps", step) if step else ("", 1.0)
    if found.verdict != PASS:
        detail = f"{found.detail}, where ties explain {most / size:.3g}{unit}"
        return Comparison(WRONG, found.error, found.limit, detail)
    if average > most_on_average:
        explained = f"where ties explain {most_on_average / size:.3g}"
        detail = f"it differs by {average / size:.3g}{unit} on average, {explained}"
        return Comparison(WRONG, average, most_on_average, detail)
    return found


def step_of(values: np.ndarray) -> float:
    """The distance between the levels that the values lie on, or 0 if they lie on none."""
    levels = np.unique(computable(values).astype(np.float64))
    if not 2 < len(levels) <= 256 or not np.isfinite(levels).all():
        return 0.0
    gaps = np.diff(levels)
    steps = gaps / gaps.min()
    return float(gaps.min()) if steps.sum() < 256 and np.abs(steps - steps.round()).max() < 0.01 else 0.0
