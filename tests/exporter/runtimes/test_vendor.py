import pickle
import shlex
import sys
import threading
import types

import ml_dtypes
import numpy as np
import pytest

from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Manifest, SymbolSpec, TensorSpec
from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeTimeout, RuntimeUnavailable, UsageError
from exporter.runtimes import get_runtime, runtimes_for
from exporter.runtimes.command import CommandRuntime
from exporter.targets import TARGET_NAMES, get_target

X = np.array([1.5, -2, 3], ml_dtypes.bfloat16)


def artifact():
    inputs, outputs = (
        (TensorSpec("x", "input", "bfloat16", ("n",)),),
        (TensorSpec("y", "output", "bfloat16", ("n",)),),
    )
    manifest = Manifest(
        "stablehlo", "forward", "model.mlir", inputs, outputs, None, None, (SymbolSpec("n", 1, None),)
    )
    return Artifact(manifest, {"model.mlir": b"the text"}, {})


def plugged(function):
    vendor = types.SimpleNamespace(compile=lambda folder, options: function)
    return get_runtime(vendor, "stablehlo").load(artifact(), {})


@pytest.fixture
def vendor_folder(tmp_path, monkeypatch):
    (tmp_path / "acme_npu.py").write_text(
        "class Device:\n"
        "    def compile(self, folder, options):\n"
        "        assert (folder / 'model.mlir').read_text() == 'the text' and options == {'chip': 'a1'}\n"
        "        return lambda arrays: [-arrays[0]]\n"
        "device = Device()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("acme_npu", None)


def test_each_target_has_its_runtimes_with_the_default_first():
    assert {target: runtimes_for(get_target(target).format) for target in TARGET_NAMES} == {
        "stablehlo": ["xla", "interpreter", "iree"],
        "onnx": ["onnxruntime", "onnx-reference", "openvino"],
        "linalg": ["iree"],
        "tosa": ["iree", "tosa-reference"],
        "tpu-top": ["tpu-interpreter", "tpu-simulator"],
    }


@pytest.mark.parametrize("spec", ["acme_npu:device", "acme_npu:Device"])
def test_an_object_in_the_current_directory_runs_after_pickling(vendor_folder, spec):
    runtime = pickle.loads(pickle.dumps(get_runtime(spec, "stablehlo")))
    assert runtime.load(artifact(), {"chip": "a1"})([X])[0].tolist() == [-1.5, 2, -3]


def test_an_entry_point_is_found_by_its_name(vendor_folder):
    info = vendor_folder / "acme-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[export_mlir.runtimes]\nacme = acme_npu:device\n")
    sys.path.append(str(vendor_folder))
    runtime = get_runtime("acme", "stablehlo")
    assert (runtime.name, runtime.load(artifact(), {"chip": "a1"})([X])[0][0]) == ("acme", -1.5)


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ("onnxruntime", UsageError, "runs onnx, not stablehlo; for stablehlo use xla"),
        ("xlaa", UsageError, "unknown runtime 'xlaa'"),
        ("no_such_vendor:it", UsageError, "no module named 'no_such_vendor'"),
        ("acme_npu:nothing", UsageError, "has no 'nothing'"),
        ("acme_npu.py:device", UsageError, "not of the form"),
        ("needs_driver:it", RuntimeUnavailable, "no_such_driver"),
        (object(), UsageError, "no method compile"),
    ],
)
def test_a_runtime_that_cannot_be_used_is_named(vendor_folder, spec, error, message):
    (vendor_folder / "needs_driver.py").write_text("import no_such_driver")
    with pytest.raises(error, match=message):
        get_runtime(spec, "stablehlo")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda arrays: arrays[0], "returned ndarray, not a list"),
        (lambda arrays: arrays * 2, "returned 2 results"),
        (
            lambda arrays: [arrays[0].astype("f4")],
            r"result 0 \(y\).* is float32, but the manifest says bfloat16",
        ),
        (lambda arrays: [arrays[0][1:]], r"has shape \[2\], but the manifest says \[3\]"),
        (lambda arrays: 1 / 0, "failed to run: ZeroDivisionError"),
    ],
)
def test_results_are_held_to_the_manifest(function, message):
    with pytest.raises(RuntimeFailure, match=message):
        plugged(function)([X])


