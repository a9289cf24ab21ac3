import os
import shutil
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from conformance.cli import matrix as matrix_command
from conformance.harness import schedule, slot
from conformance.harness.journal import Journal


def test_whatever_becomes_of_a_worker_is_its_cases_verdict(harness, monkeypatch):
    monkeypatch.setattr(slot, "TIMEOUTS_PER_CASE", 0)
    monkeypatch.setattr(slot, "LEAST_PATIENCE", 2)
    monkeypatch.setattr(schedule, "PAGE", 4)
    script = {"case1": "abort", "case2": "wait", "case3": "raise", "case4": "wrong", "case7": "wrong"}
    result = harness(*harness.matrix({"items": 9, **script}), "--jobs", 2)
    assert result.exit_code == 1
    assert [verdict for _, _, verdict in harness.verdicts()] == [
        *("pass", "crash", "timeout", "internal-error", "wrong", "pass", "pass", "wrong", "pass")
    ]
    assert "4 of 9 cases passed, 5 unexpected failures of 4 kinds" in result.stdout
    crash, _, bug, wrong = harness.report()["failures"]
    assert "SIGABRT" in crash["detail"] and crash["operators"] == ["op1"]
    assert "a bug in the suite" in bug["detail"]
    folder = Path("out/matrix", wrong["folder"])
    assert wrong["count"] == 2
    assert (folder / "data/bytes").read_bytes() == b"\7"
    assert subprocess.getoutput((folder / "command.txt").read_text()).startswith("# case7")
    assert harness.report()["jobs"][0]["seed"] <= int(datetime.now(UTC).strftime("%Y%m%d"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes_with_nothing_done_twice(harness, monkeypatch, number):
    command = harness.matrix({"items": 6, "case1": "wrong", "case3": "wait", "log": "log", "gate": "gate"})
    process = harness.spawn(*command, "--seed", 20200101)
    harness.wait_for(lambda: len(harness.started()) == 4)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) == 4
    os.killpg(process.pid, number)
    process.wait()
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert not any(member.is_running() for member in family)
        assert (harness.report()["ending"], len(harness.verdicts())) == ("interrupted", 3)
        assert "was interrupted" in harness("merge", "out/matrix").stderr
    harness.wait_for(lambda: not any(map(is_alive, family)))

    with open("out/matrix/journal.jsonl", "a") as journal:
        journal.write('{"job": 0, "posi')
    Path("gate").touch()
    assert "differs in its jobs" in harness(*command, "--resume", "--seed", 1).stderr
    result = harness(*command)  # On a later day, which would give another seed.
    assert (result.exit_code, harness.report()["jobs"][0]["seed"]) == (1, 20200101)
    assert [case for _, case, _ in harness.verdicts()] == [f"case{number}" for number in range(6)]
    assert [case[-1] for case, _ in harness.started()] == list("0123345")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_shards_together_are_the_whole_run(harness):
    command = (*harness.matrix({"items": 7, "case1": "wrong", "case4": "wrong"}, {"items": 1}), "--seed", 5)
    harness(*command)
    for index in (1, 2):
        harness(*command, "--shard", f"{index}/2", "--out", f"shard{index}")
        assert len(harness.verdicts(f"shard{index}")) == 4
    assert harness("merge", "shard2", "shard1/report.json").exit_code == 1
    assert harness.verdicts("out/merge") == harness.verdicts()
    (failure,) = harness.report("out/merge")["failures"]
    assert failure["count"] == 2
    assert Path("out/merge", failure["folder"], "data/bytes").read_bytes() == b"\4"

    shutil.copytree("shard2", "other")
    Path("other/report.json").write_text(
        Path("shard2/report.json").read_text().replace('"seed": 5', '"seed": 6')
    )
    for shards, message in [
        (["shard1"], "missing shard: 2/2"),
        (["shard1", "shard2", "shard1"], "shard 1/2 is given twice"),
        (["shard1", "other"], "they differ in seed"),
        (["shard1", "out/matrix"], "number of shards"),
        (["shard1", "shard2", "--out", "shard1"], "holds one of the shards"),
    ]:
        result = harness("merge", *shards)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_a_run_can_be_divided_by_target(harness):
    command = (*harness.matrix({"items": 2}, top='targets = ["onnx", "stablehlo"]'), "--seed", 5)
    for target in ("onnx", "stablehlo"):
        harness(*command, "--targets", target, "--out", target)
    assert "missing shard: 1/1 of stablehlo" in harness("merge", "onnx").stderr
    assert harness("merge", "stablehlo", "onnx").exit_code == 0
    assert [row["target"] for row in harness.report("out/merge")["results"]] == ["onnx"] * 2 + [
        "stablehlo"
    ] * 2


def test_an_endless_plan_ends_at_the_failure_limit(harness):
    assert harness(*harness.matrix({"case5": "wrong"}), "--max-failures", 1).exit_code == 1
    assert (harness.report()["ending"], len(harness.verdicts())) == ("stopped at the failure limit", 6)


def test_only_regressions_fail_against_a_baseline(harness):
    harness(*harness.matrix({"items": 3, "case0": "wrong", "case1": "wrong"}))
    result = harness(*harness.matrix({"items": 3, "case0": "wrong"}), "--baseline", "out/matrix/report.json")
    assert result.exit_code == 0
    assert result.stdout.split("\n")[1:3] == [
        "New passes",
        "  op1 (float32, forward, stablehlo/scripted_suite:Runtime)",
    ]


def test_a_runtime_that_cannot_start_is_one_error(harness):
    command = harness.matrix({"items": 50})
    Path("broken_vendor.py").write_text("raise OSError('no device')")
    text = Path("matrix.toml").read_text()
    Path("matrix.toml").write_text(text.replace("scripted_suite:", "broken_vendor:"))
    result = harness(*command)
    assert result.exit_code == 2
    assert result.output == "error: the runtime broken_vendor:Runtime cannot start: OSError: no device\n"

    Path("matrix.toml").write_text(f'{text}[[run]]\nruntimes = ["broken_vendor:Runtime"]\noptional = true')
    result = harness(*command)
    assert (result.exit_code, len(harness.verdicts())) == (0, 50)
    assert "1 job could not run" in result.stdout


def test_two_runs_cannot_share_a_folder(harness):
    journal = Journal(Path("out/matrix"))
    assert "another run is writing" in harness(*harness.matrix({})).stderr
    journal.close()


def test_help_needs_no_torch():
    code = "import conformance.cli as c, sys; c.cli(['-h'], standalone_mode=False); print(*sys.modules)"
    root = Path(matrix_command.__file__).parents[2]
    words = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).split()
    assert "matrix" in words and not {"torch", "jax", "hypothesis"} & set(words)
