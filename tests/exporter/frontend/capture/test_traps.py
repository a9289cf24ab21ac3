"""Ways in which a trace can silently differ from the model."""

import copy
import random

import pytest
import torch
from torch import nn

import exporter
from exporter.frontend import torch_private
from exporter.frontend.capture import capture_gradients
from exporter.frontend.lowering import registry
from exporter.frontend.torch_private import version_notice


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def module(forward, **state):
    made = type("Model", (nn.Module,), {"forward": forward})().eval()
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            made.register_buffer(name, value)
        else:
            setattr(made, name, value)
    return made


def follows_eager(model, *args, calls=3):
    run = exporter.export(model, args, target="onnx").compile()
    for _ in range(calls):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        torch.testing.assert_close((run(*ours), ours), (model(*theirs), theirs))
    return run


def same_gradients(model, *args):
    program = exporter.export_gradients(model, args, target="onnx")
    report = exporter.check(program, model, args)
    assert report.passed, str(report)
    return program.compile()(*args)[1]


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)],
)
def test_norm_statistics_carry_over(norm):
    run = follows_eager(norm, torch.randn(4, 3, 2))
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(run.state[name], getattr(norm, name))
    assert any("training mode" in notice for notice in run.manifest.notices)


def rebound(self, x):
    self.total = self.total + x
    return self.total * 2


def through_a_view(self, x):
    self.total[1:].add_(x[1:])
    return self.total + 1


def through_data(self, x):
    self.total.data.mul_(0.5)
    self.total.data = self.total.data + x
    return self.total + 1


def swapped(self, x):
    self.total, self.other = self.other + x, self.total
    return self.total - self.other


@pytest.mark.parametrize("forward", [rebound, through_a_view, through_data, swapped])
@pytest.mark.parametrize("registered", [True, False])
def test_updated_state_carries_over(forward, registered):
    model = module(forward, **{name: torch.ones(3) for name in ("total", "other") if registered})
    if not registered:
        model.total, model.other = torch.ones(3), torch.ones(3)
    x = torch.randn(3)
    assert exporter.check(exporter.export(model, (x,), target="onnx"), model, (x,)).passed
    assert torch.equal(model.total, torch.ones(3))
    follows_eager(model, x)


def test_state_that_a_function_closes_over_carries_over():
    norm, holder = nn.BatchNorm1d(2), [torch.zeros(2)]

    def model(x):
        holder[0] += 1
        return norm(x) + holder[0]

    x = torch.randn(4, 2)
    report = exporter.check(exporter.export(model, (x,), target="onnx"), model, (x,), other_inputs=[(x,)])
    assert report.passed, str(report)
    follows_eager(model, x)


class Tally:
    def __init__(self):
        self.total = torch.zeros(2)


def test_state_that_is_rebound_outside_any_module_carries_over():
    tally, table, hidden = Tally(), {"sum": torch.ones(2)}, torch.ones(2)

    def model(x):
        nonlocal hidden
        tally.total, table["sum"], hidden = tally.total + x, table["sum"] * 2, hidden - x
        return tally.total + table["sum"] + hidden

    x = torch.randn(2)
    report = exporter.check(exporter.export(model, (x,), target="onnx"), model, (x,), other_inputs=[(x,)])
    assert report.passed and len(report.rows) == 8, str(report)
    follows_eager(model, x)


STEPS = 0


def test_a_global_counter_is_refused_and_left_as_it_was():
    def forward(self, x):
        global STEPS
        STEPS += 1
        return x * STEPS

    with pytest.raises(exporter.UnsupportedError, match=r"state in Python \(globals.STEPS\)"):
        exporter.export(module(forward), (torch.ones(1),), target="onnx")
    assert STEPS == 0


def test_a_model_may_print_its_tensors():
    follows_eager(lambda x: print(x, f"{x.shape}") or x + 1, torch.ones(2), calls=1)


