import re
from typing import Annotated

import msgspec
import pytest

from exporter._support.stored import read_stored, write_whole
from exporter.errors import UsageError


class Size(msgspec.Struct, forbid_unknown_fields=True):
    width: int = 0


class Part(msgspec.Struct, forbid_unknown_fields=True):
    names: Annotated[list[str], msgspec.Meta(description="a list of names")]
    size: Size | None = None


class File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    numbers: tuple[int, ...] = ()
    parts: tuple[Annotated[Part, msgspec.Meta(title="part")], ...] = ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_becomes_its_declared_type(tmp_path, encoding):
    (tmp_path / "f.json").write_text('{"version": 1, "parts": [{"names": ["é"]}]}', encoding=encoding)
    assert read_stored(tmp_path / "f.json", File, "JSON", 1) == File(1, (), (Part(["é"]),))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("number = []", "f.toml: unknown key `number`; did you mean `numbers`?"),
        ("colour = 1", "f.toml: unknown key `colour`; the keys are version, numbers, parts"),
        ('numbers = [1, "2"]', "f.toml, `numbers[1]`: Expected `int`, got `str`"),
        ("parts = [{names = []}, {names = [1]}]", "f.toml, part 2: `names` must be a list of names"),
        ("parts = [{}]", "f.toml, part 1: `names` must be a list of names"),
        ("parts = [{names = [], size = {widht = 1}}]", "part 1, `size`: unknown key `widht`; did you mean"),
    ],
)
def test_an_error_names_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "f.toml").write_text(f"version = 1\n{text}")
    with pytest.raises(UsageError, match=re.escape(message)):
        read_stored(tmp_path / "f.toml", File, "TOML", 1)


def test_a_newer_version_is_refused_before_its_new_keys(tmp_path):
    (tmp_path / "f.toml").write_text("version = 2\ncolour = 1")
    with pytest.raises(UsageError, match="has format version 2"):
        read_stored(tmp_path / "f.toml", File, "TOML", 1, needs_version=False)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail(path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    write_whole(tmp_path / "new/file.txt", "whole")
    with pytest.raises(UsageError, match=r"cannot write .*file\.txt: No space"):
        write_whole(tmp_path / "new/file.txt", fail)
    assert [path.read_text() for path in (tmp_path / "new").iterdir()] == ["whole"]