def test_a_vendor_that_reuses_buffers_changes_neither_arguments_nor_earlier_results():
    buffer, given = np.empty_like(X), X.copy()

    def run(arrays):
        buffer[:], arrays[0][:] = arrays[0], 0
        return [buffer]

    executable = plugged(run)
    (first,) = executable([given])
    executable([-X])
    assert first.tolist() == given.tolist() == X.tolist()


def command(code, **options):
    template = shlex.join([sys.executable, "-c", code, "{module}", "--in={inputs}", "{outputs}", "$HOME;"])
    return pickle.loads(pickle.dumps(CommandRuntime(template))).load(artifact(), options)


def test_a_command_gets_bfloat16_as_bits_and_no_shell():
    code = (
        "import os, sys, numpy as np; _, module, inputs, outputs, word = sys.argv\n"
        "assert open(module).read() == 'the text' and word == '$HOME;'\n"
        "assert os.environ['EXPORT_MLIR_OPTION_CHIP'] == 'a1'\n"
        "np.savez(outputs, np.load(inputs[5:])['arr_0'] ^ np.uint16(0x8000))"
    )
    np.testing.assert_array_equal(command(code, chip="a1")([X])[0], -X, strict=True)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("raise SystemExit('no such op')", RuntimeFailure, "exit code 1. It printed:\nno such op"),
        ("import os; os.kill(os.getpid(), 9)", RuntimeCrash, "killed by signal 9"),
        ("pass", RuntimeFailure, "without writing"),
        ("import sys; open(sys.argv[3], 'w').write('junk')", RuntimeFailure, "truncated or damaged"),
        (
            "import sys, numpy; numpy.savez(sys.argv[3], [{}])",
            RuntimeFailure,
            "Object arrays cannot be loaded",
        ),
        ("import sys, numpy; numpy.savez(sys.argv[3], y=1)", RuntimeFailure, "must be arr_0"),
    ],
)
def test_a_failing_command_is_explained(code, error, message):
    with pytest.raises(error, match=message):
        command(code)([X])


def test_a_command_has_a_time_limit():
    with pytest.raises(RuntimeFailure, match=r"did not finish in 0\.1 s"):
        command("import time; time.sleep(60)", timeout="0.1")([X])


@pytest.mark.parametrize(
    ("template", "error"),
    [("cat {inputs}", UsageError), ("cat {inputs} > {outputs}", UsageError), ("'cat {outputs}", UsageError),
     ("./no-such-runner {outputs}", RuntimeUnavailable)],
)  # fmt: skip
def test_a_command_that_cannot_work_is_refused_at_once(template, error):
    with pytest.raises(error):
        CommandRuntime(template)


def test_an_object_has_a_time_limit_and_works_again_afterwards():
    released, hangs = threading.Event(), [True]

    def run(arrays):
        if hangs and hangs.pop():
            released.wait()
        return arrays

    stuck = types.SimpleNamespace(compile=lambda folder, options: released.wait())
    with pytest.raises(RuntimeTimeout, match=r"did not compile in 0\.05 s"):
        get_runtime(stuck, "stablehlo").load(artifact(), {"timeout": "0.05"})
    vendor = types.SimpleNamespace(compile=lambda folder, options: run)
    executable = get_runtime(vendor, "stablehlo").load(artifact(), {"timeout": "1"})
    with pytest.raises(RuntimeTimeout, match=r"did not run in 1 s \(the runtime option timeout\)"):
        executable([X])
    assert executable([X])[0].tolist() == X.tolist()
    released.set()


def test_all_of_an_objects_code_runs_in_one_thread():
    threads = []

    class Device:
        def __init__(self):
            threads.append(threading.current_thread())

        def compile(self, folder, options):
            threads.append(threading.current_thread())
            return lambda arrays: threads.append(threading.current_thread()) or arrays

    get_runtime(Device, "stablehlo").load(artifact(), {})([X])
    assert threads == [threads[0]] * 3
