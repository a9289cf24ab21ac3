import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from conformance.expectations import Expectation, Expectations
from conformance.jobs import Job
from conformance.reports.baseline import compare
from conformance.reports.failures import FailureFolders
from conformance.reports.files import write_reports
from conformance.reports.findings import Findings
from conformance.reports.report import Report, read_report
from conformance.results import Reproducer, Result, Verdict
from exporter.errors import UsageError

MARKUP = '</pre></script><img src=x onerror="document.title=1"> & ]]> | \x00\x1b[31m\udc80'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def result(case, verdict, target="onnx", dtype="float32", **fields):
    return Result(
        "ops", case, Verdict(verdict), target, "mine", (case.split("#")[0],), dtype, "forward", **fields
    )


def report_of(*results):
    known = Expectations((Expectation(("erf",), ("wrong",), MARKUP),))
    report = Report.begin([Job("ops", expectations=known)])
    for position, each in enumerate(results):
        report.add(0, position, each)
    return report


@pytest.fixture
def out(tmp_path):
    report = report_of(
        result("add", "pass"),
        result("add", "pass", dtype="int8"),
        result("add", "crash", target="stablehlo"),
        result(MARKUP, "wrong", detail=MARKUP, reproducer=Reproducer(MARKUP, ("run", "{folder}", MARKUP))),
        result("erf", "wrong"),
        result("svd", "unsupported", detail="no lowering"),
    )
    write_reports(Findings(report, tmp_path))
    return tmp_path


def test_a_report_reads_back_as_it_was_written(out):
    assert json.loads(json.dumps(Findings(read_report(out), out).to_json())) == json.loads(
        (out / "report.json").read_text()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 99}', "format version 99"),
        ('{"version": 1}', "not a conformance report"),
        ("{", "not valid"),
    ],
)
def test_another_file_is_not_taken_for_a_report(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_report(tmp_path)


def test_junit_is_well_formed_and_counts_only_passes_as_passed(out):
    root = ElementTree.parse(out / "junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["6", "2", "0", "2"]
    assert root.findall(".//failure")[1].text.startswith(MARKUP[:50])


def test_markdown_holds_no_markup_of_a_runtime(out):
    assert not re.search(r"(?<!\\)<", (out / "summary.md").read_text())


def test_a_reproducer_cannot_write_outside_its_folder(tmp_path):
    failure = result("add", "wrong", reproducer=Reproducer(files={"../../escaped": b""}))
    with pytest.raises(UsageError, match="leads outside"):
        FailureFolders(tmp_path).offer(report_of(failure).rows[0], failure)


def test_what_counts_as_a_change():
    before = {
        "same": "wrong",
        "broken": "pass",
        "mended": "crash",
        "refused": "pass",
        "worse": "wrong",
        "erf": "pass",
    }
    after = {
        "same": "wrong",
        "broken": "wrong",
        "mended": "pass",
        "refused": "unsupported",
        "worse": "crash",
        "erf": "wrong",
    }
    before |= {"gone": "pass", "old#seed1": "wrong", "same#2": "pass"}
    after |= {"old#seed2": "wrong", "new#seed2": "wrong", "same#2": "wrong"}
    changes = compare(*(report_of(*(result(*pair) for pair in run.items())) for run in (before, after)))
    assert {row.result.case for row in changes.regressions} == {
        "broken",
        "refused",
        "worse",
        "new#seed2",
        "same#2",
    }
    assert [row.result.case for row in changes.new_passes] == ["mended"]
    (coverage,) = changes.coverage
    assert (coverage.gained, coverage.lost, changes.not_run) == (["mended"], ["broken", "erf", "refused"], 2)


def test_a_run_of_nothing_does_not_succeed(tmp_path):
    assert Findings(report_of(), tmp_path).exit_code == 2


DRIVER = """<script>
const visible = selector => [...document.querySelectorAll(selector)].filter(each => each.checkVisibility());
const look = () => [visible(".failure").length, visible("td[data-verdict]").map(cell => cell.className)];
function choose(name, value) {
  for (const field of fields) field.value = field.name === name ? value : "";
  form.dispatchEvent(new Event("input"));
  return look();
}
const seen = { linked: look(), all: choose(), int8: choose("dtype", "int8") };
seen.crash = choose("verdict", "crash");
seen.stablehlo = choose("target", "stablehlo/mine");
choose();
document.querySelector('#grid tr[data-operator="erf"] th').click();
seen.clicked = [...look(), location.hash];
seen.injected = document.images.length;
seen.source = document.querySelectorAll(".failure")[1].querySelectorAll("pre")[1].textContent;
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_in_a_browser(out):
    page = (out / "report.html").read_text()
    assert not re.search(r"(src|href)=\"", page)
    (out / "driven.html").write_text(page + DRIVER)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    address = (out / "driven.html").as_uri() + "#operator=SVD"
    command = [CHROMIUM, *flags, f"--user-data-dir={out / 'profile'}", address]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert seen.pop("source").startswith(MARKUP[:60])
    assert seen == {
        "linked": [0, ["unsupported"]],
        "all": [3, ["wrong", "pass", "pass", "crash", "expected", "unsupported"]],
        "int8": [0, ["pass"]],
        "crash": [1, ["pass", "pass", "crash"]],
        "stablehlo": [1, ["crash"]],
        "clicked": [1, ["expected"], "#operator=erf"],
        "injected": 0,
    }
