"""Runs one functional aten graph through the exporter."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from exporter.artifact import trees
from exporter.artifact.call_checks import check_call
from exporter.artifact.contents import Artifact
from exporter.artifact.seed import SEED_NAME
from exporter.checking.baseline import Baseline, Running
from exporter.checking.calls import Calls
from exporter.checking.report import aligned
from exporter.compiler.precision import Precision, aten_origins
from exporter.compiler.stages import Stages, collector_paused
from exporter.debugging.trace import Probe, trace
from exporter.debugging.trace.advice import propose_keep_f32
from exporter.debugging.trace.table import header_and_cells
from exporter.errors import CheckFailed, UnsupportedError, UsageError
from exporter.execution.compiled import CompiledProgram
from exporter.execution.program import Program
from exporter.frontend import torch_private
from exporter.frontend.capture import capture_forward
from exporter.frontend.capture.origins import located_at
from exporter.frontend.capture.own_float64 import OwnFloat64
from exporter.frontend.source_files import portable_name
from exporter.frontend.tensors import to_array
from exporter.ir import Origin

from .options import Options

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_COMMENTED_FILE = re.compile(r"(?<=# File: ).*?(?=:\d+ in )")


def origin_of(node: fx.Node, backward: bool) -> Origin:
    file, line = (_FRAME.findall(node.meta.get("stack_trace") or "") or [("", 0)])[-1]
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    path = re.sub(r"^L\['\w+'\]\.?", "", list(stack.values())[-1][0])
    return Origin(portable_name(file), int(line), path, backward=backward, path=file)


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, backward: bool) -> None:
        super().__init__(module)
        self.backward, self.extra_traceback = backward, False

    def run_node(self, node: fx.Node) -> Any:
        with located_at(origin_of(node, self.backward)):
            return super().run_node(node)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().call_function(torch_private.without_effect_tokens(target), args, kwargs)


class _Variant:
    """The graph as a function of tensors, for the calls that share some fixed values.

    A dynamic size is read from a tensor that has it, or else from an empty tensor that carries it.
    """

    def __init__(self, module: fx.GraphModule, values: Sequence[Any], backward: bool, dynamic: bool) -> None:
        self._module, self._backward = module, backward
        self._names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self._fixed: dict[str, Any] = {}
        self._sizes: dict[str, tuple[str, int]] = {}
        self.dynamic_shapes: dict[str, dict[int, Any]] = {}
        axes: dict[str, tuple[str, int]] = {}
        metas = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        for name, meta, value in sorted(zip(self._names, metas, values, strict=True), key=_tensors_first):
            is_tensor = isinstance(value, Tensor)
            sizes = (
                zip(meta.shape, value.shape, strict=True)
                if is_tensor and meta is not None
                else [(meta, value)]
            )
            for axis, (size, actual) in enumerate(sizes):
                if dynamic and isinstance(size, torch.SymInt) and size.node.expr.free_symbols and actual > 1:
                    source = axes.setdefault(str(size), (name, axis))
                    if not is_tensor:
                        self._sizes[name] = source
                    if is_tensor or source[0] == name:
                        dim = torch.export.Dim(f"size{list(axes).index(str(size))}", min=2)
                        self.dynamic_shapes.setdefault(name, {})[axis] = dim
            if not is_tensor and name not in self._sizes:
                self._fixed[name] = value

    def tensors(self, values: Sequence[Any]) -> dict[str, Tensor] | None:
        """None if the call is not one of this variant's."""
        named = dict(zip(self._names, values, strict=True))
        if any(named[name] != value for name, value in self._fixed.items()):
            return None
        tensors = {name: value.detach() for name, value in named.items() if isinstance(value, Tensor)}
        for name, (source, axis) in self._sizes.items():
            if named[name] < 0:
                return None
            if tensors.setdefault(source, torch.empty(named[name], 0)).shape[axis] != named[name]:
                return None
        return tensors

    def __call__(self, **tensors: Tensor) -> Any:
        sizes = {name: tensors[source].shape[axis] for name, (source, axis) in self._sizes.items()}
        named = {**tensors, **sizes, **self._fixed}
        return _Replay(self._module, self._backward).run(*(named[name] for name in self._names))


def _tensors_first(item: tuple[str, Any, Any]) -> bool:
    return not isinstance(item[2], Tensor)


