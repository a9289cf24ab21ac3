"""Writes a case as a standalone model file."""

from __future__ import annotations

import functools
import inspect
import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .data import HELPERS
from .parts import SYMBOLS, ModelParts

# Until a case is written out, values have names that do not change when other steps are deleted.
PLACEHOLDER = re.compile(r"\b_\d+_\d+\b")
_PREFIXES = {"input": "x", "parameter": "self.weight", "buffer": "self.buffer", "layer": "self.layer"}
_FILE_NAME = "<generated>/model.py"


def render(case: ModelParts) -> str:
    body = "\n\n\n".join(
        [_model_class(case), _inputs(case), *([case.training.source] if case.training else [])]
    )
    prefixes = {leaf.name: _PREFIXES[leaf.role] for leaf in case.leaves}
    counts: Counter[str] = Counter()
    names = {}
    for placeholder in dict.fromkeys(PLACEHOLDER.findall(body)):
        prefix = prefixes.get(placeholder, "v")
        names[placeholder] = f"{prefix}{counts[prefix]}"
        counts[prefix] += 1
    body = PLACEHOLDER.sub(lambda match: names[match[0]], body)
    body = re.sub(r"register_buffer\(self\.(\w+)", r'register_buffer("\1"', body)
    imports = ["from math import inf, nan", ""] * bool(re.search(r"\b(inf|nan)\b", body))
    imports += ["import torch", *["import torch.nn.functional as F"] * ("F." in body), "from torch import nn"]
    helpers = [_source_of(helper) for helper in HELPERS if re.search(rf"(?<![\w.]){helper.__name__}\(", body)]
    return "\n\n\n".join(["\n".join(imports), *helpers, body]) + "\n"


@functools.cache
def _source_of(helper: Callable[..., Any]) -> str:
    return inspect.getsource(helper).strip()


def _model_class(case: ModelParts) -> str:
    members = [
        f"self.register_buffer({leaf.name}, {leaf.source})"
        if leaf.role == "buffer"
        else f"{leaf.name} = {leaf.source}"
        for leaf in case.leaves
        if leaf.role != "input"
    ]
    lines = ["class Model(nn.Module):"]
    if members:
        lines += [
            "    def __init__(self):",
            *(f"        {line}" for line in ["super().__init__()", *members]),
            "",
        ]
    arguments = [leaf.name for leaf in case.leaves if leaf.role == "input"]
    lines.append(f"    def forward({', '.join(['self', *arguments])}):")
    for step in case.steps:
        lines += [f"        {line}" for line in step.lines]
        lines[-1] += f"  # {step.note}"
    return "\n".join([*lines, f"        return {', '.join(case.outputs)}"])


def _inputs(case: ModelParts) -> str:
    inputs = [leaf for leaf in case.leaves if leaf.role == "input"]
    used = {symbol for leaf in inputs for _, symbol in leaf.symbols}
    if not used:
        return "\n".join(
            ["model = Model()", "example_inputs = (", *(f"    {leaf.source}," for leaf in inputs), ")"]
        )

    def call(sizes: Iterable[int]) -> str:
        given = [f"{name}={size}" for name, size in zip(SYMBOLS.values(), sizes, strict=True) if name in used]
        return f"inputs({', '.join(given)})"

    axes = ", ".join(f'"{leaf.name}": {dict(leaf.symbols) or None}'.replace("'", '"') for leaf in inputs)
    return "\n".join(
        [
            f"def inputs({', '.join(name for name in SYMBOLS.values() if name in used)}):",
            "    return (",
            *(f"        {leaf.source}," for leaf in inputs),
            "    )\n\n",
            "model = Model()",
            f"example_inputs = {call(SYMBOLS)}",
            f"other_inputs = [{', '.join(dict.fromkeys(map(call, case.recipe.other_sizes)))}]",
            f"dynamic_shapes = {{{axes}}}",
        ]
    )


def execute(source: str) -> dict[str, Any]:
    """Run a model file's text, leaving the global random state as it was."""
    linecache.cache[_FILE_NAME] = (len(source), None, source.splitlines(keepends=True), _FILE_NAME)
    names: dict[str, Any] = {"__name__": "generated_model"}
    with torch.random.fork_rng(devices=[]):
        exec(compile(source, _FILE_NAME, "exec"), names)
    return names
