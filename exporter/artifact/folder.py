"""An artifact as a folder: written whole or not at all, and validated when it is read."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from exporter._support.nesting import parse_json
from exporter._support.text import as_utf8
from exporter.errors import ArtifactError

from .contents import Artifact, Content
from .manifest import FileListing, Manifest
from .manifest_json import DEEPEST_MANIFEST, Damage, convert, from_json, require_known_version, to_json
from .staging import STAGING_PREFIX, locked, staging_in, swap
from .weights import map_file, read_weights, row_major_chunks, write_weights

__all__ = ["MANIFEST_FILE", "WEIGHTS_FILE", "as_folder", "check_destination", "read", "write"]

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
# People edit the program by hand, so the manifest records the size of data files only.
_EDITABLE_SUFFIXES = (".mlir", ".onnx", ".onnxtxt")

# The inode, size and modification time of each file, or None if a file is gone.
_Stamp: TypeAlias = list[tuple[int, int, int]] | None
# Where each artifact was last seen on disk, and how its files looked then.
_ON_DISK: weakref.WeakKeyDictionary[Artifact, tuple[Path, _Stamp]] = weakref.WeakKeyDictionary()


def write(artifact: Artifact, folder: str | os.PathLike[str]) -> None:
    """Create the folder, or replace the artifact in it. Other files there are kept."""
    folder = Path(folder)
    names = [*artifact.files, WEIGHTS_FILE, MANIFEST_FILE]
    try:
        if os.path.lexists(folder):
            _replace(artifact, folder, names)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with staging_in(folder.parent) as staging:
                _write_files(artifact, staging)
                staging.rename(folder)
    except OSError as error:
        raise ArtifactError(f"cannot write {folder}: {error.strerror or error}") from error
    _remember(artifact, folder)


def check_destination(folder: str | os.PathLike[str]) -> None:
    """Raise now if `write` would refuse this folder, before time is spent on an export."""
    folder = Path(folder)
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if nearest == folder:
            _earlier_files(folder)
        elif not nearest.is_dir():
            raise ArtifactError(f"cannot write {folder}: {nearest} is not a folder")
    except OSError as error:
        raise ArtifactError(f"cannot write {folder}: {error.strerror or error}") from error
    if not os.access(nearest, os.W_OK):
        raise ArtifactError(f"cannot write {folder}: no permission to write in {nearest}")


def read(folder: str | os.PathLike[str]) -> Artifact:
    """The artifact as it is now: a later export to the same folder does not change it."""
    folder = Path(folder)
    if not folder.is_dir():
        hint = f"; give its folder, {folder.parent}" * (folder.parent / MANIFEST_FILE).is_file()
        problem = f"is a file, not an artifact folder{hint}" if folder.exists() else "does not exist"
        raise ArtifactError(f"{folder} {problem}")
    with locked(folder, shared=True):
        if not (folder / MANIFEST_FILE).exists():
            raise ArtifactError(f"{folder} is not an artifact: it has no {MANIFEST_FILE}")
        with _blaming(folder / MANIFEST_FILE):
            data = _manifest_data(folder)
            manifest, listing = from_json(data), _listing(data)
            if manifest.module not in listing.files:
                raise Damage(f"its module {manifest.module!r} is not one of the folder's files")
            if manifest.text_file is not None and manifest.text_file not in listing.files:
                raise Damage(f"its text_file {manifest.text_file!r} is not one of the folder's files")
        files = {name: _read_file(folder / name, size) for name, size in listing.files.items()}
        with _blaming(folder / WEIGHTS_FILE):
            weights = read_weights(folder / WEIGHTS_FILE)
            _check_weights(manifest, weights, set(listing.missing_weights))
        artifact = Artifact(
            manifest, {name: _for_parsers(folder / name, files[name]) for name in files}, weights
        )
        if all(artifact.files[name] is content for name, content in files.items()):
            _remember(artifact, folder)
    return artifact


def as_folder(artifact: Artifact) -> Path:
    """The artifact's folder if unchanged, or else a temporary one that lives as long as the artifact."""
    folder, stamp = _ON_DISK.get(artifact, (None, None))
    if folder is None or stamp is None or _stamp(artifact, folder) != stamp:
        folder = Path(tempfile.mkdtemp(prefix="export-mlir-"))
        weakref.finalize(artifact, _remove_temporary, folder, os.getpid())
        write(artifact, folder)
    return folder


