"""Targets that hold integers in 32 bits or as floats give eager's result, or else an error."""

import numpy as np
import pytest
import torch

import exporter
from exporter import ir
from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages
from exporter.debugging.stage_runtimes import stage_runtime
from exporter.errors import InvalidValue
from exporter.execution.program import Program
from exporter.frontend.capture import capture_forward

TOP, EDGE = 2**31 - 1, 2**24 - 1


def tensors(values, dtype=None):
    return tuple(torch.tensor(value, dtype=dtype) for value in values)


def interpreted(model, arguments, target):
    """The legal graph in NumPy, where int32 wraps as it does on the target."""
    stages = Stages(capture_forward(model, arguments, {}, None), ExportOptions(target))
    return Program.of(stages).compile(stage_runtime(stages, "legal"))


def scan_of_products(start, factors):
    from torch._higher_order_ops import scan

    return scan(lambda total, factor: (total * factor, total.clone()), start, factors)[0]


# A model, operands for which it just fits int32, and operands for which it does not.
INT32_CASES = {
    "add": (torch.add, ([TOP - 1, -TOP], [1, -1]), ([TOP, 0], [1, 0])),
    "sub": (torch.sub, ([-1, -1], [-TOP - 1, TOP]), ([0, 0], [-TOP - 1, 0])),
    "mul": (torch.mul, ([46341, -65536], [46340, 32768]), ([65536, 1], [65536, 1])),
    "shift": (lambda x, by: x << by, ([1, -1, 0], [30, 31, 40]), ([0, 0, 1], [0, 0, 32])),
    "fixed shift": (lambda x: x << 32, ([0],), ([1],)),
    "pow": (lambda x: x**5, ([73],), ([74],)),
    "neg": (torch.neg, ([-TOP],), ([-TOP - 1],)),
    "abs": (torch.abs, ([-TOP],), ([-TOP - 1],)),
    "quotient": (torch.floor_divide, ([-TOP - 1, -TOP], [1, -1]), ([-TOP - 1, 1], [-1, 1])),
    "sum": (torch.sum, ([TOP, TOP, -TOP],), ([TOP, TOP, 2],)),
    "prod": (torch.prod, ([1290, 1290, 1290],), ([2048, 2048, 1024],)),
    "cumsum": (lambda x: x.cumsum(0), ([TOP, -1, 1],), ([TOP, 1, -1],)),
    "cumprod": (lambda x: x.cumprod(0), ([65536, 32767, 1],), ([65536, 65536, 0],)),
    "matmul": (lambda x: x @ x.T, ([[32768, 32767]],), ([[32768, 32768]],)),
    "index_add": (lambda x, at: x.index_add(0, at, x), ([2**29, 2**30], [1, 0]), ([2**29, 2**30], [1, 1])),
    "from float": (lambda x: x.long(), ([-(2.0**31), 2.1e9],), ([0.0, 2.0**31],)),
    "positions": (lambda x: (torch.arange(5000) * x)[-1:], ([400_000],), ([500_000],)),
    "where": (lambda x, y: torch.where(y > 0, x * x, y), ([10**5, 3], [0, 1]), ([10**5, 3], [1, 1])),
    "loop": (scan_of_products, ([1], [[2]] * 30), ([1], [[3]] * 30)),
}
FLOAT32_CASES = {
    "add": (torch.add, ([EDGE - 1], [1]), ([EDGE], [2])),
    "mul": (torch.mul, ([4095], [4097]), ([4097], [4097])),
    "shift": (lambda x, by: x << by, ([1, 0], [23, 40]), ([1, 1], [0, 40])),
    "sum": (torch.sum, ([EDGE, -EDGE, 0],), ([EDGE, 2, -EDGE],)),
    "matmul": (lambda x: x @ x.T, ([[2000, 2000]],), ([[4000, 2001]],)),
    "quotient": (lambda x: x // 3, ([EDGE],), ([2**30],)),
    "to int8": (lambda x: x.to(torch.int8), ([EDGE],), ([2**30],)),
    "from float": (lambda x: x.int() % 7, ([1e7],), ([1e9],)),
}


def check_both(run, model, fitting, too_large):
    assert torch.equal(run(*fitting), model(*fitting))
    with pytest.raises(InvalidValue, match=r"overflows int32|reaches 2\^24"):
        run(*too_large)


@pytest.mark.parametrize(
    ("target", "case"),
    [
        pytest.param(target, case, id=f"{target}-{name}")
        for target, cases in (("tosa", INT32_CASES), ("tpu-top", FLOAT32_CASES))
        for name, case in cases.items()
    ],
)
def test_a_result_is_right_up_to_the_limit_and_refused_past_it(target, case):
    model, fitting, too_large = case[0], *map(tensors, case[1:])
    check_both(interpreted(model, fitting, target), model, fitting, too_large)


def test_the_error_names_the_line_and_changes_no_state():
    class Product(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.tensor([1]))

        def forward(self, factor):
            self.total *= factor
            return self.total + 0

    run = exporter.export(Product(), tensors([[1]]), target="tosa").compile()
    assert run(torch.tensor([100_000])).tolist() == [100_000]
    with pytest.raises(InvalidValue, match=r"(?s)overflows int32.*test_integer_overflow.py:\d+"):
        run(torch.tensor([100_000]))
    assert run.state["total"].tolist() == [100_000]


def test_outliers_that_a_histogram_leaves_out_are_no_overflow():
    x = torch.tensor([0.2, 1e30, -torch.inf, 0.9])
    assert interpreted(lambda x: x.histc(2, 0, 1), (x,), "tosa")(x).tolist() == [1, 1]


def test_a_profile_without_int64_checks_too(tmp_path):
    profile = tmp_path / "small.toml"
    profile.write_text('target = "stablehlo"\ndtypes = ["float32", "int32"]\n')
    model, fitting, too_large = INT32_CASES["mul"][0], *map(tensors, INT32_CASES["mul"][1:])
    check_both(exporter.export(model, fitting, target=profile).compile(), model, fitting, too_large)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (lambda x: x * x + x - (-x).abs() + x.sum(dtype=x.dtype) + x.cumsum(0, dtype=x.dtype), torch.int32),
        (lambda x: (x[:, None] @ x[None]).index_add(0, torch.tensor([1, 1, 0]), x.expand(3, 3)), torch.int32),
        (lambda x: (x * x + x) & 0xFFFF, torch.int64),
        (lambda x: (x[:1] + (torch.arange(1000) ** 2 + x[1]) * x[2]).int(), torch.int64),
        (lambda x: (x > 0).sum() * 3 + (x >> 8) - 1, torch.int64),
    ],
)
def test_what_is_meant_to_wrap_or_is_proved_has_no_check_and_no_undefined_sum(model, dtype, monkeypatch):
    arguments = tensors([[TOP, -TOP - 1, TOP - 12345]], dtype)
    run = interpreted(model, arguments, "tosa")
    assert [spec.role for spec in run.manifest.outputs] == ["output"]

    def strict(evaluate):
        def without_overflow(*operands, **attrs):
            exact = evaluate(*(operand.astype(np.int64) for operand in operands), **attrs)
            assert np.array_equal(exact, exact.astype(np.int32))
            return exact

        return without_overflow

    for name in ("add", "sub", "neg", "abs", "reduce_sum"):
        monkeypatch.setattr(ir.OPS[name], "evaluate", strict(ir.OPS[name].evaluate))
    assert torch.equal(run(*arguments), model(*arguments))


@pytest.mark.parametrize("target", ["tosa", "tpu-top"])
def test_an_ordinary_model_has_no_check(target):
    embedding = torch.nn.Embedding(9, 4)

    def model(ids, labels):
        positions = (ids != 0).long().cumsum(1) + 1
        wide = torch.nn.functional.interpolate(embedding(ids) + positions[..., None], scale_factor=75.5)
        return torch.nn.functional.cross_entropy(wide.mean(1), labels)

    program = exporter.export(model, tensors([[[1, 2, 0]], [3]]), target=target)
    assert [spec.role for spec in program.manifest.outputs] == ["output"]
