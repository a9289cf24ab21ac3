"""Small models, each on a behaviour that exporters are known to get wrong."""

import runpy
from pathlib import Path

import pytest

from conformance.harness import oracle
from conformance.results import Verdict


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("models").glob("*.py")), ids=lambda it: it.stem
)
def test_case_matches_eager_on_two_calls(path, mode):
    file = runpy.run_path(str(path))
    calls = [file["example_inputs"], file["example_inputs"], *file.get("other_inputs", ())]
    first, *others = (
        tuple(it.clone().requires_grad_(mode == "gradients" and it.is_floating_point()) for it in call)
        for call in calls
    )
    case = oracle.Case(file["model"], first, {}, mode, file.get("dynamic_shapes"), others)
    for target in ("onnx", "stablehlo"):
        outcome = oracle.judge_on(case, target)
        assert outcome.verdict is Verdict.PASS, f"{target}: {outcome.detail}"
