"""ONNX as other engines expect it: its own operators, any opset, half types, profiles and one file."""

import collections
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import exporter
from conformance.suites.models.build import build
from exporter.errors import UnsupportedError, UsageError
from exporter.targets.onnx.opsets import NEWEST

NAN, INF = float("nan"), float("inf")
IMAGE = (1, 4, 6, 6)


def model_of(program):
    return onnx.load_from_string(program.artifact.read("model.onnx"))


def operators(program):
    return [node.op_type for node in model_of(program).graph.node]


def checked(model, *inputs, kwargs=None, runtimes=("onnxruntime", "openvino"), **options):
    program = exporter.export(model, inputs, kwargs, target="onnx", **options)
    for runtime in runtimes:
        report = exporter.check(program, model, inputs, kwargs, runtime=runtime)
        assert report.passed, f"{runtime}\n{report}"
    return program


def cnn():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(16)
    norm.running_mean.normal_()
    return nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 16, 3), norm, nn.ReLU(), nn.MaxPool2d(2)
    ).eval()


def test_a_cnn_is_right_on_openvino_and_plainly_three_nodes():
    checked(cnn(), torch.randn(IMAGE))
    assert operators(checked(cnn(), torch.randn(IMAGE), plain=True)) == ["Conv", "Relu", "MaxPool"]


EXACT = {
    "LeakyRelu": nn.LeakyReLU(0.2), "HardSwish": nn.Hardswish(), "Softsign": nn.Softsign(),
    "Atan": torch.atan,
    "Sinh": torch.sinh, "Asinh": torch.asinh, "Pad": nn.ReflectionPad2d((1, 2, 0, 3)), "PRelu": nn.PReLU(4),
    "Resize": nn.Upsample(scale_factor=2), "Split": lambda x: x.split([1, 3], 1), "Gather": lambda x: x[:, 2],
    "ReduceMean": lambda x: x.mean((2, 3), keepdim=True),
}  # fmt: skip
ONLY_PLAIN = {
    "Relu": nn.ReLU(), "Clip": nn.ReLU6(), "Sigmoid": nn.Sigmoid(), "Elu": nn.ELU(0.5),
    "Softplus": nn.Softplus(),
    "Mish": nn.Mish(), "HardSigmoid": nn.Hardsigmoid(), "Sign": torch.sign, "MaxPool": nn.MaxPool2d(2),
    "GroupNormalization": nn.GroupNorm(2, 4), "RMSNormalization": nn.RMSNorm(6), "IsInf": torch.isinf,
}  # fmt: skip


@pytest.mark.parametrize("operator", [*EXACT, *ONLY_PLAIN])
def test_a_layer_is_its_own_operator(operator):
    torch.manual_seed(0)
    model = (EXACT | ONLY_PLAIN)[operator]
    assert operators(checked(model, torch.randn(IMAGE), plain=operator in ONLY_PLAIN)) == [operator]


@pytest.mark.parametrize("operator", ONLY_PLAIN)
def test_the_default_keeps_special_values(operator):
    x = torch.linspace(-3, 3, 144).view(IMAGE).clone()
    x[0, 0, 0, :4] = torch.tensor([NAN, INF, -INF, -30])
    # OpenVINO's Exp of NaN is infinite.
    takes_exp = operator in ("Sigmoid", "Elu", "Softplus", "Mish")
    checked(ONLY_PLAIN[operator], x, runtimes=("onnxruntime", "openvino")[: 2 - takes_exp])


