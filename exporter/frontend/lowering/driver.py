"""Lowers an aten graph to the IR, node by node."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from exporter import ir
from exporter.errors import Refusal, UnsupportedError
from exporter.frontend import torch_private
from exporter.frontend.capture import Captured, Slot
from exporter.frontend.capture.regions import Control, Region, defines_symbols, live_nodes, mutates
from exporter.frontend.extensions import USER_RULES
from exporter.frontend.raising import raising_nodes
from exporter.frontend.tensors import SYMBOLIC, to_array
from exporter.ir.ops.checks import require, same_type

from . import decompose
from .custom_calls import custom_call
from .layouts import Layout, addressed_layouts
from .overlap import refuse_overlapping_write
from .pairs import Complex, packed, part_of, unpacked
from .promotion import dtype_of
from .registry import COMPLEX_RULES, FALLBACK_RULES, PARTWISE, RULES, Rule
from .size_paths import SizePaths
from .stated_checks import require_stated_checks
from .symbols import Symbols
from .unknown_sizes import checking_own_assumptions, cotangent_type, fitted_cotangent

_ADVICE = "Replace these operators in the model, or give each a rule with exporter.register_decomposition."
_DEEPEST_DECOMPOSITION = 64
# The arguments that say where a tensor is stored. The dtype is in the result's type.
_PLACEMENT = frozenset(
    {"layout", "device", "pin_memory", "memory_format", "non_blocking", "dtype", "requires_grad"}
)
# The arguments of a partwise operator that hold elements, and not positions or options.
_ELEMENTS = frozenset((
    "self", "input", "weight", "tensors", "src", "source", "values", "value", "fill_value", "other", "s", "a",
    "b", "inp", "grad", "grad_in", "grad_output",
))  # fmt: skip
# These operators raise on an index out of range even if their result has no elements.
_CHECKED_WHEN_EMPTY = frozenset({torch.ops.aten.index_select.default, torch.ops.aten.embedding.default})


@dataclass
class Site:
    """A node that is being lowered, for the few rules that need more than its arguments."""

    lowering: Lowering
    node: fx.Node
    values: Mapping[fx.Node, Any]


@dataclass
class Lowered:
    graph: ir.Graph
    # The IR result of each FX node: a value or a `Complex`, or a list of them.
    values: dict[fx.Node, Any]
    # By name, the inputs that must be laid out in memory as the examples were.
    layouts: dict[str, Layout]


def lower(captured: Captured) -> Lowered:
    """Raises one UnsupportedError for everything that cannot be lowered."""
    try:
        return _lower_paths(captured) if captured.paths else _lower_one(captured)
    except ir.Inexpressible as error:
        raise UnsupportedError(f"the model cannot have dynamic sizes: {error}") from error


def _lower_one(captured: Captured) -> Lowered:
    lowering = Lowering(captured, Symbols(captured.sizes))
    graph = ir.Graph(lowering.symbols.scope)
    with ir.building(graph):
        inputs = _add_inputs(graph, captured.inputs, lambda slot: lowering.input_type(slot.node))
        values = {
            slot.node: unpacked(value, slot.fake) for slot, value in zip(captured.inputs, inputs, strict=True)
        }
        graph.outputs = list(map(packed, lowering.results(values)))
    if lowering.refusals:
        raise UnsupportedError.listing(lowering.refusals, _ADVICE)
    lowering.symbols.adopt_guards()
    return Lowered(graph, values, addressed_layouts(captured, lowering.symbols))


def _lower_paths(captured: Captured) -> Lowered:
    paths = SizePaths(captured, Lowering)
    graph = ir.Graph(paths.scope)
    with ir.building(graph):
        graph.outputs = list(paths.results(_add_inputs(graph, captured.inputs, paths.input_type)))
    if refusals := [refusal for lowering in paths.lowerings for refusal in lowering.refusals]:
        raise UnsupportedError.listing(list(dict.fromkeys(refusals)), _ADVICE)
    return Lowered(graph, {}, {})


def _add_inputs(
    graph: ir.Graph, slots: Sequence[Slot], type_of: Callable[[Slot], ir.TensorType]
) -> list[ir.Value]:
    for slot in slots:
        try:
            graph.add_input(type_of(slot), slot.name)
        except ir.Inexpressible as error:
            raise UnsupportedError(f"{slot.name} cannot be exported: {error}") from error
    return list(graph.inputs)


def _is_complex(item: Any) -> bool:
    if isinstance(item, (list, tuple)):
        return any(map(_is_complex, item))
    if isinstance(item, fx.Node):
        return _is_complex(item.meta["val"])
    return item.is_complex() if isinstance(item, torch.Tensor) else isinstance(item, complex)


@functools.cache
def _parameters(op: Any) -> list[tuple[str, bool, bool, Any]]:
    """For each argument: its name, whether it is keyword-only, whether it is a size, and its default."""
    return [
        (argument.name, argument.kwarg_only, "int" in str(argument.type), argument.default_value)
        for argument in torch_private.schema_of(op).arguments
    ]


class Lowering:
    def __init__(self, captured: Captured, symbols: Symbols) -> None:
        self.captured, self.symbols = captured, symbols
        self.refusals: list[Refusal] = []
        self._expanding: list[fx.Node] = []
        self._unfitted: set[fx.Node] = set()

    def results(self, values: MutableMapping[fx.Node, Any]) -> list[Any]:
        """Lowers the whole graph from its inputs' values. After a refusal, there may be no results."""
        captured, results = self.captured, []
        with contextlib.suppress(_AfterRefusal):
            results = self.run(captured.graph, values, [slot.node for slot in captured.outputs])
            self.fit_cotangents([slot.node for slot in captured.inputs], values)
            self.require_stated_checks(())
        return [] if self.refusals else results

    def type_of(self, fake: Any) -> Any:
        if isinstance(fake, (list, tuple)):
            return [self.type_of(item) for item in fake]
        if not isinstance(fake, torch.Tensor):
            return None
        if fake.layout is not torch.strided:
            raise ir.Inexpressible("sparse tensors are not supported")
        return ir.TensorType(tuple(map(self.symbols.size, fake.shape)), dtype_of(fake.dtype.to_real()))

    def stored_type(self, fake: torch.Tensor) -> ir.TensorType:
        type = self.type_of(fake)
        return ir.TensorType((*type.shape, 2), type.dtype) if fake.is_complex() else type

    def input_type(self, node: fx.Node) -> ir.TensorType:
        fake = node.meta["val"]
        if not any(map(self.symbols.depends_on_data, fake.shape)):
            return self.stored_type(fake)
        self._unfitted.add(node)
        return cotangent_type(fake, self.symbols)

    def fit_cotangents(self, nodes: Sequence[fx.Node], values: MutableMapping[fx.Node, Any]) -> None:
        for node in [candidate for candidate in nodes if candidate in self._unfitted]:
            self._unfitted.remove(node)
            if self.refusals:
                values[node] = _AfterRefusal
            else:
                values[node] = fitted_cotangent(
                    values[node], self.type_of(node.meta["val"]).shape, self.symbols.scope
                )

    def run(self, graph: fx.Graph, values: MutableMapping[fx.Node, Any], results: Any = None) -> Any:
        """Lower a graph whose placeholders are in `values`, and return `results`, or else its outputs."""
        *nodes, output = graph.nodes
        results = output.args[0] if results is None else results
        wanted: list[fx.Node] = []
        fx.map_arg(results, wanted.append)
        self._run_nodes(live_nodes(nodes, [*wanted, *raising_nodes(nodes)]), values)
        self.fit_cotangents(wanted, values)
        return self._argument(results, values, False)

    def run_region(self, region: Region, arguments: Sequence[Any], outer: Any) -> list[Any]:
        values = ChainMap(dict(zip(region.inputs, arguments, strict=True)), outer)
        origin = ir.cursor().origin
        outer_symbols = self.symbols.known()
        with self.symbols.local(), checking_own_assumptions(self.symbols.scope):
            self._run_nodes(region.nodes, values)
            self.require_stated_checks(outer_symbols)
        ir.cursor().origin = origin
        return self._argument(region.outputs, values, False)

    def require_stated_checks(self, outer_symbols: Collection[sympy.Expr]) -> None:
        try:
            require_stated_checks(self.symbols, outer_symbols)
        except ir.Inexpressible as error:
            self.refusals.append(Refusal("torch._check", str(error), str(ir.cursor().origin)))

    def _run_nodes(self, nodes: Sequence[fx.Node], values: MutableMapping[fx.Node, Any]) -> None:
        cursor = ir.cursor()
        for node in nodes:
            if node.target is operator.getitem:
                results = values[node.args[0]]
                values[node] = results if results is _AfterRefusal else results[node.args[1]]
            elif self._expanding:
                values[node] = self._lower(node, values)
            else:
                cursor.origin = dataclasses.replace(
                    node.meta["origin"], aten=str(node.target), fx_node=node.name
                )
                if self._unfitted:
                    self.fit_cotangents(node.all_input_nodes, values)
                values[node] = self._lower_or_note(node, values)

    def _lower_or_note(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        try:
            return self._lower(node, values)
        except ir.Inexpressible as error:
            self.refusals.append(Refusal(str(node.target), str(error), str(node.meta["origin"])))
            return self._stand_in(node.meta["val"])
        except _AfterRefusal:
            return self._stand_in(node.meta["val"])
        except ir.IRError as error:
            raise ir.IRError(f"lowering {node.target} at {node.meta['origin']}: {error}") from error

    def _stand_in(self, fake: Any) -> Any:
        """Lets lowering go on after a refusal, so that all refusals are reported together."""
        if isinstance(fake, (list, tuple)):
            return [self._stand_in(item) for item in fake]
        try:
            return (
                unpacked(ir.Value(self.stored_type(fake)), fake) if isinstance(fake, torch.Tensor) else None
            )
        except ir.Inexpressible:
            return _AfterRefusal

    def _argument(self, item: Any, values: Mapping[fx.Node, Any], is_size: bool) -> Any:
        if isinstance(item, fx.Node):
            if values[item] is _AfterRefusal:
                raise _AfterRefusal
            return values[item]
        if isinstance(item, (list, tuple)):
            return [self._argument(element, values, is_size) for element in item]
        if isinstance(item, SYMBOLIC):
            return self.symbols.size(item) if is_size else self.symbols.scalar(item)
        return dtype_of(item.to_real()) if isinstance(item, torch.dtype) else item

    def _lower(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            self.type_of(node.meta["val"])
            return unpacked(ir.constant(np.array(to_array(node.meta["constant"]))), node.meta["val"])
        if mutates(node):
            raise ir.Inexpressible("the in-place write cannot be functionalized")
        refuse_overlapping_write(node)
        fake = node.meta["val"]
        if isinstance(node.target, Control):
            arguments = self._argument(node.args, values, False)
            return self._checked(RULES[node.target].lower(*arguments, site=Site(self, node, values)), fake)
        if node.target in USER_RULES and (result := self._apply_users(node, values)) is not NotImplemented:
            return result
        is_empty = isinstance(fake, torch.Tensor) and any(
            isinstance(size, int) and size == 0 for size in fake.shape
        )
        if is_empty and not defines_symbols(node) and node.target not in _CHECKED_WHEN_EMPTY:
            empty = self.stored_type(fake)
            return unpacked(ir.full(empty.shape, 0, empty.dtype), fake)
        if _is_complex([node, *node.args, *node.kwargs.values()]):
            result = self._apply_complex(node, values)
        else:
            result = self._apply_real(node, values)
        if result is NotImplemented:
            result = self.decomposed(node, values)
        return self._checked(result, fake)

    def decomposed(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """The results of the node's decomposition."""
        self._refuse_cycle(node)
        if (expansion := decompose.expand(node, self.captured.fake_mode)) is None:
            lack = "no lowering" + " for complex tensors" * _is_complex([node, *node.args])
            raise ir.Inexpressible(
                f"the operator decomposes to {node.target}, which has {lack}"
                if self._expanding
                else f"the operator has {lack}"
            )
        return self._inline(expansion, node, values)

    def _apply_users(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        users, fake = USER_RULES[node.target], node.meta["val"]
        if isinstance(users, str):
            fakes = fake if isinstance(fake, (list, tuple)) else [fake]
            if not all(isinstance(result, torch.Tensor) for result in fakes):
                raise ir.Inexpressible("a custom call can return only tensors")
            arguments = {
                name: argument for name, _, _, argument in self._arguments(node, values, lambda _: True)
            }
            stored = custom_call(users, arguments, [self.stored_type(result) for result in fakes])
            results = list(map(unpacked, stored, fakes))
            return results if fakes is fake else results[0]
        self._refuse_cycle(node)
        if (expansion := decompose.expand_with(users, node, self.captured.fake_mode)) is None:
            return NotImplemented
        result = self._inline(expansion, node, values)
        try:
            require(result is not None, "the function returns None")
            return self._checked(result, fake)
        except ir.IRError as error:
            raise ir.Inexpressible(
                f"the decomposition of {node.target} gives another result: {error}"
            ) from error

    def _apply_real(self, node: fx.Node, values: Mapping[fx.Node, Any], imaginary: bool | None = None) -> Any:
        try:
            return self._apply(
                RULES.get(node.target) or RULES.get(node.target.name()), node, values, imaginary
            )
        except ir.Inexpressible:
            if node.target not in FALLBACK_RULES:
                raise
        return self._apply(FALLBACK_RULES[node.target], node, values, imaginary)

    def _apply_complex(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        fake = node.meta["val"]
        if node.target in PARTWISE and _is_complex(fake):
            real, imag = (self._apply_real(node, values, part) for part in (False, True))
            if real is NotImplemented:
                return real
            return Complex(real, imag) if isinstance(real, ir.Value) else list(map(Complex, real, imag))
        result = self._apply(COMPLEX_RULES.get(node.target), node, values)
        return (
            Complex.of(result, result.dtype) if isinstance(result, ir.Value) and fake.is_complex() else result
        )

    def _arguments(
        self, node: fx.Node, values: Mapping[fx.Node, Any], wants: Callable[[str], bool]
    ) -> Iterator[tuple[str, bool, Any, Any]]:
        """Each argument's name, whether it is keyword-only, its FX value, and its IR value."""
        for index, (name, keyword_only, is_size, default) in enumerate(_parameters(node.target)):
            if not keyword_only or name not in _PLACEMENT or wants(name):
                given = node.args[index] if index < len(node.args) else node.kwargs.get(name, default)
                yield name, keyword_only, given, self._argument(given, values, is_size)

    def _apply(
        self, rule: Rule | None, node: fx.Node, values: Mapping[fx.Node, Any], imaginary: bool | None = None
    ) -> Any:
        """With `imaginary`, the rule sees only the imaginary parts (True) or the real parts (False)."""
        if rule is None:
            return NotImplemented
        args, kwargs = [], {}
        for name, keyword_only, given, argument in self._arguments(node, values, rule.keywords.__contains__):
            if imaginary is not None and (name in _ELEMENTS or _is_complex(given)):
                argument = part_of(argument, imaginary)
            if keyword_only:
                kwargs[name] = argument
            else:
                args.append(argument)
        if "out" in rule.keywords:
            kwargs["out"] = self.type_of(node.meta["val"])
        if "site" in rule.keywords:
            kwargs["site"] = Site(self, node, values)
        return rule.lower(*args, **kwargs)

    def _inline(self, expansion: decompose.Expansion, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        graph, placeholders = expansion
        operands = self._argument(decompose.tensor_arguments(node), values, False)
        self._expanding.append(node)
        try:
            with self.symbols.local():
                return self.run(graph, dict(zip(placeholders, operands, strict=True)))
        finally:
            self._expanding.pop()

    def _refuse_cycle(self, node: fx.Node) -> None:
        """An operator may decompose to itself with other arguments, as long as that comes to an end."""
        chain = [outer.target for outer in self._expanding]
        alike = [outer for outer in self._expanding if outer.target is node.target]
        repeats = any(decompose.signature(outer) == decompose.signature(node) for outer in alike)
        if repeats or (alike and len(chain) > _DEEPEST_DECOMPOSITION):
            cycle = [*dict.fromkeys(chain[chain.index(node.target) :]), node.target]
            raise ir.Inexpressible(f"the decompositions form a cycle: {' -> '.join(map(str, cycle))}")

    def _checked(self, result: Any, fake: Any) -> Any:
        """The result, in the type that PyTorch gives it. It may be None where PyTorch's is undefined."""
        if isinstance(fake, (list, tuple)):
            results = result if isinstance(result, (list, tuple)) else [result]
            require(len(results) == len(fake), f"there are {len(results)} results, not {len(fake)}")
            return [self._checked(*pair) for pair in zip(results, fake, strict=True)]
        if not isinstance(fake, torch.Tensor) or result is None:
            return result
        require(
            isinstance(result, Complex if fake.is_complex() else ir.Value),
            f"a result is not a {fake.dtype} tensor",
        )
        return result.map(self._fitted, fake) if fake.is_complex() else self._fitted(result, fake)

    def _fitted(self, result: ir.Value, fake: torch.Tensor) -> ir.Value:
        for number, size in zip(fake.shape, result.shape, strict=False):
            if not isinstance(number, int):
                self.symbols.define_size(number, size)
        expected = same_type(self.type_of(fake), result.type)
        for axis, (size, own) in enumerate(zip(expected.shape, result.shape, strict=True)):
            if size != own and ir.sizes.example(size - own) is None:
                result = ir.resize_axis(result, axis, size)
        return result


class _AfterRefusal(Exception):
    """An operand comes from a refused node and has no type. The class also stands for that operand."""
