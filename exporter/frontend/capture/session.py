"""One trace of a model: its inputs, its state, and what it returns and updates."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import fx

from exporter._support.attributes import replaced
from exporter._support.overlap import find_overlap
from exporter.artifact import trees
from exporter.artifact.manifest import INPUT_ROLES, Role
from exporter.artifact.seed import SEED_NAME
from exporter.errors import UsageError
from exporter.frontend import structure, torch_private
from exporter.frontend.extensions import user_composites
from exporter.frontend.methods import module_of
from exporter.frontend.raising import raising_nodes
from exporter.frontend.reach import ABSENT
from exporter.frontend.tensors import region_of
from exporter.frontend.wrappers import is_wrapper, parts_of, with_parts
from exporter.ir import Inexpressible

from .captured import Captured, Slot
from .caught import CatchWatcher, UnwatchedRecorder
from .control_flow import ControlFlow
from .devices import accelerator_of, has_autograd, stand_in_device, tracing_on
from .draws import SeededDraws, next_seed, numbered_streams, seed_tensor
from .dynamic_sizes import DynamicSizes, Sizes
from .example_values import Source
from .fixed_reads import FixedReads
from .jagged import tracing_jagged
from .kernels import COMPOSITES
from .layout_guards import LayoutGuards
from .libraries import tracing_libraries
from .module_state import ModuleState, Place
from .origins import OriginTracker
from .own_float64 import OwnFloat64, holds_float64
from .parallel_plans import parallel_styles
from .paths.decisions import Decisions
from .quantized_tensors import QuantizedTensors
from .regions import Region, live_nodes
from .scripted import tracing_scripts
from .sparse import is_fixed_sparse
from .symbolic_calls import SymbolicCalls
from .torch_calls import TorchCalls

# Prefixes the name of a tensor that the model uses but no known place holds.
STRAY_PREFIX = "unnamed."
_NUMBER_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclass
class Sharing:
    """What the traces of one module's entries have in common."""

    # By id: each tensor that no known place holds, which keeps its id in use, and its name.
    strays: dict[int, tuple[torch.Tensor, str]] = field(default_factory=dict)

    def name_of(self, stray: torch.Tensor) -> str:
        return self.strays.setdefault(id(stray), (stray, f"{STRAY_PREFIX}{len(self.strays)}"))[1]


