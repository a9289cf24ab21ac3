import collections
import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import exporter
from exporter import UsageError

Pair = collections.namedtuple("Pair", "low high")
ONES = np.ones(3, np.float32)


def compiled(model, *args, target="onnx", **keywords):
    return exporter.export(model, args, target=target, **keywords).compile()


def assert_same(array, tensor):
    assert type(array) is np.ndarray
    np.testing.assert_allclose(array, tensor.detach().numpy(), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_arrays_come_back_in_the_models_structure(target):
    def model(batch, scale):
        total = batch["pair"].low * scale + batch["pair"].high
        return {"pair": Pair(total, None), "best": total.max(0), "kept": total[total > 2]}

    x = torch.arange(6.0).reshape(2, 3)
    run = compiled(model, {"pair": Pair(x, torch.tensor(1.0))}, 2, target=target)
    backwards = np.asfortranarray(x.numpy()).astype(">f4")[::-1]
    result = run({"pair": Pair(backwards, np.float32(0.5))}, scale=2)
    expected = model({"pair": Pair(x.flip(0), 0.5)}, 2)
    assert type(result["pair"]) is Pair and result["pair"].high is None
    assert_same(result["pair"].low, expected["pair"].low)
    assert_same(result["best"].indices, expected["best"].indices)
    assert_same(result["kept"], expected["kept"])


def test_one_torch_tensor_makes_the_results_torch_tensors():
    run = compiled(lambda a, b: a.add_(1) + b, torch.ones(3), torch.ones(3))
    a = ONES.copy()
    assert torch.equal(run(a, torch.ones(3)), torch.full((3,), 3.0))
    assert a.tolist() == [2, 2, 2]
    with pytest.raises(UsageError, match="must not share memory with b"):
        run(a, torch.from_numpy(a))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones(3), ONES, "a is float64, but the program takes float32"),
        (np.ones(4, np.float32), ONES, r"a has shape \[4\]"),
        ([1.0, 1.0, 1.0], ONES, "a must be a tensor, not list"),
        (np.broadcast_to(np.float32(1), 3), ONES, "writes to a, so it must be a writable array"),
        (ONES, ONES[::-1], "writes to a, so it must not share memory with b"),
    ],
)
def test_a_bad_array_is_refused(a, b, message):
    with pytest.raises(UsageError, match=message):
        compiled(lambda a, b: a.add_(1) + b, torch.ones(3), torch.ones(3))(a, b)
    assert ONES.tolist() == [1, 1, 1]


def test_an_input_that_the_model_rebinds_is_replaced_in_its_container():
    def model(cache, x):
        cache["keys"] = torch.cat([cache["keys"], x])
        return x + 1

    cache = {"keys": ONES}
    compiled(model, {"keys": torch.ones(3)}, torch.ones(1))(cache, np.float32([7]))
    assert_same(cache["keys"], torch.tensor([1.0, 1, 1, 7]))


def test_state_is_read_as_the_latest_call_gave_its_results():
    model = nn.BatchNorm1d(3)
    x = torch.randn(4, 3)
    run = compiled(model, x)
    assert isinstance(run.state["running_mean"], torch.Tensor)
    assert_same(run(x.numpy()), model(x))
    assert_same(run.state["running_mean"], model.running_mean)
    run.state["running_mean"], run.state["num_batches_tracked"] = ONES, 5
    run(x)
    torch.testing.assert_close(run.state["running_mean"], 0.9 + 0.1 * x.mean(0))
    assert run.state["num_batches_tracked"] == 6
    with pytest.raises(UsageError, match="running_mean is float64"):
        run.state["running_mean"] = np.ones(3)


def test_dtypes_that_are_stored_as_others():
    z = torch.tensor([1 + 2j, 3 - 1j])
    product, total = compiled(lambda z: (z * z, z.sum()), z)(z.numpy())
    assert_same(product, z * z)
    assert_same(total, z.sum())
    half = np.array([1.5, -2], ml_dtypes.bfloat16)
    doubled = compiled(lambda x: x + x, torch.ones(2, dtype=torch.bfloat16))(half)
    np.testing.assert_array_equal(doubled, half + half, strict=True)
    narrowed = compiled(lambda ids: ids + 1, torch.arange(2), target="tosa")
    assert_same(narrowed(np.array([4, 5])), torch.tensor([5, 6]))
    with pytest.raises(UsageError, match="cannot hold its value"):
        narrowed(np.array([2**40, 0]))


def test_gradients_with_cotangents():
    run = exporter.export_gradients(
        lambda x: x * x, (torch.ones(3, requires_grad=True),), target="onnx"
    ).compile()
    x = np.float32([1, 2, 3])
    assert_same(run(x)[1]["x"], torch.tensor([2.0, 4, 6]))
    output, gradients = run(x, cotangents=np.float32([1, 0, -1]))
    assert_same(output, torch.tensor([1.0, 4, 9]))
    assert_same(gradients["x"], torch.tensor([2.0, 0, -6]))


def test_training_on_arrays_saves_and_writes_back(tmp_path):
    model, x, y = nn.Linear(3, 1), torch.randn(4, 3), torch.randn(4, 1)
    eager = copy.deepcopy(model)
    optimizer, eager_optimizer = (torch.optim.SGD(net.parameters(), 0.1, 0.9) for net in (model, eager))
    step = exporter.export_train_step(model, nn.MSELoss(), optimizer, (x,), y, target="onnx").compile()
    for _ in range(3):
        eager_optimizer.zero_grad()
        (loss := nn.functional.mse_loss(eager(x), y)).backward()
        eager_optimizer.step()
        step.save(tmp_path)
        step = exporter.load(tmp_path).compile()
        assert_same(step(x.numpy(), y.numpy()), loss)
    step.write_back(model, optimizer)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
