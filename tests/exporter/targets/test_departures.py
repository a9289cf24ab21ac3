"""Each work-around against its reproducer, and how departures are recorded and switched off."""

import pytest
import torch

import exporter
from exporter.departures import WorkAround
from exporter.errors import RuntimeFailure
from exporter.targets import all_departures

DEPARTURES = all_departures()
WORKAROUNDS = [
    pytest.param(it, id=name, marks=[pytest.mark.toolchain] * it.runtime.startswith("tpu"))
    for name, it in DEPARTURES.items()
    if isinstance(it, WorkAround)
]


def verdict_of(workaround, without):
    reproducer, names = workaround.reproducer, {}
    torch.manual_seed(
        len(without)
    )  # A result that a runtime leaves unwritten must not find the last one there.
    exec(reproducer.source, names)
    export = exporter.export_gradients if reproducer.gradients else exporter.export
    program = export(names["model"], names["example_inputs"], target=reproducer.target, without=without)
    assert workaround.name in (program.manifest.may_differ if without else program.manifest.workarounds)
    call = {"runtime": workaround.runtime, "options": reproducer.options}
    try:
        return exporter.check(program, names["model"], names["example_inputs"], **call).verdict
    except RuntimeFailure as error:
        return str(error)


@pytest.mark.parametrize("workaround", WORKAROUNDS)
def test_a_reproducer_passes_with_its_workaround_and_fails_without(workaround):
    assert verdict_of(workaround, ()) == "pass"
    assert verdict_of(workaround, [workaround.name]) != "pass", (
        f"{workaround.runtime} no longer has this fault of version {workaround.version}: remove the work-around"
    )
