import copy
import itertools

import pytest
import torch
import transformers
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import exporter

TARGETS = ["stablehlo", "onnx"]
OPTIMIZERS = {
    "sgd": lambda params: optim.SGD(params, 0.05),
    "nesterov": lambda params: optim.SGD(params, 0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    "dampened": lambda params: optim.SGD(
        params, 0.02, momentum=0.8, dampening=0.3, weight_decay=0.1, maximize=True
    ),
    "adam": lambda params: optim.Adam(params, 0.01, weight_decay=0.01),
    "adamw": lambda params: optim.AdamW(params, 0.01, amsgrad=True, fused=True),
    "rmsprop": lambda params: optim.RMSprop(params, 0.003, momentum=0.5, centered=True),
    "adagrad": lambda params: optim.Adagrad(params, 0.05, lr_decay=0.1, initial_accumulator_value=0.1),
    "adamax": optim.Adamax,
    "adadelta": optim.Adadelta,
    "nadam": optim.NAdam,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cnn():
    layers = nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 4)), torch.randn(5, 1, 6, 6), torch.randint(4, (5,))


def mlp():
    return (
        nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)),
        torch.randn(8, 3),
        torch.randint(4, (8,)),
    )


def eager_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def checked(model, optimizer, x, y, loss_fn=F.cross_entropy, target="onnx", others=(), steps=2, **options):
    program = exporter.export_train_step(model, loss_fn, optimizer, (x,), y, target=target, **options)
    training = {"loss_fn": loss_fn, "optimizer": optimizer, "labels": y, "steps": steps}
    report = exporter.check(program, model, (x,), other_inputs=others, **training)
    assert report.passed, str(report)
    return program


def assert_same_state(step, model, optimizer):
    expected = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        expected |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state[parameter].items()}
    for name, tensor in expected.items():
        torch.testing.assert_close(
            step.state[name], tensor, rtol=1e-3, atol=2e-5, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_follow_eager(name, target):
    model, x, y = cnn()
    optimizer = OPTIMIZERS[name](model.parameters())
    step = exporter.export_train_step(model, F.cross_entropy, optimizer, (x,), y, target=target).compile()
    for _ in range(20):
        torch.testing.assert_close(step(x, y), eager_step(model, optimizer, x, y), rtol=1e-3, atol=1e-5)
    assert_same_state(step, model, optimizer)


def test_export_and_check_change_nothing():
    model, x, y = cnn()
    optimizer = optim.Adam(model.parameters())
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    checked(model, optimizer, x, y)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(random_state, torch.get_rng_state())


def test_the_check_sees_a_wrong_update():
    model, x, y = mlp()
    program = exporter.export_train_step(model, F.cross_entropy, optim.SGD(model.parameters(), 0.1), (x,), y)
    other = optim.SGD(model.parameters(), 0.101)
    report = exporter.check(program, model, (x,), loss_fn=F.cross_entropy, optimizer=other, labels=y)
    assert {row.role for row in report.failures} == {"update"}


def test_groups_a_schedule_and_an_optimizer_that_has_stepped():
    model, x, y = mlp()
    groups = [
        {"params": model[0].parameters(), "lr": 0.1},
        {"params": model[2].parameters(), "betas": (0.5, 0.9)},
    ]
    optimizer = optim.AdamW(groups, 0.01)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    eager_step(model, optimizer, x, y)
    step = checked(model, optimizer, x, y).compile()
    for _ in range(3):
        schedule.step()
        for index, rate in enumerate(schedule.get_last_lr()):
            step.state[f"optimizer.lr.{index}"] = rate
        step(x, y)
        eager_step(model, optimizer, x, y)
    assert_same_state(step, model, optimizer)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.frozen, self.unused = nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(2, 2)
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.table.weight
        self.frozen.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.frozen(self.table(tokens)))


def test_tied_frozen_and_unused_parameters():
    model, tokens = Tied(), torch.tensor([1, 5, 1])
    optimizer = optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    step = checked(model, optimizer, tokens, tokens, gradients=True).compile()
    step(tokens, tokens)
    eager_step(model, optimizer, tokens, tokens)
    assert_same_state(step, model, optimizer)
    assert list(step.gradients) == ["table.weight"] and step.outputs.shape == (3, 6)
    assert "optimizer.unused.weight.step" not in step.state


@pytest.mark.parametrize("clip", [{"clip_grad_norm": 0.05}, {"clip_grad_value": 0.01}])
def test_clipping(clip):
    model, x, y = mlp()
    step = checked(model, optim.SGD(model.parameters(), 1.0), x, y, **clip).compile()
    step(x, y)
    moved = torch.cat(
        [(step.state[name] - before.detach()).flatten() for name, before in model.named_parameters()]
    )
    ((kind, limit),) = clip.items()
    assert float(moved.norm() if kind == "clip_grad_norm" else moved.abs().max()) == pytest.approx(
        limit, 1e-3
    )


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_batch(target):
    model, x, y = cnn()
    others = [(x[:1], y[:1]), (torch.cat([x, x * 2]), torch.cat([y, y]))]
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
    program = checked(
        model, optimizer, x, y, target=target, others=others, steps=3, dynamic_shapes=({0: "batch"},)
    )
    assert [spec.shape for spec in program.manifest.inputs if spec.name == "labels"] == [("batch",)]


