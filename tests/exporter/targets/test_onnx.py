"""The ONNX target: every operation on both runtimes, and the form of the files."""

import numpy as np
import onnx
import onnxruntime
import pytest

from exporter import ir
from exporter.errors import RuntimeFailure, UsageError
from exporter.runtimes import get_runtime, runtimes_for
from exporter.targets import get_target
from exporter.targets.base import Entry
from tests.exporter.targets import ir_cases
from tests.exporter.targets.ir_cases import BF16, BOOL, CASES, F32, I64, artifact_of

TARGET = get_target("onnx")
ORT, REFERENCE, OPENVINO = (get_runtime(name, "onnx") for name in runtimes_for(TARGET.name))


def graph_of(function, **types):
    """A shape may hold names of symbols."""
    graph = ir.Graph()
    for name, (shape, dtype) in types.items():
        sizes = [graph.scope.declare(it, example=3) if isinstance(it, str) else it for it in shape]
        graph.add_input(ir.TensorType(tuple(sizes), dtype), name)
    with ir.building(graph, ir.Origin("net.py", 7, "block.0", "aten.mul.Tensor")):
        graph.outputs = ir.as_values(function(*graph.inputs))
    return graph


def model_of(artifact):
    return onnx.load_from_string(artifact.read("model.onnx"))


def operators(artifact):
    return [node.op_type for node in model_of(artifact).graph.node]


@pytest.mark.parametrize("group", CASES)
def test_onnxruntime_agrees_with_the_interpreter(group):
    ir_cases.check(TARGET, ORT, CASES[group], {"threads": "1"})


def _breaks_the_reference(case):
    # Its ConvTranspose mixes up groups, and its MaxPool raises on a window of NaN.
    return ("'groups': 2" in case.name and case.inputs[0].shape[0] != "n") or case.name.startswith(
        "pools ((2,)"
    )


@pytest.mark.parametrize("group", CASES)
def test_the_reference_agrees_with_the_interpreter(group):
    ir_cases.check(TARGET, REFERENCE, [case for case in CASES[group] if not _breaks_the_reference(case)])


def test_any_names_and_any_results_work():
    odd = 'a "b"\n.é/{0}'
    graph = graph_of(
        lambda x, _, __: [y := ir.exp(x), y, x, ir.constant([1.0, 2.0], F32)],
        **{odd: ((2,), F32), "unused": ((1,), I64), "exp_0": ((), BOOL)},
    )
    names = ["out 0", "identity_1", "out.2", "constant_1"]
    files = TARGET.emit(Entry(graph, names))
    session = onnxruntime.InferenceSession(files["model.onnx"])
    assert [it.name for it in session.get_inputs()] == [odd, "unused", "exp_0"]
    x = np.float32([0, 1])
    results = session.run(names, {odd: x, "unused": np.int64([0]), "exp_0": np.array(True)})
    np.testing.assert_allclose(results, [np.exp(x), np.exp(x), x, [1, 2]], rtol=1e-6)
    parsed = onnx.parser.parse_model(files["model.onnxtxt"]().decode())
    assert parsed.graph.input[0].name == odd


@pytest.mark.parametrize("rows", [40, 300_000], ids=["from memory", "from a file"])
def test_a_tied_weight_is_stored_once_and_never_copied(rows):
    def tied(ids, table):
        return ir.linear(ir.take(table, ids), table, transposed=True)

    graph = graph_of(tied, ids=((1, 2), I64), table=((rows, 32), F32))
    table = np.random.default_rng(0).random((rows, 32), np.float32)
    artifact = artifact_of(TARGET, graph, embedded={"table": table})
    (stored,) = artifact.files["model.onnx.data"]
    assert np.shares_memory(np.asarray(stored), table)
    assert len(artifact.read("model.onnx")) < 2000 and len(artifact.read("model.onnxtxt")) < 2000
    ids = np.int64([[3, 1]])
    for runtime in (ORT, REFERENCE):
        np.testing.assert_allclose(runtime.load(artifact, {})([ids])[0], table[ids] @ table.T, rtol=1e-5)


