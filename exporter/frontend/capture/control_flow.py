"""torch.cond, while_loop, scan and map, with their gradients.

A gradient computes the branch or the step again. That of a while_loop keeps no history, since its length is
unknown: it reaches each step anew from the start, so its time is quadratic in the number of steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.frontend import torch_private
from exporter.frontend.tensors import SYMBOLIC
from exporter.ir import Inexpressible

from . import regions
from .recorder import Recorder
from .regions import Region, Tensors
from .steps import Step, StepTracer, differentiable, is_differentiable, snapshot, types_of

pytree = torch_private.pytree
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, pull: Callable[[Tensors], Tensors], *_: Tensor) -> Any:
        ctx.pull, ctx.flowing = pull, [is_differentiable(result) for result in results]
        return tuple(map(snapshot, results))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise Inexpressible("a branch or a loop can be differentiated only once")
        return None, None, *ctx.pull(list(itertools.compress(cotangents, ctx.flowing)))


def _with_gradient(results: Tensors, pull: Callable[[Tensors], Tensors], sources: Tensors) -> Tensors:
    return list(_WithGradient.apply(results, pull, *sources)) if results else results


def _as_tensor(leaf: Any) -> Tensor:
    """The copy also lets the modes see a tensor that is only passed on."""
    if isinstance(leaf, Tensor):
        return leaf.clone()
    kind = leaf.node.pytype if isinstance(leaf, SYMBOLIC) else type(leaf)
    if kind not in _NUMBER_DTYPES:
        raise Inexpressible(f"a branch or a loop cannot return or carry a {kind.__name__}")
    return torch.scalar_tensor(leaf, dtype=_NUMBER_DTYPES[kind])


class _Tree:
    """A nest of tensors, numbers and None, as a flat list of tensors and back."""

    def flatten(self, tree: Any) -> Tensors:
        self._leaves, self._spec = pytree.tree_flatten(tree)
        self.form = self._spec, [leaf is None for leaf in self._leaves]
        return [_as_tensor(leaf) for leaf in self._leaves if leaf is not None]

    def unflatten(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)

        def restored(leaf: Any) -> Any:
            return (
                leaf
                if leaf is None
                else next(remaining)
                if isinstance(leaf, Tensor)
                else next(remaining).item()
            )

        return pytree.tree_unflatten(map(restored, self._leaves), self._spec)


def _split(tensors: Sequence[Tensor], *counts: int) -> list[Tensors]:
    """Groups of those sizes, and the rest."""
    ends = [0, *itertools.accumulate(counts), len(tensors)]
    return [list(tensors[start:end]) for start, end in itertools.pairwise(ends)]


def _is_same(one: Any, other: Any) -> bool:
    """Sizes that are equal in the example get a guard, and those that depend on data must be known to be."""
    return bool(torch.fx.experimental.symbolic_shapes.guard_or_false(one == other))


def _have_one_type(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.dim()) == (other.dtype, other.dim()) and all(map(_is_same, one.shape, other.shape))


def _require_same(ours: Sequence[Tensor], theirs: Sequence[Tensor], what: str) -> None:
    if len(ours) != len(theirs) or not all(map(_have_one_type, ours, theirs)):
        one, other = (
            ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in side) for side in (ours, theirs)
        )
        raise Inexpressible(f"{what} must have the same shapes and dtypes, not ({one}) and ({other})")


def _summed(totals: Tensors, terms: Tensors) -> Tensors:
    return [total + term for total, term in zip(totals, terms, strict=True)]


class ControlFlow(torch.overrides.TorchFunctionMode):
    """Takes the calls of the higher-order operators, and watches what their functions use from outside."""

    def __init__(self, recorder: Recorder, draws_numbers: Callable[[Region], bool]) -> None:
        super().__init__()
        self._tracer = StepTracer(recorder)
        self._shape_env = recorder.fake_mode.shape_env
        self._draws_numbers = draws_numbers
        self._handlers: dict[str, Callable[..., Any]] = {
            "cond": self._cond,
            "while_loop": self._while_loop,
            "scan": self._scan,
            "map_impl": self._map,
            "flex_attention": torch_private.unfused_flex_attention,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._tracer.is_open:
            args, kwargs = pytree.tree_map_only(Tensor, self._tracer.admit, (args, kwargs))
        if isinstance(func, torch_private.HigherOrderOperator) and func.name() in self._handlers:
            # The tracer finds a function's writes itself, and refuses them.
            named = {key: value for key, value in (kwargs or {}).items() if key != "mutated_arg_indices"}
            return self._handlers[func.name()](*args, **named)
        return func(*args, **(kwargs or {}))

    def _step(
        self, function: Callable[..., Any], like: Sequence[Any], tree: _Tree, loops: bool = True
    ) -> Step:
        def flat(*inputs: Tensor) -> Tensors:
            with self:
                return tree.flatten(function(*inputs))

        step = self._tracer.trace(flat, like)
        if loops and self._draws_numbers(step.region):
            raise Inexpressible("a loop's body draws random numbers, which would be the same at every step")
        return step

    def _region(self, function: Callable[..., Tensors], like: Sequence[Any]) -> Region:
        """Traces the exporter's own code, which is not differentiated."""
        with torch.no_grad():
            return self._tracer.trace(function, like).region

    def _cond(self, flag: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
        flag, trees = snapshot(_as_tensor(flag)), (_Tree(), _Tree())
        first, second = (
            self._step(lambda branch=branch: branch(*operands), [], tree, loops=False)
            for branch, tree in zip((then, otherwise), trees, strict=True)
        )
        if trees[0].form != trees[1].form:
            raise Inexpressible("the branches of torch.cond must return the same structure")
        like = [self._either(*pair) for pair in zip(first.results, second.results, strict=True)]
        sources = list({id(source): source for source in (*first.sources, *second.sources)}.values())

        def pull_branch(step: Step, cotangents: Tensors) -> Tensors:
            found = dict(
                zip(map(id, step.sources), self._tracer.call(step.pullback, cotangents), strict=True)
            )
            return [
                found[id(source)] if id(source) in found else torch.zeros(source.shape, dtype=source.dtype)
                for source in sources
            ]

        def pull(cotangents: Tensors) -> Tensors:
            what = "for a gradient, the results of two branches"
            _require_same(differentiable(first.results), differentiable(second.results), what)
            branches = [
                self._region(lambda *given, step=step: pull_branch(step, list(given)), types_of(cotangents))
                for step in (first, second)
            ]
            return self._tracer.emit(regions.cond, [flag, *branches, cotangents], types_of(sources))

        results = self._tracer.emit(regions.cond, [flag, first.region, second.region, []], like)
        return trees[0].unflatten(_with_gradient(results, pull, sources))

    def _either(self, one: Tensor, other: Tensor) -> tuple[Any, torch.dtype]:
        """The type of a branch's result. Where the arms differ in a size, it depends on data."""
        if (one.dtype, one.dim()) != (other.dtype, other.dim()):
            found = " and ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in (one, other))
            raise Inexpressible(
                f"the results of two branches must have the same dtypes and ranks, not {found}"
            )
        pairs = zip(one.shape, other.shape, strict=True)
        return [
            size if _is_same(size, own) else torch_private.new_data_size(self._shape_env)
            for size, own in pairs
        ], one.dtype

    def _repeat(self, test: Callable[..., Tensor], body: Callable[..., Tensors], carried: Tensors) -> Tensors:
        like = types_of(carried)
        parts = self._region(lambda *state: [test(*state)], like), self._region(body, like)
        return self._tracer.emit(regions.while_loop, [*parts, carried], like)

    def _while_loop(self, test: Any, body: Any, carried: Any, extra: Sequence[Any]) -> Any:
        given, returned, call = _Tree(), _Tree(), self._tracer.call
        initial = given.flatten(tuple(carried))
        start, like = [*map(snapshot, initial)], types_of(initial)
        with torch.no_grad():
            decide = self._step(lambda *state: test(*given.unflatten(state), *extra), like, _Tree()).region
        step = self._step(lambda *state: body(*given.unflatten(state), *extra), like, returned)
        _require_same(initial, step.results, "the values that enter and leave the body of while_loop")

        def advance(going: Callable[[Tensor, Tensors], Tensor]) -> Tensors:
            """The number of steps from the start while `going` holds, and the state after them."""
            return self._repeat(
                lambda count, *state: going(count, list(state)),
                lambda count, *state: [count + 1, *call(step.region, state)],
                [torch.zeros((), dtype=torch.int64), *start],
            )

        def pull(cotangents: Tensors) -> Tensors:
            def back(left: Tensor, *rest: Tensor) -> Tensors:
                incoming, totals = _split(rest, len(cotangents))
                _, *state = advance(lambda count, _: count < left - 1)
                outgoing, terms = _split(call(step.pullback, [*state, *incoming]), len(cotangents))
                return [left - 1, *outgoing, *_summed(totals, terms)]

            steps = advance(lambda _, state: call(decide, state)[0])[0]
            zeros = [torch.zeros(source.shape, dtype=source.dtype) for source in step.sources]
            return self._repeat(lambda left, *_: left > 0, back, [steps, *cotangents, *zeros])[1:]

        results = self._tracer.emit(regions.while_loop, [decide, step.region, start], like)
        return returned.unflatten(_with_gradient(results, pull, [*differentiable(initial), *step.sources]))

    def _sweep(self, body: Region, carried: Tensors, sequences: Tensors, reverse: bool) -> Tensors:
        slices = types_of(node.meta["val"] for node in body.outputs[len(carried) :])
        like = [*types_of(carried), *(((sequences[0].shape[0], *shape), dtype) for shape, dtype in slices)]
        return self._tracer.emit(regions.scan, [body, carried, sequences, reverse], like)

    def _scan(
        self, body: Any, init: Sequence[Any], xs: Sequence[Any], extra: Sequence[Any] = (), **named: Any
    ) -> Any:
        extra, tree = named.get("additional_inputs", extra), _Tree()
        initial, given = [*map(_as_tensor, init)], [*map(_as_tensor, xs)]
        start, sequences, count = [*map(snapshot, initial)], [*map(snapshot, given)], len(initial)
        like = [*types_of(start), *((sequence.shape[1:], sequence.dtype) for sequence in sequences)]
        step = self._step(lambda *inputs: body(*inputs, *extra), like, tree)
        _require_same(
            initial, step.results[:count], "the carried values that enter and leave the body of scan"
        )
        # Each step's carried inputs are results too. They are stored only if the gradient uses them.
        inputs, nodes, outputs = step.region.inputs, step.region.nodes, step.region.outputs
        everything = self._sweep(Region(inputs, nodes, [*outputs, *inputs[:count]]), start, sequences, False)
        results, history = _split(everything, len(outputs))
        flowing, mapped = len(differentiable(start)), len(differentiable(sequences))

        def back(*tensors: Tensor) -> Tensors:
            incoming, totals, state, of_slices = _split(tensors, flowing, len(step.sources), len(like))
            gradients = self._tracer.call(step.pullback, [*state, *incoming, *of_slices])
            outgoing, to_slices, terms = _split(gradients, flowing, mapped)
            return [*outgoing, *_summed(totals, terms), *to_slices]

        def pull(cotangents: Tensors) -> Tensors:
            carried = [
                *cotangents[:flowing],
                *(torch.zeros(source.shape, dtype=source.dtype) for source in step.sources),
            ]
            stacked = [*history, *sequences, *cotangents[flowing:]]
            region = self._region(
                back, [*types_of(carried), *((stack.shape[1:], stack.dtype) for stack in stacked)]
            )
            return self._sweep(region, carried, stacked, True)

        sources = [*differentiable(initial), *step.sources, *differentiable(given)]
        return tree.unflatten(_with_gradient(results, pull, sources))

    def _map(self, function: Any, xs: Sequence[Tensor], extra: Sequence[Any]) -> Any:
        return self._scan(function, [], xs, extra)
