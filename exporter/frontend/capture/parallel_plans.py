"""Reads the plan for tensor parallelism that a transformers model carries."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch


def parallel_styles(modules: Mapping[str, torch.nn.Module]) -> dict[str, str]:
    """By the path of a weight: a style such as "colwise". A plan has * for each number."""
    styles = {}
    for path, module in modules.items():
        if plan := getattr(module, "_tp_plan", None):
            for name, _ in module.named_parameters(remove_duplicate=False):
                general = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
                if style := plan.get(general) or plan.get(general.rpartition(".")[0]):
                    styles[f"{path}.{name}" if path else name] = str(style)
    return styles
