"""The calls that the check adds by itself: other sizes, and other data where the model branches."""

from __future__ import annotations

import collections
import contextlib
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from exporter._support.attributes import replaced
from exporter._support.progress import announce
from exporter.artifact import sizes as expressions
from exporter.artifact.call_checks import check_call
from exporter.artifact.manifest import Role
from exporter.artifact.size_rules import valid_sizes
from exporter.errors import UsageError
from exporter.frontend import structure
from exporter.frontend.capture.module_state import ModuleState
from exporter.frontend.capture.origins import locate
from exporter.frontend.capture.size_paths import spelled
from exporter.frontend.sandbox import Copier, sandbox
from exporter.frontend.tensors import resized

from .calls import Calls, Tensors

Answers = set[tuple[str, bool]]

_SCALES = (0.01, 30.0, -1.0, 0.0, 0.2, 5.0, 1000.0)
_SHUFFLES = 6
_MOST_DECISIONS = 10_000  # Made-up data may never end a loop.
_MOST_TRIED = 8  # Of the sizes from a wanted one on.
_PLACES_SHOWN = 4


class FurtherCalls:
    """`inputs` has the new calls' tensors, and `notes` says what was tried and what never ran."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._manifest, self._first = calls, calls.manifest, calls.inputs[0]
        self.inputs: list[Tensors] = []
        self.notes: list[str] = []
        self._add_sizes()
        if self._manifest.branches:
            self._add_data()

    def _answers(self, inputs: Tensors) -> Answers | None:
        """What eager decides on the inputs. None if it fails or gives NaN, which would prove nothing."""
        answers: Answers = set()
        paths, as_bool, left = (
            ModuleState(self._calls.model).paths,
            torch.Tensor.__bool__,
            iter(range(_MOST_DECISIONS)),
        )

        def watched(tensor: torch.Tensor) -> bool:
            next(left)
            answers.add(
                (str(locate(traceback.walk_stack(sys._getframe(1)), paths)), answer := as_bool(tensor))
            )
            return answer

        copy = Copier(wide=False)
        args, kwargs = structure.unflatten_arguments(
            self._manifest.arguments, {name: copy(x) for name, x in inputs.items()}
        )
        with (
            contextlib.suppress(Exception),
            sandbox(self._calls.model),
            warnings.catch_warnings(action="ignore"),
        ):
            with replaced(torch.Tensor, "__bool__", watched), self._calls.same_draws(0):
                results, _ = structure.flatten(self._calls.model(*args, **kwargs), "output")
            tensors = (result for result in results.values() if result.numel())
            return None if any(result.isnan().all() for result in tensors) else answers
        return None

    def _sizes_of(self, inputs: Tensors) -> dict[str, int]:
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        return self._manifest.signature.sizes_from(shapes)

    def _at(self, sizes: Mapping[str, int]) -> Tensors | None:
        """The first call's inputs at these sizes, if the program and eager both take them."""
        signature = self._manifest.signature
        specs = [spec for spec in signature.inputs if spec.role is Role.INPUT]
        shapes = {spec.name: [expressions.evaluate(size, sizes) for size in spec.shape] for spec in specs}
        if any(spec.strides is not None or spec.logical_shape is not None for spec in specs):
            return None
        try:
            blanks = {
                spec.name: np.broadcast_to(np.zeros((), spec.numpy_dtype), shapes[spec.name])
                for spec in specs
            }
            check_call(signature, blanks, values=False)
        except (UsageError, ValueError):
            return None
        inputs = {
            name: resized(x.detach(), shapes[name][: x.dim()]).clone().requires_grad_(x.requires_grad)
            for name, x in self._first.items()
        }
        return None if self._answers(inputs) is None else inputs

    def _add_sizes(self) -> None:
        given = [self._sizes_of(inputs) for inputs in self._calls.inputs]
        symbols = [
            symbol
            for symbol in self._manifest.symbols
            if symbol.name in given[0] and not symbol.data_dependent
        ]
        wanted: list[dict[str, Sequence[int]]] = [{}, {}, {}]
        for symbol in symbols:
            valid, own = (
                valid_sizes(symbol.name, symbol.min, symbol.max, self._manifest.guards),
                given[0][symbol.name],
            )
            larger = valid[(valid > own) & (valid <= 4 * own + 64)]
            odd = valid[
                (valid % 2 == 1) & (valid != own) & (valid > symbol.min + 1) & (valid <= 4 * own + 64)
            ]
            choices = (
                valid,
                odd[np.argsort(abs(odd - 0.7 * own))],
                larger[np.argsort(abs(larger - 1.4 * own))],
            )
            for kind, sizes in zip(wanted, choices, strict=True):
                kind[symbol.name] = sizes[:_MOST_TRIED].tolist()
        wanted += [{name: [size] for name, size in sizes.items()} for sizes in self._manifest.path_sizes]
        picked: list[dict[str, int]] = []
        for kind in wanted if symbols else ():
            for sizes, inputs in self._calls_for(kind, given[0]):
                if sizes not in (*given, *picked):
                    picked.append(sizes)
                    self.inputs.append(inputs)
        if picked:
            self.notes.append(f"the check also ran with {'; with '.join(map(spelled, picked))}")
        elif symbols and len(given) == 1:
            self.notes.append("the check found no other sizes to run with; other_inputs can give some")

    def _calls_for(
        self, wanted: Mapping[str, Sequence[int]], own: dict[str, int]
    ) -> Iterator[tuple[dict[str, int], Tensors]]:
        """One call that changes all the sizes if there is one, and else a call for each size."""
        wanted = {name: sizes for name, sizes in wanted.items() if sizes}
        announce("choosing other sizes")
        together = own | {name: sizes[0] for name, sizes in wanted.items()}
        if inputs := self._at(together):
            yield together, inputs
            return
        for name, sizes in wanted.items():
            for size in sizes:
                if inputs := self._at(own | {name: size}):
                    yield own | {name: size}, inputs
                    break

    def _add_data(self) -> None:
        announce("looking for data that takes the model's other paths")
        wanted = {(place, answer) for place in self._manifest.branches for answer in (False, True)}
        seen: Answers = set().union(
            *(self._answers(inputs) or () for inputs in (*self._calls.inputs, *self.inputs))
        )
        before = len(self.inputs)
        for inputs in self._other_data():
            if seen >= wanted:
                break
            if (answers := self._answers(inputs)) and (answers - seen) & wanted:
                seen |= answers
                self.inputs.append(inputs)
        if count := len(self.inputs) - before:
            self.notes.append(
                f"the check also ran on {count} call{'s' * (count != 1)} with other data, for other paths"
            )
        missing = collections.defaultdict(list)
        for place, answer in sorted(wanted - seen):
            missing[place].append(answer)
        paths = [
            f"the condition at {place} was never {answers[0]}"
            if len(answers) == 1
            else f"the condition at {place} was not seen"
            for place, answers in missing.items()
        ]
        if paths:
            more = f", and {len(paths) - _PLACES_SHOWN} more" * (len(paths) > _PLACES_SHOWN)
            self.notes.append(f"some paths never ran: {'; '.join(paths[:_PLACES_SHOWN])}{more}")

    def _other_data(self) -> Iterator[Tensors]:
        chance = torch.Generator().manual_seed(0)

        def shuffled(x: torch.Tensor) -> torch.Tensor:
            return x.flatten()[torch.randperm(x.numel(), generator=chance)].reshape(x.shape)

        def drawn(x: torch.Tensor) -> torch.Tensor:
            return torch.randn(x.shape, generator=chance).to(x) if x.is_floating_point() else shuffled(x)

        changes = [
            *(lambda x, scale=scale: x * scale if x.is_floating_point() else x for scale in _SCALES),
            *[shuffled, drawn] * (_SHUFFLES // 2),
            *(
                lambda x, fill=fill: x if x.is_floating_point() else torch.full_like(x, fill)
                for fill in (0, 1)
            ),
            lambda x: x.abs() if x.is_floating_point() else x,
            lambda x: -x.abs() if x.is_floating_point() else x,
        ]
        for change in changes:
            yield {
                name: change(x.detach()).requires_grad_(x.requires_grad) for name, x in self._first.items()
            }