def _remove_temporary(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not remove its parent's folder.
        shutil.rmtree(folder, ignore_errors=True)


def _remember(artifact: Artifact, folder: Path) -> None:
    _ON_DISK[artifact] = (folder.resolve(), _stamp(artifact, folder))


def _stamp(artifact: Artifact, folder: Path) -> _Stamp:
    try:
        stats = [(folder / name).stat() for name in (*artifact.files, WEIGHTS_FILE, MANIFEST_FILE)]
    except OSError:
        return None
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def _replace(artifact: Artifact, folder: Path, names: list[str]) -> None:
    with locked(folder):
        earlier = _earlier_files(folder)
        for name in names:
            if name not in earlier and os.path.lexists(folder / name):
                raise ArtifactError(
                    f"{folder / name} is not part of the artifact there, and would be overwritten. "
                    "Move it, or choose another folder."
                )
        for abandoned in folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with staging_in(folder) as staging:
            _write_files(artifact, staging)
            # The manifest leaves first and arrives last, so a mix of two exports never reads as an artifact.
            swap(folder, earlier, staging, names)


def _earlier_files(folder: Path) -> list[str]:
    """The files of the artifact in this folder, the manifest first. Raises unless it may be replaced."""
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is not a folder, and will not be overwritten. Choose another name.")
    if all(path.name.startswith(STAGING_PREFIX) for path in folder.iterdir()):
        return []
    try:
        names = [MANIFEST_FILE, WEIGHTS_FILE, *_listing(data := _manifest_data(folder)).files]
        if {"target", "inputs", "outputs"} <= data.keys() and not any((folder / n).is_dir() for n in names):
            return names
    except (Damage, FileNotFoundError, ValueError, RecursionError):
        pass
    raise ArtifactError(
        f"{folder} holds files but no readable artifact, and will not be overwritten. "
        "Choose a new or empty folder."
    )


def _write_files(artifact: Artifact, folder: Path) -> None:
    sizes: dict[str, int | None] = {}
    for name, content in artifact.files.items():
        _write_content(content, folder / name)
        editable = name == artifact.manifest.module or name.endswith(_EDITABLE_SUFFIXES)
        sizes[name] = None if editable else (folder / name).stat().st_size
    write_weights(artifact.weights, folder / WEIGHTS_FILE)
    data = to_json(artifact.manifest) | {"files": sizes}
    if missing := artifact.missing_weights:
        data["missing_weights"] = missing
    (folder / MANIFEST_FILE).write_text(_one_item_per_line(data), encoding="utf-8")


def _write_content(content: Content, path: Path) -> None:
    if isinstance(content, Path):
        shutil.copyfile(content, path)
        return
    with path.open("wb") as file:
        for part in content if isinstance(content, list) else [content() if callable(content) else content]:
            file.writelines(row_major_chunks(part) if isinstance(part, np.ndarray) else [part])


def _one_item_per_line(data: Mapping[str, object]) -> str:
    def entry(key: str, value: object) -> str:
        if isinstance(value, (list, tuple)) and value:
            items = ",\n".join(f"    {json.dumps(item)}" for item in value)
            return f'  "{key}": [\n{items}\n  ]'
        return f'  "{key}": {json.dumps(value)}'

    return "{\n" + ",\n".join(entry(key, value) for key, value in data.items()) + "\n}\n"


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        if not path.is_file():
            raise ArtifactError(f"{path} is missing from the artifact")
        yield
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror or error}") from None
    except (Damage, ValueError, RecursionError) as error:
        raise ArtifactError(f"{path} is damaged: {error}") from None


def _manifest_data(folder: Path) -> dict[str, object]:
    data = parse_json((folder / MANIFEST_FILE).read_bytes(), DEEPEST_MANIFEST)
    require_known_version(data, str(folder))
    return data


def _listing(data: Mapping[str, object]) -> FileListing:
    listing = convert(data, FileListing)
    for name in listing.files:
        if name in ("", ".", "..", MANIFEST_FILE, WEIGHTS_FILE) or set(name) & set("/\\:\0"):
            raise Damage(f"the file {name!r} is not a plain name inside the folder")
    return listing


def _read_file(path: Path, size: int | None) -> Content:
    with _blaming(path):
        actual = path.stat().st_size
        if size is not None and actual != size:
            raise Damage(f"it has {actual} bytes, but the manifest says {size}")
        if size is None and actual == 0:
            raise Damage("it is empty")
        return [map_file(path)] if size else path.read_bytes()


def _for_parsers(path: Path, content: Content) -> Content:
    """An editor may save MLIR as UTF-16 or with a byte order mark, which no MLIR parser takes."""
    with _blaming(path):
        return as_utf8(content) if path.suffix == ".mlir" and isinstance(content, bytes) else content


def _check_weights(manifest: Manifest, weights: Mapping[str, np.ndarray], absent: set[str]) -> None:
    specs = {spec.name: spec for spec in manifest.signature.weights}
    if lacking := specs.keys() - weights.keys() - absent:
        raise Damage(f"it lacks {min(lacking)!r}, which the manifest lists")
    for name, array in weights.items():
        if (spec := specs.get(name)) is None:
            raise Damage(f"it holds {name!r}, which the manifest does not list")
        if array.dtype != spec.numpy_dtype or array.shape != spec.shape:
            raise Damage(
                f"{name!r} is {array.dtype}{list(array.shape)}, "
                f"but the manifest says {spec.dtype}{list(spec.shape)}"
            )
