"""Checks generated models.

The options are `examples` (None for no end), `first`, `ops`, `profiles`, `max_operators`, `dynamic`,
`shrink`, `synonyms`, `sharded`, `also` (more targets), and `replay`, which maps names to stored recipes.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

from conformance.generator import INVALID, MODES, Case, Space, numbered_case, rebuild
from conformance.generator.parts import DTYPES
from conformance.harness import oracle
from conformance.harness.work import Context
from conformance.jobs import Item, Job
from conformance.results import Result, Verdict
from exporter.compiler.options import ExportOptions
from exporter.targets import get_target

from . import DEFAULT_EXAMPLES
from .examination import Examination
from .judging import prepare
from .replay import parse_recipe
from .steering import TargetLimits

# What a quantised job draws by default. Calibration needs finite data, and only layers start a run of levels.
_QUANTIZED = {
    "modes": ("forward",),
    "dtypes": ("float32",),
    "profiles": ("plain", "ties"),
    "ops": (
        "nn.Linear", "nn.Conv?d", "nn.functional.linear", "nn.functional.conv?d", "nn.ReLU*", "nn.Hardswish",
        "nn.*Pool2d", "nn.Flatten", "add", "mul", "cat", "mean",
    ),
}  # fmt: skip


def space_of(job: Job) -> Space:
    """Unless the job asks for them, dtypes and dynamic sizes that the target lacks are left out."""
    limits = get_target(job.target).limits
    held = {
        dtype.numpy.name for dtype in (*limits.dtypes, *(wide for wide in limits.narrowed if wide.is_integer))
    }
    options: dict[str, Any] = {name: tuple(job.options.get(name) or ()) for name in ("ops", "profiles")}
    options["dtypes"] = tuple(job.dtypes or (name for name in DTYPES if name in held))
    options["modes"] = tuple(mode for mode in job.modes if mode in MODES) or tuple(job.modes)
    options["max_operators"] = job.options.get("max_operators")
    dynamic = job.options.get("dynamic")
    if job.quantize:
        options |= {name: options[name] or usual for name, usual in _QUANTIZED.items()}
    return Space(
        dynamic=False
        if dynamic is None and (job.options.get("sharded") or not limits.dynamic_sizes)
        else dynamic,
        format=job.format,
        # A profile, an option or a plain export says which operators the user wants.
        synonyms=job.target == "onnx"
        and job.options.get("synonyms", True)
        and not (job.plain or job.target_options or job.quantize),
        **{name: value for name, value in options.items() if value},
    )


def plan(job: Job) -> Iterator[Item]:
    for target in (job.target, *job.options.get("also", ())) if job.options.get("sharded") else ():
        ExportOptions(target, mesh={"a": 2})
    space_of(job)  # Bad options end the run here, with one error.
    for name, recipe in job.options.get("replay", {}).items():
        parse_recipe(name, recipe)
        yield Item(f"replay of {name}", {"recipe": recipe})
    first, count = job.options.get("first", 0), job.options.get("examples", DEFAULT_EXAMPLES)
    # A matrix may run both kinds with one seed, and a case's name must be unique in its report.
    kind = "invalid example" if INVALID in (job.options.get("profiles") or ()) else "example"
    for number in itertools.islice(itertools.count(first), count):
        yield Item(f"{kind} {job.seed}:{number}", {"number": number})


def run(item: Item, context: Context) -> Iterator[Result]:
    targets = dict.fromkeys([context.job.target, *context.job.options.get("also", ())])
    # Targets share a trace and an eager run, unless steering gives them different cases.
    shared: list[tuple[Case, oracle.Case]] = []
    for each in map(context.for_target, targets):
        started = time.perf_counter()
        each.begin(item.name)
        if "recipe" in item.data:
            avoid, case = None, rebuild(parse_recipe(item.name, item.data["recipe"]))
        else:
            avoid = each.avoids
            case = numbered_case(
                each.job.seed, item.data["number"], space_of(each.job), avoid, TargetLimits(each)
            )
        if case is None:
            yield each.result(item.name, Verdict.SKIPPED, detail="this release cannot build the stored model")
            continue
        prepared = next((traced for known, traced in shared if known == case), None) or prepare(
            case, each.job
        )
        shared.append((case, prepared))
        result = Examination(item.name, case, prepared, each).result(
            each.job.options.get("shrink", True), avoid
        )
        yield dataclasses.replace(result, seconds=time.perf_counter() - started)