@pytest.mark.parametrize("target", TARGETS)
def test_autocast_keeps_float32_master_weights(target):
    model, x, y = mlp()
    program = checked(model, optim.SGD(model.parameters(), 0.1), x, y, target=target, autocast=torch.bfloat16)
    step = program.compile()
    step(x, y)
    assert (step.outputs.dtype, step.state["0.weight"].dtype) == (torch.bfloat16, torch.float32)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(3, 16), reentrant
        self.block = nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 4), nn.Dropout(0.2))

    def forward(self, x):
        x = self.first(x)
        return (
            self.block(x)
            if self.reentrant is None
            else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_masks(reentrant):
    _, x, y = mlp()
    model = Checkpointed(reentrant)
    optimizer = optim.SGD(model.parameters(), 0.1)
    step = checked(model, optimizer, x, y).compile()
    assert exporter.check(exporter.export_gradients(model, (x,), target="onnx"), model, (x,)).passed
    model.reentrant = None
    plain = checked(model, optimizer, x, y).compile()
    torch.testing.assert_close(step(x, y), plain(x, y))
    torch.testing.assert_close(dict(step.state), dict(plain.state))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["adamw", "dampened"])
def test_save_resume_and_write_back(name, target, tmp_path):
    model, x, y = cnn()
    twin = copy.deepcopy(model)
    optimizer, twins = (OPTIMIZERS[name](net.parameters()) for net in (model, twin))
    step = exporter.export_train_step(model, F.cross_entropy, optimizer, (x,), y, target=target).compile()
    step(x, y)
    step.save(tmp_path / "checkpoint")
    resumed = exporter.load(tmp_path / "checkpoint").compile()
    assert torch.equal(resumed(x, y), step(x, y))
    resumed.write_back(model, optimizer)
    losses = [eager_step(twin, twins, x, y) for _ in range(4)]
    torch.testing.assert_close([eager_step(model, optimizer, x, y) for _ in range(2)], losses[2:])


def test_a_loss_with_parameters_of_its_own():
    model, x, y = mlp()
    temperature = nn.Parameter(torch.tensor(2.0))
    optimizer = optim.Adam([*model.parameters(), temperature], 0.1)
    step = checked(model, optimizer, x, y, lambda out, y: F.cross_entropy(out / temperature, y)).compile()
    step(x, y)
    step.write_back(model, optimizer)
    assert abs(temperature.item() - 2) == pytest.approx(0.1, 1e-3)


def test_a_gradient_of_constant_zeros_does_not_stop_the_measuring_of_noise():
    class Saturated(nn.Module):
        def __init__(self):
            super().__init__()
            self.sign, self.level = nn.Parameter(torch.ones(())), nn.Parameter(torch.linspace(5, 7, 9))

        def forward(self):
            return self.sign.sgn() + self.level.tanh().sum()

    model = Saturated()
    optimizer = optim.RMSprop(model.parameters(), eps=1e-3)
    program = exporter.export_train_step(model, None, optimizer, (), target="onnx", clip_grad_norm=1)
    report = exporter.check(program, model, optimizer=optimizer)
    assert report.passed and "other roundings" in str(report), str(report)


def test_a_batch_that_eager_rejects_is_the_models_error():
    model, x, y = mlp()
    with pytest.raises(exporter.ModelError, match=r"eager PyTorch on step 2.*out of bounds"):
        checked(model, optim.SGD(model.parameters()), x, y, others=[(x, y + 9)])


def test_gradient_penalty():
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()[0]

        def forward(self, x):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
            return (slope.norm(dim=1) - 1).square().mean()

    model = Critic()
    checked(model, optim.Adam(model.parameters()), torch.randn(4, 3), None, None)


@pytest.mark.parametrize(("name", "target"), list(zip(OPTIMIZERS, itertools.cycle(TARGETS))))
def test_twenty_steps_of_gpt2_with_dropout_follow_eager(name, target):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, n_positions=8))
    tokens = torch.randint(20, (2, 6))
    batch, optimizer = {"input_ids": tokens, "labels": tokens}, OPTIMIZERS[name](model.parameters())
    program = exporter.export_train_step(model, None, optimizer, batch, target=target)
    report = exporter.check(program, model, batch, optimizer=optimizer, steps=20)
    assert report.passed, str(report)
    assert "rng.seed" in {row.name for row in report.rows if row.call == 19}
    assert [ours for ours, _ in report.losses] == pytest.approx([eager for _, eager in report.losses], 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"loss_fn": lambda out, y: out}, exporter.UsageError, "tensor of one float"),
        ({"loss_fn": None}, exporter.UsageError, "no labels"),
        ({"optimizer": optim.SGD(nn.Linear(1, 1).parameters())}, exporter.UsageError, "made for this model"),
        (
            {"optimizer": optim.LBFGS(nn.Linear(1, 1).parameters())},
            exporter.UnsupportedError,
            "several times",
        ),
        ({"optimizer": "adam"}, exporter.UsageError, "torch.optim.Optimizer"),
        ({"clip_grad_norm": -1}, exporter.UsageError, "positive"),
        ({"labels": torch.zeros(3, dtype=torch.int64)}, exporter.ModelError, "batch_size"),
    ],
)
def test_mistakes_are_named(change, error, words):
    model, x, y = mlp()
    call = {"loss_fn": F.cross_entropy, "optimizer": optim.SGD(model.parameters()), "args": (x,), "labels": y}
    with pytest.raises(error, match=words):
        exporter.export_train_step(model, **call | change)
