"""State that a call leaves in Python is followed, shown not to matter, or refused."""

import collections
import copy
import enum
import functools
import itertools
import random
import sys
import textwrap
import types

import numpy as np
import pytest
import torch
from torch import nn

import exporter

X = torch.ones(2)
DYNAMIC = {"x": {0: torch.export.Dim("length", min=2)}}
Phase = enum.Enum("Phase", "EARLY LATE")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Makes a model from the bodies of `__init__` and `forward`, and the code that comes before its class."""

    def build(init, forward, before=""):
        bodies = [textwrap.indent(body, " " * 8) for body in (init, forward)]
        source = (
            f"{before}\nclass Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"{bodies[0]}\n    def forward(self, x):\n{bodies[1]}\n"
        )
        module = types.ModuleType("stateful")
        module.__file__ = str(tmp_path / "stateful.py")
        (tmp_path / "stateful.py").write_text(source)
        monkeypatch.setitem(sys.modules, "stateful", module)
        used = (collections, functools, itertools, random, types, torch)
        vars(module).update({library.__name__: library for library in used}, np=np, nn=nn, Phase=Phase)
        exec(compile(source, module.__file__, "exec"), vars(module))
        return module.Model().eval()

    return build


# The name in the refusal, then the arguments of `build`.
READ_LATER = [
    ("noise", "pass", "return x * noise()", "@functools.cache\ndef noise():\n    return torch.rand(2)"),
    (
        "phase",
        "self.phase = 'a'",
        "self.phase = 'b' if self.phase == 'a' else 'a'\nreturn x * ord(self.phase)",
    ),
    ("calls", "self.calls = 0", "self.calls += 1\nreturn x * (2 if self.calls > 3 else 1)"),
    ("calls", "self.calls = 0", "self.calls += 1\nreturn x * (2 if self.calls == 1000 else 1)"),
    ("calls", "self.calls = 0", "self.calls += 1\nreturn x * (self.calls // 1000)"),
    ("calls", "self.calls = 0", "self.calls += 1\nreturn x + 1, self.calls // 1000"),
    ("calls", "self.calls = 0", "self.calls += 1\nreturn x * len(str(self.calls))"),
    (
        "calls",
        "self.calls = self.era = 0",
        "y = x * (self.era > 0)\nself.calls += 1\nself.era = self.calls // 99\nreturn y",
    ),
    ("heat", "self.heat = 1.0", "self.heat *= 0.999\nreturn x * min(self.heat, 0.5)"),
    ("seen", "self.seen = False", "y = x * 2 if self.seen else x + 1\nself.seen = True\nreturn y"),
    ("bias", "self.bias = x = torch.ones(2)", "y = x * (self.bias is None)\nself.bias = None\nreturn y"),
    ("done", "pass", "y = x * hasattr(self, 'done')\nself.done = None\nreturn y"),
    (
        "phase",
        "self.phase = Phase.EARLY",
        "y = x * (self.phase is Phase.LATE)\nself.phase = Phase.LATE\nreturn y",
    ),
    ("training", "pass", "y = x * self.training\nself.train()\nreturn y"),
    ("log", "self.log = []", "self.log.append(0)\nreturn x * (len(self.log) > 50)"),
    (
        "log",
        "self.log = []\nself.alias = (self.log,)",
        "self.log.append(0)\nreturn x * (len(self.alias[0]) > 50)",
    ),
    ("table.n", "self.table = {'n': 0}", "self.table['n'] += 1\nreturn x * (self.table['n'] > 50)"),
    ("keys", "self.keys = set()", "self.keys.add(len(self.keys))\nreturn x * (50 in self.keys)"),
    ("ring", "self.ring = collections.deque([1, 1, 2])", "self.ring.rotate(-1)\nreturn x * self.ring[0]"),
    ("past", "self.past = collections.deque(maxlen=2)", "self.past.append(x)\nreturn self.past[0] * 2"),
    ("counts", "self.counts = np.zeros(2)", "self.counts[0] += 1\nreturn x * bool(self.counts[0] > 50)"),
    ("ids", "self.ids = itertools.count()", "return x * (next(self.ids) > 50)"),
    ("turn", "self.turn = itertools.cycle([1, 1, 2])", "return x * next(self.turn)"),
    ("gains", "self.gains = (gain for gain in [1, 1, 2])", "return x * next(self.gains)"),
    ("rng", "self.rng = random.Random(0)", "return x * (self.rng.random() < 1e-6)"),
    ("rng", "self.rng = np.random.default_rng(0)", "return x * float(self.rng.normal())"),
    ("random", "pass", "return x * (random.random() < 1e-9)"),
    ("numpy.random", "pass", "return x + torch.tensor(np.random.rand(2))"),
    ("Model.calls", "Model.calls = 0", "type(self).calls += 1\nreturn x * (self.calls > 50)"),
    (
        "box.n",
        "self.box = Box()\nself.box.n = 0",
        "self.box.n += 1\nreturn x * (self.box.n > 50)",
        "class Box: __slots__ = ('n',)",
    ),
    ("tick.n", "tick.n = 0", "return x * tick()", "def tick():\n    tick.n += 1\n    return tick.n > 50"),
    (
        "default of tick",
        "pass",
        "return x * tick()",
        "def tick(log=[]):\n    log.append(0)\n    return len(log) > 50",
    ),
    (
        "globals.N",
        "pass",
        "return x * Clock().tick()",
        "N = 0\nclass Clock:\n    def tick(self):\n        global N\n        N += 1\n        return N > 50",
    ),
    ("N", "pass", "import stateful\nstateful.N += 1\nreturn x * (stateful.N > 50)", "N = 0"),
    (
        "n",
        "n = 0\ndef hook(module, args, y):\n    nonlocal n\n    n += 1\n    return y * (n > 50)\n"
        "self.register_forward_hook(hook)",
        "return x",
    ),
    (
        "weight.n",
        "self.weight = nn.Parameter(torch.ones(2))",
        "self.weight.n = getattr(self.weight, 'n', 0) + 1\nreturn x * (self.weight.n > 50)",
    ),
    (
        "total",
        "self.total = None",
        "self.total = torch.ones(2) if self.total is None else self.total + 1\nreturn x * self.total",
    ),
    (
        "mask",
        "self.mask = None",
        "self.mask = torch.rand(2) if self.mask is None else self.mask\nreturn x * self.mask",
    ),
    (
        "first",
        "self.first = None",
        "self.first = x[0].item() if self.first is None else self.first\nreturn x * self.first",
    ),
    (
        "(start|now)",
        "self.start = self.now = torch.zeros(2)",
        "self.now = self.now + x\nreturn self.now - self.start",
    ),
    (
        "_forward_hooks",
        "self.inner = nn.Identity()",
        "y = self.inner(x)\nself.inner.register_forward_hook(lambda m, a, y: y * 2)\nreturn y + 1",
    ),
]


@pytest.mark.parametrize("case", READ_LATER, ids=[case[0] for case in READ_LATER])
def test_state_that_a_later_call_reads_is_refused(build, case):
    name, *code = case
    model = build(*code)
    with pytest.raises(exporter.UnsupportedError, match=rf"state in Python \([^)]*{name}"):
        exporter.export(model, (X,), target="onnx")


def test_the_refusal_quotes_the_line_that_reads_the_state(build):
    model = build("self.calls = 0", "self.calls += 1\nif self.calls > 3:\n    x = x * 2\nreturn x + 1")
    with pytest.raises(
        exporter.UnsupportedError, match=r"call 4 differs.*stateful.py:8\n +if self.calls > 3"
    ):
        exporter.export(model, (X,), target="onnx")


def test_a_refused_model_is_left_as_it_was(build):
    init = "self.rng, self.counts, self.ids = random.Random(0), np.zeros(2), iter([1, 2])\nModel.calls = 0"
    model = build(init, "Model.calls += 1\nself.counts += self.rng.random()\nreturn x * next(self.ids)")
    with pytest.raises(exporter.UnsupportedError, match="ids"):
        exporter.export(model, (X,), target="onnx")
    assert (model.calls, model.counts.tolist(), list(model.ids)) == (0, [0, 0], [1, 2])
    assert model.rng.random() == random.Random(0).random()


def test_an_array_that_shares_a_tensors_memory_may_not_change(build):
    model = build(
        "self.array = np.ones(2)\nself.gain = torch.from_numpy(self.array)",
        "self.array += 1\nreturn x * self.gain",
    )
    with pytest.raises(exporter.UnsupportedError, match="gain shares with the NumPy array array"):
        exporter.export(model, (X,), target="onnx")


NEVER_READ = [
    ("self.cell, self.calls = nn.GRU(2, 2), 0", "self.calls += 1\nreturn self.cell(x[None])[0]"),
    ("self.log, self.sums = [], np.zeros(2)", "self.log = self.log + [x]\nself.sums += 1\nreturn x * 2"),
    ("pass", "return x * table(2)", "@functools.lru_cache\ndef table(n):\n    return torch.arange(n)"),
    ("self.calls = 0", "self.calls += 1\nprint(f'call {self.calls}')\nreturn x * 2"),
    ("self.calls = self.era = 0", "self.calls += 1\nself.era = self.calls // 100\nreturn x * 2"),
    (
        "self.n, self.total = 0, 0.0",
        "self.n += 1\nself.total += x.sum().item()\nself.mean = self.total / self.n\nreturn x * 2",
    ),
    (
        "self.n, self.total = 0, 0",
        "self.n += 1\nself.total = self.total + x\nself.mean = self.total / self.n\nreturn x * 2",
    ),
    ("self.log = collections.defaultdict(list)", "self.log['mean'].append(x.mean().item())\nreturn x * 2"),
    ("self.log, self.n = {}, 0", "self.n += 1\nself.log[self.n] = x\nreturn x * 2"),
    (
        "self.log = []\n"
        "self.register_forward_hook(functools.partial(lambda log, m, a, y: log.append(y), self.log))",
        "return x * 2",
    ),
    ("self.counts = np.zeros(2)", "self.counts[0] += 1\nreturn x * 2"),
    ("self.ids = itertools.count()", "self.id = next(self.ids)\nreturn x * 2"),
    ("self.unused = iter([1])", "self.last = types.SimpleNamespace(x=x, shape=x.shape)\nreturn x * 2"),
    ("pass", "self.last = torch.distributions.Normal(x, 1, validate_args=False)\nreturn self.last.mean * 2"),
    ("self.warned = False", "if not self.warned:\n    self.warned = True\nreturn x * 2"),
    ("self.odd = False", "self.odd = not self.odd\nreturn x * 2"),
    ("self.left = 3", "self.left = max(self.left - 1, 0)\nreturn x * 2"),
    (
        "self.memo = {}",
        "if len(x) not in self.memo:\n    self.memo[len(x)] = torch.arange(4.0)[::2]\n"
        "return x * self.memo[len(x)]",
    ),
    (
        "self.w, self.t = nn.Parameter(torch.rand(2, 2)), None",
        "self.t = self.w.t() * 2 if self.t is None else self.t\nreturn x @ self.t",
    ),
    ("self.array = np.zeros(2)", "self.array[:] = 3\nreturn x * torch.as_tensor(self.array)"),
    ("pass", "random.seed(1)\nreturn x * random.random()"),
    ("self.now = self.start = torch.zeros(2)", "self.now = self.now + x\nreturn self.now * 2"),
    (
        "self.start = self.now = torch.ones(2)",
        "self.now = self.start\nself.now = self.now + x\nreturn self.now * 2",
    ),
]


@pytest.mark.parametrize("code", NEVER_READ)
def test_state_that_cannot_change_a_result_is_exported(build, code):
    model = build(*code)
    run = exporter.export(model, (X,), target="onnx").compile()
    for x in torch.randn(5, 2):
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize(
    "forward",
    [
        "self.shape, self.last = x.shape, x\nself.log.append(x)\nreturn x * 2",
        "if self.n != x.shape[0]:\n    self.n, self.table = x.shape[0], torch.arange(x.shape[0])\n"
        "return x * self.table",
    ],
)
def test_state_may_follow_a_dynamic_size(build, forward):
    model = build("self.n, self.log = None, []", forward)
    run = exporter.export(model, (torch.ones(4),), dynamic_shapes=DYNAMIC, target="onnx").compile()
    for length in (3, 3, 6, 2):
        torch.testing.assert_close(run(torch.ones(length)), model(torch.ones(length)))


@pytest.mark.parametrize(
    "forward",
    [
        "self.n = self.n or x.shape[0]\nreturn x / self.n",
        "self.n = max(self.n, x.shape[0])\nreturn x / self.n",
    ],
)
def test_the_size_of_an_earlier_call_is_state(build, forward):
    with pytest.raises(exporter.UnsupportedError, match=r"state in Python \(n\)"):
        exporter.export(build("self.n = 0", forward), (torch.ones(4),), dynamic_shapes=DYNAMIC, target="onnx")


class WarmingLoss:
    calls = 0

    def __call__(self, output, labels):
        self.calls += 1
        return (output - labels).square().sum() * min(self.calls // 20 + 1, 3)


class EverySecond(torch.optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            super().step()


class Counting(torch.optim.Adam):
    calls = 0

    def step(self):
        self.calls += 1
        super().step()


class Decaying(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.5


class CountingInGroup(torch.optim.SGD):
    def step(self):
        group = self.param_groups[0]
        group["turn"] = group.get("turn", 0) + 1
        if group["turn"] < 100:
            super().step()


class BoldAtFirst(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad * (0.1 if self.state[parameter] else 0.2)
            self.state[parameter].setdefault("seen", self.defaults["lr"])


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = torch.optim.SGD(parameters, lr, momentum=0.9)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()


def squared_error(output, labels):
    return (output - labels).square().sum()


@pytest.mark.parametrize(
    ("optimizer", "loss_fn", "name"),
    [
        (EverySecond, squared_error, "optimizer.calls"),
        (CountingInGroup, squared_error, "optimizer.param_groups.0"),
        (BoldAtFirst, squared_error, "optimizer.state"),
        (torch.optim.SGD, WarmingLoss(), "loss_fn.calls"),
    ],
)
def test_state_in_an_optimizer_or_a_loss_is_refused(optimizer, loss_fn, name):
    model = nn.Linear(2, 2)
    optimizer = optimizer(model.parameters(), 0.1)
    with pytest.raises(exporter.UnsupportedError, match=rf"state in Python \({name}"):
        exporter.export_train_step(model, loss_fn, optimizer, (X,), X, target="onnx")
    assert not optimizer.state and "calls" not in vars(optimizer) and "turn" not in optimizer.param_groups[0]


@pytest.mark.parametrize("kind", [Counting, Decaying, Wrapper])
def test_a_subclass_or_a_wrapper_of_an_optimizer_is_followed(kind):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    twin = copy.deepcopy(model)
    optimizer = kind(twin.parameters(), 0.1)
    exported = kind(model.parameters(), 0.1)
    program = exporter.export_train_step(model, squared_error, exported, (X,), X, target="onnx")
    report = exporter.check(program, model, (X,), loss_fn=squared_error, optimizer=exported, labels=X)
    assert report.passed, str(report)
    step = program.compile()
    for _ in range(4):
        step(X, X)
        twin.zero_grad()
        squared_error(twin(X), X).backward()
        optimizer.step()
    torch.testing.assert_close(step.state["weight"], twin.weight.detach())
