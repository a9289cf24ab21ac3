import pytest
import torch

import exporter
from exporter import ir, passes
from exporter.errors import UnsupportedError
from exporter.passes.manager import VERIFY_VARIABLE
from exporter.targets import TARGET_NAMES, get_target
from exporter.targets.stablehlo import StableHLO
from exporter.targets.translate import legalization


def graph():
    return ir.build(lambda x: ir.exp(x) + ir.exp(x), [ir.TensorType((3,), ir.DType.F32)])


def test_each_pass_is_logged_with_the_nodes_that_it_leaves():
    log = []
    passes.run_passes(passes.OPTIMIZATIONS, graph(), log)
    assert [(run.name, run.nodes) for run in log] == [
        ("simplify", 3),
        ("merge-subexpressions", 2),
        ("remove-dead-code", 2),
    ]


def test_the_tests_verify_after_each_pass_and_name_the_one_that_breaks_the_graph(monkeypatch):
    broken = passes.Pass(
        "drop-first", lambda old: ir.Graph(old.scope, old.inputs, old.nodes[1:], old.outputs)
    )
    with pytest.raises(ir.IRError, match="after the pass drop-first"):
        passes.run_passes([broken], graph())
    monkeypatch.delenv(VERIFY_VARIABLE)
    unverified = passes.run_passes([broken], graph())
    with pytest.raises(ir.IRError, match="not defined before"):
        legalization(get_target("onnx"))[-1].run(unverified)


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_no_two_passes_of_a_target_share_a_name(name):
    target = get_target(name)
    names = [
        step.name for step in (*passes.OPTIMIZATIONS, *legalization(target), *target.late_passes(frozenset()))
    ]
    assert len(names) == len(set(names))


def _is_long(graph):
    return graph.inputs[0].shape[0] > 4


def test_a_guard_from_a_late_pass_is_in_the_manifest_and_one_from_emit_is_an_error():
    class InPass(StableHLO):
        def late_passes(self, keep):
            return [passes.Pass("ask", lambda graph: _is_long(graph) and graph), *super().late_passes(keep)]

    class InEmit(StableHLO):
        def emit(self, entry):
            _is_long(entry.graph)
            return super().emit(entry)

    def export(target):
        return exporter.export(
            torch.exp, (torch.ones(6),), dynamic_shapes=({0: torch.export.Dim("n")},), target=target
        )

    assert ["lt", 4, "n"] in export(InPass()).manifest.guards
    with pytest.raises(ir.IRError, match="after the guards were frozen"):
        export(InEmit())


def test_a_subclass_of_a_built_in_target_can_decline_operations():
    class Fewer(StableHLO):
        def supports(self, node):
            return node.op.name not in ("tanh", "sin") and super().supports(node)

    args = (torch.randn(3),)
    program = exporter.export(torch.tanh, args, target=Fewer())
    assert "stablehlo.tanh" not in program.text and exporter.check(program, torch.tanh, args).passed
    with pytest.raises(UnsupportedError, match="has no sin"):
        exporter.export(torch.sin, args, target=Fewer())
