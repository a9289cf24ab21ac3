"""A call changes all of the state or none of it, however it ends and whoever else is calling."""

import itertools
import signal
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import exporter
from exporter._support.package import PACKAGE_FOLDER

RUNTIMES = [("stablehlo", "xla"), ("onnx", "onnxruntime"), ("linalg", "iree")]


class Counters(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(64, 64))
        self.register_buffer("second", torch.zeros(()))

    def forward(self, x, written=()):
        self.first += 1
        self.second += 1
        for tensor in written:
            tensor += 1
        return x @ self.first


def interrupted_at(line, call):
    """Sends Ctrl-C when the call reaches its nth line in the package. False if it has fewer lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(PACKAGE_FOLDER) else None

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, handler)
    assert next(lines) <= line, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize(("target", "count"), [("stablehlo", 0), ("stablehlo", 2), ("onnx", 2)])
def test_ctrl_c_at_any_line_leaves_the_state_before_the_call_or_after_it(target, count):
    x, written = torch.ones(64), [torch.zeros(()) for _ in range(count)]
    run = exporter.export(Counters(), (x, written), target=target).compile()
    calls, changes = 0, set()
    for line in itertools.count():
        if not interrupted_at(line, lambda: run(x, written)):
            break
        (now,) = {float(value.max()) for value in (*run.state.values(), *written)}
        changes.add(now - calls)
        calls = now
    assert changes == {0, 1}


def test_xla_still_updates_the_state_in_place():
    x = np.ones(64, np.float32)
    run = exporter.export(Counters(), (torch.ones(64),)).compile()
    addresses = set()
    for _ in range(4):
        run(x)
        addresses.add(run.state.arrays()["first"].ctypes.data)
    assert len(addresses) == 1


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, y):
        self.total += (x[x > 0] - y[y > 0]).sum()
        return self.total + 0


@pytest.mark.parametrize(("target", "runtime"), RUNTIMES)
def test_a_call_that_is_refused_after_it_ran_changes_nothing(target, runtime):
    x, y = torch.tensor([5.0, 6, 7, -1]), torch.tensor([1.0, 1, -1, 1])
    run = exporter.export(Difference(), (x, y), target=target).compile(runtime)
    assert [run(x, y).item() for _ in range(2)] == [15, 30]
    with pytest.raises(exporter.ExportError):
        run(x, torch.tensor([1.0, 1, -1, -1]))
    assert (run.state["total"].item(), run(x, y).item()) == (30, 45)


def test_an_input_that_cannot_be_written_is_refused_before_anything_changes():
    x, written = torch.ones(64), [torch.zeros(2), torch.zeros(2)]
    run = exporter.export(Counters(), (x, written), target="onnx").compile()
    with torch.inference_mode():
        frozen = torch.zeros(2)
    same_memory = torch.from_numpy(written[0].numpy()[1:]).expand(2)
    for second, message in [
        (frozen, "must be a writable array"),
        (same_memory, "must not be expanded"),
        (torch.from_numpy(written[0].numpy()), "written.0, so it must not share memory with written.1"),
    ]:
        with pytest.raises(exporter.UsageError, match=message):
            run(x, [written[0], second])
    assert (run.state["second"].item(), written[0].tolist()) == (0, [0, 0])


@pytest.mark.parametrize(("target", "runtime"), RUNTIMES)
def test_threads_lose_no_update(target, runtime):
    x, written = torch.ones(64), [torch.zeros(())] * (runtime != "xla")
    run = exporter.export(Counters(), (x, written), target=target).compile(runtime)

    def call_and_read(_):
        result = run(x, written)[0].item() / 64
        assert run.state["second"].item() >= result
        return result

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call_and_read, range(400))) == list(range(1, 401))
    assert {value.item() for value in (run.state["second"], *written)} == {400}


@pytest.mark.parametrize(("target", "runtime"), [*RUNTIMES, ("onnx", "onnx-reference")])
def test_threads_get_their_own_results_from_a_program_without_state(target, runtime):
    run = exporter.export(lambda x: x @ x, (torch.ones(64, 64),), target=target).compile(runtime)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda value: run(torch.full((64, 64), float(value))).unique().item(), range(200))
        assert list(results) == [64 * value**2 for value in range(200)]


def test_a_vendor_that_fails_after_updating_in_place_changes_nothing():
    def fail_halfway(arrays):
        arrays[1] += 1
        raise OSError("the device was unplugged")

    vendor = types.SimpleNamespace(compile=lambda folder, options: fail_halfway)
    run = exporter.export(Counters(), (torch.ones(64),), target="onnx").compile(vendor)
    with pytest.raises(exporter.RuntimeFailure, match="unplugged"):
        run(torch.ones(64))
    assert not any(value.any() for value in run.state.values())
