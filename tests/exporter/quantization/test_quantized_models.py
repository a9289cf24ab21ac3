"""Models that their users have quantised, and those that `quantize=` does."""

import copy
import functools
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torchao import quantization as torchao
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import exporter
from conformance.suites.models.build import build
from exporter.errors import UnsupportedError, UsageError
from exporter.frontend.modelfile import load_model_file

pytestmark = pytest.mark.filterwarnings("ignore")
TARGETS = ("stablehlo", "onnx", "linalg", "tosa")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 1)
        )
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu().mean((2, 3)))


def images(count=2):
    return torch.randn(count, 3, 8, 8)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32)).eval()


def int8_net(target, **options):
    torch.manual_seed(0)
    model, x = Net().eval(), images()
    calibration = [(images(),) for _ in range(8)]
    return (
        exporter.export(model, (x,), quantize="int8", calibration=calibration, target=target, **options),
        model,
        x,
    )


def passes(program, model, *args, **keywords):
    report = exporter.check(program, model, args, **keywords)
    assert report.passed, str(report)
    return report


def onnx_operators(program):
    return {node.op_type for node in onnx.load_from_string(program.artifact.read("model.onnx")).graph.node}


def size_of(program, folder):
    program.save(folder)
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".data", ".safetensors"))


CONFIGS = {
    "int8": lambda: torchao.Int8WeightOnlyConfig(),
    "int4": lambda: torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(32)),
    "dynamic": lambda: torchao.Int8DynamicActivationIntxWeightConfig(),
    "float8": lambda: torchao.Float8WeightOnlyConfig(),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("config", CONFIGS)
def test_the_tensors_of_torchao(config, target):
    model, x = mlp(), torch.randn(3, 64)
    torchao.quantize_(model, CONFIGS[config]())
    passes(exporter.export(model, (x,), target=target), model, x, other_inputs=[(x.flip(1) * 3,)])


