import pytest

from conformance.harness.matrix import read_matrix
from exporter.errors import UsageError


def read(tmp_path, text):
    (tmp_path / "matrix.toml").write_text(f"version = 1\n{text}")
    return read_matrix(tmp_path / "matrix.toml")


def test_runs_are_products_over_shared_defaults(tmp_path):
    text = """
        time = "1.5h"
        expectations = "known.toml"
        targets = ["stablehlo", "onnx"]
        fuzz = { examples = 7, ops = ["add"] }
        [[run]]
        suites = ["fuzz", "ops"]
        runtimes = ["iree", "onnxruntime"]
        fuzz = { examples = 9 }
        [[run]]
        suites = ["ops"]
        targets = ["onnx", "one-to-come"]
        dtypes = ["int8"]
        optional = true
    """
    matrix = read(tmp_path, text)
    assert list(map(str, matrix.jobs)) == [
        *("fuzz on stablehlo/iree", "ops on stablehlo/iree"),
        *("fuzz on onnx/onnxruntime", "ops on onnx/onnxruntime"),
        *("ops on onnx/onnxruntime (int8)", "ops on one-to-come/one-to-come (int8)"),
    ]
    assert (matrix.jobs[0].options, matrix.jobs[1].options) == ({"examples": 9, "ops": ["add"]}, {})
    assert (matrix.budget, matrix.seed, matrix.expectations) == (5400, None, [tmp_path / "known.toml"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "`suites` must name"),
        ('suites = ["fuz"]', "unknown suite 'fuz'"),
        ('suites = ["ops"]\ntarget = "onnx"', "did you mean `targets`"),
        ('suites = ["ops"]\ntargets = ["onx"]', "unknown target 'onx'"),
        ('suites = ["ops"]\nmodes = ["backward"]', "unknown mode 'backward'"),
        ('suites = ["ops"]\nruntimes = ["xla", "onnxruntime"]', "none of the targets is run by onnxruntime"),
        ('suites = ["ops"]\ntime = "soon"', "'soon' is not a duration"),
        ('suites = ["ops"]\nseed = true', "`seed` must be an integer"),
        ('suites = ["ops"]\n[[run]]\n[[run]]', "run 2 repeats ops on stablehlo/xla"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)
