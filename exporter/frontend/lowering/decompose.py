"""Expands one node that has no rule into a small graph of other operators."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from exporter import ir
from exporter.frontend import torch_private
from exporter.frontend.capture.recorder import trace_function
from exporter.frontend.capture.regions import mutates
from exporter.frontend.extensions import USER_RULES
from exporter.frontend.tensors import SYMBOLIC

from .registry import DECOMPOSITIONS

# A graph, and its placeholders in the order of the node's tensor arguments.
Expansion = tuple[fx.Graph, list[fx.Node]]

_CACHE: collections.OrderedDict[Any, Expansion | None] = collections.OrderedDict()
_CACHE_SIZE = 512


def tensor_arguments(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def expand(node: fx.Node, fake_mode: Any) -> Expansion | None:
    for function in (DECOMPOSITIONS.get(node.target), torch_private.library_decomposition(node.target)):
        if function is not None and (expansion := expand_with(function, node, fake_mode)) is not None:
            return expansion
    return None


def signature(node: fx.Node) -> tuple[Any, bool]:
    """All that a decomposition can see of a node, and whether any of that is symbolic."""
    symbolic = False

    def describe(item: Any) -> Any:
        nonlocal symbolic
        if isinstance(item, fx.Node):
            fake = item.meta["val"]
            return describe((*fake.shape, *fake.stride(), fake.storage_offset(), fake.dtype, fake.is_conj()))
        if isinstance(item, (list, tuple)):
            return tuple(map(describe, item))
        symbolic |= isinstance(item, SYMBOLIC)
        return repr(item)

    return (node.target, describe((node.args, *node.kwargs.items()))), symbolic


def expand_with(function: Callable[..., Any], node: fx.Node, fake_mode: Any) -> Expansion | None:
    described, symbolic = signature(node)
    key = (function, torch.get_default_dtype(), described)
    # Symbols mean something only in their own trace, and a user's function may read what has changed since
    # an earlier one. So those expansions are kept with the trace's fake mode.
    symbolic |= function is USER_RULES.get(node.target)
    cache = vars(fake_mode).setdefault("expansions", collections.OrderedDict()) if symbolic else _CACHE
    if key not in cache:
        expansion = _trace(node, function, fake_mode)
        if not symbolic and expansion and _has_symbols(expansion[0]):
            return expansion
        cache[key] = expansion
        if len(cache) > _CACHE_SIZE:
            cache.popitem(last=False)
    return cache[key]


def _has_symbols(graph: fx.Graph) -> bool:
    values = [node.meta.get("val") for node in graph.nodes]
    return any(
        isinstance(value, SYMBOLIC)
        or (isinstance(value, torch.Tensor) and not all(isinstance(size, int) for size in value.shape))
        for value in values
    )


def _trace(node: fx.Node, function: Callable[..., Any], fake_mode: Any) -> Expansion | None:
    declined = False

    def call(*tensors: torch.Tensor) -> Any:
        nonlocal declined
        remaining = iter(tensors)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(remaining))
        result = function(*map(_plain, args), **{key: _plain(value) for key, value in kwargs.items()})
        declined = result is NotImplemented
        return None if declined else result

    def fresh() -> list[torch.Tensor]:
        fakes = [argument.meta["val"] for argument in tensor_arguments(node)]
        with fake_mode:
            return [torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype) for fake in fakes]

    try:
        expansion = trace_function(call, fresh(), fake_mode)
        if any(map(mutates, expansion[0].nodes)):
            expansion = trace_function(call, fresh(), fake_mode, functionalize=True)
    except (ir.Inexpressible, ir.IRError):
        raise
    except Exception as error:
        summary = (str(error).strip().splitlines() or [""])[0]
        raise ir.Inexpressible(
            f"the operator's decomposition failed ({type(error).__name__}: {summary})"
        ) from error
    return None if declined else expansion


def _plain(argument: Any) -> Any:
    """FX makes lists immutable, and some decompositions edit theirs."""
    return list(argument) if isinstance(argument, list) else argument