def test_stored_weights_may_have_any_layout_and_dtype():
    weights = {"a": np.arange(77).reshape(7, 11).T.astype(BF16.numpy), "b": np.arange(77).reshape(11, 7) > 9}
    graph = graph_of(lambda a, b: [ir.select(b, a, 0), a], a=((11, 7), BF16), b=((11, 7), BOOL))
    chosen, same = ORT.load(artifact_of(TARGET, graph, embedded=weights), {})([])
    assert (chosen == weights["a"] * weights["b"]).all() and (same == weights["a"]).all()


def test_a_program_may_have_no_results():
    artifact = artifact_of(TARGET, graph_of(lambda x: [], x=((2,), F32)))
    assert [runtime.load(artifact, {})([np.zeros(2, np.float32)]) for runtime in (ORT, REFERENCE)] == [[], []]


def test_nodes_keep_their_origin():
    (node,) = model_of(artifact_of(TARGET, graph_of(ir.exp, x=((2,), F32)))).graph.node
    recorded = {it.key: it.value for it in node.metadata_props}
    assert recorded == {"source": "net.py:7", "module": "block.0", "aten": "aten.mul.Tensor"}


def test_broadcasts_and_transposes_are_not_materialised():
    graph = graph_of(lambda x, y: (ir.swap_axes(x) @ x + y) * 2, x=(("n", 4), F32), y=((4,), F32))
    assert operators(artifact_of(TARGET, graph)) == ["Gemm", "Add", "Mul"]


def test_a_custom_call_is_a_node_of_its_own_domain():
    def call(x):
        config = {"gain": 1.5, "axes": (0, 1), "mode": "fast", "nested": [[1], None], "absent": None}
        return ir.custom_call("acme.ops::Warp", [x], [x.type], config)

    artifact = artifact_of(TARGET, graph_of(call, x=((2,), F32)))
    (node,) = model_of(artifact).graph.node
    assert (node.domain, node.op_type) == ("acme.ops", "Warp")
    attributes = {it.name: onnx.helper.get_attribute_value(it) for it in node.attribute}
    assert attributes == {"gain": 1.5, "axes": [0, 1], "mode": b"fast", "nested": b"[[1], null]"}
    with pytest.raises(RuntimeFailure, match="Warp"):
        ORT.load(artifact, {})


def test_a_symbol_may_come_from_a_result():
    def call(x):
        count = ir.cursor().graph.scope.declare("count", low=0)
        (found,) = ir.custom_call("Find", [x], [ir.TensorType((count,), F32)], {})
        return found, ir.iota(count + 1)

    nodes = model_of(artifact_of(TARGET, graph_of(call, x=((2,), F32)))).graph.node
    assert [list(node.input) for node in nodes if node.op_type == "Shape"] == [["y0"]]


def test_a_handle_feeds_the_next_run_and_leaves_the_argument_alone():
    executable = ORT.load(artifact_of(TARGET, graph_of(lambda x: x + 1, x=((2,), BF16))), {})
    start = np.zeros(4, BF16.numpy)[::2]
    handles = [executable.put(start)]
    for _ in range(3):
        handles = executable.run(handles)
    assert executable.get(handles[0]).tolist() == [3, 3] and not start.any()


def test_failures_and_bad_options_are_clear(capfd):
    artifact = artifact_of(TARGET, graph_of(ir.take, x=((2,), F32), at=((1,), I64)))
    for runtime in (ORT, REFERENCE):
        with pytest.raises(RuntimeFailure, match="out of"):
            runtime.load(artifact, {})([np.zeros(2, np.float32), np.int64([5])])
    for options in ({"threads": "many"}, {"optimization": "most"}, {"speed": "1"}):
        with pytest.raises(UsageError, match=next(iter(options))):
            ORT.load(artifact, options)
    assert capfd.readouterr() == ("", "")
