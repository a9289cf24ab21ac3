import json
import types

import pytest

from exporter.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return types.SimpleNamespace(code=code, out=out, err=err, json="--json" in words and json.loads(out))

    return run


@pytest.fixture
def model_file(tmp_path):
    def write(source, name="model.py"):
        (tmp_path / name).write_text(f"import torch\n{source}", encoding="utf-8")
        return name

    return write


@pytest.fixture
def examples(request):
    return request.config.rootpath / "docs" / "examples"
