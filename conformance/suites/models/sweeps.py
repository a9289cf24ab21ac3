"""Every architecture of transformers and every family of timm, made small by one recipe for each library."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import itertools
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from exporter.frontend.modelfile.hub import config_inputs
from exporter.frontend.sandbox import sandbox

from . import shrinking
from .build import randomise

# Each sweep, with its library. `causal` has transformers' language models with their heads.
LIBRARIES = {"transformers": "transformers", "timm": "timm", "causal": "transformers"}
# Some of timm's families have one model, with no setting that makes it smaller.
_MOST_PARAMETERS = {"transformers": 40_000_000, "timm": 140_000_000}
_SIZE_WORDS = ("zepto", "atto", "femto", "pico", "nano", "micro", "xxs", "mini", "tiny", "xs", "small")
_CANDIDATES = 4
_PROMPT_LENGTH = 11
# Each of timm's families takes some of these.
_SHALLOW: list[dict[str, Any]] = [
    {"depth": 2},
    *({name: (1,) * stages} for name in ("depths", "layers") for stages in (4, 3)),
    {},
]


class CannotBuild(Exception):
    """The recipe gives no model that runs in eager PyTorch."""


class Built(NamedTuple):
    model: torch.nn.Module
    inputs: dict[str, Any]
    other_inputs: list[dict[str, Any]]


def names(sweep: str) -> list[str]:
    if sweep == "timm":
        return [f"timm/{family}" for family in importlib.import_module("timm").list_modules()]
    tables = importlib.import_module("transformers.models.auto.modeling_auto")
    known = tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if sweep == "causal" else tables.MODEL_MAPPING_NAMES
    return [f"{sweep}/{name}" for name in known]


def build(name: str, dtype: str = "float32", seed: int = 0) -> Built:
    """In evaluation mode, with the library's default settings but for the sizes."""
    sweep, _, key = name.partition("/")
    library, recipe = (
        LIBRARIES[sweep],
        {"timm": _timm, "transformers": _transformers, "causal": _causal}[sweep],
    )
    reason = "it has too many parameters"
    with sandbox(), warnings.catch_warnings(action="ignore"), _quiet(library):
        try:
            for construct, make_inputs in recipe(importlib.import_module(library), key):
                torch.default_generator.manual_seed(seed)
                try:
                    if _parameters(construct) <= _MOST_PARAMETERS[library]:
                        return _attempt(construct, make_inputs, getattr(torch, dtype))
                except Exception as error:
                    reason = _summary(error)
        except Exception as error:
            reason = _summary(error)
    raise CannotBuild(reason)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


@contextlib.contextmanager
def _quiet(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


Recipe = Iterator[tuple[Callable[[], torch.nn.Module], Callable[[Any], dict[str, Any]]]]


def _parameters(construct: Callable[[], torch.nn.Module]) -> int:
    with torch.device("meta"):
        model = construct()
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


def _attempt(
    construct: Callable[[], torch.nn.Module], make_inputs: Callable[[Any], dict[str, Any]], dtype: torch.dtype
) -> Built:
    model = construct().eval()
    randomise(model)
    model.to(dtype)
    with sandbox(model), torch.no_grad():
        inputs, other = make_inputs(model), make_inputs(model)
        results = [tensor for each in (inputs, other) for tensor in _tensors(model(**each))]
    if not results or any(tensor.isnan().any() for tensor in results):
        raise ValueError("its results are NaN, or hold no tensor")
    return Built(model, inputs, [other])


def _tensors(result: object) -> list[torch.Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _transformers(library: Any, key: str) -> Recipe:
    kind = library.CONFIG_MAPPING[key]
    for settings in shrinking.variants(kind().to_dict()):
        yield (
            lambda settings=settings: library.AutoModel.from_config(kind.from_dict(copy.deepcopy(settings))),  # type: ignore[misc]
            config_inputs.working_inputs,
        )


def _causal(library: Any, key: str) -> Recipe:
    """Windows are made narrower than the prompts, and an encoder's stack is told that it is a decoder."""

    def prompts(model: Any) -> dict[str, Any]:
        tokens = torch.randint(3, min(model.get_input_embeddings().weight.shape[0], 60), (2, _PROMPT_LENGTH))
        mask = (torch.arange(_PROMPT_LENGTH) >= torch.tensor([[0], [4]])).long()
        model.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=2, do_sample=False)
        return {"input_ids": tokens, "attention_mask": mask}

    kind = library.CONFIG_MAPPING[key]
    for shrunk in shrinking.variants(kind().to_dict()):
        as_decoder = shrunk | {"is_decoder": True} if "is_decoder" in shrunk else shrunk
        for settings in (shrinking.with_narrow_windows(as_decoder), as_decoder):
            config = functools.partial(lambda settings: kind.from_dict(copy.deepcopy(settings)), settings)
            yield lambda config=config: library.AutoModelForCausalLM.from_config(config()), prompts  # type: ignore[misc]


def _timm(library: Any, family: str) -> Recipe:
    def guessed_size(name: str) -> tuple[int, list[int]]:
        word = next((place for place, word in enumerate(_SIZE_WORDS) if word in name), len(_SIZE_WORDS))
        return word, [int(number) for number in re.findall(r"\d+", name)]

    def size(name: str) -> int:
        return _parameters(lambda: library.create_model(name))

    def images(side: int | None, model: Any) -> dict[str, Any]:
        channels, *own = model.pretrained_cfg["input_size"]
        image = torch.randn(config_inputs.BATCH, channels, *([side] * 2 if side else own))
        return {next(iter(config_inputs.parameters_of(model))): image.to(next(model.parameters()).dtype)}

    name = min(sorted(library.list_models(module=family), key=guessed_size)[:_CANDIDATES], key=size)
    sizes: list[tuple[int | None, dict[str, Any]]] = [(64, {"img_size": 64}), (64, {}), (128, {}), (None, {})]
    for shallow, (side, sized) in itertools.product(_SHALLOW, sizes):
        yield (
            functools.partial(library.create_model, name, num_classes=10, **shallow, **sized),
            functools.partial(images, side),
        )