def test_a_group_norm_with_a_large_mean_is_accurate():
    x = torch.tensor([-1.0, 1.0, -0.25, 0.25]).repeat(36).view(IMAGE) + 1024
    program = exporter.export(nn.GroupNorm(2, 4), (x,), target="onnx")
    assert "GroupNormalization" in operators(program)
    torch.testing.assert_close(program.compile()(x), F.group_norm(x.double(), 2).float())


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_is_one_operator_and_right_at_far_points(mode, padding):
    torch.manual_seed(0)
    grid = torch.randn(1, 4, 5, 2)
    grid[0, 0, :, 0] = torch.tensor([NAN, INF, -INF, 50, -7.3])
    for corners in (False, True):

        def sample(x, grid, corners=corners):
            return F.grid_sample(x, grid, mode, padding, corners)

        # The work-around `reflected-points` expands these.
        is_expanded = padding == "reflection" or (mode, padding) == ("bicubic", "border")
        assert operators(checked(sample, torch.randn(IMAGE), grid)).count("GridSample") == 1 - is_expanded


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_one_node_at_a_real_size(layer, both_ways):
    torch.manual_seed(0)
    model = layer(128, 256, 2, batch_first=True, bidirectional=both_ways).eval()
    assert operators(checked(model, torch.randn(2, 8, 128))).count(layer.__name__) == 2
    found = operators(checked(model, torch.randn(2, 8, 128), plain=True))
    assert found.count(layer.__name__) == 2 and len(found) <= 12


def test_nan_goes_through_an_lstm():
    x = torch.randn(4, 2, 3)
    x[2, 0, 0] = NAN
    start, spoiled = torch.zeros(2, 2, 5), nn.LSTM(3, 5)
    start[1, 1, 0] = spoiled.weight_hh_l0.data[0, 0] = NAN
    checked(nn.LSTM(3, 5, 2, bidirectional=True), torch.cat([x, x * 0 + 1, torch.ones(4, 1, 3)], 1))
    checked(nn.GRU(3, 5, bidirectional=True), x, start)
    assert exporter.export(spoiled, (x[:, 1:],), target="onnx").compile()(x[:, 1:])[0][-1].isnan().all()


def test_a_forward_pass_may_differentiate_a_recurrent_layer_twice():
    class Curvature(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(2, 2)

        def forward(self, x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.gru(self.gru(x)[0])[0].sum(), x, create_graph=True)
            return torch.autograd.grad((slope * slope).sum(), x)[0]

    checked(Curvature(), torch.randn(3, 1, 2), runtimes=["onnxruntime"])


def test_constant_weights_reach_their_product_directly():
    model, kwargs = build("albert")
    graph = model_of(checked(model, kwargs=kwargs)).graph
    stored = {tensor.name for tensor in graph.initializer}
    assert not [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in stored]
    assert sum(node.op_type == "MatMul" and node.input[1] in stored for node in graph.node) > 2


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("llama", (2, 5, 4)),
        ("gptj", (2, 0, 4)),
        ("gpt-neox", (2, 0, 2)),
        ("gemma2", (2, 9, 4)),
        ("t5", (6, 12, 0)),
    ],
)
def test_plain_output_has_the_operators_of_a_transformer(name, counts):
    model, kwargs = build(name)
    model.set_attn_implementation("eager")
    found = collections.Counter(operators(checked(model, kwargs=kwargs, plain=True)))
    assert (found["Attention"], found["RMSNormalization"], found["RotaryEmbedding"]) == counts


def test_angles_that_differ_between_the_halves_are_no_rotary_embedding():
    def rotate(x, cos, sin):
        return x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin

    program = checked(rotate, torch.randn(1, 2, 3, 4), *torch.randn(2, 1, 1, 3, 4), plain=True)
    assert "RotaryEmbedding" not in operators(program)


def test_a_hidden_attention_row_is_zero_on_every_engine():
    mask = torch.tensor([[False, False, False], [True, False, True], [True, True, True]])
    checked(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), torch.randn(1, 2, 3, 4), mask)


@pytest.mark.parametrize("precision", ["f16", "bf16", None])
def test_a_half_model_computes_in_half(precision):
    model, kwargs = build("bert", "float32" if precision else "float16")
    program = checked(model, kwargs=kwargs, precision=precision, runtimes=["onnxruntime"])
    graph = onnx.shape_inference.infer_shapes(model_of(program)).graph
    types = {it.name: it.type.tensor_type.elem_type for it in (*graph.value_info, *graph.output)}
    half = onnx.TensorProto.BFLOAT16 if precision == "bf16" else onnx.TensorProto.FLOAT16
    assert {types[node.output[0]] for node in graph.node if node.op_type in ("MatMul", "Gemm")} == {half}
    assert operators(program).count("Cast") <= 3


