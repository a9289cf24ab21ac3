import pytest

from conformance.generator import numbered_case
from conformance.harness import oracle
from conformance.jobs import Job
from conformance.results import Verdict
from conformance.suites.fuzz.judging import prepare
from conformance.suites.fuzz.suite import space_of


def outcomes(job, count):
    cases = (numbered_case(0, number, space_of(job)) for number in range(count))
    return [oracle.judge_on(prepare(case, job), job.export_options) for case in cases]


def test_the_result_does_not_depend_on_the_shardings():
    found = outcomes(Job("fuzz", options={"sharded": True, "max_operators": 4}), 6)
    assert {each.verdict for each in found} == {Verdict.PASS}
    assert len({str(each.program.manifest.mesh) for each in found}) > 1
    assert any(spec.sharding for each in found for spec in each.program.manifest.inputs)


@pytest.mark.parametrize("target", ["onnx", "stablehlo"])
def test_quantised_cases(target):
    found = outcomes(Job("fuzz", target, quantize="int8"), 4)
    assert {each.verdict for each in found} - {Verdict.SKIPPED} == {Verdict.PASS}
    assert all(each.program.manifest.rounds_to_levels for each in found if each.program)
