"""A model that calls as_strided gives another result for the same elements in another layout."""

import pytest
import torch

import exporter

STORAGE = torch.arange(24.0)
PLAIN, SHIFTED, TRANSPOSED = STORAGE[:12].view(3, 4), STORAGE[12:].view(3, 4), STORAGE[:12].view(4, 3).T


def compiled(model, *example, folder, **options):
    exporter.export(model, example, target="onnx", **options).save(folder)
    return exporter.load(folder).compile()


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: x * 2])
@pytest.mark.parametrize(("example", "other"), [(PLAIN, TRANSPOSED), (TRANSPOSED, PLAIN)])
def test_other_strides_are_refused(scale, example, other, tmp_path):
    def model(x, y):
        return scale(x).as_strided((3,), (2,)) + y.sum()

    run = compiled(model, example, example, folder=tmp_path)
    assert torch.equal(run(example + 1, other), model(example + 1, other))
    with pytest.raises(exporter.UsageError, match="x has the strides"):
        run(other, example)


def test_the_offset_matters_only_if_the_model_gives_one(tmp_path):
    relative = compiled(lambda x: x.as_strided((3,), (2,)), PLAIN, folder=tmp_path / "relative")
    assert torch.equal(relative(SHIFTED), SHIFTED.as_strided((3,), (2,)))
    absolute = compiled(lambda x: x.as_strided((3,), (2,), 1), PLAIN, folder=tmp_path / "absolute")
    with pytest.raises(exporter.UsageError, match="the offset 12"):
        absolute(SHIFTED)


def test_strides_follow_a_dynamic_size(tmp_path):
    def model(x):
        return x.as_strided((2,), (1,))

    run = compiled(model, PLAIN, folder=tmp_path, dynamic_shapes={"x": {1: torch.export.Dim("n", min=2)}})
    assert torch.equal(run(STORAGE.view(3, 8)), model(STORAGE.view(3, 8)))
    with pytest.raises(exporter.UsageError, match="strides"):
        run(STORAGE.view(8, 3).T)


def test_a_model_without_as_strided_takes_any_layout(tmp_path):
    run = compiled(lambda x: x.unfold(1, 2, 1).flatten(), PLAIN, folder=tmp_path)
    assert torch.equal(run(TRANSPOSED), TRANSPOSED.unfold(1, 2, 1).flatten())
