from exporter import ir
from exporter.passes.elementwise_groups import elementwise_groups


def groups_of(function, *shapes):
    graph = ir.build(function, [ir.TensorType(shape, ir.DType.F32) for shape in shapes])
    return graph, elementwise_groups(graph)


def names(group):
    return [node.op.name for node in group.nodes]


def test_broadcasts_become_reads_and_small_work_is_not_repeated():
    graph, (small, large) = groups_of(lambda x, y, z: ir.exp(y)[:, None] * x + z, (3, 4), (3,), (1, 4))
    assert (names(small), names(large)) == (["exp"], ["mul", "add"])
    reads = dict(large.reads.values())
    assert reads == {small.outputs[0]: (0,), graph.inputs[0]: (0, 1), graph.inputs[2]: (None, 1)}


def test_a_value_needed_later_is_one_more_result():
    def function(x):
        grown = ir.exp(x)
        return ir.tanh(grown) @ grown

    _, (group,) = groups_of(function, (3, 3))
    assert group.outputs == [node.output for node in group.nodes]


def test_a_group_never_waits_for_itself():
    def function(x):
        grown = ir.exp(x)
        return grown / ir.reduce_sum(grown, 1, keepdims=True)

    _, groups = groups_of(function, (3, 3))
    assert list(map(names, groups)) == [["exp"], ["div"]]


def test_a_broadcast_that_must_be_in_memory_is_a_loop():
    graph, (group,) = groups_of(lambda x: ir.broadcast(x, (2, 3)), (3,))
    assert (names(group), group.outputs) == (["broadcast"], graph.outputs)
