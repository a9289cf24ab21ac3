"""Counts the checks that shrinking takes, with and without our own first pass.

    python -m tools.benchmark_shrinking [--examples 40]

In each example of `fuzz`, one step's operator is taken to fail. A check only looks for that operator.
"""

from __future__ import annotations

import argparse
import random
import statistics
import warnings

import torch

from conformance.generator import Case, numbered_case
from conformance.suites.fuzz.shrink import MOST_CHECKS, Shrinker


def measure(case: Case, first_pass: str) -> tuple[int, int, int]:
    """The checks in all, those until one step is left, and the steps that are left."""
    culprit = random.Random(case.source).choice(case.recipe.moves)
    lengths = []

    def fails(candidate: Case) -> bool:
        found = any(move.operator == culprit.operator for move in candidate.recipe.moves)
        lengths.append(len(candidate.steps) if found else None)
        return found

    shrinker = Shrinker(case, fails)
    if first_pass != "none":
        shrinker.remove_steps([culprit.label] if first_pass == "with suspects" else ())
    shrunk = shrinker.simplify()
    return len(lengths), lengths.index(1) + 1 if 1 in lengths else MOST_CHECKS, len(shrunk.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--examples", type=int, default=40)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases = [numbered_case(0, number) for number in range(parser.parse_args().examples)]
    for first_pass in ("none", "without suspects", "with suspects"):
        rows = [measure(case, first_pass) for case in cases]
        checks, until_one, steps = map(statistics.mean, zip(*rows, strict=True))
        print(
            f"{first_pass:17} {checks:5.1f} checks, {until_one:4.1f} until one step; {steps:.2f} steps left"
        )


if __name__ == "__main__":
    main()
