"""Series of calls on stateful entries, and entries in the other suites."""

import itertools
import json

import pytest
import torch

import exporter
from conformance.jobs import Job
from conformance.results import Verdict
from conformance.suites.case_files import artifact_files
from exporter.cli import main
from exporter.runtimes import get_runtime
from exporter.runtimes.plugin import PluginRuntime
from tests.conformance.in_process import run_here


class KeepsArguments:
    """Takes the state of a function's first call for constant."""

    def compile(self, folder, options):
        artifact, first = exporter.load(folder).artifact, {}
        executable = get_runtime(None, "onnx").load(artifact, {})
        kept = [spec.name.startswith("state") for spec in artifact.manifest.inputs]
        return lambda arrays: executable(
            [first.setdefault(at, x) if kept[at] else x for at, x in enumerate(arrays)]
        )


@pytest.mark.parametrize("target", ["onnx", "stablehlo"])
def test_generated_series_pass(target):
    results = list(run_here(Job("sequences", target, options={"examples": 12}), get_runtime(None, target)))
    assert [result.verdict for result in results] == [Verdict.PASS] * 12


def test_a_fault_across_calls_is_shrunk_to_the_shortest_series(tmp_path):
    results = run_here(Job("sequences", "onnx", options={"examples": 20}), PluginRuntime(KeepsArguments))
    failure = next(result for result in results if result.verdict.is_failure)
    assert failure.verdict is Verdict.WRONG and not failure.target_operators
    exec(failure.reproducer.source, names := {})
    model, calls = names["model"], names["example_calls"]
    assert 2 <= len(calls) <= 3 and failure.detail.startswith(f"in a series of {len(calls)} calls")
    program = exporter.export_entries(model, names["example_entries"], target="onnx")
    for shorter in itertools.combinations(calls, len(calls) - 1):
        assert exporter.check(program, model, list(shorter), runtime=KeepsArguments).passed
    (tmp_path / "model.py").write_text(failure.reproducer.source)
    command = [str(tmp_path / "model.py"), "-t", "onnx", "-o", str(tmp_path / "a")]
    assert main(command) == 0
    assert main([*command, "-r", f"{__name__}:KeepsArguments"]) == 1


def test_series_and_generators_are_frozen_an_entry_at_a_time(harness):
    words = [
        "--suites",
        "sequences,models",
        "--models",
        "causal/llama",
        "-n",
        "3",
        "--target",
        "onnx",
        "-j",
        "1",
    ]
    assert harness("freeze", "corpus", *words).exit_code == 0
    names = [
        case["name"] for case in json.loads((harness.folder / "corpus/corpus.json").read_text())["cases"]
    ]
    assert {"causal/llama float32 generate prefill", "causal/llama float32 generate decode"} < set(names)
    assert {name.split()[1] for name in names if name.startswith("series")} == {"0:0", "0:1", "0:2"}
    assert harness("replay", "corpus", "-j", "1").exit_code == 0
    assert (
        harness("replay", "corpus", "-j", "1", "--only", "*decode", "--runtime", "onnx-reference").exit_code
        == 0
    )


def test_a_users_files_beside_an_artifact_do_not_travel_with_it(tmp_path):
    exporter.export(lambda x: x + 1, (torch.ones(2),)).save(tmp_path)
    (tmp_path / "notes.txt").write_text("private")
    assert (
        len(files := artifact_files(exporter.load(tmp_path).artifact)) == 3
        and "artifact/notes.txt" not in files
    )