@dataclass
class Call:
    """The model and the example call to trace."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    # For a training step with a loss function: one item, which follows the positional arguments.
    labels: tuple[Any, ...] = ()
    loss_fn: Any = None
    optimizer: torch.optim.Optimizer | None = None
    # Does on real tensors all that is traced, where that is more than the model's call.
    run_in_eager: Callable[[], object] | None = None
    assume_example_path: bool = False
    # Gives Python every number that only weights decide, which then must not change.
    fixes_weights: bool = False
    reads_weights: bool = False  # Whether a trace has met such a number.
    changing_weights: set[str] = field(default_factory=set)  # Those that Python reads, and the call updates.
    unrolled_loops: set[Hashable] = field(default_factory=set)  # Those that `chosen_places` runs.
    symbolic_calls: SymbolicCalls = field(default_factory=SymbolicCalls)
    unpacked: dict[int, Any] = field(default_factory=dict)  # The packed weights of torch.ao's modules.
    sharing: Sharing | None = None  # Only for one of several entries.


class Session:
    """Inside `tracing()`, the model's own tensors and its arguments are traced stand-ins."""

    def __init__(
        self, call: Call, sizes: Sizes, decisions: Decisions, outermost: FrameType, watcher: CatchWatcher
    ) -> None:
        self.call, self.decisions = call, decisions
        self.reads = FixedReads(self)
        self.state = ModuleState(call.model)
        self.fake_mode = torch_private.new_fake_mode()
        self.origins = OriginTracker(outermost, self.state.paths)
        self.recorder = UnwatchedRecorder(self.fake_mode, self.origins.current)
        self.recorder.watcher = watcher
        self.sizes = DynamicSizes(self.fake_mode.shape_env, sizes.pinned, sizes.examples)
        self.inputs: dict[str, Slot] = {}
        self.outputs: dict[str, Slot] = {}
        self.traced: dict[str, torch.Tensor] = {}  # The stand-in of each input.
        self.rebound: dict[str, torch.Tensor] = {}  # Inputs whose final value is another tensor.
        self.written: dict[str, torch.Tensor] = {}  # The same, where that counts as a write to the input.
        self.notices: list[str] = []
        self._user_seed = torch.initial_seed()
        self._names: dict[int, str] = {}  # The input for each real tensor of the model.
        self._reals: dict[int, torch.Tensor] = {}  # The real tensor for each of those inputs' stand-ins.
        self._held: list[Place] = []  # The places that start the call with their own tensor.
        self._finals: dict[str, torch.Tensor] = {}  # What the call has put in those places instead.
        self._weight_lists = [
            (module, {name: vars(module)[name] for name in torch_private.RECURRENT_WEIGHT_LISTS})
            for module in self.state.modules.values()
            if isinstance(module, torch.nn.RNNBase)
        ]
        places = self.state.tensor_places()
        self._tensor_places = [place for place in places if not _has_parts(place.original)]
        outer = [place for place in places if place.role is None or _has_parts(place.original)]
        self._outer_names = {id(place.original): place.name for place in reversed(outer)}
        self._wrappers = [place for place in reversed(outer) if is_wrapper(place.original)]
        for place in self._wrappers:
            self._outer_names |= {
                id(part): f"{place.name}.{key}" for key, part in parts_of(place.original).items()
            }
        examples, self.arguments = structure.flatten_arguments(
            call.model, call.args, call.kwargs, call.labels, [place.name for place in places if call.sharing]
        )
        self.accelerator = accelerator_of([*examples.values(), *(place.original for place in places)])
        self.recorder.device = self.accelerator or "cpu"
        shapes = self.sizes.shapes(examples, self.arguments, call.dynamic_shapes)
        self.sizes.watch(self.origins.current)
        self.calls = TorchCalls(
            self.stand_in_of,
            self.reads.array,
            self.origins.current,
            LayoutGuards(self.fake_mode.shape_env),
            QuantizedTensors(self._adopt_packed, call.unpacked),
            keeps_log=bool(shapes),
        )
        for name, example in examples.items():
            self.add_input(name, Role.INPUT, example, shapes.get(name))
        self.args, self.kwargs = structure.unflatten_arguments(self.arguments, self.traced)

    def add_input(
        self,
        name: str,
        role: Role,
        like: torch.Tensor,
        shape: Sequence[Any] | None = None,
        of: str | None = None,
    ) -> torch.Tensor:
        """A new argument of the graph. `like` is its real value, or a traced tensor of its type."""
        name = structure.unique_name(name, self.inputs)
        with torch_private.outside_the_trace():
            real = None if torch_private.is_traced(like) else like
            if like.layout is not torch.strided or like.is_nested or like.is_quantized or is_wrapper(like):
                raise Inexpressible(
                    f"{name} is sparse, nested, quantized or a wrapper; only dense tensors can be exported"
                )
            if isinstance(like, torch.nn.parameter.UninitializedTensorMixin):
                raise UsageError(f"{name} belongs to a lazy module; run the model once before exporting it")
            layout = (like.shape, like.stride(), like.storage_offset())
            with self.fake_mode, torch.no_grad():
                if real is None or shape is not None:
                    fake = torch.empty(
                        like.shape if shape is None else shape, dtype=like.dtype, device=stand_in_device(like)
                    )
                else:
                    fake = _strided_like(*layout, like.dtype, stand_in_device(like))
            traced = torch_private.to_functional(fake).requires_grad_(
                real is not None and real.requires_grad and has_autograd(fake.device)
            )
        self.inputs[name] = Slot(name, role, self.recorder.add_input(fake), real, of)
        self.traced[name] = traced
        return traced

    def add_leftover(
        self, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[int] | None
    ) -> torch.Tensor:
        """An argument that stands for a tensor which an earlier call left in Python."""
        with torch_private.outside_the_trace(), self.fake_mode:
            fake = (
                torch.empty(shape, dtype=dtype)
                if strides is None
                else _strided_like(shape, strides, 0, dtype)
            )
            traced = torch_private.to_functional(fake)
        self.recorder.add_input(fake)
        return traced

    def add_output(
        self, name: str, role: Role, value: Any, of: str | None = None, rebinds: bool = False
    ) -> str:
        name = structure.unique_name(name, ChainMap(self.inputs, self.outputs))
        self.outputs[name] = Slot(name, role, self.node_of(value), of=of, rebinds=rebinds)
        return name

    def node_of(self, value: Any) -> fx.Node:
        if not isinstance(value, torch.Tensor):
            value = torch.scalar_tensor(value, dtype=_NUMBER_DTYPES[type(value)])
        elif not torch_private.is_traced(value):
            value = self.stand_in_of(value)
        if value.layout is not torch.strided or self.calls.sparse.holds(value):
            raise Inexpressible("a result is a sparse tensor; only dense tensors can be exported")
        if is_wrapper(value) or self.calls.quantized.holds(value):
            raise Inexpressible("a result is a quantised tensor or wraps other tensors; return a plain one")
        return self.recorder.node_of(torch_private.from_functional(value.resolve_conj().resolve_neg()))

    def adopt(self, tensor: torch.Tensor, name: str, role: Role) -> torch.Tensor:
        """The stand-in of a real tensor, which gets the name and the role if it is new."""
        if id(tensor) not in self._names:
            self.add_input(name, role, tensor)
            name = self._names[id(tensor)] = next(reversed(self.inputs))
            if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                # Attributes that the model sets on a tensor are Python state like any other.
                self.traced[name].__dict__ = tensor.__dict__
            self._reals[id(self.traced[name])] = tensor
        return self.traced[self._names[id(tensor)]]

    def _adopt_packed(self, tensor: torch.Tensor, key: str) -> torch.Tensor:
        return self.adopt(tensor, f"{self.origins.current().module}.{key}".lstrip("."), Role.CONSTANT)

    def stand_in_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_wrapper(tensor):
            return with_parts(
                tensor, lambda part: part if torch_private.is_traced(part) else self.stand_in_of(part)
            )
        name = self._names.get(id(tensor)) or self._outer_names.get(id(tensor))
        if name is None:
            sharing = self.call.sharing
            name = sharing.name_of(tensor) if sharing else f"{STRAY_PREFIX}{len(self._names)}"
        if is_fixed_sparse(tensor):
            return self.calls.sparse.stand_in(
                tensor, lambda part, key: self.adopt(part, f"{name}.{key}", Role.CONSTANT)
            )
        return self.adopt(tensor, name, Role.CONSTANT)

    def _adopt_place(self, place: Place, role: Role) -> torch.Tensor:
        owned = module_of(self.call.model) is not None or role is not Role.PARAMETER
        traced = self.adopt(place.original, place.name, role if owned else Role.CONSTANT)
        slot = self.inputs[self._names[id(place.original)]]
        if role is not Role.CONSTANT and place.name != slot.name:
            slot.aliases += (place.name,)
        return traced

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The input that stands for one of the model's real tensors."""
        return self._names.get(id(tensor))

    def real_behind(self, stand_in: torch.Tensor) -> torch.Tensor | None:
        """The model's real tensor that a traced tensor stands for, from one call to the next."""
        real = self._reals.get(id(stand_in))
        return None if real is None or self._names[id(real)] in self._finals else real

    def substitute_tensors(self) -> None:
        """Put the stand-ins into the modules' own attributes."""
        self._held = [place for place in self._tensor_places if place.get() is place.original]
        for place in self._held:
            if place.role is not None:
                place.container[place.key] = self.traced[self._names[id(place.original)]]

    def release_tensors(self) -> None:
        """Put the real tensors back wherever the program follows what the call did to them.

        The traced tensors that remain in the user's objects are state that the program does not keep.
        """
        for module, lists in self._weight_lists:
            vars(module).update(lists)
        for place in self._held:
            if (name := self.name_of(place.original)) is not None:
                stand_in, now = self.traced[name], place.get()
                now = stand_in if now is place.original else now
                is_followed = now is self._finals.get(name, stand_in) and _have_one_type(now, stand_in)
                if now is not ABSENT:
                    place.container[place.key] = place.original if is_followed else now

    def copy_constants(self) -> None:
        """A constant may share its memory with a NumPy array that is about to be restored."""
        with torch_private.outside_the_trace():
            for node in self.recorder.graph.find_nodes(op="get_attr"):
                node.meta["constant"] = node.meta["constant"].clone()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        for place in self._tensor_places:
            if place.role is not None:
                self._adopt_place(place, place.role)
        self.calls.log.name_tensors(self.traced.values())
        with (
            numbered_streams(),
            self.decisions.answering(self),
            replaced(torch, "from_numpy", self.reads.from_numpy),
            tracing_on(self.accelerator),
            tracing_jagged(),
            tracing_libraries(),
            tracing_scripts(),
            self.fake_mode,
            torch_private.tracing_context(),
            torch_private.python_composites(COMPOSITES | user_composites()),
            self.recorder,
            SeededDraws(self.seed),
            torch_private.functionalization(),
            self.calls,
            torch_private.uncompiled_control_flow(),
            ControlFlow(self.recorder, self._draws_numbers),
            torch.nn.modules.module.register_module_buffer_registration_hook(self._refuse_unknown_module),
        ):
            yield

    def _draws_numbers(self, region: Region) -> bool:
        return SEED_NAME in self.inputs and self.inputs[SEED_NAME].node in region.outer_nodes()

    def _refuse_unknown_module(self, module: torch.nn.Module, name: str, _: Any) -> None:
        old = module._buffers.get(name)
        if id(module) not in self.state.paths and old is not None and not torch_private.is_traced(old):
            raise Inexpressible(
                f"the call rebinds the buffer {name} of a module that is not a submodule of the model"
            )

    def run_model(self) -> Any:
        return self.call.model(*self.args[: len(self.call.args)], **self.kwargs)

    @property
    def labels(self) -> Any:
        return self.args[-1] if self.call.labels else None

    def seed(self) -> torch.Tensor:
        """The seed input. The first random operator creates it, below functionalization."""
        if SEED_NAME not in self.inputs:
            with torch_private.outside_the_trace():
                seed = seed_tensor(self._user_seed)
            self.add_input(SEED_NAME, Role.STATE, seed)
        return self.inputs[SEED_NAME].fake

    def add_results(self, result: Any, prefix: str = "output") -> tuple[dict[str, Any], structure.Tree]:
        """Make each tensor of the model's result an output."""
        taken = ChainMap(self.inputs, self.outputs)
        tensors, tree = structure.flatten(result, prefix, lambda name: structure.unique_name(name, taken))
        self.calls.note("return", list(tensors.values()))
        for name, tensor in tensors.items():
            self.add_output(name, Role.OUTPUT, tensor)
        return tensors, tree

    def add_updates(self) -> None:
        """Make an output of each input that was written to or replaced."""
        self.reads.require_same_weights()
        self._finals = self._rebound_state()
        rebound = self.rebound | self._finals | self._rebound_arguments()
        if SEED_NAME in self.inputs and self._uses_draws(rebound):
            rebound[SEED_NAME] = next_seed(self.traced[SEED_NAME])
        updated = set()
        for name, slot in list(self.inputs.items()):
            final = rebound.get(name, self.written.get(name, self.traced[name]))
            # What one entry only sets, another may read.
            is_shared = self.call.sharing is not None and _have_one_type(final, self.traced[name])
            is_unread = slot.role is Role.CONSTANT and not slot.node.users and not is_shared
            if self.node_of(final) is slot.node or is_unread:
                continue
            rebinds = slot.role is Role.INPUT and name in rebound
            if rebinds and self.node_of(self.traced[name]) is not slot.node:
                raise Inexpressible(f"{name} is both written to and replaced in its container")
            if not rebinds and (final.dtype != slot.fake.dtype or final.shape != slot.fake.shape):
                old, new = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (slot.fake, final))
                raise Inexpressible(
                    f"{name} changes from {old} to {new}, so it cannot carry over to the next call"
                )
            updated.add(name)
            slot.role = Role.BUFFER if slot.role is Role.CONSTANT else slot.role
            self.add_output(f"{name}.updated", Role.UPDATE, final, of=name, rebinds=rebinds)
        self._refuse_shared_memory(updated)
        self.calls.layout_guards.restore_if_needed()
        self.reads.refuse_changes(updated)

    def _uses_draws(self, rebound: Mapping[str, torch.Tensor]) -> bool:
        """A call may draw only to initialise a layer whose weights it then replaces."""
        finals = [self.node_of(tensor) for tensor in {**self.traced, **self.written, **rebound}.values()]
        nodes = list(self.recorder.graph.nodes)
        live = live_nodes(
            nodes, [*finals, *(slot.node for slot in self.outputs.values()), *raising_nodes(nodes)]
        )
        return not self.inputs[SEED_NAME].node.users.keys().isdisjoint(live)

    def _rebound_state(self) -> dict[str, torch.Tensor]:
        """Of several places that hold one tensor, the first decides what the next call gets."""
        finals: dict[str, torch.Tensor] = {}
        for place in self._held:
            now = place.get()
            if self.call.sharing and isinstance(now, torch.Tensor) and now is not place.original:
                self.stand_in_of(
                    place.original
                )  # Another entry may read the place, though this one does not.
            if (name := self.name_of(place.original)) is None or now is place.original:
                continue
            if not isinstance(now, torch.Tensor):
                if self.inputs[name].node.users:
                    raise Inexpressible(f"{place.name} stops being a tensor during the call")
            elif finals.setdefault(name, now) is not now and place.role in (Role.PARAMETER, Role.BUFFER):
                raise Inexpressible(
                    f"{place.name} and {name} are one tensor before the call, but not after it"
                )
        return {name: final for name, final in finals.items() if not self._is_no_update(name, final)}

    def _is_no_update(self, name: str, final: torch.Tensor) -> bool:
        """A table that is built anew in another size, from sizes and weights alone, is Python state."""
        if _have_one_type(final, self.traced[name]):
            return final is self.traced[name]
        is_table = self.inputs[name].role is not Role.PARAMETER
        return is_table and self.reads.examples.source(self.node_of(final)) <= Source.SIZES

    def _rebound_arguments(self) -> dict[str, torch.Tensor]:
        named = trees.name_arguments(self.arguments, self.args, self.kwargs)
        rebound = {}
        for key, tree in self.arguments["items"]:
            if tree.get("size"):
                continue
            try:
                found = list(structure.match(tree, named[key], key))
            except UsageError:
                self.notices.append(
                    f"the model changes the layout of its argument {key}; the exported program does not"
                )
                continue
            rebound.update({name: tensor for name, tensor, _ in found if tensor is not self.traced[name]})
        return rebound

    def _refuse_shared_memory(self, updated: set[str]) -> None:
        """The caller's own inputs are checked at each call instead."""
        with torch_private.outside_the_trace():
            regions = {
                name: region_of(slot.value)
                for name, slot in (self.inputs.items() if updated else ())
                if slot.role is not Role.INPUT and slot.value is not None
                if slot.node.users or name in updated
            }
        if pair := find_overlap(regions, updated):
            raise Inexpressible(f"{pair[0]} is updated, and shares its memory with {pair[1]}")

    def finish(self, kind: str, results: structure.Tree) -> Captured:
        if kind != "forward" and (
            trained := [each.name for each in self._wrappers if each.original.requires_grad]
        ):
            raise Inexpressible(f"{trained[-1]} wraps other tensors, and its gradient cannot be exported")
        outputs = list(self.outputs.values())
        graph = self.recorder.graph
        graph.output([slot.node for slot in outputs])
        # An entry takes only the weights that it uses or updates, since most may belong to the others.
        optional = (Role.CONSTANT, Role.PARAMETER, Role.BUFFER) if self.call.sharing else (Role.CONSTANT,)
        updated = {slot.of for slot in outputs}
        inputs = [
            slot
            for slot in self.inputs.values()
            if slot.role not in optional or slot.node.users or slot.name in updated
        ]
        styles = parallel_styles(self.state.modules)
        for slot in inputs if styles else ():
            slot.parallel_style = next(filter(None, map(styles.get, (slot.name, *slot.aliases))), "")
        inputs.sort(key=lambda slot: INPUT_ROLES.index(slot.role))
        self.sizes.settle()
        wide = {slot.name for slot in inputs if slot.role is not Role.STATE and holds_float64(slot.value)}
        return Captured(
            kind, graph, inputs, outputs, self.arguments, results, self.sizes, self.fake_mode, self.calls.log,
            notices=self.notices, own_float64=OwnFloat64(wide, self.calls.own_float64.lines),
            storage_lines=self.calls.storage_lines, branches=self.decisions.branches,
            read_weights={slot.name for slot in self.reads.weights},
        )  # fmt: skip


def _has_parts(tensor: torch.Tensor) -> bool:
    """Such a tensor stays in its module, and its parts are adopted when it is used."""
    return is_wrapper(tensor) or is_fixed_sparse(tensor)


def _have_one_type(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Compares the sizes as text, since comparing symbolic ones would add a guard."""
    return ours is theirs or (ours.dtype, str(ours.shape)) == (theirs.dtype, str(theirs.shape))


def _strided_like(
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device | None = None,
) -> torch.Tensor:
    """The example's layout decides whether `reshape` and `contiguous` copy, and what `as_strided` reads."""
    if offset == 0 or 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device or "cpu")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (
        torch.empty(offset + extent, dtype=dtype, device=device or "cpu")
        .as_strided(shape, strides, offset)
        .detach()
    )
