import ast

import pytest

from conformance.expectations import load_expectations
from conformance.expectations.entries import holds
from conformance.harness.work import Context
from conformance.jobs import Job
from conformance.reports.findings import Findings
from conformance.reports.report import Report
from conformance.results import Result, Verdict
from exporter.errors import UsageError

FILE = """
version = 1
[[expect]]
operator = "sum"
when = { dtype = "*float16", rank = { min = 3 }, runtime = "xla" }
verdict = "wrong"
reason = "accumulates in half precision: ±1 ulp"
[[expect]]
operator = ["nn.functional.conv?d", "mm"]
verdict = ["crash", "timeout"]
reason = "fixed long ago"
[[expect]]
operator = "*"
when = { detail = "*no kernel*" }
verdict = "runtime-error"
reason = "not written yet"
"""


def load(tmp_path, text=FILE, encoding="utf-8"):
    (tmp_path / "mine.toml").write_text(text, encoding=encoding)
    return load_expectations([tmp_path / "mine.toml"], shipped=False)


def result(verdict, *facts, runtime="xla", detail=""):
    operators = tuple(row["operator"] for row in facts)
    return Result("ops", "c", Verdict(verdict), "stablehlo", runtime, operators, "float16", "", detail, facts)


@pytest.mark.parametrize(
    ("condition", "fitting", "other"),
    [
        ("float*", "float32", "bfloat16"),
        ("x[0]", "x[0]", "x[1]"),
        ([1, 2], 2, 3),
        ({"min": 2, "max": 3}, 3, "3"),
        ({"not": ["int*", "bool"]}, "float32", "bool"),
        ({"any": {"min": 2}}, [1, 2], [1, 1]),
        (1, [1, 1], [1, 2]),
        (True, True, None),
    ],
)
def test_conditions(condition, fitting, other):
    assert holds(condition, fitting) and not holds(condition, other)


def test_an_entry_explains_only_its_own_operator_condition_and_verdict(tmp_path):
    expectations, deep = load(tmp_path), {"operator": "sum", "rank": 3}
    assert expectations.explaining(result("wrong", {"operator": "abs"}, deep)).origin == "mine.toml #1"
    assert (
        expectations.explaining(result("runtime-error", detail="alas:\nno kernel")).origin == "mine.toml #3"
    )
    for other in [
        result("crash", deep),
        result("wrong", deep, runtime="iree"),
        result("wrong", deep | {"dtype": "float32"}),
        result("wrong", {"operator": "sum"}),
        result("wrong", {"operator": "sum", "rank": 1}, {"operator": "abs", "rank": 3}),
        result("runtime-error", deep, detail="something else"),
    ]:
        assert expectations.explaining(other) is None


def test_a_generator_is_steered_around_listed_faults_only(tmp_path):
    context = Context(Job("fuzz", expectations=load(tmp_path)))
    assert context.avoids("sum", dtype="bfloat16", rank=4) and context.avoids("nn.functional.conv2d")
    assert not context.avoids("sum", dtype="bfloat16", rank=2) and not context.avoids("abs")


def test_a_passing_case_does_not_clear_an_entry_for_every_operator(tmp_path):
    report = Report.begin([Job("ops", expectations=load(tmp_path))])
    report.add(0, 0, result("pass", {"operator": "abs"}))
    data = Findings(report, tmp_path).to_json()
    assert data["now_passing"] == [] and "mine.toml #3" in data["unmatched"]


def test_stale_entries_are_reported(tmp_path):
    report = Report.begin([Job("ops", expectations=load(tmp_path, FILE.replace('"*"', '"absent"')))])
    for verdict, operator in [("wrong", "sum"), ("pass", "sum"), ("pass", "mm")]:
        report.add(0, 0, result(verdict, {"operator": operator, "rank": 3}))
    data = Findings(report, tmp_path).to_json()
    assert (data["exit_code"], data["now_passing"], data["unmatched"]) == (
        0,
        ["mine.toml #2"],
        ["mine.toml #3"],
    )
    assert data["counts"]["pass"] == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    assert load(tmp_path, FILE.replace("\n", "\r\n"), encoding) == load(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "format version 2"),
        ("version = 1", "", "needs `version`"),
        ("[[expect]]", "[expect", "not valid TOML"),
        ('verdict = "wrong"', 'verdict = "pass"', "entry 1: the verdict 'pass' is not one of wrong"),
        ('reason = "fixed', 'reasons = "fixed', "entry 2: unknown key `reasons`; did you mean `reason`"),
        ('reason = "fixed long ago"', "", "entry 2: `reason` must"),
        ("min = 3", 'min = "3"', "when.rank: `min` must be a number"),
        ('{ detail = "*no kernel*" }', '"rank > 2"', "`when` must be a table"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, FILE.replace(old, new, 1))


def test_each_shipped_fault_names_its_runtime_and_has_a_reproducer():
    for entry in load_expectations().entries:
        assert "runtime" in entry.when, entry.origin
        assert "example_inputs" in ast.unparse(ast.parse(entry.reproducer)), entry.origin
