"""An artifact as a folder: written whole or not at all, and validated when it is read."""

from __future__ import annotations

import contextlib
import dataclasses
import filecmp
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from exporter._support.disk import writing
from exporter._support.nesting import parse_json
from exporter._support.scratch import ScratchFolder
from exporter._support.text import as_utf8
from exporter.errors import ArtifactError

from .contents import Artifact, Content, Contents, Origin, buffers_of, read_content
from .entries import FORMAT_VERSION, EntriesArtifact, EntriesManifest
from .manifest import FileListing, Manifest, TensorSpec
from .manifest_json import (
    DEEPEST_MANIFEST,
    Damage,
    convert,
    entries_from_json,
    from_json,
    require_known_version,
    to_json,
)
from .on_disk import LOCATIONS, Location, Stamp
from .staging import STAGING_PREFIX, UnfinishedSwap, locked, publish, replace_one, staging_in, swap
from .trained_state import mark_of, origin_of, would_lose_training
from .weights import load_file, own_copy, read_weights, write_weights

AnyContents = TypeVar("AnyContents", bound=Contents[Any])

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
# People edit the program by hand, so the manifest records the size of data files only.
_EDITABLE_SUFFIXES = (".mlir", ".onnx", ".onnxtxt")
_TELLING_KEYS = ({"target", "inputs", "outputs"}, {"target", "kind", "entries"})


def write(
    artifact: Contents[Any],
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    verify: Callable[[], None] = lambda: None,
) -> None:
    """Create the folder, or replace the artifact in it. Other files there are kept.

    A fresh export replaces trained state only with `overwrite`. `verify` can still refuse the save once the
    files are written, before they take their places.
    """
    folder = Path(folder)
    with writing(folder):
        if os.path.lexists(folder):
            _replace(artifact, folder, overwrite, verify)
            return
        with staging_in(_nearest_existing(folder), folder.name) as staging:
            _write_files(artifact, staging)
            verify()
            publish(staging, folder)
            _remember(artifact, folder)


