import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import exporter
from exporter.artifact.input_files import inputs_from_files
from exporter.artifact.npz import write_npz
from exporter.cli import main
from exporter.errors import UsageError

NUMBERS = np.array([1000, 2000], np.uint16)
VALUES = NUMBERS.astype(ml_dtypes.bfloat16)
BITS = VALUES.view(np.uint16)


@pytest.fixture(scope="module")
def programs():
    return {
        dtype: exporter.export(lambda x: x * 2, (torch.ones(2, dtype=getattr(torch, dtype)),))
        for dtype in ("bfloat16", "float32")
    }


@pytest.fixture
def read(programs, tmp_path):
    def read(save, uint16=None, dtype="bfloat16"):
        with (tmp_path / "x").open("wb") as file:
            save(file)
        given, read.notices = inputs_from_files(programs[dtype].manifest.signature, [file.name], uint16)
        return given["x"].tolist()

    return read


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("save", "uint16"),
    [
        (lambda file: np.save(file, NUMBERS), None),
        (lambda file: np.save(file, NUMBERS.astype(">u2")), None),
        (lambda file: file.write(safetensors.numpy.save({"x": NUMBERS})), None),
        (lambda file: write_npz(file, {"x": VALUES}), None),
        (lambda file: write_npz(file, {"x": VALUES}), "numbers"),
        (lambda file: np.savez(file, x=NUMBERS), "numbers"),
        (lambda file: np.savez(file, NUMBERS), "numbers"),
        (lambda file: np.savez(file, x=BITS), "bits"),
        (lambda file: np.save(file, BITS), "bits"),
    ],
)
def test_uint16_is_read_as_what_it_holds(read, save, uint16, dtype):
    assert read(save, uint16, dtype) == [1000, 2000]


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.savez(file, x=NUMBERS),
        lambda file: np.savez(file, x=BITS),
        lambda file: np.savez(file, NUMBERS),
        lambda file: np.savez(file, NUMBERS * 30),
        lambda file: np.savez(file, np.array([0, 65535], np.uint16)),
    ],
)
def test_uint16_that_could_be_either_is_refused(read, save):
    with pytest.raises(UsageError, match="--uint16 numbers or --uint16 bits"):
        read(save)


def test_the_file_that_a_vendors_command_gets_holds_bits(read):
    assert read(lambda file: np.savez(file, BITS)) == [1000, 2000]
    assert "read as bfloat16 bits" in read.notices[0]


def test_outputs_can_be_fed_back(programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs["bfloat16"].save("saved")
    np.savez("x.npz", x=NUMBERS)
    assert main(["run", "saved", "--inputs", "x.npz", "--uint16", "numbers", "-o", "y.npz"]) == 0
    assert main(["run", "saved", "--inputs", "x=y.npz", "-o", "z.npz"]) == 0
    stored = np.load("z.npz")["output"]
    assert stored.dtype == np.uint16 and stored.view(ml_dtypes.bfloat16).tolist() == [4000, 8000]