def test_a_written_input_is_written_back_and_may_not_overlap_another():
    def model(x, y):
        x[0].mul_(2)
        return x + y

    x = torch.randn(2, 3)
    run = follows_eager(model, x, x.clone())
    with pytest.raises(exporter.UsageError, match="share memory"):
        run(x, x)


def test_results_do_not_alias_the_state_or_the_model():
    model = module(lambda self, x: self.total, total=torch.ones(2))
    run = exporter.export(model, (torch.ones(1),), target="onnx").compile()
    model.total.add_(1)
    run(torch.ones(1)).add_(5)
    assert run(torch.ones(1)).tolist() == [1, 1]


def test_changing_shared_weights_after_the_export_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr("exporter.compiler.weights._LARGEST_COPY_BYTES", 0)
    model = nn.Linear(2, 2)
    program = exporter.export(model, (torch.ones(2),))
    nn.init.zeros_(model.weight)
    with pytest.raises(exporter.UsageError, match="weight was changed"):
        program.save(tmp_path / "late")


def growing(self, x):
    self.total = torch.cat([self.total, x])
    return self.total.sum()


def counting(self, x):
    self.calls += 1
    return x * self.calls


def remembering(self, x):
    self.last = x if self.last is None else self.last + x
    return self.last * 2


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (module(growing, total=torch.ones(1)), "cannot carry over"),
        (module(counting, calls=0), r"state in Python \(calls\)"),
        (module(remembering, last=None), r"state in Python \(last\)"),
        (
            lambda x: x if x.sum() > 0 else (x, x),
            r"(?s)different structures.*test_traps.py:\d+.*x.sum\(\) > 0",
        ),
        (lambda x: torch.from_numpy(x.numpy() * 2), r"numpy\(\) takes the computation out"),
    ],
)
def test_what_a_graph_cannot_follow_is_refused(model, words):
    with pytest.raises(exporter.UnsupportedError, match=words):
        exporter.export(model, (torch.ones(2),), target="onnx")


def test_attributes_that_are_only_written_are_left_as_they_were():
    def forward(self, x):
        self.calls += 1
        self.seen.append(x * 2)
        self.table = torch.arange(2) if self.table is None else self.table
        random.random()
        self.register_forward_hook(lambda *_: None)
        return x + self.table

    model, host_state = module(forward, calls=0, seen=[], table=None), random.getstate()
    program = exporter.export(model, (torch.ones(2),), target="onnx")
    assert (model.calls, model.seen, model.table, random.getstate()) == (0, [], None, host_state)
    assert len(program.manifest.notices) == 2 and not model._forward_hooks


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def test_gradients_are_those_of_a_custom_function_and_of_hooks():
    def model(x):
        hidden = x * 1
        hidden.register_hook(lambda grad: grad * 5)
        return StraightThrough.apply(hidden)

    assert same_gradients(model, torch.randn(2, requires_grad=True))["x"].tolist() == [15, 15]


def test_gradient_names():
    def forward(self, weight, batch, xs):
        return self.first(weight) * self.second(batch["mask"]) * xs[0] * self.weight + alias.sum()

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = alias = first.weight
    first.bias.requires_grad_(False)
    model = module(
        forward, weight=nn.Parameter(torch.ones(2)), first=first, second=second, idle=nn.Linear(1, 1, False)
    )
    a, b, c = (torch.randn(2, requires_grad=True) for _ in range(3))
    gradients = same_gradients(model, a, {"mask": b, "other": torch.ones(1)}, [c])
    expected = {"weight", "first.weight", "second.bias", "idle.weight", "input.weight", "batch.mask", "xs.0"}
    assert gradients.keys() == expected and not gradients["idle.weight"].any()


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_gradients_of_the_usual_layers(target):
    model = nn.Sequential(
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(2, 1), dilation=(2, 1), groups=2),
        nn.BatchNorm2d(6),
        nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=(1, 0), dilation=(1, 2), groups=2),
        nn.GroupNorm(2, 4),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.Flatten(2),
        nn.AdaptiveAvgPool1d(8),
        nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True),
        nn.RMSNorm(8),
    )
    x = torch.randn(2, 4, 7, 6, requires_grad=True)
    report = exporter.check(exporter.export_gradients(model, (x,), target=target), model, (x,))
    assert report.passed, str(report)


