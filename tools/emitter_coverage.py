"""Says how many of the operators that an emitter can write have run, by a report's coverage.

    python -m tools.emitter_coverage REPORT

An emitter is taken to write each operator of the specification that its source names, under any options,
and each that ran other than as a synonym.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import exporter.targets
from conformance.harness import synonyms
from conformance.reports.report import read_report
from conformance.reports.target_coverage import target_coverage
from exporter.modules.specifications import specification

# The source has these words as the names of the IR's operations.
_IR_NAMES = {"stablehlo.broadcast", "stablehlo.dot"}


def named_in(paths: Iterable[Path], format: str) -> set[str]:
    """ONNX's builders have an operator as a method, the others as a string."""
    words: set[str] = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("b", "g"):
            words.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words |= {node.value, *re.findall(rf"{format}\.\w+", node.value)}
    return {name for name in specification(format) if {name, name.rpartition(".")[2]} & words} - _IR_NAMES


def main() -> None:
    for coverage in target_coverage(read_report(Path(sys.argv[1]))):
        format = coverage.format
        ran = {each.name for each in coverage.operators if each.passed and each.is_specified}
        written = named_in(Path(exporter.targets.__file__).with_name(format).glob("*.py"), format)
        written |= ran - named_in([Path(synonyms.__file__)] * (format == "onnx"), format)
        print(coverage.summary)
        print(
            f"  {len(ran & written)} of the emitter's {len(written)}; not {', '.join(sorted(written - ran))}"
        )


if __name__ == "__main__":
    main()
