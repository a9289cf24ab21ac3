"""Dynamic sizes in Python's own functions, branches on them, and their limits."""

import math
from math import sqrt

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import exporter
from exporter.errors import SizeLimit, UnsupportedError, UsageError

ROWS = ({0: "n"},)


def rows(count):
    return (torch.randn(count, 4, generator=torch.Generator().manual_seed(count)),)


def agrees(model, counts=(1, 2, 5, 12, 23), export=exporter.export, shapes=ROWS, target="onnx"):
    args = (rows(6)[0].requires_grad_(export is exporter.export_gradients),)
    program = export(model, args, dynamic_shapes=shapes, target=target)
    report = exporter.check(program, model, args, other_inputs=map(rows, counts))
    assert report.passed, report
    return program


def sinusoids(x):
    angles = np.arange(len(x))[:, None] / np.power(100.0, np.arange(4) / 4)
    return x + torch.from_numpy(np.sin(angles)).float()


FUNCTIONS = {
    "len": lambda x: x.sum(0) / len(x) + x[len(x) // 2],
    "int": lambda x: x[: int(x.size(0) * 0.5) + 1] * float(x.size(0)),
    "round": lambda x: F.pad(x, (0, 0, 0, round(len(x) / 2))),
    "ceil": lambda x: F.pad(x, (0, 0, 0, math.ceil(len(x) / 4) * 4 - len(x))).view(-1, 16),
    "math": lambda x: x * math.log(len(x) + 1) / sqrt(len(x)) + math.log2(len(x)) + math.pow(len(x), 0.3),
    "extremes": lambda x: x[: min(len(x), 7)] * max(3, len(x)),
    "isinstance": lambda x: x * len(x) if isinstance(len(x), int) and type(3) is int else x,  # noqa: UP003
    "numpy number": lambda x: x / np.sqrt(x.shape[0]) + np.prod(x.shape),
    "numpy table": sinusoids,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_size_stays_symbolic(name):
    code = FUNCTIONS[name].__code__
    assert agrees(FUNCTIONS[name]).manifest.symbols[0].max is None
    assert FUNCTIONS[name].__code__ is code


BRANCHES = {
    "threshold": lambda x: x.cumsum(0) if len(x) > 8 else x.sin(),
    "parity": lambda x: (x[:-1] if len(x) % 2 else x).view(-1, 8).exp(),
    "the example's size": lambda x: x * 2 if x.shape[0] == 6 else x.tanh(),
    "one": lambda x: x.exp() if x.shape[0] == 1 else x - x.mean(0),
    "rank stays": lambda x: x[:4] if len(x) > 10 else torch.cat([x, x]),
}


@pytest.mark.parametrize(
    ("export", "target"), [(exporter.export, "stablehlo"), (exporter.export_gradients, "onnx")]
)
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_is_traced_both_ways(name, export, target):
    assert len(agrees(BRANCHES[name], (1, 5, 12), export, target=target).manifest.path_sizes) > 1


def test_contiguity_and_inner_sizes_of_one_leave_no_limit(recwarn):
    def shifted(x):
        return x[:, 1:].contiguous().view(-1), F.avg_pool1d(x.t(), 4, ceil_mode=True).t().reshape(-1)

    manifest = agrees(shifted).manifest
    assert manifest.symbols[0].min == 1 and not manifest.path_sizes
    assert not [warning for warning in recwarn if warning.category is SizeLimit]


def test_a_feature_map_may_shrink_to_one_row(recwarn):
    def model(image):
        features = F.avg_pool2d(image, 4, ceil_mode=True)
        return (features.permute(0, 2, 3, 1) > 0).float() * features.mean(2, keepdim=True).permute(0, 2, 3, 1)

    image = torch.randn(2, 3, 16, 20)
    program = exporter.export(model, (image,), dynamic_shapes=({2: "h", 3: "w"},), target="onnx")
    others = [(image[:, :, :h, :w],) for h, w in ((3, 20), (16, 2), (1, 1))]
    assert exporter.check(program, model, (image,), other_inputs=others).passed
    assert not [each for each in recwarn if each.category is SizeLimit]


@pytest.mark.parametrize(
    "factor",
    [
        lambda rows, columns: rows if columns > 1 else 2,
        lambda rows, columns: min(rows, 50) if columns > 1 else rows,
        lambda rows, columns: rows if columns // 4 > 1 else 2,
        lambda rows, columns: columns if columns // 4 > 1 else 7,
    ],
)
def test_paths_that_agree_at_one_size_by_chance_stay_apart(factor):
    def model(x):
        return x * factor(*x.shape)

    dynamic = ({0: "b", 1: "n"},)
    run = exporter.export(model, (torch.ones(2, 9),), dynamic_shapes=dynamic, target="onnx").compile()
    for shape in ((3, 1), (60, 1), (3, 5), (2, 7), (1, 1), (3, 10)):
        torch.testing.assert_close(run(torch.ones(shape)), model(torch.ones(shape)))


@pytest.mark.parametrize("dynamic", [{2: "h"}, {0: "b", 2: "h", 3: "w"}])
def test_attention_that_asks_for_more_than_one_token_takes_one(dynamic, recwarn):
    def model(image):
        tokens = F.avg_pool2d(image, 4, ceil_mode=True).flatten(2).mT[:, None]
        is_causal = tokens.shape[2] > 1 and False
        return F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=is_causal)

    image = torch.randn(2, 3, 16, 12 if 3 in dynamic else 4)
    run = exporter.export(model, (image,), dynamic_shapes=(dynamic,), target="onnx").compile()
    for height in (1, 3, 4, 5):
        torch.testing.assert_close(run(image[:, :, :height, :4]), model(image[:, :, :height, :4]))
    assert not [each for each in recwarn if each.category is SizeLimit]


def test_a_batch_of_one_is_taken_on_every_path():
    def model(x):
        return x.sin() if x.shape[1] > 4 else x.cos()

    run = exporter.export(
        model, (torch.ones(2, 6),), dynamic_shapes=({0: "b", 1: "n"},), target="onnx"
    ).compile()
    for shape in ((1, 3), (1, 7), (1, 1), (3, 1)):
        torch.testing.assert_close(run(torch.ones(shape)), model(torch.ones(shape)))


def test_a_size_in_a_message_stays_dynamic_and_one_in_a_key_does_not():
    def noted(x):
        message = f"{x.shape[0]:3d} rows, {x.shape}"
        torch._assert(x.dim() == 2, message)
        return x * 2

    def looked_up(x):
        return x * {"6": 2.0}.get(str(x.shape[0]), 3.0)

    agrees(noted)
    with pytest.raises(UsageError, match="test_symbolic_sizes"):
        agrees(looked_up)


def test_a_write_to_what_may_be_a_view_is_right_or_refused():
    def writes(x):
        y = x.clone()
        y[:, : len(x)].contiguous().zero_()
        return y

    args = rows(3)
    compiled = exporter.export(writes, args, dynamic_shapes=ROWS, target="onnx").compile()
    torch.testing.assert_close(compiled(*args), writes(*args))
    with pytest.raises(UsageError):
        compiled(*rows(5))


def test_a_limit_is_solved_and_stated_in_words():
    def strided(x):
        return F.conv1d(F.conv1d(x.t(), torch.ones(4, 4, 10), stride=5), torch.ones(1, 4, 3), stride=2)

    with pytest.warns(SizeLimit, match="^n must be 20 or more$"):
        program = exporter.export(strided, rows(90), dynamic_shapes=ROWS, target="onnx")
    report = exporter.check(program, strided, rows(90))
    assert report.passed and any("with n = 20;" in note for note in report.notes)
    with pytest.warns(SizeLimit, match="n must be a multiple of 3"):
        program = exporter.export(lambda x: x.view(-1, 3, 4), rows(6), dynamic_shapes=ROWS, target="onnx")
    with pytest.raises(UsageError, match="n is 7, but the program is valid only for a multiple of 3"):
        program.compile()(*rows(7))


class Rotary(nn.Module):
    def __init__(self, rescales):
        super().__init__()
        self.rescales, self.length, self.table = rescales, 0, None

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.table = (torch.arange(len(x)) / (len(x) if self.rescales else 1)).cos()
        return x * self.table[: len(x), None]


def test_a_table_that_only_grows_is_built_for_each_call():
    agrees(Rotary(rescales=False), (12, 3, 23, 1))
    with pytest.raises(UnsupportedError, match="keeps state in Python"):
        exporter.export(Rotary(rescales=True), rows(6), dynamic_shapes=ROWS, target="onnx")


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_an_int_argument_can_be_dynamic(target):
    def model(x, count):
        return x[:count].sum(0) * count + torch.arange(count).sum()

    args = (*rows(9), 4)
    program = exporter.export(model, args, dynamic_shapes=(None, Dim.DYNAMIC), target=target)
    assert exporter.check(program, model, args, other_inputs=[(*rows(9), 7)]).passed
    torch.testing.assert_close(program.compile()(args[0], 2), model(args[0], 2))
    with pytest.raises(UsageError, match="count must be an int"):
        program.compile()(args[0], 2.5)


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_a_range_may_start_at_zero(target):
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)).eval()
    program = agrees(model, (0, 1), shapes=({0: Dim("n", min=0)},), target=target)
    assert program.manifest.symbols[0].min == 0
