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
    body += f"\n{_invalid_inputs(case)}" if case.has_invalid_calls else ""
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


def _symbols(case: ModelParts) -> set[str]:
    return {symbol for leaf in case.leaves for _, symbol in leaf.symbols}


def _inputs_at(case: ModelParts, sizes: Iterable[int]) -> str:
    pairs = zip(SYMBOLS.values(), sizes, strict=True)
    return f"inputs({', '.join(f'{name}={size}' for name, size in pairs if name in _symbols(case))})"


def _inputs(case: ModelParts) -> str:
    inputs = [leaf for leaf in case.leaves if leaf.role == "input"]
    if not (used := _symbols(case)):
        return "\n".join(
            ["model = Model()", "example_inputs = (", *(f"    {leaf.source}," for leaf in inputs), ")"]
        )
    call = functools.partial(_inputs_at, case)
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


def _invalid_inputs(case: ModelParts) -> str:
    """Each call has one thing wrong. In a training step, the labels follow the inputs."""
    inputs = [leaf for leaf in case.leaves if leaf.role == "input"]
    labelled = "(*{}, example_labels)" if case.training else "{}"
    spoils = [(which, *spoil) for which, leaf in enumerate(inputs) for spoil in leaf.spoils]
    spoils += [(len(inputs), "0", label) for label in (case.training.invalid_labels if case.training else ())]
    example = labelled.format("example_inputs")
    calls = [f"spoiled({example}, {which}, {place}, {value})" for which, place, value in spoils]
    largest = [max(sizes) for sizes in zip(SYMBOLS, *case.recipe.other_sizes, strict=True)]
    for overrun in sorted({step.overrun for step in case.steps} - {0}):
        calls.append(labelled.format(_inputs_at(case, (size + overrun for size in largest))))
    comment = "# Where eager raises for one of these, the program must raise too, and keep its state."
    return "\n".join([comment, "invalid_inputs = [", *(f"    {call}," for call in calls), "]"])


def execute(source: str) -> dict[str, Any]:
    """Run a model file's text, leaving the global random state as it was."""
    linecache.cache[_FILE_NAME] = (len(source), None, source.splitlines(keepends=True), _FILE_NAME)
    names: dict[str, Any] = {"__name__": "generated_model"}
    with torch.random.fork_rng(devices=[]):
        exec(compile(source, _FILE_NAME, "exec"), names)
    return names
