import importlib

import pytest

from conformance.suites.corpus.script import standalone_source


def module_of(tmp_path, monkeypatch, source):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(tmp_path.name)


def test_an_import_over_several_lines_is_replaced_by_its_source(tmp_path, monkeypatch):
    source = "from conformance._support.units import (\n    seconds,\n)\nanswer = seconds('2m')\n"
    script, names = standalone_source(module_of(tmp_path, monkeypatch, source)), {}
    exec(script, names)
    assert names["answer"] == 120 and "conformance" not in script


@pytest.mark.parametrize(
    "source",
    [
        "import msgspec",
        "from conformance._support import units",
        "from conformance._support.units import seconds as duration",
        "def later():\n    from exporter.errors import UsageError",
    ],
)
def test_a_module_that_cannot_stand_alone_is_refused(tmp_path, monkeypatch, source):
    with pytest.raises(ImportError, match="cannot stand alone"):
        standalone_source(module_of(tmp_path, monkeypatch, source))
