import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import exporter

BATCH = ({0: "batch"},)


def compiled(model, *args, shapes=BATCH):
    return exporter.export(model, args, target="onnx", dynamic_shapes=shapes).compile()


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
def test_batch_and_length_from_an_example_of_size_one(export, target):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True))
    example, *others = [(torch.randint(9, shape),) for shape in ((1, 3), (4, 5), (1, 1), (3, 1))]
    program = export(
        model, example, target=target, dynamic_shapes={"input": {0: Dim("batch"), 1: Dim.DYNAMIC}}
    )
    report = exporter.check(program, model, example, other_inputs=others)
    assert report.passed, str(report)


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_image_sizes(target):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3, 2, 1),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=1.5),
        nn.AvgPool2d(2, ceil_mode=True),
    )
    example, *others = [(torch.randn(2, 1, *shape, requires_grad=True),) for shape in ((17, 20), (24, 13))]
    program = exporter.export_gradients(model, example, target=target, dynamic_shapes=({2: "h", 3: "w"},))
    report = exporter.check(program, model, example, other_inputs=others)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.squeeze().sum(0),
        nn.BatchNorm1d(3),
    ],
)
def test_size_one_is_refused_where_the_graph_would_be_wrong(model):
    x = torch.randn(4, 3)
    run = compiled(model, x)
    torch.testing.assert_close(run(x[:2]), model(x[:2]))
    with pytest.raises(exporter.UsageError, match=r"batch is 1, but .* 2 or more \(with batch = 1"):
        run(x[:1])


@pytest.mark.parametrize(
    "model",
    [lambda x: x.clamp(max=100) if x.shape[0] == 1 else x + 0, lambda x: x[:2].mean(0) * x[:2].shape[0]],
)
def test_size_one_gets_a_path_of_its_own(model):
    x = torch.randn(4, 3) * 1000
    run = compiled(model, x)
    for count in (1, 2, 3):
        torch.testing.assert_close(run(x[:count]), model(x[:count]))


def test_a_branch_on_two_sizes_together():
    run = compiled(lambda x: x * (2 if x.numel() == 1 else 3), torch.ones(2, 3), shapes=({0: "a", 1: "b"},))
    assert run(torch.ones(1, 2)).tolist() == [[3, 3]]
    assert run(torch.ones(1, 1)).tolist() == [[2]]


def test_a_named_size_is_zero_only_if_the_example_has_it():
    assert compiled(lambda x: x.sum(0), torch.ones(0, 2))(torch.ones(0, 2)).tolist() == [0, 0]
    with pytest.raises(exporter.UsageError, match="batch is 0"):
        compiled(lambda x: x.sum(0), torch.ones(3, 2))(torch.ones(0, 2))


def test_a_fixed_size_names_its_line():
    def model(x):
        return torch.stack([x[row] for row in range(len(x))])

    with pytest.raises(exporter.UsageError, match=r"(?s)batch should be dynamic.*sizes.py:\d+.*len\(x\)"):
        compiled(model, torch.ones(3, 2))
    assert not compiled(model, torch.ones(3, 2), shapes=({0: Dim.AUTO},)).manifest.symbols


@pytest.mark.parametrize(
    ("model", "shapes", "good", "bad", "words"),
    [
        (
            lambda x, y: x * 2 if x.shape[0] > 5 else x[None],
            (*BATCH, None),
            (9, 4),
            (5, 4),
            "valid for 6 or more",
        ),
        (lambda x, y: x.view(-1, 2), (*BATCH, None), (6, 4), (7, 4), "only for a multiple of 2"),
        (lambda x, y: x + 1, ({0: Dim("n", min=4, max=9)}, None), (9, 4), (10, 4), "4 to 9"),
        (lambda x, y: x + y.repeat(2), ({0: 2 * Dim("n")}, {0: Dim("n")}), (6, 3), (6, 4), "x has shape"),
        (lambda x, y: x + 1, ({0: 2 * Dim("n")}, None), (6, 4), (7, 4), "only for a multiple of 2"),
        (lambda x, y: x[::2] + y, ({0: "a"}, {0: "b"}), (5, 3), (6, 1), "has shape|valid"),
        (lambda x, y: F.pad(x, (0, 1)) / x.shape[0] ** 0.5, (*BATCH, None), (3, 4), (3, 5), "y has shape"),
    ],
)
def test_a_call_outside_the_guards_is_an_error(model, shapes, good, bad, words):
    run = compiled(model, torch.randn(8), torch.randn(4), shapes=shapes)
    args = [torch.randn(size) for size in good]
    torch.testing.assert_close(run(*args), model(*args))
    with pytest.raises(exporter.UsageError, match=words):
        run(*map(torch.randn, bad))


WEIGHT = torch.linspace(-1, 1, 18).view(2, 3, 3)
ANY_SIZE = {
    "kron": lambda x: torch.kron(x, WEIGHT),
    "take_along_dim": lambda x: x.take_along_dim(torch.tensor([[2, -1, 0, 1]]), 1),
    "bilinear": lambda x: F.bilinear(x, x.cos(), WEIGHT, WEIGHT[:, 0, 0]),
    "max_pool1d": lambda x: F.max_pool1d(x.detach().T, 3, 1, 1).T * x,
    "sgn": lambda x: x.sgn() * x,
    "tensor_split": lambda x: x.tensor_split(3),
    "linspace": lambda x: x.T * torch.linspace(-1.5, 2, x.shape[0]),
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_operators_whose_own_code_fixes_a_size(name):
    torch.manual_seed(0)
    example, *others = [(torch.randn(size, 3, requires_grad=True),) for size in (7, 8, 12)]
    program = exporter.export_gradients(ANY_SIZE[name], example, target="onnx", dynamic_shapes=BATCH)
    report = exporter.check(program, ANY_SIZE[name], example, other_inputs=others)
    assert report.passed, str(report)


def test_a_size_can_be_a_result():
    assert compiled(lambda x: (x.shape[0] * 2, x.shape), torch.ones(3))(torch.ones(5)) == (10, (5,))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [({"y": {0: "n"}}, "names 'y'"), (({2: "n"},), "axis 2 of x"), (({0: "n", 1: "n"},), "n is 2 in one")],
)
def test_a_bad_request_is_named(shapes, words):
    with pytest.raises(exporter.UsageError, match=words):
        compiled(lambda x: x, torch.ones(2, 3), shapes=shapes)
