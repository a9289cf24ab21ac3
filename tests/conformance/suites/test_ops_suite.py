import json
import runpy

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from conformance.cli import ops as ops_command
from conformance.harness import oracle
from conformance.harness.work import Context
from conformance.jobs import Job
from conformance.reports.coverage import tally
from conformance.reports.report import Report
from conformance.results import Result, Verdict
from conformance.suites.ops import database, suite
from conformance.suites.ops.exclusions import EXCLUDED
from conformance.suites.ops.specified import SPECIFIED
from exporter._support.stored import write_whole
from exporter.errors import RuntimeCrash, UsageError
from exporter.runtimes import get_runtime
from exporter.runtimes.base import Executable, Runtime
from tests.conformance.in_process import run_here
from tools.operator_page import page

ONNX = get_runtime(None, "onnx")


class Altered(Runtime, Executable):
    """onnxruntime, with a change to each result."""

    name = "altered"

    def __init__(self, change):
        self.change = change

    def load(self, artifact, options):
        self.inner = ONNX.load(artifact, options)
        return self

    def run(self, arguments):
        return [self.change(result) for result in self.inner(arguments)]


def run(runtime=ONNX, modes=("forward",), **options):
    return list(run_here(Job("ops", "onnx", modes=modes, options=options), runtime))


def crash(result):
    raise RuntimeCrash("gone")


def test_the_oracle_tells_verdicts_apart():
    def verdict(model, runtime=ONNX):
        return oracle.judge_on(oracle.Case(model, (torch.ones(3),)), "onnx", runtime).verdict

    assert verdict(torch.exp) is Verdict.PASS
    assert verdict(torch.exp, Altered(np.negative)) is Verdict.WRONG
    assert verdict(torch.exp, Altered(crash)) is Verdict.CRASH
    assert verdict(lambda x: x.numpy().sum() + x) is Verdict.UNSUPPORTED
    assert verdict(lambda x: x.view(2)) is Verdict.SKIPPED


def test_entries_pass_forward_and_backward():
    results = run(modes=(), ops=["cat", "layer_norm", "argmax"], samples=2)
    assert {result.verdict for result in results} == {Verdict.PASS}
    assert [result.case for result in results if result.mode == "gradients"] == [
        "cat",
        "nn.functional.layer_norm",
    ]


def test_one_wrong_sample_fails_the_entry_and_is_reproduced(tmp_path):
    scalars_wrong = Altered(lambda result: result if result.ndim else np.asarray(result + 1))
    (result,) = run(scalars_wrong, ops=["exp"], samples=None)
    assert result.verdict is Verdict.WRONG
    assert "1 wrong, 2 pass" in result.detail
    (tmp_path / "model.py").write_text(result.reproducer.source)
    file = runpy.run_path(tmp_path / "model.py")
    case = oracle.Case(file["model"], file["example_inputs"])
    assert oracle.judge_on(case, "onnx", scalars_wrong).verdict is Verdict.WRONG


def test_stops_at_the_first_failure():
    (result,) = run(Altered(crash), ops=["add"], first_failure=True)
    assert result.detail.endswith("samples: 1 crash")


def test_nested_and_keyword_tensors_are_inputs():
    one, two, three = (torch.full((2,), value) for value in (1.0, 2.0, 3.0))
    sample = database.Sample(
        "f", 0, lambda xs, n, *, w: xs[0] + n * xs[1] * w, ([one, two], 10), {"w": three}
    )
    model, inputs = sample.as_model()
    assert [it[0] for it in inputs] == [1, 2, 3]
    assert model(three, two, one).tolist() == [23, 23]


