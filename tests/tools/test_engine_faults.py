"""The page of engines' faults, and the adapter that reaches an engine in an environment of its own."""

import re
import sys

import msgspec
import pytest
import torch

import exporter
from exporter.errors import Declined, RuntimeCrash
from exporter.modules import read_module
from exporter.runtimes.isolated import IsolatedRuntime
from tools.engine_faults import ADAPTERS, PAGE, artifact_of, outcome, read_faults, run

FAULTS = read_faults().fault


def test_the_page_has_each_listed_fault_with_a_valid_module():
    assert sorted(re.findall(r"^### (.*)", PAGE.read_text(), re.M)) == sorted(fault.title for fault in FAULTS)
    for fault in FAULTS:
        assert fault.module.strip() in PAGE.read_text()
        assert len(read_module(artifact_of(fault), []).inputs) == len(fault.inputs)


def test_a_fault_counts_only_while_it_shows():
    fault = next(each for each in FAULTS if each.title == "ReduceSum of int64 loses digits")
    assert outcome(run(fault, ADAPTERS)) == "gives `[1152921504606846976]`"
    assert outcome(run(msgspec.structs.replace(fault, inputs=[[1, 2, 3]]), ADAPTERS)) is None


ENGINE = """
import os
from serve import InEnvironment, serve

def compile(folder):
    print("noise from the engine")
    text = (folder / "model.onnxtxt").read_text()
    if "Sin" in text:
        raise NotImplementedError("no Sin")
    return (lambda arrays: os.abort()) if "Cos" in text else lambda arrays: [-arrays[0]]

runtime = InEnvironment(__file__)
if __name__ == "__main__":
    serve(compile)
"""


def test_an_engine_in_another_process_answers_declines_and_crashes(tmp_path, monkeypatch):
    (tmp_path / "on_toy.py").write_text(ENGINE)
    (tmp_path / "serve.py").write_text((ADAPTERS / "serve.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    runtime, x = IsolatedRuntime("on_toy:runtime", target="onnx"), torch.ones(2)

    def call(function):
        return exporter.export(function, (x,), target="onnx").compile(runtime, {"python": sys.executable})(x)

    assert call(torch.neg).tolist() == [-1, -1]
    with pytest.raises(Declined, match="no Sin"):
        call(torch.sin)
    with pytest.raises(RuntimeCrash, match="SIGABRT"):
        call(torch.cos)
    assert call(torch.neg).tolist() == [-1, -1]
    runtime.close()
