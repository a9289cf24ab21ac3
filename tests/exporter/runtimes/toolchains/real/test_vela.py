import pytest

from exporter.runtimes.vela import compile_with_vela
from tests.exporter.quantization.test_quantized_models import int8_net, passes

pytestmark = pytest.mark.toolchain


def test_every_operator_is_right_and_runs_on_the_npu():
    program, model, x = int8_net("ethos-u", target_options={"accelerator": "ethos-u85-256"})
    passes(program, model, x, runtime="tosa-reference")
    compiled = compile_with_vela(program.artifact)
    assert (compiled.accelerator, compiled.cpu_operators) == ("ethos-u85-256", 0)
    assert compiled.npu_operators > 5 and compiled.cycles > 0 and compiled.memory