def test_the_seed_decides_the_data():
    first, again, other = (
        database.samples_of("exp", "float32", "forward", it)[0].args[0] for it in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


GONE = {"qr"} if torch.__version__ >= (2, 14) else set()


def test_every_listed_name_is_an_entry():
    assert {*EXCLUDED, *SPECIFIED} - GONE <= set(database.all_names())
    assert len(list(suite.plan(Job("ops", modes=("forward",))))) >= 630


@pytest.mark.parametrize(("name", "message"), [("sofmax", "did you mean softmax"), ("randn", "random")])
def test_a_name_that_selects_nothing_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        run(ops=[name])


@pytest.mark.parametrize("name", sorted(SPECIFIED.keys() - GONE))
def test_each_specified_form_takes_every_sample(name):
    for sample in database.samples_of(name, "float32", "forward", 0):
        assert SPECIFIED[name](sample.function, *sample.args, **sample.kwargs) is not None


def test_a_specified_form_allows_another_tie_order_but_no_repeat():
    def form(*indices):
        picked, repeats = SPECIFIED["argsort"](lambda x, **_: torch.tensor(indices), torch.tensor([1, 1, 0]))
        return picked.tolist(), repeats.item()

    assert form(2, 0, 1) == form(2, 1, 0)
    assert form(2, 0, 1) != form(2, 0, 0)


def test_a_report_gives_the_page_and_the_entries_to_rerun(tmp_path):
    report = Report.begin([Job("ops", "onnx", options={"samples": 1})])
    wrong = Altered(lambda result: np.asarray(result + 1))
    wrong.name = ONNX.name
    for position, result in enumerate([*run(ops=["abs"], samples=1), *run(wrong, ops=["neg"], samples=1)]):
        report.add(0, position, result)
    text = page([report])
    assert "| float32 | forward | 1 of 2 (50.0%) |" in text
    assert "| `neg` |  | wrong |" in text
    write_whole(tmp_path / "report.json", json.dumps(report.to_json()))
    assert [result.case for result in run(only=ops_command._not_passed(tmp_path), samples=1)] == ["neg"]


def test_the_page_says_which_target_refuses_an_entry_and_why():
    report = Report.begin([Job("ops", "onnx")])
    reasons = {"onnx": "no rule, at a.py:1", "tosa": "too <large>", "linalg": "no rule"}
    for position, (target, reason) in enumerate(reasons.items()):
        refusal = Result("ops", "abs", Verdict.UNSUPPORTED, target, "any", dtype="float32", detail=reason)
        report.add(0, position, refusal)
    assert "| linalg, onnx: no rule<br>tosa: too &lt;large&gt; |" in page([report])


def test_error_inputs_run_by_default_with_a_line_of_their_own():
    results = run(modes=(), ops=["amax"], samples=1)
    assert [(result.dtype, result.mode) for result in results] == [
        ("float32", "forward"),
        ("float32", "gradients"),
        ("", "errors"),
    ]
    report = Report.begin([Job("ops", "onnx")])
    for position, result in enumerate(results):
        report.add(0, position, result)
    assert "ops on onnx/onnxruntime, errors" in tally(report.rows)
    assert "| onnx on onnxruntime | 1 of 1 (100.0%) |  |" in page([report])
    assert "| `amax` | yes | yes |" in page([report])


@pytest.mark.parametrize(
    "job",
    [
        Job("ops", dtypes=("int64",), options={"ops": ["amax"]}),
        Job("ops", freeze=True, options={"ops": ["amax"]}),
    ],
)
def test_other_dtypes_and_corpora_leave_the_error_inputs_out(job):
    assert {item.data["mode"] for item in suite.plan(job)} in ({"forward"}, {"forward", "gradients"})


def test_the_exporter_refuses_the_error_inputs():
    names = "aminmax bucketize cat complex gather histogramdd index_add kthvalue narrow take uniform"
    results = run(modes=("errors",), ops=names.split())
    assert {result.case: result.verdict for result in results} == dict.fromkeys(names.split(), Verdict.PASS)


def test_the_oracle_tells_a_refusal_from_other_ends():
    def verdict(model, runtime=ONNX):
        case = oracle.Case(model, (torch.ones(3),))
        return oracle.judge_refusal(case, Context(Job("ops", "onnx"), runtime)).verdict

    def raises_only_in_eager(x):
        return x.exp() if torch.compiler.is_exporting() else x.view(2)

    assert verdict(lambda x: x.view(2)) is Verdict.PASS
    assert verdict(torch.exp) is Verdict.SKIPPED
    assert verdict(lambda x: x.numpy().reshape(2)) is Verdict.UNSUPPORTED
    assert verdict(raises_only_in_eager) is Verdict.WRONG
    assert verdict(raises_only_in_eager, Altered(crash)) is Verdict.CRASH
    assert verdict(raises_only_in_eager, Altered(lambda result: {}[0])) is Verdict.INTERNAL_ERROR


def test_a_bad_sample_count_is_refused():
    assert CliRunner().invoke(ops_command.command, ["--samples", "0"]).exit_code == 2