class ExportedGraph:
    """Exports at the first call, and again for a call that no earlier export is valid for."""

    def __init__(self, module: fx.GraphModule, options: Options, direction: str) -> None:
        self._module, self._options, self._direction = module, options, direction
        self._variants: list[tuple[_Variant, CompiledProgram]] = []
        self._reads_storage = any("as_strided" in str(node.target) for node in module.graph.nodes)

    def prepare(self, values: Sequence[Any]) -> tuple[_Variant, CompiledProgram, dict[str, Tensor]]:
        if self._reads_storage:
            self._require_traced_layout(values)
        for variant, compiled in self._variants:
            if (tensors := variant.tensors(values)) is not None and _accepts(compiled, tensors):
                return variant, compiled, tensors
        try:
            variant, program = self._export(values, dynamic=not self._reads_storage)
        except (UsageError, UnsupportedError):
            # An operator or the target may need fixed sizes. Then each size gets a program of its own.
            if not _Variant(self._module, values, False, dynamic=True).dynamic_shapes:
                raise
            variant, program = self._export(values, dynamic=False)
        if self._options.dump is not None:
            self._dump(program, Path(self._options.dump))
        compiled = program.compile(self._options.runtime, self._options.runtime_options)
        self._variants.append((variant, compiled))
        return variant, compiled, variant.tensors(values) or {}

    def _require_traced_layout(self, values: Sequence[Any]) -> None:
        for node, value in zip(self._module.graph.find_nodes(op="placeholder"), values, strict=True):
            if isinstance(value, Tensor) and any("as_strided" in str(user.target) for user in node.users):
                traced = (*node.meta["val"].stride(), node.meta["val"].storage_offset())
                actual = (*value.stride(), value.storage_offset())
                if any(
                    isinstance(before, int) and before != now
                    for before, now in zip(traced, actual, strict=True)
                ):
                    raise UnsupportedError(
                        "as_strided reads the storage of a view that another graph made, "
                        "and that storage is not available here"
                    )

    def _export(self, values: Sequence[Any], dynamic: bool) -> tuple[_Variant, Program]:
        variant = _Variant(self._module, values, self._direction == "backward", dynamic)
        options, tensors = self._options, variant.tensors(values) or {}
        with torch.no_grad(), collector_paused():
            captured = capture_forward(variant, (), tensors, variant.dynamic_shapes)
            captured.storage_lines = set()  # Dynamo guards the strides that the graph was traced with.
            if not options.has_own_float64:
                captured.own_float64 = OwnFloat64()
            # A keep_f32 entry may be meant for another graph of the same model.
            precision = Precision.of(options.export)
            kept = precision.used_by(aten_origins(captured)) if precision else ()
            stages = Stages(captured, dataclasses.replace(options.export, keep_f32=kept))
            program = Program.of(stages)
        if options.trace:
            self._trace(Probe(stages, tensors, options.runtime, options.runtime_options))
        return variant, program

    def _trace(self, probe: Probe) -> None:
        found, precision = trace(probe), probe.stages.precision
        header, cells = header_and_cells(found.rows, precision is not None)
        lines = [f"trace of a {self._direction} graph", *aligned([header, *cells])]
        lines.append(str(found.divergence or "no node diverges"))
        if precision and (kept := propose_keep_f32(found.rows, precision)) != list(precision.keep_f32):
            lines.append(f"proposed keep_f32: {kept}")
        if found.divergence and found.divergence.reproducer and self._options.dump is not None:
            file = found.divergence.reproducer.write(_numbered(Path(self._options.dump), "reproducer"))
            lines.append(f"reproducer: {file}")
        print("\n".join(lines), file=sys.stderr)

    def _dump(self, program: Program, folder: Path) -> None:
        listing = self._module.print_readable(print_output=False)
        code = _COMMENTED_FILE.sub(lambda file: portable_name(file[0]), listing).encode()
        artifact = program.artifact
        with_code = Artifact(artifact.manifest, {**artifact.files, "fx_graph.py": code}, artifact.weights)
        Program(with_code).save(_numbered(folder, self._direction))

    def __call__(self, *values: Any) -> Any:
        variant, compiled, tensors = self.prepare(values)
        if SEED_NAME in compiled.state:  # So that manual_seed works, and no two graphs draw alike.
            compiled.state[SEED_NAME] = int(torch.randint(2**31, ()))
        results = (
            self._checked(variant, compiled, tensors) if self._options.check else compiled.run_named(tensors)
        )
        (traced,) = self._module.graph.output_node().args
        outputs = trees.unflatten(compiled.manifest.results, results)
        if isinstance(traced, fx.Node):
            return _with_traced_strides(outputs, traced)
        return [_with_traced_strides(*pair) for pair in zip(outputs, traced, strict=True)]

    def _checked(
        self, variant: _Variant, compiled: CompiledProgram, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        running: Any = Running(compiled)
        calls = Calls(variant.__call__, compiled.manifest, [((), tensors)], key=compiled.state.get(SEED_NAME))
        report = Baseline(calls).check(running, lazy=True)
        if not report.passed:
            raise CheckFailed(f"the check of a {self._direction} graph ended {report.verdict}:\n{report}")
        return running.results


def _numbered(folder: Path, kind: str) -> Path:
    numbers = [int(path.name[:4]) for path in folder.glob("[0-9][0-9][0-9][0-9]-*")]
    return folder / f"{max(numbers, default=-1) + 1:04}-{kind}"


def _accepts(compiled: CompiledProgram, tensors: dict[str, Tensor]) -> bool:
    """An index out of range is no reason to export again, so only the shapes count here."""
    manifest = compiled.manifest
    try:
        check_call(
            manifest.signature, {name: to_array(tensor) for name, tensor in tensors.items()}, values=False
        )
    except UsageError:
        return False
    return True


def _with_traced_strides(value: Any, node: fx.Node | None) -> Any:
    """The code after a graph may take views of its results, which works only for the strides it expects.

    It also expects each result on its own device, while a runtime gives them on the CPU.
    """
    traced = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or not isinstance(traced, Tensor):
        return value
    value = value.to(traced.device)
    hints = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in traced.stride()]
    order = sorted(range(value.dim()), key=lambda axis: -hints[axis])
    if 0 in hints or order == sorted(order):
        return value
    return torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device).copy_(value)
