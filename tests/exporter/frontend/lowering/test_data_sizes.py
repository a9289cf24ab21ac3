"""Sizes that depend on data: as they are in ONNX, and padded in StableHLO."""

import pytest
import torch

import exporter
from exporter.debugging.stage_runtimes import STAGES, stage_runtime
from exporter.execution.program import Program
from tests.exporter.frontend.lowering.agreement import AT_LEAST_TWO, TARGETS, agree, randn

X = randn(5, 3)
# Nothing and everything is positive.
OTHERS = [((sign * (X.abs() + 1)).detach().requires_grad_(),) for sign in (-1, 1)]


def test_masks_select_and_assign():
    def model(x):
        rows = x[:, 0] > 0
        changed = x.clone()
        changed[rows, 1] = x[rows, 2] * 2
        changed[rows, x[rows].argmax(1)] += 1
        return changed, x[x > 0], x[rows], x[:, x[0] > 0], x[0].masked_select(x > 0), (x > 0).nonzero()

    agree(model, (X,), *OTHERS)


def test_padding_never_reaches_a_result():
    def model(x):
        rows, columns = x[x[:, 0] > 0], x[:, x[1] > 0]
        both = rows[:, x[1] > 0]
        joined = torch.cat([rows.flatten(), x[0], columns.t().flatten()])
        return (
            (
                rows.sum(0),
                rows.detach().prod(0),
                rows.softmax(0),
                rows.t() @ rows,
                rows.detach().cumsum(0),
                joined.mean(),
            ),
            (joined, joined.flip(0), joined.sort().values, joined.max(), joined[1:-1:2], joined.argmin()),
            (
                both,
                both.flatten(),
                torch.nn.functional.pad(both, (1, 2, 0, 1), value=3.0),
                rows / rows.shape[0],
            ),
        )

    agree(model, (X,), *OTHERS)


def test_layers_take_a_selected_batch():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ModuleList(
                torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU(), torch.nn.LayerNorm(3))
                for _ in "ab"
            )

        def forward(self, x):
            result = torch.zeros_like(x)
            for expert, chosen in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
                (rows,) = torch.where(chosen)
                result.index_add_(0, rows, expert(x[rows]))
            return result

    torch.manual_seed(0)
    agree(Experts(), (X,), OTHERS[0], (randn(9, 3, seed=1),), dynamic_shapes={"x": {0: AT_LEAST_TWO}})


def test_unique():
    def model(x):
        options = {"return_inverse": True, "return_counts": True}
        return (
            x.unique(**options),
            x.unique(dim=0, **options),
            x.unique_consecutive(dim=-1, **options),
            x.unique(),
        )

    rows = torch.tensor([[2, 1], [1, 1], [2, 1], [1, 0]])
    agree(model, (rows,), (rows * 0,), (torch.arange(8).view(4, 2),), gradients=False)


def test_item_is_a_number_an_index_and_a_size():
    def model(x, count):
        n = count.item()
        length = (count + 3).item()
        torch._check(length >= 0)
        torch._check(length <= 8)
        return x * n + x.max().item(), x[n], x[:n], x[n:].sum(0), torch.arange(length), x.new_ones(length, 2)

    agree(model, (X, torch.tensor(2)), (X, torch.tensor(-3)), (X, torch.tensor(0)))


def test_a_scalar_index_is_checked():
    run = exporter.export(lambda x, index: x[index], (X, torch.tensor(1)), target="onnx").compile()
    assert run(X, torch.tensor(-5)).equal(X[0])
    with pytest.raises(exporter.UsageError, match="from -5 to 4"):
        run(X, torch.tensor(5))


def test_a_size_without_a_bound_needs_onnx():
    def model(x, counts):
        return x.repeat_interleave(counts, 0), counts.bincount()

    counts = torch.tensor([2, 0, 1, 3, 0])
    agree(model, (X, counts), (X, counts * 0), targets=["onnx"])
    with pytest.raises(exporter.UnsupportedError, match="no upper bound"):
        exporter.export(model, (X, counts))


@pytest.mark.parametrize("target", TARGETS)
def test_what_the_trace_assumed_is_checked(target):
    run = exporter.export(lambda x: (x > 0).nonzero().squeeze(), (torch.ones(3),), target=target).compile()
    assert run(torch.tensor([1.0, 0, 1])).tolist() == [0, 2]
    with pytest.raises(exporter.UsageError, match="depends on the data"):
        run(torch.tensor([1.0, 0, 0]))  # Eager gives a scalar here.


def test_two_masks_must_select_as_many():
    run = exporter.export(lambda x: x[x > 0] + x[x < 0], (torch.ones(4),)).compile()
    assert run(torch.tensor([1.0, -3, 2, -5])).tolist() == [-2, -3]
    with pytest.raises(exporter.UsageError, match="valid only when"):
        run(torch.tensor([1.0, -3, 2, 5]))  # Eager broadcasts here.


@pytest.mark.parametrize("target", TARGETS)
def test_cotangents_and_the_manifest(target, tmp_path):
    x = torch.tensor([1.0, -2, 3], requires_grad=True)
    stages = agree(lambda x: x[x > 0] ** 2, (x,), targets=[target])
    Program.of(stages).save(tmp_path / "saved")
    program = exporter.load(tmp_path / "saved")
    output, *_, last = program.manifest.outputs
    if target == "stablehlo":
        assert (output.shape, output.logical_shape, last.role) == ((3,), (last.of,), "size")
    else:
        assert "NonZero" in program.text and last.role == "gradient"
    for run in (program.compile(), *(Program.of(stages).compile(stage_runtime(stages, it)) for it in STAGES)):
        result, gradients = run(x)
        assert (result.tolist(), gradients["x"].tolist()) == ([1, 9], [2, 0, 6])
    with pytest.raises(exporter.UsageError, match=r"has shape \[1\]"):
        program.compile()(x, cotangents=[torch.ones(1)])
