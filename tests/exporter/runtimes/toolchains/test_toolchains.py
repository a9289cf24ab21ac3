"""Installing and running, with a tiny wheel in the place of a vendor's."""

import dataclasses
import json
import os
import sys
import zipfile
from pathlib import Path

import pytest

from exporter.cli import main
from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeTimeout, RuntimeUnavailable, UsageError
from exporter.runtimes.toolchains import TOOLCHAINS, locate, run_program
from exporter.runtimes.toolchains.pythons import find_python


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPORT_MLIR_CACHE", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


def write_wheel(folder, script):
    toolchain = TOOLCHAINS["tosa"]
    stem = f"tosa_tools-{toolchain.version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name in toolchain.programs:
            member = zipfile.ZipInfo(f"tosa_tools/bin/{name}")
            member.external_attr = 0o100755 << 16
            wheel.writestr(member, f"#!/bin/sh\n{script}\n")
        metadata = f"Metadata-Version: 2.1\nName: tosa-tools\nVersion: {toolchain.version}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.toolchain  # Making an environment takes seconds.
def test_an_installation_is_whole_or_absent(tmp_path, cache, monkeypatch, capsys):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    (cache / "toolchains" / ".tosa-partial-interrupted").mkdir(parents=True)
    write_wheel(tmp_path, "echo working")
    assert main(["toolchain", "install", "tosa"]) == main(["toolchain", "install", "tosa"]) == 0
    assert "already installed" in capsys.readouterr().out
    write_wheel(tmp_path, "exit 9")
    assert main(["toolchain", "install", "tosa", "--force"]) == 1
    assert run_program([locate("tosa").program("tosa-opt")]) == "working\n"
    assert not list(cache.glob("toolchains/*partial*"))


def test_a_missing_toolchain_names_its_install_command(capsys):
    TOOLCHAINS["tpu"].folder.mkdir(parents=True)
    assert main(["toolchain", "list"]) == 0
    listed = capsys.readouterr().out
    assert "not installed: export-mlir toolchain install tosa" in listed
    assert "damaged: export-mlir toolchain install tpu" in listed
    assert main(["toolchain", "list", "--json"]) == 0
    assert [row["installed"] for row in json.loads(capsys.readouterr().out)["toolchains"]] == [False] * 3
    with pytest.raises(RuntimeUnavailable, match="export-mlir toolchain install tpu"):
        locate("tpu")


def test_python_is_found_in_pyenv_past_a_shim_that_does_not_run(tmp_path, monkeypatch):
    toolchain = dataclasses.replace(TOOLCHAINS["tpu"], python=sys.version_info[:2])
    version = "{}.{}".format(*sys.version_info)
    shim = tmp_path / f"python{version}"
    shim.write_text("#!/bin/sh\nexit 127\n")
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    with pytest.raises(RuntimeUnavailable, match="--python"):
        find_python(toolchain)
    real = tmp_path / "versions" / f"{version}.1" / "bin" / "python"
    real.parent.mkdir(parents=True)
    real.symlink_to(os.path.realpath(sys.executable))
    assert find_python(toolchain) == str(real)
    with pytest.raises(UsageError, match=r"needs 3\.10"):
        find_python(TOOLCHAINS["tpu"], sys.executable)


def test_a_crash_is_a_short_error_with_the_full_log():
    script = "seq -f 'line %g' 500; echo 'Assertion x failed'; echo ' #0 0x1 abort'; kill -KILL $$"
    with pytest.raises(RuntimeCrash) as caught:
        run_program(["sh", "-c", script])
    first, quoted, last = str(caught.value).splitlines()
    assert (first, quoted) == ("sh crashed (Killed)", "  Assertion x failed")
    assert "line 250\n" in Path(last.removeprefix("the full log is ")).read_text()


def test_other_endings():
    with pytest.raises(RuntimeFailure, match="exit code 3\n  no luck"):
        run_program(["sh", "-c", "echo no luck; exit 3"])
    with pytest.raises(RuntimeTimeout, match=r"did not finish in 0\.1 s"):
        run_program(["sleep", "60"], timeout=0.1)
    with pytest.raises(RuntimeUnavailable, match="cannot start"):
        run_program(["/no/such/program"])
