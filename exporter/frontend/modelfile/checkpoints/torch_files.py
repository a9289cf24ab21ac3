"""Reads a file from `torch.save`, always with `weights_only`.

`weights_only` refuses a whole file for one Namespace in it, and knows only pickle protocol 2. Such a file is
copied with a plain pickle in place of its own, and the copy is read.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from exporter._support.nesting import TooDeep
from exporter.errors import UsageError
from exporter.frontend import torch_private

from .pickles import Node, Pickle, parse
from .plain_pickles import Unread, plain_pickle

SAVE_ONLY_WEIGHTS = "Save only the weights: torch.save(model.state_dict(), path)"
# Nothing here calls these. A file that asks for it was made to run code, so its weights are suspect too.
_PROCESS_MODULES = ("os", "posix", "nt", "sys", "subprocess")
_EVALUATORS = ("builtins.eval", "builtins.exec")


def read_archive(path: Path) -> object:
    """The zip format, which `torch.save` writes by default."""
    with _explaining(path), zipfile.ZipFile(path) as archive:
        member = _pickle_member(archive, path)
        with _open_member(archive, member) as stream:
            data = stream.read()
        try:
            parsed = parse(io.BytesIO(data))
        except ValueError as error:
            raise _unreadable(path, error) from None
        _refuse_commands(parsed, path)
        # torch.load would map compressed bytes as they are, and goes by the suffix when it is given a path.
        is_stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
        with contextlib.suppress(pickle.UnpicklingError), path.open("rb") as file:
            return _load(path if is_stored and path.suffix != ".safetensors" else file)
        with tempfile.TemporaryFile() as copy:
            with zipfile.ZipFile(copy, "w") as rewritten:
                rewritten.writestr(member.filename, _plain(parsed.root))
                for entry in archive.infolist():
                    if entry is not member:
                        with (
                            _open_member(archive, entry) as source,
                            rewritten.open(entry.filename, "w", force_zip64=True) as target,
                        ):
                            shutil.copyfileobj(source, target)
            return _load(copy)


def read_stream(path: Path) -> object:
    """The format before PyTorch 1.6: five pickles, of which the fourth is the content, then the storages."""
    with _explaining(path), path.open("rb") as file:
        magic = parse(file)
        if magic.root != torch.serialization.MAGIC_NUMBER:
            raise UsageError(
                f"{path} is a pickle that torch.save did not write, and reading it could run code. "
                + SAVE_ONLY_WEIGHTS
            )
        version, system, content, keys = (parse(file) for _ in range(4))
        _refuse_commands(content, path)
        start_of_storages = file.tell()
        try:
            with contextlib.suppress(pickle.UnpicklingError):
                return _load(file)
            # The storages are read in turn, so even those of a dropped object must be declared.
            declared = Node("tuple", [Node("list", list(content.storages)), content.root])
            with tempfile.TemporaryFile() as copy:
                copy.writelines(map(_plain, (magic.root, version.root, system.root, declared, keys.root)))
                file.seek(start_of_storages)
                shutil.copyfileobj(file, copy)
                return _load(copy)[1]  # type: ignore[index]
        except RuntimeError as error:
            if "unexpected EOF" in str(error):
                raise EOFError("it ends inside a tensor") from None
            raise


def _load(source: Path | IO[bytes]) -> object:
    if not isinstance(source, Path):
        source.seek(0)
    with warnings.catch_warnings(), torch.serialization.safe_globals([Unread]):
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        try:
            return torch.load(source, map_location="cpu", weights_only=True, mmap=isinstance(source, Path))
        except ValueError as error:  # From here, it is no sign of damage.
            raise RuntimeError(str(error)) from error


def _plain(root: object) -> bytes:
    return plain_pickle(root, torch_private.weights_only_names())


def _pickle_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    members = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in members:
        raise UsageError(
            f"{path} is a TorchScript program, and reading it could run code. {SAVE_ONLY_WEIGHTS}"
        )
    if "archive_format" in members:
        raise UsageError(f"{path} is from torch.export.save. Give it as the model, without --weights")
    if "data.pkl" not in members:
        raise UsageError(f"{path} is a zip archive that torch.save did not write. {SAVE_ONLY_WEIGHTS}")
    return members["data.pkl"]


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # torch.save can be told to leave checksums at zero. zipfile skips the test for a member that has none.
    if getattr(member, "CRC", None) == 0:
        del member.CRC
    return archive.open(member)


def _refuse_commands(parsed: Pickle, path: Path) -> None:
    for called in sorted(parsed.called, key=str):
        if called.module in _PROCESS_MODULES or str(called) in _EVALUATORS:
            raise UsageError(
                f"{path} calls {called} when it is unpickled, so reading it could run code. "
                f"Nothing was run. {SAVE_ONLY_WEIGHTS}"
            )


def _unreadable(path: Path, error: Exception) -> UsageError:
    if isinstance(error, TooDeep):
        return UsageError(f"cannot read {path}: {error}")
    # torch puts its reason between paragraphs that advise turning `weights_only` off.
    reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return UsageError(f"{path} cannot be read with weights_only ({reason:.200}). {SAVE_ONLY_WEIGHTS}")


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except TooDeep as error:
        raise _unreadable(path, error) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UsageError(f"{path} is truncated or damaged ({error!s:.200})") from error
    except OSError as error:
        raise UsageError(
            f"cannot read {path}, or copy it to {tempfile.gettempdir()}: {error.strerror or error}"
        ) from error
    except Exception as error:
        raise _unreadable(path, error) from error