def check_destination(folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Raise now if `write` would refuse a fresh export to this folder, before time is spent on one."""
    folder = Path(folder)
    with writing(folder):
        nearest = _nearest_existing(folder)
        if nearest == folder:
            with locked(folder):
                _finish_earlier_save(folder)
                if (
                    _earlier_files(folder)
                    and not overwrite
                    and origin_of(folder / WEIGHTS_FILE) is Origin.TRAINING
                ):
                    raise _holds_training(folder)
        elif not nearest.is_dir():
            raise ArtifactError(f"cannot write {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise ArtifactError(f"cannot write {folder}: no permission to write in {nearest}")


def read(folder: str | os.PathLike[str]) -> Artifact:
    """As `read_any`, for an artifact that must have one entry function."""
    if isinstance(artifact := read_any(folder), EntriesArtifact):
        raise ArtifactError(f"{folder} has several entries, and one entry function is needed here")
    return artifact


def read_any(folder: str | os.PathLike[str]) -> Artifact | EntriesArtifact:
    """The artifact as it is now: nothing that is later done to the folder changes it."""
    folder = Path(folder)
    if not folder.is_dir():
        hint = f"; give its folder, {folder.parent}" * (folder.parent / MANIFEST_FILE).is_file()
        problem = f"is a file, not an artifact folder{hint}" if folder.exists() else "does not exist"
        raise ArtifactError(f"{folder} {problem}")
    if not (folder / MANIFEST_FILE).exists():
        with contextlib.suppress(OSError), locked(folder):
            _finish_earlier_save(folder)
    with locked(folder, shared=True):
        # Where the folder is read-only, the files of a killed save are read where they lie.
        unfinished = UnfinishedSwap.find(folder, MANIFEST_FILE)
        path_of: Callable[[str], Path] = unfinished.path_of if unfinished else folder.joinpath
        if not path_of(MANIFEST_FILE).exists():
            raise ArtifactError(f"{folder} is not an artifact: it has no {MANIFEST_FILE}")
        with _blaming(path_of(MANIFEST_FILE)):
            data = _manifest_data(path_of(MANIFEST_FILE).parent)
            manifest: Any = (entries_from_json if data["format_version"] == FORMAT_VERSION else from_json)(
                data
            )
            listing = _listing(data)
            for entry in _functions(manifest):
                if entry.module not in listing.files:
                    raise Damage(f"its module {entry.module!r} is not one of the folder's files")
                if entry.text_file is not None and entry.text_file not in listing.files:
                    raise Damage(f"its text_file {entry.text_file!r} is not one of the folder's files")
        stamp = Stamp(folder, _with_own_files(listing.files))
        files = {name: _read_file(path_of(name), size) for name, size in listing.files.items()}
        with _blaming(weights_file := path_of(WEIGHTS_FILE)):
            weights = read_weights(weights_file, mapped=bool(manifest.mesh))
        parsable = {name: _for_parsers(path_of(name), files[name]) for name in files}
        kind = Artifact if isinstance(manifest, Manifest) else EntriesArtifact
        artifact = kind(manifest, parsable, weights, origin_of(weights_file))
        with _blaming(weights_file):
            _check_weights(artifact.stored_specs, weights, set(listing.missing_weights))
        if not unfinished and not stamp.is_current:
            raise ArtifactError(f"the files in {folder} changed while they were being read")
        if not unfinished and all(parsable[name] is content for name, content in files.items()):
            LOCATIONS[artifact] = Location(stamp)
    return artifact


def _functions(manifest: Manifest | EntriesManifest) -> list[Manifest]:
    return [manifest] if isinstance(manifest, Manifest) else list(manifest.entries.values())


def locate(artifact: Contents[Any], *, private: bool = False) -> Location:
    """The artifact's folder if unchanged, or else a temporary one that lives as long as the artifact.

    With `private`, never a folder of the user's.
    """
    known = LOCATIONS.get(artifact)
    if known and known.stamp.is_current and (known.scratch or not private):
        return known
    with writing("a temporary copy of the artifact"):
        scratch = ScratchFolder()
        _write_files(artifact, scratch.path)
    return _remember(artifact, scratch.path, scratch)


def as_folder(artifact: Artifact) -> Path:
    """A folder to read the artifact's files from at once."""
    return locate(artifact).stamp.folder


def own_files(artifact: Contents[Any]) -> list[Path]:
    """The artifact's files on disk, without any others that the user keeps in its folder."""
    folder = locate(artifact).stamp.folder
    return [folder / name for name in _with_own_files(artifact.files)]


def detached(artifact: AnyContents, weights: Collection[str], *, files: bool) -> AnyContents:
    """The artifact with copies of the named weights and, if asked, of the files, which may embed some."""
    copy = dataclasses.replace(
        artifact,
        files={name: read_content(content) if files else content for name, content in artifact.files.items()},
        weights={
            name: own_copy(array) if name in weights else array for name, array in artifact.weights.items()
        },
    )
    if artifact in LOCATIONS:
        LOCATIONS[copy] = LOCATIONS[artifact]
    return copy


def _remember(artifact: Contents[Any], folder: Path, scratch: ScratchFolder | None = None) -> Location:
    location = LOCATIONS[artifact] = Location(Stamp(folder, _with_own_files(artifact.files)), scratch)
    return location


def _with_own_files(target_files: Collection[str]) -> list[str]:
    """All of an artifact's files, the manifest last."""
    return [*target_files, WEIGHTS_FILE, MANIFEST_FILE]


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))


def _replace(artifact: Contents[Any], folder: Path, overwrite: bool, verify: Callable[[], None]) -> None:
    names = _with_own_files(artifact.files)
    with locked(folder):
        _finish_earlier_save(folder)
        earlier = _earlier_files(folder)
        for name in names:
            if name not in earlier and os.path.lexists(folder / name):
                raise ArtifactError(
                    f"{folder / name} is not part of the artifact there, and would be overwritten. "
                    "Move it, or choose another folder."
                )
        protected = earlier and not overwrite and _manifest_data(folder).get("kind") == "train_step"
        if protected and would_lose_training(folder / WEIGHTS_FILE, artifact):
            raise _holds_training(folder)
        with staging_in(folder) as staging:
            _write_files(artifact, staging)
            verify()
            # From one checkpoint to the next, only the weights differ.
            if all(
                _is_same_file(folder / name, staging / name) for name in names[::-1] if name != WEIGHTS_FILE
            ):
                replace_one(folder, staging, WEIGHTS_FILE)
            else:
                swap(folder, earlier, staging, names)
        _remember(artifact, folder)


