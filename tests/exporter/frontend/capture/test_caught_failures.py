"""A failure of tracing is a refusal even where the model catches it."""

import contextlib
import logging
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import exporter

X = torch.tensor([0.1, 0.2])


@torch.library.custom_op("caught_failures::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def except_exception(attempt, x):
    try:
        return attempt(x)
    except Exception:
        return x * 1


def except_everything(attempt, x):
    try:
        return attempt(x)
    except:  # noqa: E722
        return x * 1


def suppressed(attempt, x):
    with contextlib.suppress(BaseException):
        x = attempt(x)
    return x * 1


def returned_from_finally(attempt, x):
    try:
        x = attempt(x)
    finally:
        return x * 1  # noqa: B012


def replaced(attempt, x):
    def inner():
        try:
            return attempt(x)
        except Exception:
            raise KeyError("no fast path") from None

    try:
        return inner()
    except KeyError:
        return x * 1


def replaced_and_raised(attempt, x):
    try:
        return attempt(x)
    except Exception:
        sys.exit("giving up")


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except Exception:
        pass


def in_a_decorator(attempt, x):
    result = forgiving()(attempt)(x)
    return x * 1 if result is None else result


def clipped(x):
    return x / x.norm() if x.norm() > 1 else x


def clipped_by_numpy(x):
    return torch.from_numpy(x.detach().numpy().clip(0, 1))


@pytest.mark.parametrize(
    "handler",
    [
        except_exception,
        except_everything,
        suppressed,
        returned_from_finally,
        replaced,
        replaced_and_raised,
        in_a_decorator,
    ],
)
def test_no_handler_hides_a_branch_on_data(handler):
    run = exporter.export(lambda x: handler(clipped, x), (X,), target="onnx").compile()
    for x in (X, X * 30):
        torch.testing.assert_close(run(x), handler(clipped, x))
    with pytest.raises(exporter.UnsupportedError, match=r"(?s)out of PyTorch.*clip\(0, 1\).*catches"):
        exporter.export(lambda x: handler(clipped_by_numpy, x), (X,), target="onnx")


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x * len(range(int(x[0]))),
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x * len(f"{x[0].item():.1f}"),
        lambda x: x * {1: 2}.get(x.long()[0].item(), 3),
        lambda x: x * x.long()[0].item().bit_length(),
        without_fake,
    ],
)
def test_each_kind_of_failure_survives(attempt):
    with pytest.raises(exporter.UnsupportedError, match="catches"):
        exporter.export(lambda x: except_exception(attempt, x), (X,), target="onnx")


@pytest.mark.parametrize(
    "attempt", [lambda x: x * 2 if x[0].item() > 1 else x, lambda x: x * sorted(x.tolist())[0]]
)
def test_python_numbers_choose_a_path_inside_a_handler(attempt):
    run = exporter.export(lambda x: except_exception(attempt, x), (X,), target="onnx").compile()
    for x in (X, X.flip(0) * 30):
        torch.testing.assert_close(run(x), attempt(x))


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return except_exception(clipped, gradient)


class ClippingSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = except_exception(clipped, parameter.grad)
        super().step()


@pytest.mark.parametrize("part", ["loss", "hook", "backward", "optimizer"])
def test_each_part_of_a_training_step_is_watched(part):
    model = nn.Linear(2, 2)
    if part == "hook":
        model.register_forward_hook(lambda module, args, result: except_exception(clipped_by_numpy, result))
    last = {"loss": lambda y: except_exception(clipped_by_numpy, y), "backward": ClippedGradient.apply}.get(
        part, abs
    )
    optimizer = (ClippingSGD if part == "optimizer" else torch.optim.SGD)(model.parameters(), 0.1)
    with pytest.raises(exporter.UnsupportedError, match="catches"):
        exporter.export_train_step(model, lambda y, _: last(y).sum(), optimizer, (X,), X, target="onnx")


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x @ torch.ones(3, 3),
        lambda x: x.expand(2, 2).t().view(4),
        lambda x: x.sum(5),
        lambda x: x[7],
        lambda x: {}["missing"],
        lambda x: nn.Identity().missing,
        lambda x: __import__("an_optional_package"),
    ],
)
def test_an_error_that_eager_raises_too_may_be_caught(attempt):
    run = exporter.export(lambda x: except_exception(attempt, x) + 1, (X,), target="onnx").compile()
    assert run(torch.tensor([3.0, 4.0])).tolist() == [4, 5]


def test_errors_that_pytorch_and_logging_catch_for_themselves_are_no_refusal(monkeypatch):
    def block(x):
        with contextlib.nullcontext():  # Checkpointing stops its second run with an exception.
            return x.sin().cos()

    def model(x):
        logging.getLogger("model").warning("%.2f", x[0])
        return checkpoint(block, x, use_reentrant=False)

    monkeypatch.setattr(logging, "raiseExceptions", False)
    x = X.clone().requires_grad_()
    gradients = exporter.export_gradients(model, (x,), target="onnx").compile()(x)[1]
    torch.testing.assert_close(gradients["x"], -X.sin().sin() * X.cos())


def test_a_debugger_still_sees_the_model():
    def model(x):
        return except_exception(torch.sin, x)

    def debugger(frame, event, argument):
        if frame.f_code is except_exception.__code__:
            events.append(event)
            return debugger

    events, outer = [], sys.gettrace()
    sys.settrace(debugger)
    try:
        exporter.export(model, (X,), target="onnx")
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)
    assert events == ["call", "line", "line", "return"]