def test_an_exported_program_keeps_its_dynamic_axes_and_needs_trust_for_gradients():
    model, x = nn.Linear(2, 3), torch.randn(4, 2)
    saved = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=9)},))
    run = exporter.export(saved, (x,), target="onnx").compile()
    torch.testing.assert_close(run(x[:3]), model(x[:3]))
    with pytest.raises(exporter.UsageError, match="trust_exported_program"):
        exporter.export_gradients(saved, (x,))
    program = exporter.export_gradients(saved, (x,), target="onnx", trust_exported_program=True)
    assert program.compile()(x)[1]["bias"].tolist() == [4, 4, 4]


def test_a_graph_module_exports():
    follows_eager(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 3), nn.ReLU())), torch.randn(4, 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_export_where_autograd_is_off(mode):
    model = nn.Linear(2, 1)
    with mode():
        run = exporter.export_gradients(model, (torch.ones(2),), target="onnx").compile()
    assert run(torch.ones(2))[1]["weight"].tolist() == [[1, 1]]


def test_backward_nodes_point_at_their_forward_line():
    def forward(self, x):
        return self.inner(x).tanh()

    model = module(forward, inner=nn.Linear(2, 2))
    origins = [
        it.meta["origin"]
        for it in capture_gradients(model, (torch.ones(3, 2),)).graph.nodes
        if "origin" in it.meta
    ]
    backward = {(it.path, it.line, it.module) for it in origins if it.backward}
    line = forward.__code__.co_firstlineno + 1
    assert backward == {(__file__, line, ""), (__file__, line, "inner")}


def test_all_unsupported_operators_come_in_one_message():
    inner = module(lambda self, x: torch.poisson(x) + torch.poisson(x + 1))
    model = module(lambda self, x: torch.binomial(self.inner(x), x), inner=inner)
    with pytest.raises(exporter.UnsupportedError) as caught:
        exporter.export(model, (torch.ones(2),))
    message = str(caught.value)
    assert "aten.poisson.default (2 uses)" in message and "aten.binomial.default (1 use)" in message
    assert " in inner" in message and "register_decomposition" in message


def test_an_index_out_of_range_is_an_error_as_in_eager():
    table = nn.Embedding(5, 2)
    run = exporter.export(
        lambda ids, rows: table(ids) + table.weight[rows], (torch.tensor([1]),) * 2
    ).compile()
    torch.testing.assert_close(run(torch.tensor([4]), torch.tensor([-5])), table.weight[4:] + table.weight[0])
    for ids, rows in ((5, 0), (-1, 0), (0, -6)):
        with pytest.raises(exporter.UsageError, match="used as an index"):
            run(torch.tensor([ids]), torch.tensor([rows]))


def test_only_a_torch_newer_than_those_tested_gets_a_notice():
    assert version_notice("2.13.0+cpu") is None and version_notice("2.14.1") is None
    assert "2.15.0.dev1 is newer than 2.14" in version_notice("2.15.0.dev1")


def test_old_traces_are_not_kept_for_good(monkeypatch):
    monkeypatch.setattr(torch_private.symbols, "MOST_CACHED_CALLS", 20)
    cached = []
    for size in range(2, 40):
        exporter.export(lambda x: x.sin() + 1, (torch.ones(size),), target="onnx")
        cached.append(len(torch_private.symbols.FakeTensorMode.cache))
    assert 20 < max(cached) < 30


def test_no_rule_is_for_a_misspelt_operator():
    assert not registry.ABSENT - {"aten.cholesky"}  # It went in torch 2.14.
