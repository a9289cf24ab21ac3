import numpy as np
import pytest

from exporter import ir, passes

VECTOR = ir.TensorType((3,), ir.DType.F32)


@pytest.mark.parametrize("dtype", [ir.DType.F32, ir.DType.F64])
@pytest.mark.parametrize("name", ["erf", "erfc", "expm1", "log1p", "tanh", "logistic", "rsqrt", "atan2"])
def test_an_expansion_agrees_with_its_primitive(name, dtype):
    special = [0, -0.0, 1e-20, -1e-20, np.inf, -np.inf, np.nan]
    x = np.concatenate([np.linspace(-6, 6, 401), special]).astype(dtype.numpy)
    operands = np.broadcast_arrays(x[:, None], x[::-11]) if name == "atan2" else [x]
    types = [ir.TensorType(it.shape, dtype) for it in operands]
    actual, expected = (
        ir.interpret(ir.build(it, types), operands)[0] for it in (ir.OPS[name].expand, ir.OPS[name])
    )
    np.testing.assert_allclose(actual, expected, rtol=40 * dtype.finfo.eps)


def test_the_builder_refuses_mismatched_operands():
    with pytest.raises(ir.IRError, match="sizes 2 and 3 differ"):
        ir.build(lambda x: x + x[:2], [VECTOR])
    with pytest.raises(ir.IRError, match="f32 and i32 differ"):
        ir.build(lambda x: x + ir.convert(x, ir.DType.I32), [VECTOR])


def test_the_verifier_finds_a_use_before_its_definition():
    graph = ir.build(lambda x: ir.exp(-x), [VECTOR])
    graph.nodes.reverse()
    with pytest.raises(ir.IRError, match="not defined"):
        ir.verify(graph)


def test_optimising_folds_merges_and_prunes():
    def function(x):
        ir.sin(x)
        return ir.exp(x) * (ir.constant(2, x.dtype) - 1) + ir.exp(x)

    assert [node.op.name for node in passes.optimize(ir.build(function, [VECTOR])).nodes] == ["exp", "add"]


def test_folding_does_not_grow_a_constant():
    graph = passes.optimize(ir.build(lambda: ir.iota(200)[:, None] < ir.iota(200), []))
    assert max(node.attrs["value"].size for node in graph.nodes if node.op.name == "constant") == 200
