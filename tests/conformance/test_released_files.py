"""Files that release 0.1.0 wrote or accepted, kept in released/, still open whole."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.expectations import Expectation, load_expectations
from conformance.generator import rebuild
from conformance.harness.matrix import read_matrix
from conformance.jobs import Job
from conformance.reports.files import write_reports
from conformance.reports.findings import Findings
from conformance.reports.report import Report, read_report
from conformance.results import Result, Verdict
from conformance.suites.corpus import replayer
from conformance.suites.corpus.script import standalone_source
from conformance.suites.fuzz.database import Database
from conformance.suites.fuzz.replay import earlier_failures, parse_recipe, recipe_text
from exporter.errors import UsageError
from exporter.targets.profiles.file import Profile, read_profile

RELEASED = Path(__file__).with_name("released")


def test_a_report_is_written_again_byte_for_byte(tmp_path):
    write_reports(Findings(read_report(RELEASED), tmp_path))
    assert (tmp_path / "report.json").read_text() == (RELEASED / "report.json").read_text()


def test_an_infinite_bound_in_a_report_still_compares():
    facts = ({"operator": "sum", "rank": 3, "shape": [2, 0, 2], "empty": True},)
    crash = Result("ops", "sum", Verdict.CRASH, "onnx", "onnxruntime", ("sum",), facts=facts)
    assert read_report(RELEASED).expectations.explaining(crash).origin == "expectations.toml #2"


def test_a_damaged_report_is_refused_by_key(tmp_path):
    text = (RELEASED / "report.json").read_text()
    (tmp_path / "report.json").write_text(text.replace('"item": 2,', '"item": "two",'))
    with pytest.raises(UsageError, match=r"report\.json is not a conformance report: result 3, `item`"):
        read_report(tmp_path)


def test_a_journal_is_resumed(harness):
    header, *records = (RELEASED / "journal.jsonl").read_text().splitlines(keepends=True)
    # A run resumes only with the package versions that it began with.
    stored = json.loads(header)
    stored["settings"]["versions"] = Report.begin([Job("ops")]).versions
    kept = "".join([json.dumps(stored) + "\n", *records[:4]])
    journal = Path("run/journal.jsonl")
    journal.parent.mkdir()
    journal.write_text(kept)
    harness("matrix", RELEASED / "resumed.toml", "-j1", "--no-known-faults", "-o", "run", "--resume")
    assert [case for case, _ in harness.started()] == ["case4", "case5"]
    assert journal.read_text().startswith(kept)
    assert harness.report("run")["results"][:4] == harness.report(RELEASED)["results"][:4]
    assert harness.report("run")["counts"] == harness.report(RELEASED)["counts"]
    assert sorted(path.read_bytes() for path in Path("run").glob("failures/*/data/bytes")) == [b"\1", b"\2"]


def test_a_recipe_builds_the_same_model(tmp_path):
    (tmp_path / "failures/earlier").mkdir(parents=True)
    shutil.copy(RELEASED / "recipe.json", tmp_path / "failures/earlier")
    database = Database(tmp_path / "examples", "onnx", "onnxruntime")
    stored = earlier_failures(tmp_path, False, database)
    assert earlier_failures(tmp_path, True, database) == stored
    recipe = parse_recipe("earlier", stored["earlier"])
    assert rebuild(recipe).source == (RELEASED / "recipe_model.txt").read_text()
    assert recipe_text(recipe) == (RELEASED / "recipe.json").read_text()


def test_a_recipe_that_has_lost_a_key_is_refused():
    stored = json.loads((RELEASED / "recipe.json").read_text())
    del stored["moves"][0]["choices"]
    with pytest.raises(UsageError, match="damaged: the key `choices` is missing"):
        parse_recipe("earlier", stored)


def test_a_corpus_is_replayed(harness):
    assert harness("replay", RELEASED / "corpus", "-j1").exit_code == 0
    assert harness.verdicts("out/replay") == [(0, "abs float32 forward", "pass")]


@pytest.mark.parametrize(("function", "status"), [("numpy.abs", 0), ("numpy.negative", 1)])
def test_a_corpus_is_replayed_by_the_standalone_script(tmp_path, function, status):
    (tmp_path / "replay.py").write_text(standalone_source(replayer))
    (tmp_path / "vendor.py").write_text(
        f"import numpy\ndef compile(folder, options):\n    return lambda arrays: [{function}(arrays[0])]\n"
    )
    command = [sys.executable, "replay.py", RELEASED / "corpus", "--runtime", "vendor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, f"{1 - status} of 1 cases passed" in done.stdout) == (status, True), done.stderr


def test_expectations():
    first, second = load_expectations([RELEASED / "expectations.toml"], shipped=False).entries
    assert first == read_report(RELEASED).expectations.entries[0]
    when = {"rank": {"min": 3, "max": float("inf")}, "shape": {"any": 0}, "empty": True}
    reason, origin = "fails on an empty operand", "expectations.toml #2"
    assert second == Expectation(("sum",), ("crash", "timeout"), reason, when, "", origin)


def test_a_matrix_file_gives_the_same_jobs():
    matrix = read_matrix(RELEASED / "matrix.toml")
    stored = json.loads((RELEASED / "matrix_jobs.json").read_text())
    assert json.dumps([job.to_json() for job in matrix.jobs]) == json.dumps(stored)
    assert (matrix.budget, matrix.seed, matrix.expectations) == (5400, 3, [RELEASED / "expectations.toml"])


def test_a_profile():
    path = str(RELEASED / "profile.toml")
    assert read_profile(path) == Profile(
        path=path,
        name="chip",
        target="onnx",
        ops=("Add", "Mul", "Erf"),
        forbidden_ops=("Erf",),
        dtypes=("float32", "int32"),
        max_rank=4,
    )
