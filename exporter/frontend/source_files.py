"""Whose code a source file holds, and the name under which an artifact may show that file."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sysconfig
from pathlib import Path

import sympy
import torch

from exporter._support.package import PACKAGE_FOLDER

_TRACING_MACHINERY = (
    PACKAGE_FOLDER,
    *(os.path.dirname(package.__file__) + os.sep for package in (torch, sympy)),
    "<frozen",
    "<eval_with_key",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_FOLDER_IN_LABEL = re.compile(r"(?<=[<\s])/.*/")


@functools.cache
def is_model_code(file: str) -> bool:
    """Whether the file is outside PyTorch and the exporter. An installed model library counts."""
    return not file.startswith(_TRACING_MACHINERY) and file != contextlib.__file__


def is_installed(file: str) -> bool:
    return any(folder in _INSTALL_FOLDERS for folder in file.split(os.sep))


def is_project_code(file: str) -> bool:
    """Whether the file is the user's own, and belongs to no installed package."""
    return is_model_code(file) and not is_installed(file) and not file.startswith(_STANDARD_LIBRARY)


@functools.lru_cache(maxsize=4096)
def portable_name(file: str, module: str = "") -> str:
    """The file's path below its import root, such as `model.py` or `torch/nn/modules/linear.py`.

    The name is the same wherever the code is kept and whatever the working directory is. `module` is the
    name that the file was imported under, which shows the folders of a package without `__init__.py`.
    """
    if not file or file.startswith("<"):  # Code without a file, such as <string> or <doctest /a/b.rst[0]>.
        return _FOLDER_IN_LABEL.sub("", file)
    path = Path(os.path.abspath(file))
    for depth, folder in enumerate(path.parents, 1):
        if folder.name in _INSTALL_FOLDERS:
            return "/".join(path.parts[-depth:])
    packages = module.split(".")[: None if path.stem == "__init__" else -1]
    parts = [path.name]
    for folder in path.parents:
        if packages[-1:] == [folder.name]:
            packages.pop()
        elif not (folder.name.isidentifier() and os.path.isfile(folder / "__init__.py")):
            break
        parts.insert(0, folder.name)
    return "/".join(parts)