def test_a_widening_that_the_model_asks_for_stays():
    program = checked(lambda x: x.float().softmax(0).half(), torch.randn(4).half())
    assert operators(program) == ["Cast", "Softmax", "Cast"]


@pytest.mark.parametrize("target", ["onnx", "stablehlo", "linalg"])
def test_a_float32_model_gives_a_graph_without_float64(target):
    def sums(x):
        return x.cumsum(0), x.mean(0), x[:400, 0] + torch.arange(0, 40, 0.1)

    model = nn.Linear(2, 2)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(3, 2)
    programs = [
        exporter.export(sums, (torch.ones(70_000, 2),), target=target),
        exporter.export_train_step(model, F.mse_loss, optimizer, (x,), x, target=target),
    ]
    for program in programs:
        assert not any(word in program.text for word in ("f64", "double", "to: int = 11"))
    kept = exporter.export(lambda x: x.cumprod(0), (x,), target=target)
    assert "float64-kernels" in kept.manifest.exactness_rules


def test_a_dynamic_cumsum_is_accurate_at_any_length():
    run = exporter.export(
        lambda x: x.cumsum(0), (torch.ones(5),), target="onnx", dynamic_shapes=({0: "n"},)
    ).compile()
    for length in (1, 64, 65, 300_000):
        torch.testing.assert_close(run(x := torch.full([length], 0.1)), x.cumsum(0), rtol=3e-6, atol=0)


def assorted(x, places):
    rows = x.index_put((places,), x[:3] * 2).sort(1).values
    image = (
        F.max_pool2d(x[None, None], 2, 1, dilation=2),
        F.grid_sample(x[None, None], x.view(1, 2, 4, 2), align_corners=True),
    )
    return (
        F.gelu(rows).amax(0),
        x.mean(1),
        F.group_norm(x[None], 2),
        (places - 7) % 3,
        places.fmod(-3),
        *image,
    )


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("opset", range(17, NEWEST + 1))
def test_every_opset_is_valid_and_has_the_lowest_ir_version(opset, plain):
    torch.manual_seed(0)
    inputs = torch.randn(4, 4), torch.tensor([3, 0, 2] if plain else [3, 0, 3])
    runtime = "onnxruntime" if opset <= 26 else "onnx-reference"
    program = checked(assorted, *inputs, runtimes=[runtime], plain=plain, target_options={"opset": opset})
    model = model_of(program)
    onnx.checker.check_model(model, full_check=True)
    assert [it.version for it in model.opset_import] == [opset]
    assert model.ir_version == onnx.helper.OP_SET_ID_VERSION_MAP["ai.onnx", opset]
    assert not [it for it in model.graph.node if it.op_type == "Mod" and it.attribute]


def test_what_an_opset_lacks_and_bad_options_are_refused():
    whole = (torch.arange(3),)
    with pytest.raises(UnsupportedError, match="from opset 18"):
        exporter.export(lambda x: x & 5, whole, target="onnx", target_options={"opset": 17})
    for target, given, problem in [
        ("onnx", {"opset": 16}, "from 17 to"),
        ("onnx", {"opsets": 17}, "opset, single_file"),
        ("linalg", {"opset": 17}, "no target options"),
    ]:
        with pytest.raises(UsageError, match=problem):
            exporter.export(torch.neg, whole, target=target, target_options=given)


def test_a_single_file_runs_alone_and_external_data_is_aligned(tmp_path):
    model, x = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 20)), torch.randn(2, 3, 20)
    checked(model, x, target_options={"single_file": True}).save(tmp_path)
    assert not (tmp_path / "model.onnx.data").exists()
    session = onnxruntime.InferenceSession((tmp_path / "model.onnx").read_bytes())
    np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], model(x).detach(), atol=1e-5)
    stored = model_of(checked(model, x)).graph.initializer
    assert [int(it.value) for tensor in stored for it in tensor.external_data if it.key == "offset"] == [
        0,
        4096,
    ]


