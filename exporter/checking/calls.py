"""A series of calls, made in the same way on the eager model and on the compiled program."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from exporter.artifact import trees
from exporter.artifact.manifest import Manifest, Role, TensorSpec
from exporter.artifact.seed import SEED_NAME
from exporter.errors import UsageError
from exporter.execution.program import EntriesProgram, Program
from exporter.frontend import structure
from exporter.frontend.capture.draws import SeededDraws, next_seed, numbered_streams
from exporter.frontend.capture.modes import differentiate
from exporter.frontend.capture.module_state import ModuleState, Place
from exporter.frontend.capture.session import STRAY_PREFIX
from exporter.frontend.sandbox import WIDER, Copier, sandbox
from exporter.frontend.signatures import Model
from exporter.frontend.tensors import dtype_name, to_array
from exporter.frontend.torch_private import with_real_zeros

from .arithmetic import EagerMode, Perturbed, Rough, Rounded
from .compare import distances, join_pairs
from .jagged_gradients import reducing_by_sequence
from .naming import name_results, state_names
from .tolerance import MULTIPLE, NARROWED, PRECISIONS

Tensors = dict[str, torch.Tensor]
Arithmetic = Callable[[], contextlib.AbstractContextManager[Any]]

# For each rough run: how many roundings it moves a value by, and how many times its error is allowed.
# The strong runs are there to flip the near-ties that the others have missed.
_ROUGH_RUNS = [(1, MULTIPLE)] * 12 + [(4, 1.5)] * 4


class Key(NamedTuple):
    """One compared tensor. A gradient and an update go by the name of their input."""

    call: int
    role: Role
    name: str


@dataclass
class Observed:
    """The results of one call."""

    tensors: dict[Key, torch.Tensor] = field(default_factory=dict)
    difference: str = ""  # How the result's structure differs from the program's.


# Runs eager, and hands the results of each call to the function that it is given.
EagerRun = Callable[[Callable[[Observed], None]], None]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    (tensor,) = with_real_zeros([tensor])
    return join_pairs(to_array(tensor)) if tensor.is_complex() else to_array(tensor)


def _is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def narrows_float64(manifest: Manifest) -> bool:
    """Whether a result is float64 in the model, but float32 in the program."""
    return any(spec.logical_dtype in NARROWED and spec.dtype == "float32" for spec in manifest.outputs)


def initial_seed(program: Program | EntriesProgram) -> torch.Tensor | None:
    weights = program.artifact.weights
    return torch.tensor(weights[SEED_NAME]) if SEED_NAME in weights else None


class Calls:
    """State carries over from each call to the next. Another kind of program overrides `step`."""

    def __init__(
        self,
        model: Model,
        manifest: Manifest,
        calls: Sequence[tuple[Any, Mapping[str, Any]]],
        seed: int = 0,
        key: torch.Tensor | None = None,
    ) -> None:
        self.model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        self.manifest = manifest
        self.computed_in = manifest.precision  # The half type that stands in for float32, if any.
        self.narrowed = narrows_float64(manifest)
        self._kernels: Arithmetic = contextlib.nullcontext
        self._key = key  # The program's random seed before the first call, if it has one.
        self._state_names = state_names(manifest, self.own_state())
        self.inputs = [self._name_inputs(*call) for call in calls]
        # By output name. They are drawn in the first run, when the outputs' shapes are known.
        self.cotangents: list[Tensors] = [{} for _ in calls]
        self._generator = torch.Generator().manual_seed(seed % 2**63)
        self._updated = {spec.of for spec in manifest.outputs if spec.role is Role.UPDATE}
        self._differentiated = {spec.of for spec in manifest.outputs if spec.role is Role.GRADIENT}

    def add_calls(self, inputs: Sequence[Tensors]) -> None:
        self.inputs += inputs
        self.cotangents += [{} for _ in inputs]

    @property
    def draws(self) -> bool:
        """Whether a call draws random numbers, and so advances the seed."""
        return SEED_NAME in self._updated

    def draw_from(self, key: torch.Tensor, earlier_calls: int) -> None:
        """Makes the first call draw as if that many calls had advanced the seed."""
        self._key = next_seed(key, earlier_calls) if self.draws else None

    def manifest_of(self, index: int) -> Manifest:
        """The manifest of the function that the call goes to."""
        return self.manifest

    def _name_inputs(self, args: Any, kwargs: Mapping[str, Any]) -> Tensors:
        tree = self.manifest.arguments
        named = trees.name_arguments(tree, args, kwargs)
        return {name: tensor for name, tensor, _ in structure.match(tree, named, "")}

    def on_kernels(self, kernels: Arithmetic) -> Self:
        """The same calls and cotangents, with every eager run inside `kernels()`."""
        calls = copy.copy(self)
        calls._kernels = kernels
        return calls

    def precision_of(self, tensor: torch.Tensor) -> str:
        """The dtype whose rounding the tensor is judged by."""
        return self.judged_as(dtype_name(tensor.dtype))

    def judged_as(self, dtype: str) -> str:
        return NARROWED.get(dtype, dtype) if self.narrowed else dtype

    @property
    def coarsest_step(self) -> float:
        """The size of one rounding in the narrowest dtype that the program is known to compute in."""
        specs = (*self.manifest.inputs, *self.manifest.outputs)
        dtypes = {self.computed_in, (self.manifest.training or {}).get("autocast")}
        dtypes |= {self.judged_as(spec.model_dtype) for spec in specs}
        return max((each.step for name, each in PRECISIONS.items() if name in dtypes), default=0.0)

    def roots(self) -> tuple[object, ...]:
        """The objects that an eager run may change."""
        return (self.model,)

    def own_state(self) -> Tensors:
        """The tensors that the model holds now, by the model's own names."""
        return ModuleState(self.model).tensors()

    def state_places(self) -> list[Place]:
        return ModuleState(self.model).tensor_places()

    def by_manifest_name(self, state: Mapping[str, torch.Tensor]) -> Tensors:
        return {self._state_names.get(name, name): tensor for name, tensor in state.items()}

    def starting_state(self) -> Tensors:
        """The state before the first call. Only for use outside an eager run."""
        return {name: tensor.data for name, tensor in self.by_manifest_name(self.own_state()).items()}

    @contextlib.contextmanager
    def same_draws(self, index: int) -> Iterator[None]:
        """Inside, eager's random operators give the numbers that the program draws in that call."""
        if (key := self._key) is None:
            yield
        else:
            with numbered_streams(), SeededDraws(lambda: next_seed(key, index), own_generators=True):
                yield

    def run_eager(
        self,
        receive: Callable[[Observed], None],
        arithmetic: Arithmetic = contextlib.nullcontext,
        wide: bool = False,
    ) -> None:
        """The tensors that `receive` gets may change when it returns."""
        before = self.starting_state()
        with sandbox(*self.roots(), wide=wide), warnings.catch_warnings(action="ignore"), self._kernels():
            for index, given in enumerate(self.inputs):
                observed = self.step(index, Copier(wide), arithmetic, {**before, **given})
                receive(observed)
                del observed

    def run_perturbed(self, receive: Callable[[Observed], None], run: int) -> None:
        """An eager run that rounds in another way."""
        mode = Perturbed(run, self.computed_in, self.narrowed)
        self.run_eager(receive, lambda: mode)

    def rounded_arithmetic(self, underflows: bool = False) -> EagerMode | None:
        """Real roundings to the program's dtypes, where those are narrower than the model's."""
        dtypes = {torch.float64: torch.float32} if self.narrowed else {}
        if self.computed_in == "tf32":  # It has float16's digits, and so rounds alike within that range.
            return Rounded({**dtypes, torch.float32: torch.float16}, underflows=False)
        if self.computed_in not in (None, "float32"):
            dtypes[torch.float32] = getattr(torch, str(self.computed_in))
        return Rounded(dtypes, underflows) if dtypes else None

    def rough_arithmetics(self) -> Iterator[tuple[EagerMode, float]]:
        """The ways to round that show the error of small slices, each with the multiple that is allowed."""
        if rounded := self.rounded_arithmetic(underflows=True):
            yield rounded, MULTIPLE
        for run, (strength, multiple) in enumerate(_ROUGH_RUNS):
            yield Rough(run, self.computed_in, self.narrowed, strength), multiple

    def run_rough(self, receive: Callable[[Observed], None], mode: EagerMode) -> None:
        self.run_eager(receive, lambda: mode)

    def is_shifted(self, run: int) -> bool:
        """Whether the perturbed run numbered `run` does more than round in another way."""
        return False

    def step(self, index: int, copier: Copier, arithmetic: Arithmetic, before: Tensors) -> Observed:
        with_gradients = self.manifest.kind == "gradients"
        leaves = {name: copier(tensor) for name, tensor in self.inputs[index].items()}
        for name, leaf in leaves.items():
            wanted = (
                name in self._differentiated if with_gradients else self.inputs[index][name].requires_grad
            )
            leaf.requires_grad_(wanted and _is_floating(leaf))
        with torch.set_grad_enabled(with_gradients or torch.is_grad_enabled()):
            # Autograd forbids an update of a leaf in place.
            inputs = {
                name: leaf.clone() if leaf.requires_grad and name in self._updated else leaf
                for name, leaf in leaves.items()
            }
            args, kwargs = structure.unflatten_arguments(self.manifest.arguments, inputs)
            jagged = reducing_by_sequence() if with_gradients else contextlib.nullcontext()
            with arithmetic(), self.same_draws(index), jagged:
                outputs, difference = name_results(self.manifest.results, self.model(*args, **kwargs))
                if difference:
                    return Observed(difference=difference)
                gradients = self._gradients(index, outputs, leaves) if with_gradients else {}
        after = {**self.by_manifest_name(self.own_state()), **inputs}
        if any(spec.rebinds for spec in self.manifest.outputs):
            after |= structure.flatten_arguments(self.model, args, kwargs)[0]
        return self.observe(index, outputs, self._updates(before, after, copier), gradients)

    def observe(self, index: int, outputs: Tensors, updates: Tensors, gradients: Tensors) -> Observed:
        observed = Observed()
        if self._key is not None and SEED_NAME in self._updated:
            updates = {**updates, SEED_NAME: next_seed(self._key, index + 1)}
        roles = {Role.OUTPUT: outputs, Role.UPDATE: updates, Role.GRADIENT: gradients}
        for role, tensors in roles.items():
            observed.tensors |= {Key(index, role, name): tensor.detach() for name, tensor in tensors.items()}
        return observed

    def _updates(self, before: Tensors, after: Tensors, copier: Copier) -> Tensors:
        """The tensors that the program updates, and any others that eager changed."""
        updates = {name: tensor for name, tensor in after.items() if name in self._updated}
        known = {id(tensor) for tensor in updates.values()}
        for name, tensor in after.items():
            if (
                name in before
                and id(tensor) not in known
                and not copier.wide
                and before[name].shape == tensor.shape  # A table that has grown shows in later calls.
                and _changed(before[name], tensor)
            ):
                updates[name] = tensor
        return updates

    def _gradients(self, index: int, outputs: Tensors, leaves: Tensors) -> Tensors:
        parameters = dict(self.model.named_parameters()) if isinstance(self.model, torch.nn.Module) else {}
        sources = self.by_manifest_name(parameters) | leaves
        wanted = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
        cotangents = {
            name: self._cotangent(index, name, output)
            for name, output in outputs.items()
            if _is_floating(output)
        }
        flowing = [name for name in cotangents if outputs[name].requires_grad]
        found = differentiate(
            [outputs[name] for name in flowing], list(wanted.values()), [cotangents[name] for name in flowing]
        )
        return {
            name: torch.zeros_like(tensor) if gradient is None else gradient.to_dense()
            for (name, tensor), gradient in zip(wanted.items(), found, strict=True)
        }

    def _cotangent(self, index: int, name: str, output: torch.Tensor) -> torch.Tensor:
        drawn = self.cotangents[index]
        if name not in drawn:
            dtype = WIDER.get(output.dtype, output.dtype)
            drawn[name] = torch.randn(output.shape, dtype=dtype, generator=self._generator).to(output.dtype)
        return drawn[name].to(output.dtype, copy=True)

    def program_inputs(self, index: int) -> Tensors:
        """The caller's arguments of the entry function, by manifest name."""
        tensors = {name: tensor.detach() for name, tensor in self.inputs[index].items()}
        for spec in self.manifest.inputs:
            if spec.role is Role.COTANGENT:
                if spec.of not in self.cotangents[index]:
                    raise UsageError(f"the program takes a cotangent for {spec.of}, which the model lacks")
                tensors[spec.name] = self.cotangents[index][spec.of]
        return tensors

    def run_program(self, compiled: Any, manifest: Any) -> Iterator[dict[Key, torch.Tensor]]:
        for index in range(len(self.inputs)):
            results = compiled.run_named(self.program_inputs(index))
            # Eager has no name for a tensor in a closure. Its update shows in the outputs of later calls.
            named = [
                spec
                for spec in manifest.outputs
                if spec.role not in (Role.SIZE, Role.CHECK) and not _is_stray_update(spec)
            ]
            yield {Key(index, spec.role, spec.of or spec.name): results[spec.name] for spec in named}


def _is_stray_update(spec: TensorSpec) -> bool:
    return spec.role is Role.UPDATE and str(spec.of).startswith(STRAY_PREFIX)


def _changed(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.shape != after.shape or before.dtype != after.dtype:
        return True
    if before.layout is not torch.strided or before.is_meta or torch.equal(before.cpu(), after):
        return False
    return dtype_name(before.dtype)[:6] != "float8" and bool(
        distances(as_array(before), as_array(after)).any()
    )