def _is_same_file(old: Path, new: Path) -> bool:
    return old.is_file() and filecmp.cmp(old, new, shallow=False)


def _holds_training(folder: Path) -> ArtifactError:
    return ArtifactError(
        f"{folder} holds a training checkpoint, whose state a fresh export would replace. "
        "Choose another folder, or pass --overwrite (in Python, overwrite=True)."
    )


def _finish_earlier_save(folder: Path) -> None:
    """Completes a save that was killed while it moved its files."""
    if not (unfinished := UnfinishedSwap.find(folder, MANIFEST_FILE)):
        return
    with _blaming(unfinished.staging / MANIFEST_FILE):
        new = _with_own_files(_listing(_manifest_data(unfinished.staging)).files)
    old: list[str] = []
    with contextlib.suppress(Damage, FileNotFoundError, ValueError):  # The folder may have been empty.
        old += _listing(_manifest_data(unfinished.retired)).files
    if all(unfinished.path_of(name).is_file() for name in new):
        unfinished.finish(old, new)


def _earlier_files(folder: Path) -> list[str]:
    """The files of the artifact in this folder, the manifest first. Raises unless it may be replaced."""
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is not a folder, and will not be overwritten. Choose another name.")
    if all(path.name.startswith(STAGING_PREFIX) for path in folder.iterdir()):
        return []
    try:
        names = [MANIFEST_FILE, WEIGHTS_FILE, *_listing(data := _manifest_data(folder)).files]
        is_manifest = any(keys <= data.keys() for keys in _TELLING_KEYS)
        if is_manifest and not any((folder / n).is_dir() for n in names):
            return names
    except (Damage, FileNotFoundError, ValueError, RecursionError):
        pass
    raise ArtifactError(
        f"{folder} holds files but no readable artifact, and will not be overwritten. "
        "Choose a new or empty folder."
    )


def _write_files(artifact: Contents[Any], folder: Path) -> None:
    sizes: dict[str, int | None] = {}
    modules = {entry.module for entry in _functions(artifact.manifest)}
    for name, content in artifact.files.items():
        write_content(content, folder / name)
        editable = name in modules or name.endswith(_EDITABLE_SUFFIXES)
        sizes[name] = None if editable else (folder / name).stat().st_size
    write_weights(artifact.weights, folder / WEIGHTS_FILE, mark_of(artifact))
    data = to_json(artifact.manifest) | {"files": sizes}
    if missing := artifact.missing_weights:
        data["missing_weights"] = missing
    (folder / MANIFEST_FILE).write_text(_one_item_per_line(data) + "\n", encoding="utf-8")


def write_content(content: Content, path: Path) -> None:
    if isinstance(content, Path):
        shutil.copyfile(content, path)
        return
    with path.open("wb") as file:
        file.writelines(buffers_of(content) if isinstance(content, list) else [read_content(content)])


def _one_item_per_line(data: Mapping[str, object], margin: str = "") -> str:
    def entry(key: str, value: object) -> str:
        start = f"{margin}  {json.dumps(key)}: "
        if isinstance(value, (list, tuple)) and value:
            items = ",\n".join(f"{margin}    {json.dumps(item)}" for item in value)
            return f"{start}[\n{items}\n{margin}  ]"
        if isinstance(value, dict) and (key == "entries" or "format_version" in value):
            return start + _one_item_per_line(value, f"{margin}  ")
        return start + json.dumps(value)

    return "{\n" + ",\n".join(entry(key, value) for key, value in data.items()) + f"\n{margin}}}"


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
        return [load_file(path)] if size else path.read_bytes()


def _for_parsers(path: Path, content: Content) -> Content:
    """An editor may save MLIR as UTF-16 or with a byte order mark, which no MLIR parser takes."""
    with _blaming(path):
        return as_utf8(content) if path.suffix == ".mlir" and isinstance(content, bytes) else content


def _check_weights(
    stored: Collection[TensorSpec], weights: Mapping[str, np.ndarray], absent: set[str]
) -> None:
    specs = {spec.name: spec for spec in stored}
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
