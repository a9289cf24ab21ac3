"""The commands of docs/how-to/backend.md, and the corpus that they freeze."""

import ast
import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from conformance.cli import cli
from conformance.harness import run
from conformance.harness.cluster import with_files
from conformance.harness.matrix import read_matrix
from conformance.harness.server import Server
from conformance.jobs import Item
from conformance.suites.corpus import replayer
from conformance.suites.corpus.script import standalone_source
from exporter.checking.compare import Expectation
from tests.paths import ROOT

DOCS = ROOT / "docs"
FIND, STEER, FREEZE, REPLAY = [
    shlex.split(line)[1:]
    for block in re.findall(r"```sh\n(.*?)```", (DOCS / "how-to/backend.md").read_text(), re.S)
    for line in block.splitlines()
]


class InProcess:
    """Stands in for the pool, to save importing PyTorch again. The runtime is still isolated."""

    capacity = 1

    def __init__(self, jobs, settings):
        self.server = Server()
        self.ask("open", jobs[0], False)

    def ask(self, *request):
        replies, future = [], Future()
        self.server(request, replies.append)
        assert {kind for kind, _ in replies} <= {"begin", "result", "done"}, replies
        future.set_result(replies[-1][1] or [value for kind, value in replies if kind == "result"])
        return future

    def plan(self, *arguments):
        return self.ask("plan", *arguments)

    def run(self, job, item):
        return self.ask("run", item)

    def close(self):
        self.server._context.close()


def conformance(*arguments):
    return CliRunner().invoke(cli, arguments, catch_exceptions=False)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = shutil.copytree(DOCS / "examples/backend", tmp_path_factory.mktemp("guide") / "backend")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(run, "_start_workers", InProcess)
        frozen = conformance(*FREEZE)
        assert "froze 8 cases" in frozen.stdout, frozen.output
    return folder


@pytest.fixture(autouse=True)
def in_example(example, monkeypatch):
    monkeypatch.chdir(example)


def replay(*arguments):
    """The corpus's own script, where only NumPy and the backend's libraries can be imported."""
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'exporter', 'conformance']))"
    if "my_backend" not in str(arguments):
        blocked += "; sys.modules['ml_dtypes'] = None"
    code = f"{blocked}; import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=200
    )


def test_the_fault_is_found_and_then_expected(monkeypatch):
    found = conformance(*FIND, "--jobs", "1")
    assert found.exit_code == 1, found.output
    failures = json.loads(Path("out/fuzz/report.json").read_text())["failures"]
    assert {(each["verdict"], each["blame"]) for each in failures} == {("wrong", "runtime")}
    assert all(len(each["operators"]) == 1 and "gelu" in each["operators"][0] for each in failures)
    assert "example_inputs" in Path("out/fuzz", failures[0]["folder"], "model.py").read_text()

    monkeypatch.setattr(run, "_start_workers", InProcess)
    steered = conformance(*STEER)
    assert steered.exit_code == 0, steered.output
    results = json.loads(Path("out/fuzz/report.json").read_text())["results"]
    assert [each.get("expected") for each in results] == ["known.toml #1"] * len(failures) + [None] * 8


def test_the_script_and_the_command_give_the_same_verdicts():
    assert replay(*REPLAY, "--json", "verdicts.json").returncode == 1
    assert conformance("replay", "corpus", *REPLAY[1:], "--jobs", "1").exit_code == 1
    script, command = (
        {each["case"]: each["verdict"] for each in json.loads(Path(name).read_text())["results"]}
        for name in ("verdicts.json", "out/replay/report.json")
    )
    assert script == command and set(script.values()) == {"pass", "wrong"}
    operators = {case["name"]: case["operators"] for case in replayer.read_index(Path("corpus"), [])["cases"]}
    assert all("gelu" in str(operators[name]) for name, verdict in script.items() if verdict == "wrong")


def test_the_script_outlives_a_command_that_crashes_or_hangs():
    Path("board.sh").write_text("""
        echo >> count
        case $(wc -l < count) in
            1) kill -SEGV $$;;
            2) sleep 99;;
            3) kill -KILL $PPID;;
            4) echo no such device; exit 3;;
            *) cp "$(dirname "$1")/../right.npz" "$2";;
        esac""")
    corpus = shutil.copytree("corpus", "answered")
    for folder in Path(corpus).glob("cases/*"):
        expected = np.load(folder / "expected0.npz")
        outputs = json.loads((folder / "artifact/manifest.json").read_text())["outputs"]
        np.savez(
            folder / "right.npz",
            *(expected[f"values_{at}"].astype(it["dtype"]) for at, it in enumerate(outputs)),
        )
    index = json.loads(Path(corpus, "corpus.json").read_text())
    index["cases"] = [case | {"calls": 1} for case in index["cases"]]
    Path(corpus, "corpus.json").write_text(json.dumps(index))
    done = replay(
        f"{corpus}/replay.py", "--runtime-command", "sh board.sh {module} {outputs}", "--timeout", "3"
    )
    assert done.stdout.splitlines()[-1] == "4 of 8 cases passed, 2 crash, 1 runtime-error, 1 timeout", (
        done.stdout
    )
    assert "no such device" in done.stdout
    absent = replay("corpus/replay.py", "--runtime", "absent:runtime")
    assert (absent.returncode, absent.stderr.count("\n"), absent.stdout) == (2, 1, "")


