"""Chooses one state dict of a checkpoint, and copies it into the model."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from exporter._support.nesting import TooDeep, is_too_deep
from exporter.errors import UsageError

from . import meta, pretrained
from .candidates import TOP_LEVEL, Candidate, chosen_by, find_candidates
from .files import file_in_folder, is_pretrained, read_checkpoint
from .names import ModelNames
from .plain_pickles import Unread
from .torch_files import SAVE_ONLY_WEIGHTS

# A training module's loss and metrics, where the model's own names have no prefix to set them apart.
_LOSS_OR_METRIC = re.compile(r"(?:^|_)(?:loss|losses|criterion|metrics?|acc|accuracy)(?:_|$)")
_MOST_TRIED = 8


def load_weights(model: Any, spec: str | os.PathLike[str]) -> list[str]:
    """Load `FILE`, `FOLDER` or `FILE:KEY`, which must give every weight, as `--weights` does. Gives notices.

    A model on the `meta` device maps the tensors of a safetensors checkpoint that have its own dtypes, so it
    is never whole in memory. The files must then stay as they are while the model is in use.
    """
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()  # The module shares the program's tensors.
    if not isinstance(model, torch.nn.Module):
        raise UsageError("--weights needs a model that is a module, and this one is a function")
    path, choice = _split_spec(spec)
    content = read_checkpoint(path)
    names = ModelNames(model, is_pretrained(path))
    try:
        candidates = find_candidates(content, names)
    except TooDeep as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not candidates:
        raise UsageError(f"{path} holds {_described(content)}, not a state dict. {SAVE_ONLY_WEIGHTS}")
    allowed = candidates if choice is None else chosen_by(choice, candidates)
    if not allowed:
        labels = [candidate.label for candidate in candidates if candidate.score == candidates[0].score]
        raise UsageError(f"{path} has no state dict under {choice!r}; try {_some(labels)}")
    best = [candidate for candidate in allowed if candidate.score == allowed[0].score]
    loader = _Loader(model, names, path, candidates)
    if len(best) > 1 and best[0].renamed.fitting < names.size:
        # The model's own hooks may rename entries, so only loading shows which of these fit.
        best = [candidate for candidate in best[:_MOST_TRIED] if loader.can_load(candidate)] or best[:1]
    if len(best) > 1:
        labels = [repr(rival.label) + " (the top level)" * (rival.label == TOP_LEVEL) for rival in best]
        raise UsageError(
            f"{path} holds {len(best)} state dicts that fit the model: {_some(labels, 10)}. "
            f"Name one, as in --weights {path}:{best[0].label}"
        )
    notices = loader.load(best[0], is_last=True)
    if choice is None and best[0].beside and re.search(r"(?:^|\.)\d+\.$", best[0].prefix):
        raise UsageError(
            f"{path} is of a larger model, whose layer {best[0].prefix[:-1]} alone fits this one. "
            f"If that is meant, say --weights {path}:{best[0].label}"
        )
    return notices


def _split_spec(spec: str | os.PathLike[str]) -> tuple[Path, str | None]:
    text, choice = os.path.expanduser(spec), None
    for colon in reversed([place for place, letter in enumerate(text) if letter == ":"]):
        if choice is None and not os.path.exists(text) and os.path.exists(text[:colon]):
            text, choice = text[:colon], text[colon + 1 :]
    return file_in_folder(Path(text)) if os.path.isdir(text) else Path(text), choice


def _described(content: object) -> str:
    if isinstance(content, Unread):
        return f"a pickled {content.type_name}, whose loading could run code"
    return f"a {type(content).__name__}" + " without tensors" * isinstance(content, Mapping)


def _some(items: Collection[str], count: int = 5, separator: str = ", ") -> str:
    return separator.join(list(items)[:count]) + f" and {len(items) - count} more" * (len(items) > count)


class _Loader:
    def __init__(
        self, model: torch.nn.Module, names: ModelNames, path: Path, candidates: list[Candidate]
    ) -> None:
        self._model, self._own, self._path = model, names.own, path
        self._candidates = candidates
        self._complete = [candidate for candidate in candidates if candidate.renamed.fitting == names.size]
        self._never_saved = pretrained.never_saved(model) & self._own.keys()
        # Taken before any load, because a failed one leaves these tensors with memory but no values.
        self._meta = meta.meta_tensors(model)

    def can_load(self, candidate: Candidate) -> bool:
        try:
            self.load(candidate)
        except UsageError:
            return False
        return True

    def load(self, candidate: Candidate, is_last: bool = False) -> list[str]:
        if module_type := candidate.table.module_type:
            raise UsageError(
                f"{self._path} holds a whole pickled {module_type}, and building that could run code. "
                + SAVE_ONLY_WEIGHTS
            )
        state, left_out = self._state(candidate)
        self._share_tied(state)
        uncomputed = self._compute_unsaved(state)
        maps = (
            is_last and self._meta and ".safetensors" in self._path.name and meta.loads_plainly(self._model)
        )
        saved = {id(self._own[name]): state[name] for name in state.keys() & self._own.keys() if maps}
        meta.give_memory(self._model, self._own.values(), saved)
        self._copy(state, candidate)
        if uncomputed:
            raise UsageError(
                f"the model was built on the meta device, and no checkpoint holds its {_some(uncomputed)}. "
                'Create those with device="cpu", or build the model on the CPU'
            )
        return self._notices(candidate, state, [*candidate.beside, *left_out])

    def _state(self, candidate: Candidate) -> tuple[dict[str, Any], list[str]]:
        """The entries for the model, and the names of the tensors that belong to something else."""
        others = tuple(
            rival.prefix.removeprefix(candidate.prefix)
            for rival in self._complete
            if rival.table is candidate.table and rival.prefix.startswith(candidate.prefix)
            if rival is not candidate
        )
        state, left_out = {}, []
        for name, value in candidate.renamed.state.items():
            head, dot, _ = name.partition(".")
            is_foreign = name.startswith(others) or (dot and _LOSS_OR_METRIC.search(head.lower()))
            if name in self._own:
                self._refuse_unread(name, value)
                state[name] = value
            elif is_foreign and not hasattr(self._model, head):
                left_out.append(candidate.prefix + name)
            elif not pretrained.is_obsolete(self._model, name):
                state[name] = value
        return state, left_out

    def _refuse_unread(self, name: str, value: object) -> None:
        if is_too_deep(value):
            raise UsageError(f"cannot read {name} in {self._path}: {TooDeep()}")
        pending, seen = [value], set()
        while pending:
            part = pending.pop()
            if isinstance(part, Unread):
                raise UsageError(
                    f"{name} in {self._path} needs {part.type_name}, and calling that could run code. "
                    "Save it as a plain tensor, or allow it in the model file with "
                    "torch.serialization.add_safe_globals"
                )
            if isinstance(part, (Mapping, list, tuple, set)) and id(part) not in seen:
                seen.add(id(part))
                pending += [*part, *part.values()] if isinstance(part, Mapping) else part

    def _share_tied(self, state: dict[str, Any]) -> None:
        """safetensors stores a tied weight under one of its names."""
        aliases: dict[int, list[str]] = {}
        for name, tensor in self._own.items():
            if isinstance(tensor, torch.Tensor):
                aliases.setdefault(id(tensor), []).append(name)
        for names in aliases.values():
            saved = [name for name in names if isinstance(state.get(name), torch.Tensor)]
            for name in saved[1:]:
                if not _same_values(state[name], state[saved[0]]):
                    raise UsageError(
                        f"{name} and {saved[0]} are one tensor in the model, but differ in {self._path}"
                    )
            for name in names if saved else ():
                state.setdefault(name, state[saved[0]])
        for target, source in pretrained.declared_ties(self._model).items():
            if source in state and target in self._own:
                state.setdefault(target, state[source])

    def _compute_unsaved(self, state: dict[str, Any]) -> list[str]:
        """Computes the meta tensors that checkpoints leave out. The result names those that cannot be."""
        saved = {
            id(value) for name, value in self._own.items() if name in state or name not in self._never_saved
        }
        uncomputed = []
        for name, tensor in self._meta.items():
            if id(tensor) not in saved and not meta.compute(self._model, name, tensor):
                uncomputed.append(name)
            elif name.endswith("num_batches_tracked"):  # BatchNorm keeps its own if the file has none.
                meta.give_memory(self._model, [tensor])
                tensor.zero_()
        return uncomputed

    def _copy(self, state: dict[str, Any], candidate: Candidate) -> None:
        versioned: Any = collections.OrderedDict(state)
        # A module may read an old version of its entries differently.
        versioned._metadata = {
            f"{module}.".removeprefix(candidate.prefix).strip("."): {"version": notes["version"]}
            for module, notes in candidate.table.versions.items()
            if f"{module}.".startswith(candidate.prefix) and isinstance(notes, dict) and "version" in notes
        }
        try:
            missing, unexpected = self._model.load_state_dict(versioned, strict=False)
        except RuntimeError as error:
            problems = [line.strip() for line in str(error).splitlines()[1:]] or [str(error)]
            raise self._misfit(candidate, _some(problems, 3, " ")) from None
        except Exception as error:  # The model's own hooks run here.
            raise self._misfit(
                candidate, f"load_state_dict raised {type(error).__name__}: {error}"
            ) from error
        missing = [name for name in missing if name not in self._never_saved]
        if missing or unexpected:
            problems = [f"the file lacks {_some(missing)}"] * bool(missing)
            problems += [f"the model has no {_some(unexpected)}"] * bool(unexpected)
            raise self._misfit(candidate, "; ".join(problems))

    def _misfit(self, candidate: Candidate, problem: str) -> UsageError:
        place = f" (read under {candidate.label!r})" * (candidate.label != TOP_LEVEL)
        return UsageError(f"{self._path} does not fit the model: {problem}{place}")

    def _notices(self, candidate: Candidate, state: dict[str, Any], left_out: list[str]) -> list[str]:
        file = self._path.name
        pairs = [(saved, self._own.get(name)) for name, saved in state.items()]
        casts = {
            (saved.dtype, own.dtype)
            for saved, own in pairs
            if isinstance(saved, torch.Tensor) and isinstance(own, torch.Tensor) and saved.dtype != own.dtype
        }
        notices = sorted(
            f"{file} holds {saved} weights, converted to the model's {own}" for saved, own in casts
        )
        if left_out:
            notices.append(
                f"the weights are those under {candidate.label!r} in {file}, without {_some(left_out)}"
            )
        # Such as a teacher of another width, or an average of the parameters without the buffers.
        similar = [
            repr(other.label)
            for other in self._candidates
            if other.table is not candidate.table and other.renamed.found and other.score < candidate.score
        ]
        if similar:
            notices.append(
                f"the weights are those under {candidate.label!r} in {file}; "
                f"those under {_some(similar)} do not fit the model"
            )
        if kept := sorted(self._never_saved - state.keys()):
            notices.append(f"{file} lacks {_some(kept)}, which transformers never saves")
        return notices


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.is_meta or second.is_meta:
        return first.shape == second.shape  # Loading reports a tensor that has no data.
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
