import re
import subprocess
import sys

from exporter.cli import main
from tests.paths import ROOT

EXAMPLE = ROOT / "docs" / "examples" / "digits"
WITHOUT_TORCH = """
import runpy, sys
runpy.run_path(sys.argv.pop(1))
assert not {"torch", "exporter"} & sys.modules.keys()
"""


def test_the_saved_step_learns_digits_without_torch(tmp_path, capsys):
    folder = tmp_path / "step"
    assert (
        main([str(EXAMPLE / "model.py"), "--train", "--steps", "3", "--target", "onnx", "-o", str(folder)])
        == 0
    )
    assert re.search(r"step +exported loss +eager loss\n( +\d( +\d\.\d+){2}\n){3}", capsys.readouterr().out)
    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLE / "train.py", folder]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"accuracy: (.*)%", printed)[1]) > 95
