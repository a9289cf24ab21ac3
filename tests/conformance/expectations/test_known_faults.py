"""Each known fault of a built-in runtime still shows in its reproducer."""

import contextlib
import re
import tomllib

import pytest
import torch

from conformance.harness import oracle
from conformance.harness.work import Context
from conformance.jobs import Job
from exporter.runtimes import BUILT_IN
from tests.paths import ROOT

FAULTS = tomllib.loads((ROOT / "conformance/expectations/known_faults.toml").read_text())["expect"]


def listed(value):
    return value if isinstance(value, list) else [value]


def cases():
    for number, fault in enumerate(FAULTS):
        for runtime in listed(fault["when"]["runtime"]):
            marks = [pytest.mark.toolchain] * runtime.startswith(("tosa", "tpu"))
            yield pytest.param(fault, runtime, id=f"{number}-{runtime}", marks=marks)


@pytest.mark.parametrize(("fault", "runtime"), list(cases()))
def test_a_known_fault_shows_in_its_reproducer(fault, runtime, monkeypatch):
    if runtime == "openvino":  # Its kernels, and their faults, depend on the processor.
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    source, names = fault["reproducer"], {}
    stated = re.search(r"--target ([\w-]+)", source)
    target = stated[1] if stated else fault["when"].get("target", BUILT_IN[runtime][0])
    torch.manual_seed(0)
    exec(source, names)
    mode = "gradients" if "--gradients" in source else "forward"
    verdicts = listed(fault["verdict"])
    job = Job("models", target, runtime, timeout=10 if "timeout" in verdicts else 300)
    with contextlib.closing(Context(job)) as context:
        outcome = oracle.judge(oracle.Case(names["model"], names["example_inputs"], mode=mode), context)
    assert outcome.verdict.value in verdicts, (
        f"{runtime} may have been fixed: {fault['reason']}\n{outcome.detail}"
    )
