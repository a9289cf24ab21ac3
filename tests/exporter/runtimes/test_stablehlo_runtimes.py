import numpy as np
import pytest

from exporter import ir
from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeUnavailable, UsageError
from exporter.runtimes import get_runtime, runtimes_for
from exporter.targets import get_target
from tests.exporter.targets.ir_cases import BF16, BOOL, F64, I64, U8, Case, artifact_of, check, graph_of, rand

TARGET = get_target("stablehlo")


def artifact(function, *inputs):
    return artifact_of(TARGET, graph_of([Case("case", function, inputs)])[0])


def runtime(name):
    return get_runtime(name, "stablehlo")


def test_xla_keeps_64_bits_without_changing_jax_or_logging(capfd):
    import jax

    executable = runtime("xla").load(artifact(lambda x: x + 1, rand(1, dtype=I64)), {"threads": "1"})
    assert executable([np.array([2**53])])[0].tolist() == [2**53 + 1]
    assert not jax.config.jax_enable_x64
    assert capfd.readouterr().err == ""


def test_iree_takes_every_kind_of_array_and_compiles_for_each_shape():
    inputs = [rand(2, 3, dtype=dtype) for dtype in (BF16, BOOL, I64, U8, F64)] + [rand(), rand(0, 2)]
    check(TARGET, runtime("iree"), [Case("case", lambda *xs: [*xs, ir.tanh(xs[4])], tuple(inputs))])
    executable = runtime("iree").load(artifact(ir.flatten, rand("n", 2)), {"threads": "1"})
    for rows in (1, 3, 1):
        x = np.arange(rows * 2, dtype=np.float32)
        np.testing.assert_array_equal(executable([x.reshape(2, rows).T])[0], x.reshape(2, rows).T.ravel())


def test_the_interpreter_refuses_a_large_program_and_survives_an_abort():
    with pytest.raises(RuntimeUnavailable, match="too large for the interpreter"):
        runtime("interpreter").load(artifact(ir.matmul, rand(512, 512), rand(512, 512)), {})
    # The exporter guards its own divisions, so the one that aborts is written by hand.
    dividing = artifact(ir.mul, rand(dtype=I64), rand(dtype=I64))
    dividing.files = {"model.mlir": dividing.read("model.mlir").replace(b".multiply", b".divide")}
    executable = runtime("interpreter").load(dividing, {})
    with pytest.raises(RuntimeCrash):
        executable([np.array(6), np.array(0)])
    assert executable([np.array(6), np.array(2)])[0] == 3


@pytest.mark.parametrize("name", runtimes_for(TARGET.name))
def test_bad_options_and_bad_text_are_named(name):
    good = artifact(ir.exp, rand(2))
    with pytest.raises(UsageError, match="colour"):
        runtime(name).load(good, {"colour": "red"})
    good.files = {"model.mlir": good.read("model.mlir").replace(b"exponential", b"unheard_of")}
    with pytest.raises(RuntimeFailure, match="unheard_of"):
        runtime(name).load(good, {})
