"""Reads a model file in any of its forms."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import types
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from exporter._support.progress import announce
from exporter.errors import UsageError
from exporter.frontend import structure
from exporter.frontend.quantization import Quantized

from .checkpoints import load_weights
from .discovery import accepts, find_model, is_function, made
from .hub import pretrained
from .inputs import make_inputs, parse_dynamic
from .scope import FileScope, seeded, users_code

_INPUT_NAMES = ("example_inputs", "get_inputs")
_WEIGHTS = "holds weights, not a model. Give the Python file that defines the model, and this as --weights"
_OTHER_FILES = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".safetensors"), _WEIGHTS),
    **dict.fromkeys((".onnx", ".mlir"), "is already exported. Give the Python file that defines the model"),
    ".ipynb": "is a notebook. Put the cells that define the model in a .py file",
}


@dataclass(eq=False)
class ModelFile:
    """A model with its example call. Each of `other_inputs` is a tuple of arguments or a dict of keywords."""

    path: Path
    model: Any
    module: types.ModuleType  # All that the file defines.
    _scope: FileScope
    _seed: int
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    other_inputs: list[Any] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # For a file with `example_entries`: the inputs of each method, and the series of calls to check.
    entries: Any = None
    entry_calls: Any = None
    # If `model` is one of several entries: the weights that any of them updates.
    shared_state: frozenset[str] | None = None
    # With --quantize, where `model` is the quantised one.
    quantized: Quantized | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Run and export the model inside this.

        The model may import siblings late or rely on the file's default dtype, and dropout gets the seed.
        """
        with self._scope.active(), seeded(self._seed):
            yield

    @cached_property
    def loss_fn(self) -> Any:
        """None if the file has none. The three names for training are made only when they are asked for."""
        found = vars(self.module).get("loss_fn")
        is_factory = is_function(found) and accepts(found) and not accepts(found, "output", "labels")
        return self._made("loss_fn") if is_factory else found

    @cached_property
    def example_labels(self) -> Any:
        return self._made("example_labels")

    @cached_property
    def optimizer(self) -> Any:
        """An optimizer, which a function may make from nothing, from `model`, or from the parameters."""
        found = self._made("optimizer")
        if not callable(found):
            return found
        with self.active(), users_code("optimizer()"):
            first = next(iter(inspect.signature(found).parameters), "")
            return found(self.model.parameters() if "param" in first or len(first) == 1 else self.model)

    @cached_property
    def calibration_inputs(self) -> Any:
        return self._made("calibration_inputs")

    @cached_property
    def tokenizer(self) -> Any:
        """A tokenizer or a processor to save with a generator, or None."""
        found = vars(self.module).get("tokenizer")
        return self._made("tokenizer") if inspect.isfunction(found) else found

    def _made(self, name: str) -> Any:
        with self.active(), seeded(self._seed + 1):
            return made(self.module, name)


def load_model_file(
    spec: str | os.PathLike[str],
    *,
    inputs: Sequence[str] = (),
    dynamic: Sequence[str] = (),
    weights: str | os.PathLike[str] | None = None,
    eval_mode: bool = False,
    seed: int = 0,
    generates: bool = False,
) -> ModelFile:
    """Load `model.py`, `model.py:Name`, `model.pt2`, `hf:NAME` or `timm:NAME`. This runs the file.

    `inputs` and `dynamic` are written as for --input and --dynamic, and replace what the file says. A model
    that `generates` needs no example inputs.
    """
    is_named = pretrained.is_named(os.fspath(spec))
    path, name = (Path(os.fspath(spec).replace("/", "-")), None) if is_named else split_spec(spec)
    announce(f"loading {spec if is_named else path.name}")
    scope = FileScope(path)
    with seeded(seed):
        given = make_inputs(inputs) if inputs else None
    with scope.active(loading=True), seeded(seed):
        notices: list[str] = []
        if is_named and generates:
            module = types.ModuleType("pretrained")
            model, vars(module)["tokenizer"], notices = pretrained.load_generating(os.fspath(spec))
        elif is_named:
            module = types.ModuleType("pretrained")
            model, inputs_by_name, notices = pretrained.load_named(os.fspath(spec))
            vars(module)["example_inputs"] = inputs_by_name
            if not (given or dynamic):
                vars(module)["dynamic_shapes"] = pretrained.dynamic_shapes(model, inputs_by_name)
        elif _is_exported_program(path):
            module, model = types.ModuleType(path.stem), _load_exported_program(path, name)
        else:
            module = scope.execute()
            model = find_model(module, path.name, name)
        file = ModelFile(path, model, module, scope, seed, notices=notices)
        if "example_entries" in vars(module) and not generates:
            if given or dynamic:
                raise UsageError(f"{path.name} has `example_entries`, so it takes no --input or --dynamic")
            file.entries, file.entry_calls = made(module, "example_entries"), made(module, "example_calls")
        elif given or not generates or not vars(module).keys().isdisjoint(_INPUT_NAMES):
            file.args, file.kwargs = given or _example_call(file)
        file.other_inputs = [] if given else _other_inputs(file)
        file.dynamic_shapes = made(module, "dynamic_shapes")
        if weights is not None:
            file.notices += load_weights(model, weights)
        if eval_mode:
            _switch_to_eval(model)
        if dynamic:
            callee = model.module() if isinstance(model, torch.export.ExportedProgram) else model
            tensors, _ = structure.flatten_arguments(callee, file.args, file.kwargs)
            file.dynamic_shapes = parse_dynamic(dynamic, tensors)
    return file


