"""Records the aten operators that run on fake tensors as an FX graph.

Unlike `make_fx`, it leaves symbolic numbers in the arguments as they are, and makes no proxies.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from exporter.frontend import torch_private
from exporter.frontend.raising import ASSERTIONS
from exporter.frontend.tensors import SYMBOLIC
from exporter.frontend.wrappers import is_wrapper, is_wrapper_class, with_parts
from exporter.ir import Inexpressible, Origin

from .exact_zeros import ZEROS, ExactZeros
from .kernels import FAKES

aten = torch.ops.aten
_is_implicit_composite = functools.cache(torch_private.is_implicit_composite)


class Recorder(torch_private.TorchDispatchMode):
    """Each node's `meta` has its fake result under "val" and its place under "origin".

    A tensor made inside the trace from Python data is a `get_attr` node, with the tensor under "constant".
    """

    def __init__(self, fake_mode: Any, origin: Callable[[], Origin] = Origin) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self._open = [self.graph]  # The whole graph, then the regions that are being traced inside it.
        self.fake_mode = fake_mode
        self._zeros = ExactZeros()
        self._origin = origin
        # Holding the tensors keeps their ids unique.
        self._nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        # Gives the number in a tensor that is a constant, or else None.
        self.known_number: Callable[[torch.Tensor], Any] = lambda _: None
        self._is_in_kernel = False
        self.device = "cpu"  # Of the tensors that cross a region's boundary.

    @property
    def is_at_top(self) -> bool:
        """Whether the code that runs is outside every kernel, branch and loop."""
        return len(self._open) == 1 and not self._is_in_kernel

    def open_nodes(self) -> Iterator[fx.Node]:
        return (node for graph in self._open for node in graph.nodes)

    def require_number(self, fake: torch.Tensor, number: Any, message: str) -> None:
        """For a constant whose value is known to be `number` in this trace."""
        with torch_private.outside_the_trace(), self.fake_mode, self:
            aten._assert_async.msg(
                aten.eq.Scalar(fake, number) if number == number else fake != fake, message
            )
        next(reversed(self.graph.nodes)).meta["always_holds"] = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def add_input(self, fake: torch.Tensor, region: fx.Graph | None = None) -> fx.Node:
        graph = self._open[0] if region is None else region
        with graph.inserting_before(None):
            node = graph.create_node("placeholder", "input", name="arg")
        self._track(fake, node)
        return node

    @contextlib.contextmanager
    def resuming(self, graph: fx.Graph) -> Iterator[None]:
        """Inside, new nodes go into `graph`."""
        current, self.graph = self.graph, graph
        try:
            yield
        finally:
            self.graph = current

    @contextlib.contextmanager
    def region(self) -> Iterator[fx.Graph]:
        """New nodes go into a graph of their own, and cannot be used once it is closed."""
        before = dict(self._nodes)
        self._open.append(fx.Graph())
        try:
            with self.resuming(self._open[-1]):
                yield self.graph
        finally:
            self._open.pop()
            self._nodes.update(before)

    def graph_of(self, fake: torch.Tensor) -> fx.Graph:
        return self._nodes[id(fake)][1].graph if id(fake) in self._nodes else self.graph

    def encloses(self, outer: fx.Graph, inner: fx.Graph) -> bool:
        return outer in self._open[: self._open.index(inner)]

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        if (known := self._nodes.get(id(tensor))) is not None:
            if known[1].graph in self._open:
                return known[1]
            if known[1].op != "get_attr":
                raise Inexpressible("a branch or a loop's body leaks a tensor that it does not return")
        if isinstance(tensor, torch_private.FakeTensor):
            raise RuntimeError("the model uses a tensor that is left over from another trace")
        node = self.graph.create_node("get_attr", "constant", name="constant")
        node.meta.update(constant=tensor, origin=self._origin(), val=self.fake_mode.from_tensor(tensor))
        self._nodes[id(tensor)] = tensor, node
        return node

    def as_argument(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.node_of(item)
        return [self.as_argument(element) for element in item] if isinstance(item, (list, tuple)) else item

    def _track(self, result: Any, node: fx.Node) -> None:
        node.meta["val"] = result
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = result, node
        elif isinstance(result, (list, tuple)):
            for index, item in enumerate(result):
                if isinstance(item, torch.Tensor):
                    self._track(
                        item, self.graph.create_node("call_function", operator.getitem, (node, index))
                    )

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, name: str) -> None:
        arguments = tuple(self.as_argument(arg) for arg in args)
        keywords = {key: self.as_argument(value) for key, value in kwargs.items()}
        node = self.graph.create_node("call_function", func, name=name)
        torch_private.set_arguments(node, arguments, keywords)
        node.meta.update(origin=self._origin(), has_gradient=torch.is_grad_enabled())
        self._track(result, node)

    def _through(self, kind: Any, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Lets a tensor subclass turn the operator into those on its parts, below functionalization."""
        if torch_private.schema_of(func).is_mutable:
            raise Inexpressible(f"{func} writes where a {kind.__name__} takes part; compute a new tensor")

        def unwrapped(item: Any) -> Any:
            return with_parts(item, _below_functionalization) if is_wrapper(item) else item

        with self:
            return kind.__torch_dispatch__(
                func, types, *torch_private.pytree.tree_map(unwrapped, (args, kwargs))
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # Asks for a device or a layout.
            return func(*args, **kwargs)
        if wrapping := [kind for kind in types if is_wrapper_class(kind)]:
            return self._through(wrapping[0], func, types, args, kwargs)
        if _is_implicit_composite(func) and not func.__name__.startswith("sym_"):
            with self:
                return func.decompose(*args, **kwargs)
        if func in ASSERTIONS:
            return self.record(func, args, kwargs, None, func.overloadpacket.__name__)
        if func is aten._local_scalar_dense.default and (number := self.known_number(args[0])) is not None:
            return number
        was_in_kernel, self._is_in_kernel = self._is_in_kernel, True
        try:
            result = FAKES.get(func, func)(*args, **kwargs)
        finally:
            self._is_in_kernel = was_in_kernel
        if self._zeros.absorbs(func, args, result):
            func, args, kwargs = ZEROS, [result.shape], {"dtype": result.dtype}
        if _holds_tensor(result) or (
            isinstance(result, SYMBOLIC) and func is aten._local_scalar_dense.default
        ):
            self.record(func, args, kwargs, result, func.overloadpacket.__name__)
        return result


def _below_functionalization(tensor: torch.Tensor) -> torch.Tensor:
    return torch_private.from_functional(tensor) if torch_private.is_functional(tensor) else tensor


def _holds_tensor(result: Any) -> bool:
    if isinstance(result, (list, tuple)):
        return any(isinstance(item, torch.Tensor) for item in result)
    return isinstance(result, torch.Tensor)


def trace_function(
    function: Callable[..., Any], fakes: Sequence[torch.Tensor], fake_mode: Any, functionalize: bool = False
) -> tuple[fx.Graph, list[fx.Node]]:
    """The graph of a function of distinct fake tensors, and its placeholders in their order."""
    recorder = Recorder(fake_mode)
    placeholders = [recorder.add_input(fake) for fake in fakes]
    with fake_mode, torch_private.tracing_context(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        operands = [torch_private.to_functional(fake) for fake in fakes] if functionalize else fakes
        with recorder:
            if functionalize:
                with torch_private.functionalization():
                    result = function(*operands)
                result = fx.node.map_aggregate(
                    result,
                    lambda item: (
                        torch_private.from_functional(item) if isinstance(item, torch.Tensor) else item
                    ),
                )
            else:
                result = function(*operands)
    recorder.graph.output(recorder.as_argument(result))
    return recorder.graph, placeholders