def test_the_specification_alone_settles_sorts_scatters_and_casts():
    def model(x, places):
        written = torch.zeros(3).scatter(0, places, x.nan_to_num(1, 2, 3))
        return x.sort().values, x.topk(3).values, x.topk(5, largest=False).values, written

    x = torch.tensor([1.0, NAN, INF, -INF, NAN, 0.5])
    graph = model_of(checked(model, x, torch.tensor([0, 2, 0, 0, 2, 2]))).graph
    scatters = [node for node in graph.node if node.op_type.startswith("Scatter")]
    assert scatters and all("reduction" in [it.name for it in node.attribute] for node in scatters)
    assert operators(checked(lambda x: x.to(torch.uint8), torch.tensor([-1.0, 300.0]))) == ["Cast", "Cast"]


def test_top_k_never_gets_a_count_of_zero():
    def positive(x):
        return x[x > 0].sort().values

    program = exporter.export(positive, (torch.ones(3),), target="onnx", plain=True)
    model = model_of(program)
    counts = [node.input[1] for node in model.graph.node if node.op_type == "TopK"]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, counts))
    values, count = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": -np.ones(3, "f")})
    assert values.shape == (0,) and count.tolist() == [1]


def profile(tmp_path, names, more=""):
    path = tmp_path / "chip.toml"
    path.write_text(f'target = "onnx"\nops = {sorted(names)}\n{more}')
    return path


def test_a_profile_without_a_workarounds_operators_gets_the_plain_form_and_a_notice(tmp_path):
    path = profile(tmp_path, ["Relu", "MaxPool"], "[target_options]\nopset = 19")
    model, x = nn.Sequential(nn.MaxPool2d(2), nn.ReLU()), (torch.randn(IMAGE),)
    program = exporter.export(model, x, target=path)
    assert operators(program) == ["MaxPool", "Relu"] and exporter.check(program, model, x).passed
    assert any("in place of nan-in-extremes" in notice for notice in program.manifest.notices)
    assert model_of(program).opset_import[0].version == 19
    assert (
        model_of(exporter.export(model, x, target=path, target_options={"opset": 20})).opset_import[0].version
        == 20
    )


def test_a_profile_needs_no_transpose_for_a_linear_layer(tmp_path):
    program = exporter.export(
        nn.Linear(4, 3), (torch.randn(2, 2, 4),), target=profile(tmp_path, ["MatMul", "Add"])
    )
    assert operators(program) == ["MatMul", "Add"]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_profile_gives_a_right_program_or_a_refusal(seed, tmp_path):
    def model(x):
        return x.sign() + torch.where(x > 0, x, x * x).abs().clamp(max=2)

    common = [
        "Add", "Sub", "Mul", "Cast", "Greater", "Less", "Where", "Sign", "Abs", "Neg", "Min", "Max", "Not",
        "And", "Or", "Equal", "IsNaN", "Xor",
    ]  # fmt: skip
    names, x = random.Random(seed).sample(common, 14), (torch.randn(5),)
    try:
        program = exporter.export(model, x, target=profile(tmp_path, names))
    except UnsupportedError as error:
        assert "chip has no" in str(error)
    else:
        assert set(operators(program)) <= set(names) and exporter.check(program, model, x).passed


def test_prelu_multiplies_a_zero_by_any_slope():
    x, slopes = torch.tensor([[0.0, 0.0, -1.0, 2.0]]), torch.tensor([INF, NAN, 0.5, INF])
    assert F.prelu(x, slopes)[0, :2].isnan().all()
    checked(F.prelu, x, slopes)
    checked(lambda x: F.prelu(x, slopes), x)
    checked(lambda x: F.leaky_relu(x, INF), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, y: x.permute(1, 2, 0) @ y,
        lambda x, y: y.t() @ x.permute(1, 0, 2),
        lambda x, y: F.linear(x.permute(1, 2, 0), y.t(), y[0]),
    ],
)
def test_a_half_product_of_a_transposed_batch(product, dtype):
    checked(product, torch.randn(2, 3, 4).to(dtype), torch.randn(2, 5).to(dtype), runtimes=["onnxruntime"])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_plain_softmax_of_a_hidden_row_is_zero(axis):
    scores = torch.tensor([[-INF, -INF], [-INF, 1.0]])
    checked(lambda x: torch.ops.aten._safe_softmax(x, axis), scores, plain=True)