@pytest.mark.parametrize("damage", ["version", "folder", "link", "module", "pickle", "truncated"])
def test_a_damaged_corpus_is_refused(tmp_path, damage):
    corpus = Path(shutil.copytree("corpus", tmp_path / "corpus"))
    index = json.loads((corpus / "corpus.json").read_text())
    folder = corpus / index["cases"][0]["folder"]
    manifest = folder / "artifact/manifest.json"
    if damage == "version":
        index["version"] = 2
    elif damage == "folder":
        index["cases"][0]["folder"] = "../elsewhere"
    elif damage == "link":
        (folder / "artifact/link").symlink_to(tmp_path)
    elif damage == "module":
        manifest.write_text(
            json.dumps(json.loads(manifest.read_text()) | {"module": "../../../../model.onnx"})
        )
    elif damage == "pickle":
        np.savez(folder / "inputs0.npz", np.array([{}], object))
    else:
        (folder / "expected0.npz").write_bytes(b"PK")
    (corpus / "corpus.json").write_text(json.dumps(index))
    message = {"version": "format version 2", "pickle": "allow_pickle", "truncated": "cannot read"}
    with pytest.raises(replayer.CannotReplay, match=message.get(damage, "leads outside")):
        replayer.read_index(corpus, [])
        replayer.FrozenCase(folder, 1)


def test_freezing_does_not_overwrite_other_files():
    assert "holds files but no corpus" in conformance("freeze", ".").stderr


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_results_whose_size_depends_on_data_are_frozen(target, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_start_workers", InProcess)
    corpus, choice = str(tmp_path / "corpus"), ["--ops", "masked_select,nonzero", "--samples", "2"]
    frozen = conformance("freeze", corpus, "--suites", "ops", *choice, "--target", target)
    assert "froze 6 cases" in frozen.stdout, frozen.output
    assert conformance("replay", corpus, "--out", str(tmp_path / "out")).exit_code == 0


def test_training_steps_are_frozen(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_start_workers", InProcess)
    corpus = tmp_path / "corpus"
    frozen = conformance("freeze", str(corpus), "--modes", "train", "--examples", "2", "--target", "onnx")
    assert "froze 2 cases" in frozen.stdout, frozen.output
    assert all(case["calls"] >= 2 for case in replayer.read_index(corpus, [])["cases"])
    assert conformance("replay", str(corpus), "--out", str(tmp_path / "out")).exit_code == 0


def test_bfloat16_is_compared_by_value_or_as_bits():
    result, expected = np.array(1.5, ml_dtypes.bfloat16), [Expectation(np.array(1.5, np.float32))]
    for form in (result, result.view(np.uint16), result.view("V2")):
        assert replayer.judge([form], [replayer.Output("y", "bfloat16")], expected) == ("pass", "")
    assert replayer.judge([-result], [replayer.Output("y", "bfloat16")], expected)[0] == "wrong"
    with pytest.raises(replayer.Failed, match="float64, but the manifest says float32"):
        replayer.judge([np.array(1.5)], [replayer.Output("y", "float32")], expected)


def test_the_script_suits_an_older_python():
    tree = ast.parse(standalone_source(replayer), feature_version=(3, 9))
    assert not any(isinstance(node, ast.keyword) and node.arg == "strict" for node in ast.walk(tree))


def test_an_items_files_follow_it_to_a_machine_that_lacks_them():
    files = {"known.toml": Path("known.toml").read_bytes()}
    with with_files(Item("a", folder=".", files=tuple(files)), files) as item:
        assert item.folder == "."
    with with_files(Item("a", folder="elsewhere", files=tuple(files)), files) as item:
        assert Path(item.folder, "known.toml").read_bytes() == files["known.toml"]
    assert not Path(item.folder).exists()


def test_the_nightly_matrix_and_the_documented_one_are_valid(tmp_path):
    (tmp_path / "matrix.toml").write_text(
        re.search(r"```toml\n(.*?)```", (DOCS / "how-to/nightly.md").read_text(), re.S)[1]
    )
    assert len(read_matrix(tmp_path / "matrix.toml").jobs) == 7
    workflow = (DOCS.parent / ".github/workflows/nightly.yml").read_text()
    targets = {job.target for job in read_matrix(DOCS.parent / "nightly.toml").jobs}
    assert set(re.search(r"target: \[(.*)\]", workflow.partition("\n  shard:")[2])[1].split(", ")) == targets
