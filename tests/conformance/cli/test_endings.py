import json
import signal

from tests.endings import HANGING_COMMAND, start, stop_once_begun

FUZZ = ["conformance", "fuzz", "--target", "onnx", "--jobs", "1", "--examples", "30", "--ops", "add"]


def test_a_hangup_leaves_no_worker_command_or_temporary_file_and_a_partial_report(tmp_path):
    process = start([*FUZZ, "--runtime-command", HANGING_COMMAND], tmp_path)
    code, alive, files = stop_once_begun(process, tmp_path, signal.SIGHUP)
    assert (code, alive, [name for name in files if "export-mlir" in name]) == (130, [], [])
    assert json.loads((tmp_path / "out/fuzz/report.json").read_text())["ending"] == "interrupted"


def test_a_journal_that_cannot_grow_is_an_error_and_not_a_finding(tmp_path):
    process = start(FUZZ, tmp_path, largest_file=6000)
    message = process.communicate()[1]
    assert process.returncode == 2
    assert message.splitlines()[-1] == "error: cannot write out/fuzz/journal.jsonl: File too large"


def test_a_case_that_meets_a_full_disk_gets_no_verdict_and_runs_again_on_a_resume(harness):
    command = harness.matrix({"items": 3, "case1": "fill", "gate": "room"})
    stopped = harness(*command)
    assert stopped.exit_code == 2 and "error: cannot write" in stopped.stderr
    assert not (harness.folder / "out/matrix/failures").exists()
    (harness.folder / "room").touch()
    assert harness(*command).exit_code == 0
    assert [verdict for _, _, verdict in harness.verdicts()] == ["pass"] * 3


def test_a_log_on_a_full_disk_gives_the_same_exit_code(tmp_path):
    with (tmp_path / "log").open("w") as log:
        assert start(FUZZ, tmp_path, largest_file=10, output=log).wait() == 2
