"""Runs a step while it is generated, and refuses it if rounding could change its results.

Each value has two shadows, which carry exaggerated rounding errors of opposite signs. A step is kept only if
its results and its gradients are nearly the same on all three. That one test keeps clear of domain edges,
of ill conditioning, and of near-ties at any comparison, rounding, maximum or kink.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from .parts import INVALID, Recipe
from .traits import Traits
from .values import Shadowed, Value

FINE_ERROR = 3e-5  # About 250 roundings of float32.
_ERRORS = {torch.float16: 3e-3, torch.bfloat16: 2e-2}
# The check draws other random numbers, so no discontinuous operator may follow a random one.
_ERROR_AFTER_DRAWS = 2 * FINE_ERROR
_LARGEST = {torch.float16: 500.0}
LARGEST_MAGNITUDE = 1e4
_LARGEST_RESULT = 4096

Function = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class Unfit(Exception):
    """The step cannot be used here, and is left out."""


def _error_of(tensor: torch.Tensor) -> float:
    return _ERRORS.get(tensor.dtype, FINE_ERROR) if tensor.is_floating_point() else 0.0


def _magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's magnitude plus the mean one: a sum's error does not shrink when its terms cancel."""
    magnitudes = tensor.double().abs().nan_to_num(0.0, 0.0, 0.0)
    return magnitudes + magnitudes.mean()


class Trial:
    """One step, run at every set of sizes."""

    def __init__(self, function: Function, traits: Traits, recipe: Recipe, seed: int) -> None:
        self.function, self.traits, self.recipe, self.seed = function, traits, recipe, seed
        self.generator = torch.Generator().manual_seed(seed)
        self.error = 0.0
        self.operands: Sequence[Value] = ()
        self.flowing: list[bool] = []  # Whether each result has a gradient.

    def run(self, operands: Sequence[Value]) -> list[list[Shadowed]]:
        """The runs of each result. Raises Unfit."""
        self.error = max(value.error for value in operands)
        self.operands = operands
        if self.traits.sharp and self.error > FINE_ERROR:
            raise Unfit("half precision is too coarse for a discontinuous operator")
        if self.traits.random:
            self.error = max(self.error, _ERROR_AFTER_DRAWS)
        runs = [self._run_once(each) for each in zip(*(value.runs for value in operands), strict=True)]
        if len({tuple(result[0].dim() for result in run) for run in runs}) > 1:
            raise Unfit("the number or the rank of the results depends on a dynamic size")
        return [list(each) for each in zip(*runs, strict=True)]

    def _run_once(self, operands: Sequence[Shadowed]) -> list[Shadowed]:
        results, gradients = self._evaluate([operand[0] for operand in operands])
        if not results or any(result.numel() > _LARGEST_RESULT or result.dim() > 5 for result in results):
            raise Unfit("a result is too large")
        for tensor in (*results, *gradients):
            self._require_moderate(tensor)
        if not self.traits.exact:
            self.error = max(
                self.error,
                *(_error_of(tensor) for tensor in (*results, *(operand[0] for operand in operands))),
            )
        # Rounding inside an operator is like rounding of its operands. Data made for exact ties stays exact.
        if self.traits.untied or (not self.traits.exact and self.recipe.profile in ("plain", INVALID)):
            operands = [
                operand if value.is_label else self._disturb(operand, zeros_too=self.traits.untied)
                for operand, value in zip(operands, self.operands, strict=True)
            ]
        if self.recipe.profile == "nonfinite":
            operands = [*map(_unsign_nans, operands)]
        shadows = [results, results]
        if any(operand[1] is not operand[0] for operand in operands):
            for side in (0, 1):
                shadows[side], shadow_gradients = self._evaluate([operand[side + 1] for operand in operands])
                self._require_close(results, shadows[side], self._allowance)
                self._require_close(
                    gradients, shadow_gradients, 0.02 if self.traits.exact else self._allowance
                )
        shadowed = list(zip(results, *shadows, strict=True))
        return [_unsign_zeros(tensor if self.traits.exact else self._disturb(tensor)) for tensor in shadowed]

    @property
    def _allowance(self) -> float:
        return 100 * FINE_ERROR if self.error <= FINE_ERROR else min(25 * self.error, 0.25)

    def _evaluate(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        pairs = zip(tensors, self.operands, strict=True)
        tensors = [tensor.detach().requires_grad_(value.flows) for tensor, value in pairs]
        try:
            with torch.set_grad_enabled(self.recipe.mode != "forward"), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                results = self.function(tensors)
            self.flowing = [result.requires_grad for result in results]
            flowing = [result for result in results if result.requires_grad]
            sources = [tensor for tensor in tensors if tensor.requires_grad]
            gradients: Sequence[torch.Tensor | None] = ()
            if flowing and sources:
                generator = torch.Generator().manual_seed(self.seed)
                cotangents = [
                    torch.randn(output.shape, generator=generator).to(output.dtype) for output in flowing
                ]
                gradients = torch.autograd.grad(flowing, sources, cotangents, allow_unused=True)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            raise Unfit(f"eager refuses the step: {error}") from error
        return [result.detach() for result in results], [
            gradient for gradient in gradients if gradient is not None
        ]

    def _require_moderate(self, tensor: torch.Tensor) -> None:
        if not tensor.is_floating_point() or not tensor.numel():
            return
        if self.recipe.profile == "nonfinite":
            tensor = tensor.nan_to_num(0.0, 0.0, 0.0)
        if not tensor.abs().max().item() <= _LARGEST.get(tensor.dtype, LARGEST_MAGNITUDE):
            raise Unfit("a result is too large or not finite")

    def _require_close(
        self, tensors: Sequence[torch.Tensor], shadows: Sequence[torch.Tensor], allowance: float
    ) -> None:
        for tensor, shadow in zip(tensors, shadows, strict=True):
            if torch.equal(tensor, shadow):
                continue
            if tensor.shape != shadow.shape or not tensor.is_floating_point():
                raise Unfit("a near-tie decides a result")
            close = (tensor - shadow).abs() <= allowance * _magnitudes(tensor)
            if self.recipe.profile == "nonfinite":
                close |= (tensor == shadow) | (tensor.isnan() & shadow.isnan())
            if not close.all():
                raise Unfit("rounding changes a result too much")

    def _disturb(self, value: Shadowed, zeros_too: bool = False) -> Shadowed:
        tensor, up, down = value
        if not tensor.is_floating_point():
            return value
        noise = torch.empty(tensor.shape, dtype=torch.float64).uniform_(-1, 1, generator=self.generator)
        noise = (noise + 0.3 * noise.sign()) * _error_of(tensor)
        # An exact zero comes from padding, masking or a rectifier, and is zero on every backend.
        noise *= _magnitudes(tensor) + 1e-3 if zeros_too else _magnitudes(tensor) * (tensor != 0)
        return tensor, (up + noise).to(tensor.dtype), (down - noise).to(tensor.dtype)


def _unsign_zeros(value: Shadowed) -> Shadowed:
    """The sign of a computed zero is not promised, so the shadows disagree on it."""
    tensor, up, down = value
    if not tensor.is_floating_point() or tensor.all():
        return value
    return tensor, up + 0.0, down.masked_fill(down == 0, math.copysign(0, -1))


def _unsign_nans(value: Shadowed) -> Shadowed:
    """The sign of a NaN is not promised: even a cast can change it."""
    tensor, up, down = value
    if not tensor.isnan().any():
        return value
    return tensor, up.where(~up.isnan(), up.abs()), down.where(~down.isnan(), -down.abs())
