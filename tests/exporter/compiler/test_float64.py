"""A model's own float64 is narrowed only on request."""

import numpy as np
import pytest
import torch

import exporter
from exporter.cli import main
from exporter.errors import UnsupportedError, UsageError

OPTION = r'precision="f32" \(--precision f32\)'
STAMPS = torch.tensor([1.7e9 + 30, 1.7e9], dtype=torch.float64)
TABLE = torch.from_numpy(np.array([0.1, 0.2]))


@pytest.mark.parametrize("target", ["tosa", "tpu-top"])
@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda x: x[0] - x[1], STAMPS),
        (lambda x: x * 2, torch.ones(2, dtype=torch.complex128)),
        (lambda x: (x + STAMPS - 1.7e9).float(), torch.ones(2)),
        (lambda x: (x.double() + 1e9 - 1e9).float(), torch.ones(2)),
        (lambda x: x.sum(dtype=torch.float64), torch.ones(2)),
    ],
)
def test_own_float64_is_refused_unless_asked_for(target, model, x):
    with pytest.raises(UnsupportedError, match=OPTION):
        exporter.export(model, (x,), target=target)
    program = exporter.export(model, (x,), target=target, precision="f32")
    assert (program.manifest.options["precision"], program.manifest.precision) == ("float32", None)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.cumprod(0) * x[0, 0].item(),
        lambda x: x * TABLE.float(),
        lambda x: x * torch.arange(2, dtype=torch.float64).exp().float(),
        lambda x: (x.sum() * 0.5).item(),
        lambda x: torch.linalg.matrix_rank(x),
    ],
)
def test_float64_that_is_not_the_models_or_loses_nothing_needs_no_option(model):
    program = exporter.export(model, (torch.ones(2, 2),), target="tosa")
    assert program.manifest.options["precision"] is None


def test_an_optimizers_float64_needs_no_option():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.NAdam(model.parameters())
    program = exporter.export_train_step(
        model, lambda y, _: y.sum(), optimizer, (torch.ones(1, 2),), torch.ones(1), target="tosa"
    )
    assert any("narrows float64" in notice for notice in program.manifest.notices)


def test_the_option_changes_nothing_where_there_is_float64():
    run = exporter.export(lambda x: x[0] - x[1], (STAMPS,), target="onnx", precision="f32").compile()
    assert run(STAMPS).item() == 30
    with pytest.raises(UsageError, match="keep_f32 goes with"):
        exporter.export(torch.neg, (STAMPS,), precision="f32", keep_f32="neg")


def test_the_flag(tmp_path, capsys):
    file = tmp_path / "model.py"
    file.write_text("import torch\nmodel = lambda x: x / 3\nexample_inputs = (torch.ones(2).double(),)\n")
    command = [str(file), "--target", "tosa", "-o", str(tmp_path / "out")]
    assert main(command) == 3
    assert "--precision f32" in capsys.readouterr().err
    assert main([*command, "--precision", "f32"]) == 0


def test_the_backend_asks_only_for_the_models_own_float64():
    from exporter.backend import compile_graph

    def compiled(function, **options):
        torch.compiler.reset()
        return torch.compile(
            function, backend=compile_graph, options={"target": "tosa", **options}, dynamic=None
        )

    with pytest.raises(UnsupportedError, match=OPTION):
        compiled(lambda x: x * 2)(STAMPS)
    assert compiled(lambda x: x * 2, precision="f32")(STAMPS)[1] == 3.4e9
    scaled = compiled(lambda x, factor: x * factor)
    assert [scaled(torch.ones(1), factor).item() for factor in (0.5, 1.5, 2.5)] == [0.5, 1.5, 2.5]
