"""Users' decompositions and custom calls, and the choice of composites."""

import pytest
import torch

import exporter
from exporter.cli import main
from exporter.frontend.extensions import USER_RULES
from tests.exporter.frontend.lowering.agreement import agree, randn

aten = torch.ops.aten
X = randn(2, 3)


@pytest.fixture(autouse=True)
def _forget_rules():
    before = dict(USER_RULES)
    yield
    USER_RULES.clear()
    USER_RULES.update(before)


@torch.library.custom_op("extensions::power", mutates_args=())
def power(x: torch.Tensor, exponent: int, label: str = "plain") -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** exponent)


power.register_fake(lambda x, exponent, label="plain": torch.empty_like(x))
power.register_autograd(
    lambda ctx, grad: (grad * ctx.exponent * power(ctx.x, ctx.exponent - 1), None, None),
    setup_context=lambda ctx, inputs, output: vars(ctx).update(x=inputs[0], exponent=inputs[1]),
)


def test_a_decomposition_is_applied_to_a_fixed_point():
    with pytest.raises(exporter.UnsupportedError, match="register_decomposition"):
        exporter.export(lambda x: power(x, 6), (X,))
    exporter.register_decomposition(power)(
        lambda x, n, label="": x * power(x, n - 1) if n else torch.ones_like(x)
    )
    agree(lambda x: power(x, 6), (X,))


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda x, n: power(x * 1, n), "cycle"),
        (lambda x, n: power(x, n + 1), "cycle"),
        (lambda x, n: x.sum(), "another result"),
        (lambda x, n: x.double(), "another result"),
        (lambda x, n: None, "returns None"),
        (lambda x, n: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_decomposition_is_refused(rule, reason):
    exporter.register_decomposition(torch.ops.extensions.power)(rule)
    with pytest.raises(exporter.UnsupportedError, match=reason):
        exporter.export(lambda x: power(x, 2), (X,))


def test_a_users_rule_wins_and_may_decline():
    exporter.register_decomposition(aten.tanh.default)(lambda x: x + 1 if x.dim() == 2 else NotImplemented)
    exporter.register_decomposition(aten.square)(lambda x: x + 2 if x.dim() == 2 else NotImplemented)
    agree(
        lambda x: (x.tanh(), x[0].tanh(), x.square(), x[0].square()),
        (X,),
        gradients=False,
        targets=["onnx"],
        reference=lambda x: (x + 1, x[0].tanh(), x + 2, x[0].square()),
    )


def test_a_model_file_registers_rules(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch, exporter\n"
        "op = torch.ops.extensions.power\n"
        "exporter.register_decomposition(op)(lambda x, n: x**n)\n"
        "model, example_inputs = lambda x: op(x, 3), (torch.randn(3),)\n"
    )
    assert main([str(tmp_path / "model.py"), "--target", "onnx", "-o", str(tmp_path / "out")]) == 0


def test_custom_calls():
    exporter.register_custom_call(power, "vendor::Power")
    text = exporter.export(lambda x: power(x, 3, 'a "label"'), (X,)).text
    assert 'stablehlo.custom_call @"vendor::Power"' in text and "exponent = 3" in text
    text = exporter.export_gradients(lambda x: power(x, 3), (X,), target="onnx").text
    assert text.count("vendor.Power") == 2


@pytest.mark.parametrize("op", [torch.relu, "aten::relu", aten.relu_.default])
def test_a_rule_needs_a_functional_operator(op):
    with pytest.raises(exporter.UsageError):
        exporter.register_decomposition(op)


def test_composites_are_kept_or_expanded():
    def model(x):
        return torch.fft.rfft(x.softmax(-1))

    kept = exporter.export(model, (X,), keep=["softmax", "fft"])
    assert "exporter.softmax" in kept.text and "exporter.fft" in kept.text
    assert "stablehlo.composite" not in exporter.export(model, (X,)).text
    expanded = exporter.export(model, (X,), target="onnx", expand=["softmax"])
    assert "Softmax" in exporter.export(model, (X,), target="onnx").text and "Softmax" not in expanded.text
    assert all(exporter.check(it, model, (X,)).passed for it in (kept, expanded))
