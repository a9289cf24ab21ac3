"""Writes the surveys that guide `fuzz`: what each of the generator's operators exports to, on each target.

    python -m tools.survey_generator [KEY ...]

Run it after adding operators, or after changing what many of them export to. A stale survey only aims worse.
With keys, only those operators are surveyed again.
"""

from __future__ import annotations

import json
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec
import torch

from conformance.generator import INVALID, OPERATORS, Aim, Space, aimed_case
from conformance.generator.guide import SURVEYS, SYNONYMS, Surveyed
from conformance.generator.operators import EVERYDAY
from conformance.harness.features import features_of
from conformance.harness.synonyms import with_synonyms
from conformance.suites.fuzz.judging import prepare
from exporter.artifact.contents import Artifact
from exporter.errors import ExportError
from exporter.modules import read_module

TARGETS = ("onnx", "stablehlo", "linalg", "tosa")
SAMPLES = 6
# A feature that more of the operators have than this will run soon without being aimed at.
MOST_OPERATORS = 20
LONGEST_LINK = 6


def exports(key: str) -> Iterator[dict[str, Artifact]]:
    """Half of the samples are forward and float32, as the steps of a chain are."""
    for sample in range(SAMPLES):
        chained = sample % 2 == 0
        aim = (
            Aim("plain", "forward", chains=(((key,),),), form="finite")
            if chained
            else Aim("plain", operators=(key,), form="finite" if sample == 1 else "exact")
        )
        case = aimed_case(f"{key} {sample}", Space(max_operators=1, dynamic=False), aim)
        prepared, artifacts = prepare(case), {}
        for target in TARGETS if case.recipe.moves[0].operator == key else ():
            try:
                artifacts[target] = prepared.program_for(target).artifact
            except ExportError:
                continue
        yield artifacts


def ends(key: str, artifact: Artifact) -> tuple[tuple[str, ...], str]:
    module = read_module(artifact, [])
    if not module.inputs or (len(module.operators) > LONGEST_LINK and key not in EVERYDAY):
        return (), ""
    first = {node.operation.name for node in module.operators if module.inputs[0] in node.reads} - {
        "Identity"
    }
    last = [node.operation.name for node in module.operators if module.outputs[0] in node.makes]
    return tuple(sorted(first)), last[0] if last and "float" in module.types[module.outputs[0]].dtype else ""


def features(artifact: Artifact) -> set[str]:
    """Operators and attributes. The dtypes are drawn freely."""
    found = features_of(artifact)
    return {*found, *(f"{name}.{each}" for name in found for each in found[name] if not each.isalnum())}


def survey(key: str) -> dict[str, Surveyed]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    links: dict[str, Counter[tuple[tuple[str, ...], str]]] = defaultdict(Counter)
    for sample, artifacts in enumerate(exports(key)):
        for target, artifact in artifacts.items():
            counts[target].update(own := features(artifact))
            links[target].update([ends(key, artifact)] * (sample % 2 == 0))
            if target == "onnx":
                counts[SYNONYMS].update(set(features_of(with_synonyms(artifact))) - own)
    return {
        name: Surveyed(
            *max(links[name], key=links[name].__getitem__, default=((), "")),
            {feature: round(count / SAMPLES, 2) for feature, count in sorted(counts[name].items())},
        )
        for name in counts
    }


def write(name: str, rows: dict[str, Surveyed], is_whole: bool) -> None:
    """A line for each operator, which suits diff."""
    path = SURVEYS / f"{name}.json"
    stored = {} if is_whole else msgspec.json.decode(path.read_bytes(), type=dict[str, Surveyed])
    holders = Counter(feature for row in rows.values() for feature in row.features)
    for key, row in rows.items():
        is_kept = {
            each: holders[each] <= MOST_OPERATORS * (4 if name == SYNONYMS else 1) for each in row.features
        }
        stored[key] = Surveyed(
            row.first, row.last, {each: row.features[each] for each in is_kept if is_kept[each]}
        )
    lines = [
        f"{json.dumps(key)}: {json.dumps(msgspec.to_builtins(row))}"
        for key, row in sorted(stored.items())
        if row.first or row.features
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    keys = sys.argv[1:] or [key for key, each in OPERATORS.items() if each.traits.family != INVALID]
    surveyed = {key: survey(key) for key in keys}
    for name in (*TARGETS, SYNONYMS):
        write(name, {key: rows[name] for key, rows in surveyed.items() if name in rows}, not sys.argv[1:])


if __name__ == "__main__":
    main()
