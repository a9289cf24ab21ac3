import inspect

import pytest

from exporter import ir
from exporter.ir import Trait
from exporter.targets.rules import RuleTable
from tests.exporter.targets.ir_cases import CASES, graph_of

VECTOR = ir.TensorType((3,), ir.DType.F32)


def node_of(function, *types):
    return ir.build(function, types).nodes[-1]


def test_all_lists_the_public_names():
    public = {name for name, item in vars(ir).items() if name[0] != "_" and not inspect.ismodule(item)}
    assert set(ir.__all__) == public | {"sizes"}


@pytest.mark.parametrize("internal", [False, True])
def test_a_second_operation_of_one_name_is_refused(internal):
    first = ir.OPS["add"]
    with pytest.raises(ir.IRError, match="already an operation named 'add'"):
        ir.Op("add", lambda x, y: x, internal=internal)
    assert ir.OPS["add"] is first


def test_internal_operations_and_variants_stay_out_of_the_ir():
    before = dict(ir.OPS)
    twice = ir.Op("twice", lambda x: x, lambda x: 2 * x, internal=True)
    variant = ir.OPS["sort"].variant(Trait.NARROWED)
    assert before == ir.OPS and node_of(twice, VECTOR).is_a("twice")
    assert (variant.name, variant.variant_of) == ("sort", ir.OPS["sort"])
    assert variant.traits == {Trait.INT64_RESULT, Trait.NARROWED}


def test_a_misspelt_name_is_an_error_wherever_it_is_matched():
    node = node_of(ir.exp, VECTOR)
    for match in (
        lambda: node.is_a("exp", "epx"),
        lambda: node.output.made_by("epx"),
        lambda: ir.op_names("exp", "epx"),
        lambda: ir.OpTable(epx=1),
        lambda: RuleTable()("epx")(print),
    ):
        with pytest.raises(ir.IRError, match="no operation named 'epx'"):
            match()


def test_a_table_refuses_a_second_entry():
    table = RuleTable()
    table("exp")(print)
    for register in (
        lambda: table("exp")(repr),
        lambda: table.update(exp=repr),
        lambda: RuleTable(table, table),
    ):
        with pytest.raises(ir.IRError, match="already has an entry for the operation 'exp'"):
            register()
    assert table["exp"].emit is print


def test_support_follows_from_a_rules_dtypes_and_condition():
    table = RuleTable(wider={ir.DType.F16: ir.DType.F32})
    table("exp", dtypes={ir.DType.F32}, when=lambda node: node.output.rank == 1)(print)

    def supports(function, shape, dtype):
        return table.supports(node_of(function, ir.TensorType(shape, dtype)))

    assert supports(ir.exp, (3,), ir.DType.F32) and supports(ir.exp, (3,), ir.DType.F16)
    assert not supports(ir.exp, (3,), ir.DType.F64)
    assert not supports(ir.exp, (3, 3), ir.DType.F32)
    assert not supports(ir.log, (3,), ir.DType.F32)


def test_every_operation_states_its_meaning_and_its_true_signature():
    assert all(op.doc and op.signature for op in ir.OPS.values())
    assert all(op.expand for op in ir.OPS.values() if op.composite)
    signatures = {op: inspect.signature(eval(f"lambda {op.signature}: None")) for op in ir.OPS.values()}
    graph, _ = graph_of([case for cases in CASES.values() for case in cases])
    for node in graph.walk():
        signatures[node.op].bind(*node.inputs, **node.attrs)
        assert node.has(Trait.SOURCE) == (not node.inputs)
        if node.has(Trait.ELEMENTWISE):
            assert all(value.rank == node.output.rank for value in node.inputs)
        if node.has(Trait.INT64_RESULT):
            assert node.outputs[-1].dtype is ir.DType.I64
