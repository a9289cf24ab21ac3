"""Replaces PyTorch's random operators by functions of an explicit seed.

A trace and the eager run of a check both go through `SeededDraws`, so they get the same numbers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from exporter import ir
from exporter.artifact.seed import seed_words
from exporter.frontend import torch_private
from exporter.frontend.raising import require

from .origins import in_full_precision

_STREAM_SEED = 0x5EED_0F_57E4

_LIBRARY = torch.library.Library("export_mlir", "FRAGMENT")
_LIBRARY.define("random_bits(Tensor key, int stream, SymInt count) -> Tensor")
RANDOM_BITS = torch.ops.export_mlir.random_bits.default


def _compute_bits(key: Tensor, stream: int, count: int) -> Tensor:
    graph = ir.build(lambda seed: ir.random_bits(seed, stream, count), [ir.TensorType((2,), ir.DType.I32)])
    return torch.from_numpy(ir.interpret(graph, [key.numpy()])[0])


_LIBRARY.impl("random_bits", _compute_bits, "CPU")
torch.library.register_fake(RANDOM_BITS, lambda key, stream, count: key.new_empty(count), lib=_LIBRARY)


def seed_tensor(seed: int, calls: int = 0) -> Tensor:
    return torch.tensor(seed_words(seed, calls)).to(torch.int32)


def next_seed(seed: Tensor, calls: int = 1) -> Tensor:
    return seed + torch.arange(2, dtype=torch.int32) * calls


class _Source:
    def __init__(self, key: Callable[[], Tensor]) -> None:
        self._key = key

    def bits(self, shape: Any) -> Tensor:
        # Streams are numbered by PyTorch's own generator, so code that rewinds it, as activation
        # checkpointing does, gets the same draws again.
        with torch_private.outside_the_trace():
            if torch.initial_seed() != _STREAM_SEED:
                raise ir.Inexpressible(
                    "the call reseeds PyTorch's generator; an exported program has its own seed"
                )
            stream = int(torch.randint(-(2**31), 2**31, ()))
        return RANDOM_BITS(self._key(), stream, math.prod(shape)).view(shape)

    def uniform(self, shape: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        """In [0, 1), with as many bits as the dtype holds exactly, and at most 24."""
        if dtype.is_complex:
            return torch.view_as_complex(self.uniform([*shape, 2], dtype.to_real()))
        width = {torch.float16: 11, torch.bfloat16: 8}.get(dtype, 24)
        return (self.bits(shape) >> (32 - width) & (2**width - 1)).to(dtype) * 2.0**-width

    def inside(self, shape: Any) -> Tensor:
        """In (0, 1), so that its logarithm is finite."""
        return (self.bits(shape) & 0xFFFFFF | 1).float() * 2.0**-24

    def normal(self, shape: Any, dtype: torch.dtype) -> Tensor:
        if dtype.is_complex:
            return torch.view_as_complex(self.normal([*shape, 2], dtype.to_real()) * math.sqrt(0.5))
        radius, turn = self.inside([2, *shape])
        return ((radius.log() * -2).sqrt() * (turn * math.tau).cos()).to(dtype)

    def chance(self, shape: Any, probability: Any) -> Tensor:
        require((probability >= 0) & (probability <= 1), "a probability is not between 0 and 1")
        if isinstance(probability, Tensor):
            return self.uniform(shape) < probability
        return self.bits(shape) & 0xFFFFFF < round(probability * 2**24)

    def integers(self, shape: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
        if high is None or high - low > 2**48:
            raise ir.Inexpressible("random integers from a range wider than 2**48 are not supported")
        require(low < high, "the range of the random integers is empty")
        upper, lower = self.bits([2, *shape]).long() & 0x7FFFFFFF
        return ((upper << 31 | lower) % (high - low) + low).to(dtype)


def _made(options: dict[str, Any], like: Tensor | None = None, default: Any = None) -> torch.dtype:
    return options.get("dtype") or (like.dtype if like is not None else default or torch.get_default_dtype())


def _dropout(source: _Source, x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = source.chance(x.shape, 1 - rate)
    return x * kept * (1 / (1 - rate) if rate < 1 else 0.0), kept


def _normal(source: _Source, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    require(std >= 0, "a standard deviation is negative or NaN")
    tensors = [operand for operand in (mean, std) if isinstance(operand, Tensor)]
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors)) if tensors else size
    return source.normal(shape, _made(options, *tensors[:1])) * std + mean


def _multinomial(source: _Source, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """The first of several exponential clocks to ring is chosen in proportion to its rate."""
    if isinstance(weights.shape[-1], int):
        require(weights.shape[-1] <= 2**24, "multinomial takes at most 2^24 categories")
    require((weights >= 0) & (weights < math.inf), "a weight of multinomial is negative, infinite or NaN")
    require(weights.sum(-1) > 0, "the weights of multinomial add up to zero")
    if not replacement:
        return (weights / -source.inside(weights.shape).log()).topk(count).indices
    totals = weights.cumsum(-1)
    marks = source.uniform([*weights.shape[:-1], count], weights.dtype) * totals[..., -1:]
    return (totals[..., None, :-1] <= marks[..., None]).sum(-1)


def _rrelu(
    source: _Source, x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2), noise.clone()
    slopes = torch.where(x <= 0, source.uniform(x.shape, x.dtype) * (high - low) + low, 1)
    return x * slopes, slopes


def _rrelu_keeping_noise(source: _Source, x: Tensor, noise: Tensor, *rest: Any) -> Tensor:
    result, slopes = _rrelu(source, x, noise, *rest)
    noise.copy_(slopes)
    return result


def _range(bounds: tuple[Any, ...]) -> tuple[Any, Any]:
    return (0, *bounds)[-2:] if bounds else (0, None)  # type: ignore[return-value]


# Each fill gives the new values of its first argument, for the operator and for its in-place form.
_FILLS: dict[str, Callable[..., Tensor]] = {
    "bernoulli": lambda s, x, p=None: s.chance(x.shape, x if p is None else p),
    "uniform": lambda s, x, low=0.0, high=1.0: s.uniform(x.shape, x.dtype) * (high - low) + low,
    "normal_functional": lambda s, x, mean=0.0, std=1.0: s.normal(x.shape, x.dtype) * std + mean,
    "log_normal": lambda s, x, mean=1.0, std=2.0: (s.normal(x.shape, torch.float32) * std + mean).exp(),
    "exponential": lambda s, x, rate=1.0: s.inside(x.shape).log() / -rate,
    "geometric": lambda s, x, p: (s.inside(x.shape).log() / math.log1p(-p)).ceil(),
    "cauchy": lambda s, x, median=0.0, scale=1.0: (
        ((s.inside(x.shape) - 0.5) * math.pi).tan() * scale + median
    ),
    "random": lambda s, x, *bounds: s.integers(x.shape, *_range(bounds), x.dtype),
}
# Whether a fill's numbers are ones that eager accepts.
_VALID_FILLS: dict[str, Callable[..., bool]] = {
    "uniform": lambda low=0.0, high=1.0: low <= high,
    "normal_functional": lambda mean=0.0, std=1.0: std >= 0,
    "log_normal": lambda mean=1.0, std=2.0: std > 0,
    "exponential": lambda rate=1.0: rate > 0,
    "geometric": lambda p: 0 < p < 1,
    "cauchy": lambda median=0.0, scale=1.0: scale > 0,
}
_DRAWS: dict[str, Callable[..., Any]] = {
    "rand": lambda s, size, **options: s.uniform(size, _made(options)),
    "rand_like": lambda s, x, **options: s.uniform(x.shape, _made(options, x)),
    "randn": lambda s, size, **options: s.normal(size, _made(options)),
    "randn_like": lambda s, x, **options: s.normal(x.shape, _made(options, x)),
    "randint": lambda s, *args, **options: s.integers(
        args[-1], *_range(args[:-1]), _made(options, None, torch.int64)
    ),
    "randint_like": lambda s, x, *bounds, **options: s.integers(x.shape, *_range(bounds), _made(options, x)),
    "randperm": lambda s, n, **options: (
        s.bits([n]).argsort(stable=True).to(_made(options, None, torch.int64))
    ),
    "normal": _normal,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "rrelu_with_noise": _rrelu_keeping_noise,
    "rrelu_with_noise_functional": _rrelu,
}


class SeededDraws(torch_private.TorchDispatchMode):
    """`key` gives the seed, and is called only when something is drawn.

    A draw from a generator of its own is left alone with `own_generators`, and is otherwise refused.
    """

    supports_higher_order_operators = True

    def __init__(self, key: Callable[[], Tensor], own_generators: bool = False) -> None:
        super().__init__()
        self._own_generators = own_generators
        self._source = _Source(key)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_drawn(op):
            is_eager = self._own_generators and not getattr(op, "is_view", True)
            return op(*(torch_private.with_real_zeros(args) if is_eager else args), **kwargs or {})
        with in_full_precision():
            return self.draw(op, args, kwargs or {})

    def draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        options = {key: value for key, value in kwargs.items() if key not in ("generator", "out")}
        if any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values())):
            if self._own_generators:
                return op(*args, **kwargs)
            raise ir.Inexpressible(
                "the call draws from a torch.Generator; an exported program has its own seed"
            )
        name = _table_name(op)
        if name in _DRAWS:
            result = _DRAWS[name](self._source, *args, **options)
            return kwargs["out"].resize_(result.shape).copy_(result) if "out" in kwargs else result
        in_place = op.overloadpacket.__name__.endswith("_")
        rest = args[1:] or ((0.5,) if name == "bernoulli" and in_place else ())
        if name in _VALID_FILLS:
            require(_VALID_FILLS[name](*rest, **options), f"{op} cannot draw with the parameters {rest}")
        values = _FILLS[name](self._source, args[0], *rest, **options)
        written = args[0] if in_place else kwargs.get("out")
        return values.to(args[0].dtype) if written is None else written.copy_(values)


def _table_name(op: Any) -> str:
    name = op.overloadpacket.__name__
    return "normal_functional" if name == "normal_" else name.removesuffix("_")


def is_drawn(op: Any) -> bool:
    if getattr(op, "namespace", None) != "aten" or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return _table_name(op) in _FILLS or _table_name(op) in _DRAWS


@contextlib.contextmanager
def numbered_streams() -> Iterator[None]:
    """Starts the numbering of streams anew, and leaves the user's generator as it was."""
    generator = torch.default_generator
    state = generator.get_state()
    generator.manual_seed(_STREAM_SEED)
    try:
        yield
    finally:
        generator.set_state(state)
