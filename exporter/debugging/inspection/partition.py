"""What XLA makes of a sharded program: each device's memory, and the collectives. Nothing is run."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

from exporter.artifact.contents import Artifact
from exporter.runtimes import get_runtime

_COLLECTIVE = re.compile(
    r"(?m)^\s*(?:ROOT )?%?[\w.-]+ = (.*?) "
    r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_TYPE = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def partition(artifact: Artifact) -> dict[str, Any]:
    """Sizes are in bytes, for one device. A collective's are its results', and count once in a loop."""
    executable: Any = get_runtime("xla", "stablehlo").load(artifact, {})
    compiled = executable.compiled
    sizes, counts, moved = compiled.get_compiled_memory_stats(), Counter[str](), Counter[str]()
    for types, name in _COLLECTIVE.findall(compiled.hlo_modules()[0].to_string()):
        counts[name] += 1
        for _, bits, shape in _TYPE.findall(types):
            moved[name] += int(bits or 8) * math.prod(int(size) for size in shape.split(",") if size) // 8
    memory = {
        "arguments": sizes.argument_size_in_bytes,
        "results": sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
        "temporaries": sizes.temp_size_in_bytes,
    }
    collectives = [{"name": name, "count": counts[name], "bytes": size} for name, size in moved.most_common()]
    return {"devices": executable.notes[0], "memory_per_device": memory, "collectives": collectives}
