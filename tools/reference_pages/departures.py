"""The page of work-arounds and exactness rules."""

from __future__ import annotations

from collections.abc import Iterator

from exporter.departures import Departure, WorkAround
from exporter.targets import all_departures

from .markdown import code, document, prose

_INTRODUCTION = """\
A module departs from the plainest valid form only in the ways that are named here.

- An **exactness rule** applies where the target's specification promises less than PyTorch does.
- A **work-around** applies where a runtime falls short of the specification. What it writes is ordinary
  input for any engine. A test runs its reproducer without it, and fails once the runtime has been fixed.

The manifest lists those that shaped a module, under `exactness_rules` and `workarounds`. `--without NAME`
(`without=[...]`) switches one off, and [`--plain`](targets.md#plain-output) all. A
[profile](../how-to/custom-targets.md) that lacks an operation or a dtype under "Needs" gets the plain
form, with a notice. In each of these cases, the manifest's `may_differ` has the text under "Without it"."""


def _entry(departure: Departure) -> Iterator[str]:
    yield f"### {departure.name}"
    yield prose(departure.reason)
    facts = {"Written": prose(departure.writes), "Without it": f"{prose(departure.differs)}."}
    for target, names in departure.needs.items():
        facts[f"Needs on {code(target)}"] = ", ".join(map(code, names))
    if isinstance(departure, WorkAround):
        reproducer = departure.reproducer
        flags = [
            f"--target {reproducer.target} --runtime {departure.runtime}",
            *["--gradients"] * reproducer.gradients,
        ]
        flags += [f"--runtime-option {key}={value}" for key, value in reproducer.options.items()]
        facts["Seen in"] = f"{code(departure.runtime)} {departure.version}"
        facts["Seen in"] += f", only {reproducer.only}" if reproducer.only else ""
        facts["Reproducer"] = (
            f"{code(reproducer.model)} on {code(reproducer.inputs)}, with {code(' '.join(flags))}"
        )
        facts["Reproducer"] += "".join(
            f", {code(f'{key}={value}')}" for key, value in reproducer.export.items()
        )
    yield "\n".join(f"- {title}: {text}" for title, text in facts.items())


def page() -> str:
    blocks = [_INTRODUCTION]
    for title, is_workaround in (("Exactness rules", False), ("Work-arounds", True)):
        listed = (each for each in all_departures().values() if isinstance(each, WorkAround) == is_workaround)
        blocks += [f"## {title}", *(block for each in listed for block in _entry(each))]
    return document("Work-arounds and exactness rules", blocks)
