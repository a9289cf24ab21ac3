"""Counts the nodes that work-arounds added to a module, by writing it once more without them."""

from __future__ import annotations

import dataclasses

from exporter.departures import DEPARTURES, WorkAround
from exporter.errors import UnsupportedError
from exporter.modules import COMPUTE_NOTHING, operations
from exporter.targets import TARGET_NAMES

from .stages import Stages


def _count(stages: Stages) -> int:
    module = stages.target.module_file
    return sum(each.name not in COMPUTE_NOTHING for each in operations(module, stages.artifact.read(module)))


def added_by_workarounds(stages: Stages) -> int:
    """0 also where that cannot be told: for a vendor's format, or a profile that needs the work-arounds."""
    if not stages.artifact.manifest.workarounds or stages.target.format not in TARGET_NAMES:
        return 0
    every = [name for name, departure in DEPARTURES.items() if isinstance(departure, WorkAround)]
    options = dataclasses.replace(stages.options, without=(*stages.options.without, *every))
    try:
        return max(_count(stages) - _count(stages.with_options(options)), 0)
    except UnsupportedError:
        return 0
