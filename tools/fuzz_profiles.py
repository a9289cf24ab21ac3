"""Checks generated models under random profiles. Each must be right or refused.

    python -m tools.fuzz_profiles [--examples 500] [--first N] [--seed N] [--target NAME ...]

A profile allows a random share of the operations that the unrestricted exports have used so far, and may
also restrict the dtypes and the rank, or name an opset. Exits with 1 on any failure, even a runtime's own.
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from conformance.generator import numbered_case
from conformance.harness import oracle
from conformance.suites.fuzz.judging import as_refusal, prepare
from exporter.errors import ExportError
from exporter.modules import operations
from exporter.targets.onnx.opsets import DEFAULT, OLDEST

_DTYPES = ("float16", "bfloat16", "float64", "int64", "int16", "int8", "uint8")


def _operations_of(case: oracle.Case, target: str) -> set[str]:
    try:
        stages = case.stages_for(target)
        module = stages.target.module_file
        return {operation.name for operation in operations(module, stages.artifact.read(module))}
    except ExportError:
        return set()


def random_profile(target: str, names: set[str], chance: random.Random) -> str:
    share = chance.choice([0.4, 0.7, 0.9, 0.97])
    allowed = [name for name in sorted(names) if chance.random() < share]
    lines = [f'target = "{target}"', f"ops = {json.dumps(allowed)}"]
    if chance.random() < 0.3:
        lines.append(f"dtypes = {json.dumps(['float32', 'int32', *chance.sample(_DTYPES, 4)])}")
    if chance.random() < 0.2:
        lines.append(f"max_rank = {chance.randint(3, 5)}")
    if target == "onnx" and chance.random() < 0.5:
        lines.append(f"target_options = {{ opset = {chance.randint(OLDEST, DEFAULT)} }}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--examples", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", nargs="+", default=["onnx", "onnx", "stablehlo", "tosa", "linalg"])
    options = parser.parse_args()
    seen, verdicts, failures = defaultdict[str, set[str]](set), Counter[str](), 0
    kept = Path(tempfile.mkdtemp(prefix="profiles-"))
    for number in range(options.first, options.first + options.examples):
        chance, generated = random.Random(f"{options.seed} {number}"), numbered_case(options.seed, number)
        target, case, path = chance.choice(options.target), prepare(generated), kept / f"{number}.toml"
        seen[target] |= _operations_of(case, target)
        path.write_text(random_profile(target, seen[target], chance))
        outcome = as_refusal(case, oracle.judge_on(case, str(path)))
        verdicts[outcome.verdict.value] += 1
        if outcome.verdict.is_failure:
            failures += 1
            path.with_suffix(".py").write_text(generated.source)
            print(f"{path} ({target}, {case.mode}): {outcome.verdict}: {outcome.detail[:300]}", flush=True)
        else:
            path.unlink()
    if not failures:
        kept.rmdir()
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
