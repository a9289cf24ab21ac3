"""The profile of invalid inputs."""

import dataclasses
import json

import pytest
import torch

from conformance.generator import Space, numbered_case
from conformance.harness import oracle
from conformance.harness.work import Context, get_suite
from conformance.jobs import Job
from conformance.results import Verdict
from conformance.suites.corpus import freezing
from conformance.suites.fuzz.judging import prepare
from exporter.errors import UsageError
from exporter.execution.compiled import CompiledProgram
from exporter.runtimes import get_runtime
from tests.conformance.in_process import run_here

ONNX = get_runtime(None, "onnx")
ALL_MODES = ("forward", "gradients", "train")


def job(modes=("forward",), **options):
    options = {"profiles": ["invalid"], "examples": 1, "max_operators": 3, "dynamic": False} | options
    return Job("fuzz", "onnx", dtypes=("float32", "int64"), modes=modes, options=options)


def on_refusal(monkeypatch, action):
    """Plants a fault: `action` gets the compiled program and its error, in place of the caller."""
    call = CompiledProgram.__call__

    def faulty(self, *args):
        try:
            return call(self, *args)
        except Exception as error:
            return action(self, error)

    monkeypatch.setattr(CompiledProgram, "__call__", faulty)


def test_each_kind_of_invalid_input_is_drawn_in_each_mode():
    space = Space(profiles=("invalid",), modes=ALL_MODES, max_operators=4)
    cases = [numbered_case(0, number, space) for number in range(90)]
    failures = " ".join(call.eager_failure for case in cases for call in prepare(case).invalid_calls)
    for kind in (
        "out of bounds",
        "Target",
        "ZeroDivisionError",
        "numel() == 0",
        "Number of elements of source",
    ):
        assert kind in failures
    assert {case.recipe.mode for case in cases} == set(ALL_MODES)
    assert any(step.overrun for case in cases for step in case.steps)
    assert any(case.training and case.training.invalid_labels for case in cases)


def test_the_profile_is_drawn_only_on_request():
    assert not any("invalid_inputs" in numbered_case(0, number).source for number in range(20))
    with pytest.raises(UsageError, match="none of the chosen operators"):
        Space(ops=("relu",), profiles=("invalid",))


def test_an_input_that_eager_takes_is_compared():
    case = oracle.Case(lambda x, index: x[index], (torch.arange(3.0), torch.tensor([0])))
    case.add_invalid_inputs([(case.args[0], torch.tensor([index])) for index in (-1, 3)])
    outcome = oracle.judge_on(case, "onnx")
    assert [call.name for call in case.invalid_calls] == ["invalid_inputs[1]"]
    assert outcome.verdict is Verdict.PASS and {row.call for row in outcome.report.rows} == {0, 1}


def test_an_answer_is_wrong_and_is_shrunk_and_reproduced(monkeypatch):
    on_refusal(monkeypatch, lambda compiled, error: None)
    (result,) = run_here(job(ops=["index_select", "sin", "cos"]), ONNX)
    assert result.verdict is Verdict.WRONG and "the program answers invalid_inputs[" in result.detail
    assert result.operators == ("index_select",) and "invalid_inputs = [" in result.reproducer.source
    assert result.reproducer.command[:4] == ("mlir-conformance", "fuzz", "--recipe", "{folder}/recipe.json")
    stored = {"stored": json.loads(result.reproducer.files["recipe.json"])}
    (again,) = run_here(job(examples=0, shrink=False, replay=stored), ONNX)
    assert (again.verdict, again.detail) == (result.verdict, result.detail)


class CountedLookup(torch.nn.Embedding):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, index):
        self.calls += 1
        return super().forward(index)


def test_a_refusal_that_changes_state_is_wrong(monkeypatch):
    def change_state(compiled, error):
        compiled.state["calls"] = 7
        raise error

    on_refusal(monkeypatch, change_state)
    case = oracle.Case(CountedLookup(), (torch.tensor([0]),))
    case.add_invalid_inputs([(torch.tensor([3]),)])
    outcome = oracle.judge_on(case, "onnx")
    assert outcome.verdict is Verdict.WRONG and "has changed calls" in outcome.detail


def test_a_corpus_gets_the_valid_calls():
    frozen = dataclasses.replace(job(ops=["gather"], examples=3), freeze=True)
    context = Context(frozen, ONNX)
    results = [result for item in get_suite("fuzz").plan(frozen) for result in freezing.run(item, context)]
    assert [result.verdict for result in results] == [Verdict.PASS] * 3
    assert all("inputs0.npz" in result.reproducer.files for result in results)
