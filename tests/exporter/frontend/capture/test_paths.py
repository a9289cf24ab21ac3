"""Python that reads a tensor's data: checks, sizes, branches and loops."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import exporter
from exporter.errors import InvalidValue, UnsupportedError

X = torch.tensor([[0.5, -1.0, 2.0], [0.1, 0.3, -0.2]])
OTHERS = [(X * scale,) for scale in (-1, 0.01, 7, -30)]


class Wrapped(nn.Module):
    def __init__(self, function, layers=3):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.layers = function, nn.ModuleList(nn.Linear(3, 3) for _ in range(layers))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def agrees(model, export=exporter.export, others=OTHERS, target="onnx", **options):
    x = X.clone().requires_grad_(export is exporter.export_gradients)
    program = export(model, (x,), target=target, **options)
    report = exporter.check(program, model, (x,), other_inputs=others)
    assert report.passed, report
    return program


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


reverse = Reversed.apply


def flag_for_later(m, x):
    is_scaled = False
    if x.sum() > 0:
        x, is_scaled = x * 2, True
    x = m.layers[0](x)
    if x.mean() > 0:
        x = x.sin() if is_scaled else x.cos()
    return x


def counted_branches(m, x):
    taken = 0
    for column in range(3):
        if x[0, column].abs() > 0.4:
            taken += 1
    return m.layers[0](x) * (5 if taken == 3 else 1)


def alias_of_a_residual(m, x):
    residual = x
    if x.sum() > 0:
        x = m.layers[0](x)
    return m.layers[1](residual) + x if x.abs().max() > 1 else x


def on_the_value_stack(m, x):
    def gate(layer):
        return layer(x) if layer(x).sum() > 0 else -x

    return gate(m.layers[0]) * gate(m.layers[1]) + gate(m.layers[2])


def early_exit(m, x):
    for number, layer in enumerate(m.layers):
        x = layer(x)
        if x.abs().max() < 0.8:
            return x, number
    return x.tanh(), -1


def writes_in_one_arm(m, x):
    y = m.layers[0](x)
    if x.sum() > 0:
        y[0] = 0
        y.mul_(3)
        m.total += x.detach().sum()
    return y + m.total


def own_gradients(m, x):
    y = reverse(m.layers[0](x))
    with torch.no_grad():
        scale = y.abs().max()
    return (y / scale if scale > 1 else reverse(y) * y.detach()).sum()


def root_in_one_arm(m, x):
    return m.layers[0](x).abs() * (x.sum().sqrt() if x.sum() > 0 else x.mean())


def caught_error(m, x):
    try:
        if x.sum() < 0:
            raise ValueError("negative")
        return m.layers[0](x)
    except ValueError:
        return x


def python_numbers(m, x):
    peak = x.abs().max().item()
    if peak > 1:
        peak = float(x.sum())
    return m.layers[0](x) * max(peak, 0.5) + int(x.sum()) + (x > 0).sum(1).tolist()[1]


def chosen_layer(m, x):
    return m.layers[x[0].argmax()](x) + m.layers[int(x[1].argmin())](x)


def halving(m, x):
    while x.abs().max() > 0.3:
        x = 0.5 * x + 0.01 * m.layers[0](x).tanh()
    return x


def counting_in_python(m, x):
    turns = 0
    while x.abs().max() > 0.05 and turns < 9:
        x = x * 0.5
        turns += 1
    return m.layers[0](x), turns


def counting_in_a_tensor(m, x):
    turns = torch.tensor(0)
    while turns < 5 and x.abs().max() > 0.05:
        x, turns = x * 0.5, turns + 1
    return m.layers[0](x)


def bounded_by_a_for(m, x):
    for _ in range(8):
        x = x * 0.5
        if x.abs().max() < 0.05:
            break
    return m.layers[0](x)


def branch_and_break(m, x):
    previous = older = x
    while True:
        x = x * 0.5 if x.sum() > 0 else x * -0.4
        if (x - older).abs().max() < 0.1:
            break
        previous, older = x, previous
    return m.layers[0](x + older)


def nested_loops(m, x):
    while x.abs().max() > 0.1:
        step = x
        while step.abs().max() > 0.5:
            step = step * 0.25
        x = 0.3 * x + 0.1 * step
    return m.layers[0](x)


def range_of_data(m, x):
    for turn in range(int(x.abs().max().clamp(max=6))):
        x = m.layers[0](x).tanh() + turn
    return x


def rows_of_a_selection(m, x):
    total = torch.zeros(3)
    for (column,) in (x[0] > 0).nonzero():
        total = total.tanh() + m.layers[0](x)[0] * x[1, column]
    return total


def experts_that_were_chosen(m, x):
    chosen, result = F.one_hot(x.argmax(-1), 3).T, torch.zeros_like(x)
    for expert in chosen.any(-1).nonzero():
        (rows,) = torch.where(chosen[expert].squeeze(0))
        result.index_add_(0, rows, m.layers[expert](x[rows]))
    return result


def layer_by_name(m, x):
    name = f"layer {(x[0] > 0).sum() % 2 + 1:02d}"
    return {"layer 01": m.layers[0], "layer 02": m.layers[1]}[name](x)


def number_compared_as_text(m, x):
    return m.layers[0](x) if ["a", "b", "c"][x[0].argmax()] + str(x[1].argmax().item() * 0) == "c0" else x


def attention_over_a_selection(m, x):
    kept = x[x[:, 1] < 0.2][None, None]
    return F.scaled_dot_product_attention(kept, kept, kept, kept[..., :1].mT > 0).sum(2)


def legacy_constructors(m, x):
    return x * torch.Tensor([2, 3, 4]) + x[torch.LongTensor([1, 0])]


STYLES = [
    rows_of_a_selection, experts_that_were_chosen, layer_by_name, number_compared_as_text,
    attention_over_a_selection, legacy_constructors,
    flag_for_later, counted_branches, alias_of_a_residual, on_the_value_stack, early_exit, writes_in_one_arm,
    own_gradients, root_in_one_arm, python_numbers, chosen_layer, halving, counting_in_python,
    counting_in_a_tensor, bounded_by_a_for, branch_and_break, nested_loops, range_of_data, caught_error,
]  # fmt: skip


@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
@pytest.mark.parametrize("style", STYLES)
def test_every_path_agrees_with_eager(style, export):
    agrees(Wrapped(style).eval(), export)


@pytest.mark.parametrize("target", ["onnx", "stablehlo"])
def test_paths_may_give_results_of_different_sizes(target):
    def kept(m, x):
        if x.max() < 0.1:
            return x[0, :0]
        return m.layers[0](x).flatten() if x.max() > 5 else x[x > 0]

    agrees(Wrapped(kept).eval(), target=target)


def clamped_layers(m, x):
    for layer in m.layers:
        x = layer(x) * 2
        if x.abs().max() > 1.5:
            x = x / x.abs().max()
    return x


@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
def test_a_branch_in_each_layer_costs_one_branch(export):
    program = agrees(Wrapped(clamped_layers, 12).eval(), export)
    assert program.text.count(" If ") == 12 * (1 + (export is exporter.export_gradients))


def test_an_equal_condition_is_asked_once():
    def twice(m, x):
        if x.sum() > 0:
            extra = m.layers[0](x)
        y = m.layers[1](x)
        return y + extra if x.sum() > 0 else y

    assert agrees(Wrapped(twice).eval()).text.count(" If ") == 1


@pytest.mark.parametrize("target", ["stablehlo", "linalg", "tosa"])
def test_other_targets(target):
    agrees(Wrapped(early_exit).eval(), target=target)


def test_a_target_without_branches_selects_or_refuses_by_name():
    assert "top.Where" in exporter.export(Wrapped(flag_for_later), (X,), target="tpu-top").text
    with pytest.raises(UnsupportedError, match="loop"):
        exporter.export(Wrapped(halving), (X,), target="tpu-top")


def test_a_training_step_follows_the_branches_of_the_model_and_of_the_loss():
    def loss_fn(output, labels):
        loss = F.mse_loss(output, labels)
        return loss.log() if loss > 2 else loss

    model = Wrapped(writes_in_one_arm)
    call = {
        "loss_fn": loss_fn,
        "optimizer": torch.optim.Adam(model.layers[0].parameters()),
        "labels": X.sin(),
    }
    program = exporter.export_train_step(model, args=(X,), target="onnx", **call)
    report = exporter.check(program, model, (X,), other_inputs=OTHERS, **call)
    assert report.passed, report


@pytest.mark.parametrize("style", [alias_of_a_residual, halving])
def test_a_parameter_that_a_path_does_not_use_is_not_updated(style):
    model = Wrapped(lambda m, x: m.layers[2](style(m, x)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    call = {"loss_fn": F.mse_loss, "optimizer": optimizer, "labels": X.sin()}
    program = exporter.export_train_step(model, args=(X,), target="onnx", gradients=True, **call)
    step, weight = program.compile(), model.layers[0].weight.detach().clone()
    step(X * -0.01, X.sin())
    assert step.state["layers.0.weight"].equal(weight) and step.state["optimizer.layers.0.weight.step"] == 0
    report = exporter.check(program, model, (X * -0.01,), other_inputs=[(X,), *OTHERS], **call)
    assert report.passed, report


def test_a_path_that_raises_becomes_a_check():
    def guarded(x):
        if (x > 100).any():
            raise ValueError(f"too large: {x.max().item():.1f}")
        assert x.sum() > 0, "the sum is not positive"
        return x.exp()

    program = exporter.export(guarded, (X,), target="onnx")
    assert " If " not in program.text
    compiled = program.compile()
    torch.testing.assert_close(compiled(X * 2), (X * 2).exp())
    with pytest.raises(InvalidValue, match=r"the sum is not positive, at .*test_paths.py"):
        compiled(-X)
    with pytest.raises(InvalidValue):
        compiled(X * 100)


def growing(x):
    parts = [x]
    while parts[-1].abs().max() > 0.3:
        parts.append(parts[-1] / 2)
    return torch.stack(parts)


def test_what_fits_no_program_is_refused_or_follows_the_example():
    with pytest.raises(UnsupportedError, match="assume_example_path"):
        exporter.export(growing, (X,), target="onnx")
    compiled = exporter.export(growing, (X,), target="onnx", assume_example_path=True).compile()
    torch.testing.assert_close(compiled(-X), growing(-X))
    with pytest.raises(InvalidValue, match="another path"):
        compiled(X * 9)


def test_state_that_one_path_leaves_for_another_is_refused():
    def remembering(m, x):
        if x.sum() > 0:
            m.has_seen = True
            return x
        return x * 2 if getattr(m, "has_seen", False) else x

    with pytest.raises(UnsupportedError, match="keeps state in Python"):
        exporter.export(Wrapped(remembering), (X,), target="onnx")


def test_a_constant_that_is_cached_after_a_branch():
    def caching(m, x):
        x = x * 2 if x.sum() > 0 else x
        if not hasattr(m, "scale"):
            m.scale = float(torch.tensor(8.0).log2())
        return x * m.scale

    agrees(Wrapped(caching))


def test_a_hook_on_a_gradient_is_not_lost():
    def hooked(m, x):
        y = m.layers[0](x)
        y.register_hook(lambda grad: grad * 3)
        return y if x.sum() > 0 else -y

    with pytest.raises(UnsupportedError, match="a hook on a gradient"):
        exporter.export_gradients(Wrapped(hooked), (X,), target="onnx")


def test_the_check_finds_other_paths_and_names_those_that_never_ran():
    def rare(m, x):
        x = x * 2 if x.abs().max() > 20 else x
        return -x if x[0, 0] == 123.5 else x

    model = Wrapped(rare).eval()
    report = exporter.check(exporter.export(model, (X,), target="onnx"), model, (X,))
    assert report.passed and max(row.call for row in report.rows) == 1
    (never,) = (note for note in report.notes if "never ran" in note)
    assert never.count("was never True") == 1

    program, model.function = exporter.export(model, (X,), target="onnx"), lambda m, x: rare(m, x) + (x > 20)
    assert exporter.check(program, model, (X,)).verdict == "wrong"
    assert exporter.check(program, model, (X,), explore=False).passed


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("stride", torch.tensor(2), persistent=False)
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def forward(self, x):
        self.calls += 1
        return F.pad(x, (0, int(self.stride))) * int(self.calls) + torch.arange(int((x > 0).sum())).sum()


def test_sizes_from_settings_and_from_counts_need_no_stated_bound():
    assert agrees(Strided().eval(), target="stablehlo").manifest.outputs[0].shape == (2, 5)
