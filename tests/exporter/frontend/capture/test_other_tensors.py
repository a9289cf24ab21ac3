"""Packed, sparse and jagged tensors, scripts, NumPy, flex attention, experts and other devices."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils import rnn

import exporter
from exporter.errors import InvalidValue, UnsupportedError

BOTH = pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])


class Holding(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def agrees(model, *args, export=exporter.export, others=(), target="onnx"):
    program = export(model, args, target=target)
    report = exporter.check(program, model, args, other_inputs=others)
    assert report.passed, report
    return program


@BOTH
@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(3, 4, 2, bidirectional=True), nn.GRU(3, 4, 2), nn.RNN(3, 4), nn.LSTM(3, 4, proj_size=2)],
    ids=str,
)
def test_packed_sequences(layer, export):
    def forward(m, x, lengths):
        outputs, last = m.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return *rnn.pad_packed_sequence(outputs, padding_value=-2.0), last

    x = torch.randn(4, 3, 3)
    others = [(x, torch.tensor([1, 2, 1]))]
    agrees(Holding(forward, layer=layer), x, torch.tensor([2, 4, 3]), export=export, others=others)


SPARSE = {
    "matmul": lambda m, x: m.graph @ x + torch.spmm(m.graph.t(), x),
    "dense": lambda m, x: (m.graph * 2).to_dense() @ x if m.graph.is_sparse else x,
    "from the right": lambda m, x: x.t() @ m.graph,
    "built": lambda m, x: torch.sparse.mm(torch.sparse_coo_tensor(m.graph.indices(), x[:, 0], (3, 3)), x),
    "csr": lambda m, x: m.rows @ x,
}


@BOTH
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_matrices(name, export):
    graph = torch.tensor([[0, 2.0, 0], [0, 0, -1], [0.5, 0, 0]])
    model = Holding(SPARSE[name], graph=graph.to_sparse(), rows=graph.to_sparse_csr())
    agrees(model, torch.randn(3, 2, requires_grad=True), export=export)


def test_what_differs_on_a_sparse_tensor_is_refused():
    model = Holding(lambda m, x: torch.sparse.softmax(m.graph, 1) @ x, graph=torch.eye(2).to_sparse())
    with pytest.raises(UnsupportedError, match="cannot take a sparse tensor"):
        exporter.export(model, (torch.ones(2, 2),), target="onnx")


@pytest.mark.parametrize(
    "use",
    [
        lambda bags: (F.gelu(bags) * 2 + bags).sum(dim=1),
        lambda bags: F.layer_norm(bags, [3]).values(),
        lambda bags: torch.nested.to_padded_tensor(bags, -1.0),
        lambda bags: bags.amax(dim=1),
        lambda bags: bags.softmax(dim=2).values(),
    ],
)
def test_jagged_tensors(use):
    def model(rows, offsets):
        lengths = offsets.diff()
        return use(torch.nested.nested_tensor_from_jagged(rows, offsets, max_seqlen=int(lengths.max())))

    rows = torch.randn(6, 3)
    agrees(model, rows, torch.tensor([0, 2, 6]), others=[(rows, torch.tensor([0, 5, 6]))])


@pytest.mark.parametrize(("reduce", "shares"), [(torch.sum, [1] * 6), (torch.mean, [0.5] * 2 + [0.25] * 4)])
def test_the_gradient_of_a_reduction_over_the_ragged_axis(reduce, shares):
    def model(rows, offsets):
        return reduce(torch.nested.nested_tensor_from_jagged(rows, offsets), dim=1, keepdim=True)

    inputs = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 2, 6])
    program = agrees(model, *inputs, export=exporter.export_gradients)
    _, gradients = program.compile()(*inputs, cotangents=torch.ones(2, 1, 3))
    assert gradients["rows"][:, 0].tolist() == shares


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        y = self.norm(self.layer(x))
        if x.sum() > 0:
            y = y.relu()
        return y


@torch.jit.script
def swish(x):
    return x * x.sigmoid()


@BOTH
def test_scripts(export):
    x = torch.rand(4, 3)
    model = Holding(lambda m, x: swish(m.block(x)), block=torch.jit.script(Gated()))
    agrees(model, x, export=export, others=[(-x,)])
    assert not model.block.norm.num_batches_tracked and type(model.block.layer.weight) is nn.Parameter
    agrees(torch.jit.trace(nn.Linear(3, 2), x), x, export=export)


def test_numpy_on_a_buffer_holds_only_for_that_buffer():
    model = Holding(lambda m, x: x * torch.from_numpy(np.cumsum(m.taps.numpy())), taps=torch.arange(3.0))
    compiled = agrees(model, torch.ones(3), target="stablehlo").compile()
    compiled.state["taps"] = torch.ones(3)
    with pytest.raises(InvalidValue, match="taps is not what it was at export"):
        compiled(torch.ones(3))


def test_memory_that_numpy_shares_is_not_written_to():
    def writes(x):
        array = np.ones(3, np.float32)
        tensor = torch.from_numpy(array)
        array += 1
        return x * tensor

    with pytest.raises(UnsupportedError, match="a tensor and a NumPy array share"):
        exporter.export(writes, (torch.ones(3),), target="onnx")


def test_flex_attention():
    def forward(m, x):
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 5, 5, "cpu")
        return flex_attention(x, x, x, lambda score, b, h, q, k: score + m.slopes[h] * (k - q), mask)

    agrees(Holding(forward, slopes=torch.tensor([0.5, 0.1])), torch.randn(1, 2, 5, 4))


@BOTH
@pytest.mark.parametrize("count", [2, 11])
def test_a_grouped_product_computes_only_the_chosen_experts(count, export):
    model = Holding(
        lambda m, x, ends: F.grouped_mm(x, m.experts, offs=ends), experts=nn.Parameter(torch.randn(4, 8, 4))
    )
    x = torch.randn(count, 8, requires_grad=True)
    calls = [
        (x, torch.tensor(ends, dtype=torch.int32))
        for ends in ([0, 1, 1, count], [count] * 4, [0, 0, 2, count])
    ]
    text = agrees(model, *calls[0], export=export, others=calls[1:], target="stablehlo").text
    assert f"tensor<{min(count, 8)}x8x4xf32>" in text and f"tensor<4x{count}x4xf32>" not in text


def on_fake_cuda(function):
    def forward(m, x):
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` switches itself off without a GPU.
        try:
            return function(x @ m.weight)
        finally:
            torch.set_autocast_enabled("cuda", False)

    with FakeTensorMode():
        weight, x = torch.empty(4, 3, device="cuda"), torch.empty(2, 4, device="cuda")
        return Holding(forward, weight=nn.Parameter(weight)), (x,)


def test_a_model_on_cuda_keeps_its_device_and_its_autocast():
    program = exporter.export(*on_fake_cuda(lambda y: (y, y.device.type)))
    assert program.manifest.outputs[0].dtype == "float16" and "cuda" in str(program.manifest.results)
    assert list(program.artifact.missing_weights) == ["weight"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_gradients_on_cuda_need_a_gpu():
    with pytest.raises(exporter.UsageError, match="only where there is a GPU"):
        exporter.export_gradients(*on_fake_cuda(torch.tanh))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_script_that_keeps_state_of_its_own_is_refused():
    with pytest.raises(UnsupportedError, match="changes its attribute calls"):
        exporter.export(torch.jit.script(Counting()), (torch.ones(2),), target="onnx")
