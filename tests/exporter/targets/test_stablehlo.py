import re
from dataclasses import replace

import numpy as np
import pytest

from exporter import ir
from exporter.artifact.manifest import Role
from exporter.errors import RuntimeUnavailable
from exporter.runtimes import get_runtime, runtimes_for
from exporter.targets import get_target
from tests.exporter.targets.ir_cases import BF16, CASES, F32, Case, artifact_of, check, graph_of, rand

TARGET = get_target("stablehlo")
XLA, INTERPRETER = (get_runtime(name, "stablehlo") for name in ("xla", "interpreter"))
# Compiling is what takes the time.
QUICK = {"xla_backend_optimization_level": "0"}


def text_of(function, *inputs, keep=()):
    graph, _ = graph_of([Case("case", function, inputs)])
    return artifact_of(TARGET, graph, keep).read("model.mlir").decode()


def operations(text):
    return re.findall(r'= "?stablehlo\.(\w+)', text)


def test_the_cases_cover_every_operation():
    graph, _ = graph_of([case for cases in CASES.values() for case in cases])
    untested = ir.OPS.keys() - {node.op.name for node in graph.walk()}
    tested_elsewhere = {"custom_call", "nonzero", "new_size", "require", "rescale"}
    assert {name for name in untested if ir.OPS[name].expand is None} == tested_elsewhere


@pytest.mark.parametrize("group", CASES)
def test_on_the_interpreter(group):
    check(TARGET, INTERPRETER, CASES[group])


@pytest.mark.parametrize(
    "group", [group for group in CASES if not re.search(r"-(f16|f64|i8|i16|i32)", group)]
)
def test_on_xla(group):
    common = [case for case in CASES[group] if case.inputs[0].dtype in (F32, BF16)]
    check(TARGET, XLA, common or CASES[group], QUICK)


def test_the_text_has_no_other_dialect():
    graph, _ = graph_of(CASES["elementwise-f32"] + CASES["dynamic"] + CASES["sort"])
    text = artifact_of(TARGET, graph).read("model.mlir").decode()
    assert set(re.findall(r'= "?(\w+)\.\w+', text)) == {"stablehlo"}


def test_a_product_absorbs_transposes_reshapes_and_widening():
    def scores(query, key):
        query, key = (ir.convert(it, F32) for it in (query, key))
        return ir.swap_axes(query, 1, 2) @ ir.transpose(key, (0, 2, 3, 1))

    heads = rand(2, 5, 3, 4, dtype=BF16)
    assert operations(text_of(scores, heads, heads)) == ["dot_general"]
    text = text_of(lambda x, w, b: ir.linear(x, w, b, transposed=True), rand(2, 3, 4), rand(5, 4), rand(5))
    assert operations(text) == ["dot_general", "broadcast_in_dim", "add"]
    assert "precision = [HIGHEST, HIGHEST]" in text


def test_a_whole_quotient_stays_whole_under_xlas_default_flags():
    cases = [it for it in CASES["liberties"] + CASES["dynamic"] if it.name.startswith("whole quotient")]
    check(TARGET, XLA, cases, {**QUICK, "xla_disable_hlo_passes": "none"})


def test_names_and_origins_stay_text():
    name = 'a", %b: tensor<f32>) -> é\n\\'
    graph = ir.Graph()
    x = graph.add_input(ir.TensorType((2,), F32), name)
    with ir.building(graph, ir.Origin("my \udcff model.py", 12, name, "aten.exp.default", backward=True)):
        graph.outputs = [ir.exp(x)]
    artifact = artifact_of(TARGET, graph)
    escaped = r"a\22, %b: tensor<f32>) -> \C3\A9\0A\\"
    text = artifact.read("model.mlir").decode()
    assert f'exporter.name = "{escaped}"' in text
    assert f'"gradient of {escaped}: aten.exp.default"' in text
    assert ' model.py":12:0' in text
    assert XLA.load(artifact, {})([np.zeros(2, np.float32)])[0].tolist() == [1, 1]


def test_embedded_values_are_not_arguments():
    graph, _ = graph_of([Case("case", ir.matmul, (rand(2, 30), rand(30, 20)))])
    weight = np.arange(600, dtype=np.float32).reshape(20, 30).T
    artifact = artifact_of(TARGET, graph, embedded={"x1": weight})
    x = np.ones((2, 30), np.float32)
    np.testing.assert_array_equal(XLA.load(artifact, {})([x])[0], x @ weight)


def test_kept_composites_are_whole_and_run():
    keep = ("attention", "softmax", "layer_norm", "top_k", "linear", "reduce_mean", "conv")
    merged = Case("merged", lambda x: ir.reduce_mean(ir.flatten(x)[1:], 0), (rand("n", "m"),))
    dynamic = [it for it in CASES["dynamic"] if it.name.startswith(("reduce", "sort", "matmul"))]
    cases = [*(it for it in CASES["layers"] if it.dtypes == {F32}), *dynamic, merged]
    for runtime in (XLA, INTERPRETER):
        check(TARGET, runtime, cases, keep=keep)
    text = text_of(lambda x: ir.gelu(ir.gelu(x, True), True), rand(3), keep=["gelu"])
    assert text.count('stablehlo.composite "exporter.gelu"') == 2
    assert text.count("func.func private") == 1
    assert "composite_attributes = {approximate = true}" in text


def test_a_custom_call_is_whole_and_no_runtime_pretends_to_run_it():
    def call(x):
        return ir.custom_call("my op", [x], [x.type], {"gain": 0.5, "axes": [1, 2], "mode": 'a"b'})

    graph, _ = graph_of([Case("case", call, (rand("n"),))])
    artifact = artifact_of(TARGET, graph)
    text = artifact.read("model.mlir").decode()
    assert 'custom_call @"my op"' in text
    assert r'{axes = [1, 2], gain = 5.000000e-01 : f64, mode = "a\22b"}' in text
    for name in runtimes_for(TARGET.name):
        with pytest.raises(RuntimeUnavailable, match="custom call"):
            get_runtime(name, "stablehlo").load(artifact, {})([np.zeros(3, np.float32)])


def test_an_updated_weight_is_donated_but_the_callers_array_is_left_alone():
    graph, _ = graph_of([Case("case", lambda x, total: [x * 2, total + x], (rand(64), rand(64)))])
    artifact = artifact_of(TARGET, graph, updates={1: "x1"})
    assert "tf.aliasing_output = 1" in artifact.read("model.mlir").decode()
    (x, total), (y, update) = artifact.manifest.inputs, artifact.manifest.outputs
    artifact.manifest = replace(
        artifact.manifest,
        inputs=(x, replace(total, role=Role.BUFFER)),
        outputs=(y, replace(update, role=Role.UPDATE, of=total.name)),
    )
    executable = XLA.load(artifact, {})
    memory = np.zeros(96, np.float32)
    start = memory[-memory.ctypes.data % 64 // 4 :][:64]  # Aligned, so that XLA does not copy it.
    x, total, seen = executable.put(np.ones(64, np.float32)), executable.put(start), []
    for _ in range(3):
        _, total = executable.run([x, total])
        seen.append(executable.get(total))
    assert [it[0] for it in seen] == [1, 2, 3]
    assert not start.any()
    _, unseen = executable.run([x, total])
    executable.run([x, unseen])
    assert unseen.is_deleted()
