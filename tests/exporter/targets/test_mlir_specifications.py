"""StableHLO and TOSA against their specifications, and XLA's layouts and compilations."""

import pytest
import torch
from jaxlib.mlir.dialects import stablehlo

import exporter
from exporter.errors import Recompiled, UnsupportedError, UsageError
from exporter.runtimes.refinement import parse


def test_a_portable_artifact_has_the_stated_version_and_the_same_operations(tmp_path):
    model, x = torch.nn.Conv1d(2, 2, 2), (torch.randn(1, 2, 4),)
    exporter.export(model, x, target_options={"version": "1.0.0"}).save(tmp_path)
    binary = (tmp_path / "model.mlirbc").read_bytes()
    assert b"StableHLO_v1.0.0" in binary[:64]
    context = parse((tmp_path / "model.mlir").read_bytes()).context
    assert "stablehlo.convolution" in str(stablehlo.deserialize_portable_artifact(context, binary))
    assert exporter.check(exporter.load(tmp_path), model, x).passed


def test_a_version_that_is_unknown_or_too_old_for_the_module_is_refused(capfd):
    with pytest.raises(UsageError, match="a StableHLO version from"):
        exporter.export(torch.tan, (torch.ones(2),), target_options={"version": "99.0.0"})
    with pytest.raises(UnsupportedError, match=r"StableHLO 1\.0\.0 cannot hold.*tan"):
        exporter.export(torch.tan, (torch.ones(2),), target_options={"version": "1.0.0"})
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("runtime", ["xla", "interpreter", "iree"])
def test_dynamic_slices_use_only_specified_operations(runtime):
    def cut(x):
        return x[1:-1, :2], x[::2, 1:], x[-1]

    x = (torch.randn(5, 3),)
    program = exporter.export(cut, x, dynamic_shapes=({0: "n"},))
    assert "real_dynamic_slice" not in program.text
    assert exporter.check(program, cut, x, other_inputs=[(torch.randn(8, 3),)], runtime=runtime).passed


def test_tosa_nests_no_deeper_than_level_8k():
    def counted(x, depth):
        if not depth:
            return x + 1
        return torch.while_loop(lambda x: x.sum() < 9 - depth, lambda x: (counted(x, depth - 1),), (x,))[0]

    assert (
        exporter.export(lambda x: counted(x, 6), (torch.zeros(1),), target="tosa").text.count(
            "tosa.while_loop"
        )
        == 6
    )
    with pytest.raises(UnsupportedError, match="nests at most 6"):
        exporter.export(lambda x: counted(x, 7), (torch.zeros(1),), target="tosa")


def test_xla_warns_when_a_call_compiles_again(recwarn):
    run = exporter.export(torch.exp, (torch.ones(2),), dynamic_shapes=({0: "n"},)).compile("xla")
    run(torch.ones(2))
    with pytest.warns(Recompiled, match="again, for n=5"):
        run(torch.ones(5))
    run(torch.ones(2)), run(torch.ones(5))
    assert not [it for it in recwarn if it.category is Recompiled]


def test_xla_lays_out_a_kernel_again_after_it_is_assigned():
    model, x = torch.nn.Conv2d(2, 3, (2, 3)), torch.randn(1, 2, 4, 5)
    run = exporter.export(model, (x,)).compile("xla")
    torch.testing.assert_close(run(x), model(x))
    run.state["weight"] = model.weight.detach().normal_()
    torch.testing.assert_close(run(x), model(x))
    torch.testing.assert_close(run.state["weight"], model.weight)