class Halves(torch.Tensor):
    """The sum of two tensors, which takes part only in dispatch."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, one, other):
        self = torch.Tensor._make_wrapper_subclass(cls, one.shape, one.stride(), dtype=one.dtype)
        self.one, self.other = one, other
        return self

    def __tensor_flatten__(self):
        return ["one", "other"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Halves(**parts)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.is_view:
            return Halves(func(args[0].one, *args[1:]), func(args[0].other, *args[1:]))
        return func(*(x.one + x.other if isinstance(x, Halves) else x for x in args), **kwargs or {})


def test_any_subclass_that_can_be_flattened():
    model, x = nn.Linear(4, 3).eval(), torch.randn(2, 4)
    model.weight = nn.Parameter(Halves(torch.randn(3, 4), torch.randn(3, 4)))
    program = exporter.export(model, (x,))
    assert {"weight.one", "weight.other"} <= program.artifact.weights.keys()
    passes(program, model, x)
    with pytest.raises(UnsupportedError, match="its gradient cannot be exported"):
        exporter.export_gradients(model, (x,))


@pytest.mark.parametrize("target", TARGETS)
def test_a_pt2e_graph(target):
    torch.manual_seed(0)
    x, quantizer = images(), x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = quantize_pt2e.prepare_pt2e(torch.export.export(Net().eval(), (x,)).module(), quantizer)
    prepared(x)
    model = quantize_pt2e.convert_pt2e(prepared)
    passes(exporter.export(model, (x,), target=target), model, x, other_inputs=[(images() * 4,)])


@pytest.mark.parametrize("target", TARGETS)
def test_quantize_dynamic(target):
    model, x = ao.quantize_dynamic(mlp()), torch.randn(3, 64)
    passes(exporter.export(model, (x,), target=target), model, x, other_inputs=[(x.abs(),)])


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_quantisation_aware_training(version, target):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)
    model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub())
    model.qconfig = ao.get_default_qat_qconfig("x86", version)
    model, x, labels = ao.prepare_qat(model), images(4), torch.arange(4)
    model(x)
    passes(exporter.export_gradients(model, (x,), target=target), model, x, other_inputs=[(images(4) * 2,)])
    training = {"loss_fn": nn.functional.cross_entropy, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    program = exporter.export_train_step(model, **training, args=(x,), labels=labels, target=target)
    passes(program, model, x, **training, labels=labels, steps=3)


def test_the_training_of_torchao():
    from torchao.quantization import qat

    model, x = mlp().train(), torch.randn(3, 64)
    torchao.quantize_(model, qat.QATConfig(CONFIGS["dynamic"](), step="prepare"))
    passes(exporter.export_gradients(model, (x,)), model, x)


@pytest.mark.parametrize(
    ("target", "runtime", "wanted"),
    [
        ("onnx", None, "DequantizeLinear"),
        ("onnx", "onnx-reference", "QuantizeLinear"),
        ("onnx", "openvino", "QuantizeLinear"),
        ("stablehlo", None, "xi8>) -> tensor<2x8x8x8xi32>"),
        ("stablehlo", "iree", "xi8>) -> tensor<2x5xi32>"),
        ("linalg", None, "tensor<2x8x8x8xi32>"),
        ("tosa", None, "tosa.rescale"),
        ("ethos-u", None, "tosa.table"),
    ],
)
def test_int8_in_the_native_form(target, runtime, wanted):
    program, model, x = int8_net(target)
    before = copy.deepcopy(model.state_dict())
    (cost,) = passes(program, model, x, runtime=runtime, other_inputs=[(images() * 3,)]).costs
    assert wanted in program.text and 3 < cost.decibels < 60
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())


def test_onnx_runtime_fuses_into_integer_kernels(tmp_path):
    import onnxruntime

    def kernels(program, name):
        program.save(tmp_path / name)
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / name / "fused.onnx")
        onnxruntime.InferenceSession(tmp_path / name / "model.onnx", options)
        return {
            n.op_type
            for n in onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
        }

    fused = kernels(int8_net("onnx")[0], "int8")
    assert {"QLinearConv", "QGemm"} <= fused and not {"Conv", "FusedConv", "Gemm"} & fused
    program = exporter.export(mlp(), (torch.randn(1, 3, 64),), quantize="int4-weights", target="onnx")
    assert "MatMulNBits" in kernels(program, "int4")


def test_ethos_u_has_only_integers_and_states_its_scales(tmp_path):
    program, model, x = int8_net("ethos-u")
    program.save(tmp_path / "a")
    loaded = exporter.load(tmp_path / "a")
    (given,), (result,) = loaded.manifest.inputs, loaded.manifest.outputs
    assert "f32" not in program.text and (given.dtype, result.dtype) == ("int8", "int8")
    levels = loaded.compile()(x.numpy()) / result.quantization.scale
    np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
    passes(loaded, program.quantized.model, x)
    with pytest.raises(UsageError, match="calibrated at export"):
        exporter.check(loaded, model, (x,))
    with pytest.raises(UnsupportedError, match="--quantize int8"):
        exporter.export(model, (x,), target="ethos-u")


def test_tpu_top_says_what_it_lacks():
    with pytest.raises(UnsupportedError, match="calibration table"):
        int8_net("tpu-top")


@pytest.mark.parametrize("target", TARGETS)
def test_weights_take_their_few_bits(target, tmp_path):
    model, x = nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 512)).eval(), torch.arange(6)
    export = functools.partial(exporter.export, model, (x,), target=target)
    whole = size_of(export(), tmp_path / "float")
    for recipe, share in (("int8-weights", 0.28), ("int4-weights", 0.19)):
        assert size_of(export(quantize=recipe), tmp_path / recipe) < share * whole
        passes(exporter.load(tmp_path / recipe), model, x)


@pytest.mark.parametrize("recipe", ["int8", "int4-weights"])
def test_a_module_stays_in_float(recipe):
    model, x = mlp(), torch.randn(3, 64)
    program = exporter.export(model, (x,), quantize=recipe, keep_f32=["2"])
    assert "0" in program.quantized.layers and "2" not in program.quantized.layers
    assert any(np.array_equal(each, model[2].weight.detach()) for each in program.artifact.weights.values())
    passes(program, model, x)


def test_int8_with_a_dynamic_batch():
    program, model, x = int8_net("onnx", dynamic_shapes={"x": {0: "batch"}})
    passes(program, model, x, other_inputs=[(images(5),)])


@pytest.mark.parametrize(
    ("recipe", "target"), [("int4-weights", "onnx"), ("int4-weights", "stablehlo"), ("int8", "onnx")]
)
def test_a_generator(recipe, target, tmp_path):
    model = build("llama")[0]
    program = exporter.export_generator(model, max_length=16, chunk=4, quantize=recipe, target=target)
    assert passes(program, model).costs
    program.save(tmp_path / "a")
    assert len(list((tmp_path / "a").glob("*.data"))) == (target == "onnx")
    inputs = {"input_ids": torch.tensor([[5, 9, 7]]), "max_new_tokens": 5}
    wanted = program.quantized.model.generate(**inputs).tolist()
    assert exporter.load(tmp_path / "a").compile().generate(**inputs).tolist() == wanted


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_float8_and_the_numbers_between(dtype, target):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    numbers = every.float().nan_to_num(0, 0, 0).sort().values
    x = torch.cat(
        [numbers, (numbers[1:] + numbers[:-1]) / 2, numbers * 1.02, torch.tensor([1e9, -torch.inf])]
    )

    def model(x, given):
        return x.to(dtype).float(), given.float(), x.to(dtype)

    results = exporter.export(model, (x, every), target=target).compile()(x, every)
    for ours, eager in zip(results, model(x, every), strict=True):
        assert ours.dtype is eager.dtype
        np.testing.assert_array_equal(ours.float(), eager.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "must be one of"),
        ({"calibration": [(torch.ones(3, 64),)]}, "calibration goes with"),
        ({"quantize": "int8", "calibration": []}, "is empty"),
        ({"quantize": "int8", "keep_f32": ["tail"]}, "no module of that name"),
        ({"quantize": "int8", "precision": "f16"}, "not both"),
    ],
)
def test_a_bad_call_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        exporter.export(mlp(), (torch.ones(3, 64),), **options)


def test_gradients_are_not_quantised_silently():
    with pytest.raises(UsageError, match="is for inference"):
        exporter.export_gradients(mlp(), (torch.ones(3, 64),), quantize="int8")


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("levels", [(0, 255), (-128, 127), (0, 127)], ids=str)
def test_the_fused_observer_chooses_the_grid_of_eager(levels, symmetric):
    torch.manual_seed(0)
    x = torch.randn(6, 9)
    x[1], x[2], x[3], x[4] = x[1].abs(), -x[2].abs(), 0, x[4] * 1e-4

    def model(x, on, least, most, scale, zero):
        return torch.fused_moving_avg_obs_fake_quant(
            x, on, on, least, most, scale, zero, 0.1, *levels, 0, True, symmetric
        )

    state = torch.full((6,), torch.inf), torch.full((6,), -torch.inf), torch.ones(6), torch.zeros(6).int()
    args = (x, torch.tensor([1]), *state)
    passes(exporter.export(model, args, target="onnx"), model, *args)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("models").glob("*.py")), ids=lambda it: it.stem
)
def test_a_model_file(path, target):
    file = load_model_file(path)
    with file.active():
        program = exporter.export(file.model, file.args, target=target)
        passes(program, file.model, *file.args, other_inputs=file.other_inputs)


def test_a_batch_norm_in_training_is_not_folded():
    with pytest.raises(UsageError, match="1 is in training mode"):
        exporter.export(Net(), (images(),), quantize="int8")


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_fake_quantisation_in_half_precision(target):
    def model(x):
        return torch.fake_quantize_per_tensor_affine(x * 2, 0.125, 3, 0, 255) + 1

    x = torch.arange(-8, 40) / 16
    passes(exporter.export(model, (x,), precision="f16", target=target), model, x)


def test_int4_products_round_their_activations_only_on_request():
    model, x = mlp(), torch.randn(1, 3, 64)
    program = exporter.export(model, (x,), quantize="int4-weights", target="onnx")
    passes(program, model, x)
    exact, rounded = (program.compile(options=each)(x) for each in ({}, {"int4_products": "int8"}))
    assert 1e-5 < (exact - rounded).abs().max() < 0.05
    assert not exporter.check(program, model, (x,), options={"int4_products": "int8"}).passed
