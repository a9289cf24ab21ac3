"""Asks `export-mlir trace` to find each planted fault inside a model of at least 50 nodes.

The model is the generated example in which `tools.plant_faults --state FILE` found the fault, with more
layers before and after it. The answer is right when it names a node in whose export the planted code ran.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.expectations import load_expectations
from conformance.generator import numbered_case
from conformance.harness.work import Context
from conformance.jobs import Job
from conformance.suites.fuzz import suite
from exporter import ir
from exporter._support.stored import read_document
from exporter.cli import main as export_mlir

from .faults import FAULTS
from .plant_faults import STATE_VERSION
from .planting import Fault

REQUIRED_SHARE = 0.9
_SURROUNDINGS = """

class Surrounded(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("gain", torch.tensor(0.3))

    def forward(self, *args):
        gain = self.gain
        for _ in range(12):
            gain = gain.sin().cos()
        results = self.inner(*args)
        results = list(results) if isinstance(results, (tuple, list)) else [results]
        for _ in range(13):
            gain = gain.cos()
            results = [out * (gain / 0.75) if out.is_floating_point() else out for out in results]
        return *results, gain


model = Surrounded(model).train(model.training)
if "dynamic_shapes" in globals():
    dynamic_shapes = {f"args.{place}": axes for place, axes in enumerate(dynamic_shapes.values())}
"""


def _running_origin(arguments: Any) -> ir.Origin:
    node = getattr(arguments, "node", None) or getattr(getattr(arguments, "b", None), "node", None)
    return node.origin if isinstance(node, ir.Node) else ir.cursor().origin


def try_fault(fault: Fault, seed: int, number: int, folder: Path) -> tuple[dict[str, Any], set[str]]:
    """What trace printed, and the nodes that the fault touched in the whole model."""
    job = Job("fuzz", fault.target, seed=seed, expectations=load_expectations())
    with contextlib.closing(Context(job)) as context:
        case = numbered_case(seed, number, suite.space_of(job), context.avoids)
    file = folder / "surrounded.py"
    file.write_text(case.source + _SURROUNDINGS, encoding="utf-8")
    touched: set[str] = set()

    def noted(rule: Callable[..., Any], arguments: Any) -> Any:
        with contextlib.suppress(LookupError):  # A whole-graph pass is at no node.
            origin = _running_origin(arguments)
            if origin.file != "<string>":  # A reproducer's nodes have names of their own.
                touched.add(origin.fx_node)
        return fault.mutation(rule, arguments)

    words = ["trace", str(file), "--json", "--target", fault.target, "-o", str(folder / "reproducer")]
    printed = io.StringIO()
    planted = dataclasses.replace(fault, mutation=noted).planted()
    with planted, contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        export_mlir(words + ["--gradients"] * (case.recipe.mode == "gradients"))
    return json.loads(printed.getvalue()), touched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("state", type=Path)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="all by default")
    options = parser.parse_args()
    state = read_document(options.state, "JSON", STATE_VERSION)
    names, right, choices = options.faults or state["faults"], 0, []
    for name in names:
        if name not in state["found"]:
            print(f"{name:42} no example shows it")
            continue
        with tempfile.TemporaryDirectory() as folder:
            result, touched = try_fault(
                FAULTS[name], state["seed"], state["found"][name]["examples"] - 1, Path(folder)
            )
        found = result.get("divergence") or {}
        row = next((node for node in result.get("nodes", ()) if node["name"] == found.get("name")), None)
        is_right = row is not None and (row["name"] in touched or row["operator"] in touched)
        right += is_right
        choices.append(len(touched))
        answer = f"{found['aten']} ({found['cause']})" if found else result.get("error", "no node")
        print(
            f"{name:42} {len(result.get('nodes', ())):4} nodes  {'right' if is_right else 'WRONG'}  {answer}",
            flush=True,
        )
    touched_count = statistics.median(choices or [0])
    print(f"right for {right} of {len(names)}; a fault touches a median of {touched_count:g} nodes")
    raise SystemExit(0 if right >= REQUIRED_SHARE * len(names) else 1)


if __name__ == "__main__":
    main()
