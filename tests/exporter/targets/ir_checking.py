"""Runs IR-level cases on a target and a runtime, and compares the results with the IR's interpreter."""

from dataclasses import dataclass, field, replace

import numpy as np

from exporter import ir, passes
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Manifest, SymbolSpec, TensorSpec
from exporter.ir import DType
from exporter.ir.sizes import to_json
from exporter.passes.halves import has_halves
from exporter.targets.base import Entry
from exporter.targets.translate import legalization

F16, BF16, F32, F64, BOOL = DType.F16, DType.BF16, DType.F32, DType.F64, DType.BOOL
# The sizes that dynamic cases are run at. The first is the example.
SIZES = ({"n": 3, "m": 7}, {"n": 1, "m": 4}, {"n": 5, "m": 10})
_ROUNDING = {F16: 2e-3, BF16: 1.6e-2, F32: 1e-5, F64: 1e-12}


@dataclass
class Input:
    """Given values, or seeded random ones. A size may be the name of a symbol."""

    shape: tuple
    dtype: DType = F32
    values: object = None
    below: int | None = None  # Makes indices.

    def array(self, random, sizes):
        shape = tuple(sizes.get(size, size) for size in self.shape)
        if self.values is not None:
            return np.asarray(self.values).astype(self.dtype.numpy).reshape(shape)
        if self.below is not None:
            return np.asarray(random.integers(0, self.below, shape)).astype(self.dtype.numpy)
        if self.dtype.is_float:
            return np.asarray(random.standard_normal(shape)).astype(self.dtype.numpy)
        low, high = (0, 2) if self.dtype is BOOL else (-9, 10)
        return np.asarray(random.integers(low, high, shape)).astype(self.dtype.numpy)


@dataclass
class Case:
    name: str
    function: object
    inputs: tuple
    exact: bool = False  # Bit for bit, the sign of a zero included.
    dtypes: frozenset = field(init=False)

    def __post_init__(self):
        self.dtypes = frozenset(it.dtype for it in self.inputs)


def graph_of(cases):
    """One graph of all the cases, and the case that each of its results belongs to."""
    graph, owners = ir.Graph(), []
    used = {size for it in cases for operand in it.inputs for size in operand.shape}
    symbols = {
        name: graph.scope.declare(name, example=example, low=min(sizes[name] for sizes in SIZES))
        for name, example in SIZES[0].items()
        if name in used
    }
    for it in cases:
        with ir.building(graph, ir.Origin("cases.py", len(owners) + 1, it.name)):
            types = [ir.TensorType(tuple(symbols.get(n, n) for n in x.shape), x.dtype) for x in it.inputs]
            operands = [graph.add_input(type, f"x{len(graph.inputs)}") for type in types]
            results = ir.as_values(it.function(*operands))
        graph.outputs += results
        owners += [it] * len(results)
    return graph, owners


def legalize_for(target, graph, keep=(), embedded=None):
    return passes.run_passes(legalization(target, keep, embedded=embedded), graph)


def emit(target, legal, names, keep=(), **entry):
    final = passes.run_passes(target.late_passes(frozenset(keep)), legal)
    with final.scope.frozen():
        return target.emit(Entry(final, names, keep=frozenset(keep), **entry))


def artifact_of(target, graph, keep=(), **entry):
    """The graph as an artifact whose inputs are all the caller's, but for those in `embedded`."""

    def spec(name, role, value):
        return TensorSpec(name, role, value.dtype.value, tuple(map(to_json, value.shape)))

    legal = legalize_for(target, passes.optimize(graph), keep, entry.get("embedded"))
    names = [f"y{index}" for index in range(len(graph.outputs))]
    files = emit(target, legal, names, keep, **entry)
    inputs = [spec(it.name, "input", it) for it in legal.inputs if it.name not in entry.get("embedded", ())]
    outputs = [spec(name, "output", it) for name, it in zip(names, legal.outputs, strict=True)]
    symbols = tuple(SymbolSpec(it.name, it.low, None) for it in graph.scope.symbols.values())
    manifest = Manifest(
        target.name, "forward", target.module_file, tuple(inputs), tuple(outputs), None, None, symbols
    )
    return Artifact(replace(manifest, half_arithmetic=has_halves(legal)), files, {})


def difference(actual, expected, exact=False):
    """What is wrong with a result, or None."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{actual.shape} is not {expected.dtype}{expected.shape}"
    dtype = DType.of(expected.dtype)
    right = actual == expected
    if dtype.is_float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if exact:
            right &= np.signbit(actual) == np.signbit(expected)
        else:
            scale = min(np.abs(expected[np.isfinite(expected)]).max(initial=0), 4)
            right = np.isclose(actual, expected, _ROUNDING[dtype], _ROUNDING[dtype] * scale / 2)
        right |= np.isnan(actual) & np.isnan(expected)
    wrong = np.flatnonzero(~right)[:6]
    return f"at {wrong}: {actual.ravel()[wrong]} is not {expected.ravel()[wrong]}" if wrong.size else None


def failures(target, runtime, cases, options=None, keep=()):
    """A line for each result that differs from the interpreter's. Dynamic cases run at all the `SIZES`."""
    graph, owners = graph_of(cases)
    executable = runtime.load(artifact_of(target, graph, keep), options or {})
    found = []
    for sizes in SIZES if graph.scope.symbols else [{}]:
        arrays = []
        for it in cases:
            random = np.random.default_rng(0)
            arrays += [operand.array(random, sizes) for operand in it.inputs]
        with np.errstate(all="ignore"):
            results = zip(owners, executable(arrays), ir.interpret(graph, arrays), strict=True)
            for index, (owner, actual, expected) in enumerate(results):
                if problem := difference(actual, expected, owner.exact):
                    found.append(f"{owner.name} #{index - owners.index(owner)} {sizes or ''}: {problem}")
    return found


def check(target, runtime, cases, options=None, keep=()):
    found = failures(target, runtime, cases, options, keep)
    assert not found, "\n".join(found)
