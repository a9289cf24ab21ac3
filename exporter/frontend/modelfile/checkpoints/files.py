"""From a file, a shard index or a folder to what was saved in it."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from exporter._support.nesting import parse_json
from exporter.errors import UsageError

from .torch_files import SAVE_ONLY_WEIGHTS, read_archive, read_stream

# What `save_pretrained` writes, whole or sharded, in the order in which `from_pretrained` prefers them.
_PRETRAINED_FILES = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def file_in_folder(folder: Path) -> Path:
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.is_dir())
    except OSError as error:
        raise UsageError(f"cannot read the weights {folder}: {error.strerror}") from None
    choices = [
        *([name for name in names if name.removesuffix(_INDEX) == file] for file in _PRETRAINED_FILES),
        [name for name in names if name.endswith(_INDEX)],
        [name for name in names if name.endswith(_SUFFIXES)],
    ]
    found = next(filter(None, choices), None)
    if found is None:
        raise UsageError(f"the folder {folder} holds no weights, such as {' or '.join(_PRETRAINED_FILES)}")
    if len(found) > 1:
        raise UsageError(
            f"the weights in {folder} could be any of {', '.join(found)}. "
            f"Name one, as in --weights {folder / found[0]}"
        )
    return folder / found[0]


def is_pretrained(path: Path) -> bool:
    """Whether `from_pretrained` would take this file, given its folder."""
    return path.name.removesuffix(_INDEX) in _PRETRAINED_FILES and path.with_name("config.json").is_file()


def read_checkpoint(path: Path) -> object:
    return _read_shards(path) if path.suffix == ".json" else _read_file(path)


def _read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise UsageError(f"cannot read the weights {path}: {error.strerror}") from None


def _read_file(path: Path) -> object:
    """The content decides the format, whatever the file is called."""
    start = _read_bytes(path, 40)
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    if start[6:9] == b"\0\0{":  # The end of the header's length, and the start of the header.
        return _read_safetensors(path)
    if start.startswith(b"PK"):
        return read_archive(path)
    if start.startswith(pickle.PROTO):
        return read_stream(path)
    if not start:
        raise UsageError(f"{path} is empty")
    raise UsageError(f"{path} is neither a safetensors file nor a file from torch.save. {SAVE_ONLY_WEIGHTS}")


def _read_safetensors(path: Path) -> object:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError, RuntimeError, LookupError) as error:
        if "recursion limit" in str(error):
            raise UsageError(f"cannot read {path}: its header is nested too deep") from None
        if isinstance(error, safetensors.SafetensorError) and "unknown variant" not in str(error):
            raise UsageError(f"{path} is truncated or damaged ({error!s:.200})") from error
        raise UsageError(
            f"safetensors {safetensors.__version__} cannot read {path}: {error!s:.200}"
        ) from error


def _read_shards(index: Path) -> dict[str, object]:
    """Each tensor comes from the shard that the index names, whatever the other shards hold."""
    shards: dict[str, object] = {}
    state = {}
    for name, file in _weight_map(index).items():
        if file not in shards:
            # Only the name is judged: the files in Hugging Face's cache are links out of the folder.
            parts = PureWindowsPath(file)
            if parts.anchor or ".." in parts.parts or "\0" in file:
                raise UsageError(f"{index} names the shard {file!r}, which is outside its folder")
            shards[file] = _read_file(index.parent / file)
        shard = shards[file]
        if not isinstance(shard, Mapping) or name not in shard:
            raise UsageError(f"{index} says that {name} is in {file}, but that shard lacks it")
        state[name] = shard[name]
    return state


def _weight_map(index: Path) -> dict[str, str]:
    try:
        document = parse_json(_read_bytes(index))
    except ValueError as error:
        raise UsageError(f"cannot read the shard index {index}: {error}") from None
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise UsageError(f"{index} is not a shard index: it needs a `weight_map` from tensors to file names")
    return files
