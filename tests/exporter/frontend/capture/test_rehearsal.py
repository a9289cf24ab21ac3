"""Calls that fake tensors accept and eager refuses."""

import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.frontend.capture import capture_forward, capture_gradients, refusals


def shifted_in_place(x):
    y = x.clone()
    y[1:] = y[:-1]
    return y


def into_integers(x):
    return torch.amax(x, 0, out=torch.empty(x.shape[1], dtype=torch.int32))


INVALID = {
    "a copy onto its own source": (shifted_in_place, "single memory location"),
    "a write to an expanded tensor": (lambda x: (x[0] * 2).expand_as(x).add_(x), "single memory location"),
    "an out of another dtype": (into_integers, "dtype for input and out"),
    "parts of two dtypes": (lambda x: torch.complex(x, x.double()), "scalar type Float"),
    "a source of another rank": (lambda x: x.index_add(0, x[0].long(), x[0]), "source tensor shape"),
    "a mask of bytes": (lambda x: x.masked_scatter(x.byte(), x), "boolean masks"),
    "a truth value as a start": (lambda x: x.narrow(0, x[0, 0] > 0, 1), "integral Tensor"),
    "fractional frequencies": (lambda x: torch.cov(x, fweights=x[0] + 1), "integral dtype"),
    "a constant divisor of zero": (lambda x: x.long() // 0, "ZeroDivisionError"),
}


@pytest.mark.filterwarnings("ignore:masked_scatter_ received")
@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("name", INVALID)
def test_the_export_raises_eagers_error(name, size):
    model, message = INVALID[name]
    with pytest.raises(exporter.ModelError, match=message):
        exporter.export(model, (torch.zeros(size, size),), target="onnx")


def test_with_dynamic_sizes_and_gradients():
    with pytest.raises(exporter.ModelError, match="single memory location"):
        capture_gradients(shifted_in_place, (torch.zeros(5, 3, requires_grad=True),), None, {"x": {0: "n"}})


def test_a_valid_model_is_not_run_and_draws_nothing(monkeypatch):
    def model(x, labels):
        y = F.dropout(F.group_norm(x, 6), 0.5)
        y[:, 20:30] = y[:, :10].clone()
        with torch.autocast("cpu"):
            z = y.flatten(1).bfloat16() @ y.flatten(1).T
        return F.cross_entropy(z, labels // (labels + 1)), torch.linalg.cholesky(y[0, :3, :3]), y[y > 0].sum()

    runs = []
    monkeypatch.setattr(refusals, "eager_error", runs.append)
    inputs, state = (torch.ones(8, 48, 40), torch.zeros(8, dtype=torch.int64)), torch.get_rng_state()
    capture_forward(model, inputs)
    assert runs == [] and torch.equal(state, torch.get_rng_state())


def test_an_operator_that_refuses_zeros_and_ones_still_exports():
    def model(x, counts):
        return x.repeat_interleave(counts, output_size=5)

    inputs = torch.tensor([1.0, 2.0]), torch.tensor([2, 3])
    assert exporter.export(model, inputs, target="onnx").compile()(*inputs).tolist() == [1, 1, 2, 2, 2]


def test_a_half_kernel_that_only_the_cpu_lacks_is_no_objection():
    x = torch.ones(1, 1, 2, 2, 2, dtype=torch.float16)
    program = exporter.export(lambda x: F.avg_pool3d(x, 2), (x,), target="onnx")
    assert program.compile()(x).flatten().tolist() == [1]


def test_the_users_own_operator_is_not_called():
    calls = []

    @torch.library.custom_op("rehearsal::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    noted.register_fake(torch.empty_like)
    captured = capture_forward(lambda x: noted(x), (torch.ones(2),))
    assert len(captured.outputs) == 1 and calls == []
