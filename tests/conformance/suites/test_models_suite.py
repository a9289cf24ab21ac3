import subprocess
import sys

import pytest

from conformance.harness import oracle
from conformance.jobs import Job
from conformance.reports.report import read_report
from conformance.results import Verdict
from conformance.suites.models.build import build
from exporter.errors import UsageError
from exporter.runtimes import get_runtime
from tests.conformance.in_process import run_here
from tests.paths import ROOT

MODEL = "import torch\nmodel = torch.nn.Linear(3, 2)\nexample_inputs = (torch.randn(2, {}),)\n"


def run(*models):
    job = Job("models", "onnx", options={"models": [str(model) for model in models]})
    return list(run_here(job, get_runtime(None, "onnx")))


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize("name", ["resnet", "gpt2", "bert", "vit", "llama"])
def test_an_architecture_passes_on_both_targets(name, mode):
    model, inputs = build(name)
    case = oracle.Case(model, (), inputs, mode)
    for target in ("stablehlo", "onnx"):
        outcome = oracle.judge_on(case, target)
        assert outcome.verdict is Verdict.PASS, outcome.detail


def test_a_folder_of_model_files(tmp_path):
    (tmp_path / "fine.py").write_text(MODEL.format(3))
    (tmp_path / "broken.py").write_text(MODEL.format(4))
    (tmp_path / "helper.py").write_text("WIDTH = 3\n")
    verdicts = {(result.case.rpartition("/")[2], result.mode): result.verdict for result in run(tmp_path)}
    assert verdicts.pop(("broken.py", "forward")).is_failure
    assert verdicts.pop(("broken.py", "gradients")) is not Verdict.PASS
    assert verdicts == {("fine.py", mode): Verdict.PASS for mode in oracle.MODES}


def test_names_that_hold_no_model_are_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no model file"):
        run(tmp_path)
    with pytest.raises(UsageError, match="neither a file"):
        run("no-such-model")


def test_a_sweep_counts_what_the_recipe_cannot_build(tmp_path):
    names = ["transformers/mixtral", "transformers/big_bird", "transformers/informer"]
    arguments = ["models", *names, "--target", "onnx", "--modes", "forward", "-j1", "--out", str(tmp_path)]
    subprocess.run([sys.executable, "-m", "conformance", *arguments], check=True, cwd=ROOT)
    results = {row.result.case: row.result for row in read_report(tmp_path / "report.json").rows}
    assert [results[name].verdict for name in names] == ["pass", "pass", "skipped"]
    assert "the recipe cannot build it" in results["transformers/informer"].detail