def split_spec(spec: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The file, which exists, and the name after its colon."""
    text, name = os.path.expanduser(spec), None
    head, _, tail = text.rpartition(":")
    if not os.path.exists(text) and head and all(part.isidentifier() for part in tail.split(".")):
        text, name = head, tail
    path = Path(text)
    if os.path.isdir(path):
        is_artifact = (path / "manifest.json").is_file()
        hint = f"To run this artifact: export-mlir run {path}" if is_artifact else "Name the model file in it"
        raise UsageError(f"{path} is a folder, not a model file. {hint}")
    if not os.path.exists(path):
        hint = f"; did you mean {path}.py?" * os.path.isfile(f"{path}.py")
        raise UsageError(f"the model file {path} does not exist{hint}")
    return path, name


def _is_exported_program(path: Path) -> bool:
    if path.suffix.lower() == ".pt2":
        return True
    with contextlib.suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/archive_format") for name in archive.namelist()):
            return True
    if problem := _OTHER_FILES.get(path.suffix.lower()):
        raise UsageError(f"{path} {problem}")
    return False


def _load_exported_program(path: Path, name: str | None) -> torch.export.ExportedProgram:
    if name is not None:
        raise UsageError(f"{path} holds one program, so leave out :{name}")
    # torch.export.load logs a traceback before it tries an older format.
    logger = logging.getLogger("torch.export")
    disabled, logger.disabled = logger.disabled, True
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise UsageError(
            f"{path} is damaged, or is not from torch.export.save of a version that torch "
            f"{torch.__version__} reads, or needs a custom operator or class ({str(error).strip():.200})"
        ) from error
    finally:
        logger.disabled = disabled


def _as_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}


def _example_call(file: ModelFile) -> tuple[tuple[Any, ...], dict[str, Any]]:
    for name in _INPUT_NAMES:
        if name in vars(file.module):
            inputs = made(file.module, name)
            if inputs is None or is_function(inputs) or isinstance(inputs, (str, types.GeneratorType)):
                found = "a function that needs arguments" if callable(inputs) else type(inputs).__name__
                raise UsageError(
                    f"{name} in {file.path.name} must give a tuple, a list, a tensor or a dict, not {found}"
                )
            return _as_call(inputs)
    if isinstance(file.model, torch.export.ExportedProgram) and file.model.example_inputs is not None:
        args, kwargs = file.model.example_inputs
        return tuple(args), dict(kwargs)
    raise UsageError(
        f"{file.path.name} has no example inputs. Define `example_inputs` in it, "
        "or describe each input, as in --input 2x3x224x224:f32"
    )


def _other_inputs(file: ModelFile) -> list[Any]:
    others = made(file.module, "other_inputs")
    if others is None:
        return []
    if isinstance(others, (torch.Tensor, Mapping, str)) or not isinstance(others, Iterable):
        raise UsageError(
            f"other_inputs in {file.path.name} must be a list of input tuples, not {type(others).__name__}"
        )
    with users_code("other_inputs"):
        return [kwargs or args for args, kwargs in map(_as_call, others)]


def _switch_to_eval(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError("--eval needs a model that is a module; a function or a .pt2 has no mode to switch")
    with users_code("model.eval()"):
        model.eval()
