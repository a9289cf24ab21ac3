"""Runs a model file as Python, and keeps what it does to the process from reaching the next file."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import io
import linecache
import os
import random
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from exporter._support.text import as_utf8
from exporter.errors import ExportError, ModelError, UsageError
from exporter.frontend.source_files import is_installed

# The package of a file that is in none, so that `from .layers import Block` works there too.
_IMPLICIT_PACKAGE = "__model_file__"


@contextlib.contextmanager
def users_code(action: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except SystemExit as error:
        raise ModelError(
            f"{action} ended the program (exit status {error.code}). "
            'Put script code under `if __name__ == "__main__":`'
        ) from error
    except Exception as error:
        raise ModelError(f"{action} failed: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds all generators, so that every command sees the same random weights and inputs."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class FileScope:
    """The import path, the sibling modules and the default dtype that belong to one file."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self._folder = str(self.path.resolve().parent)
        root, packages = Path(self._folder), list[str]()
        while (root / "__init__.py").is_file() and root.name.isidentifier():
            root, packages = root.parent, [root.name, *packages]
        self._package = ".".join(packages) or _IMPLICIT_PACKAGE
        self._roots = list(dict.fromkeys([self._folder, str(root), os.getcwd()]))
        self._modules: dict[str, types.ModuleType] = {}
        self._dtype = torch.get_default_dtype()
        self._depth = 0

    @contextlib.contextmanager
    def active(self, *, loading: bool = False) -> Iterator[None]:
        """While loading, siblings come first, as for a script. Later they must not hide our own imports."""
        with contextlib.ExitStack() as stack:
            if not self._depth:
                stack.enter_context(self._imports(loading))
                stack.enter_context(self._settings())
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        dtype, directory, argv = torch.get_default_dtype(), os.getcwd(), sys.argv
        device = torch.get_default_device()
        torch.set_default_dtype(self._dtype)
        sys.argv = [str(self.path)]
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            self._dtype, sys.argv = torch.get_default_dtype(), argv
            torch.set_default_dtype(dtype)
            if torch.get_default_device() != device:
                torch.set_default_device(None if device.type == "cpu" else device)
            os.chdir(directory)

    @contextlib.contextmanager
    def _imports(self, loading: bool) -> Iterator[None]:
        path, before = list(sys.path), dict(sys.modules)
        sys.path[:] = [self._folder] * loading + path + self._roots
        sys.modules.update(self._modules)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            added = [entry for entry in sys.path if entry not in path]
            of_libraries = [entry for entry in added if is_installed(entry) and entry not in self._roots]
            self._roots += [
                entry for entry in dict.fromkeys(added) if entry not in (*self._roots, *of_libraries)
            ]
            self._take_siblings(before, {os.path.abspath(entry) for entry in path})
            sys.path[:] = path + of_libraries

    def _take_siblings(self, before: dict[str, types.ModuleType], outer_path: set[str]) -> None:
        roots = {os.path.abspath(root) for root in self._roots} - outer_path | {self._folder}
        new = {name: module for name, module in list(sys.modules.items()) if before.get(name) is not module}
        tops = {name for name, module in new.items() if "." not in name and _homes(module) & roots}
        for name, module in new.items():
            if name in self._modules or name.partition(".")[0] in (*tops, _IMPLICIT_PACKAGE):
                self._modules[name] = module
                del sys.modules[name]
                if name in before:
                    sys.modules[name] = before[name]

    def execute(self) -> types.ModuleType:
        """Run the file under a name other than `__main__`. Call this inside `active`."""
        name = f"{self._package}.{re.sub(r'[.]', '_', self.path.stem)}"
        with users_code(f"running {self.path.name}"):
            code = _compile_file(self.path)
            if not self._import_own_package():
                self._package, name = _IMPLICIT_PACKAGE, f"{_IMPLICIT_PACKAGE}.{name.rpartition('.')[2]}"
                spec = importlib.machinery.ModuleSpec(_IMPLICIT_PACKAGE, None, is_package=True)
                spec.submodule_search_locations = [self._folder]
                sys.modules[_IMPLICIT_PACKAGE] = importlib.util.module_from_spec(spec)
            if self._package != _IMPLICIT_PACKAGE and name in sys.modules:  # Its package has imported it.
                return sys.modules[name]
            loader = importlib.machinery.SourceFileLoader(name, str(self.path))
            module = importlib.util.module_from_spec(
                importlib.machinery.ModuleSpec(name, loader, origin=str(self.path))
            )
            module.__file__ = str(self.path)
            sys.modules[name] = self._modules[name] = module
            exec(code, vars(module))
        return module

    def _import_own_package(self) -> bool:
        """False if the file is in no package, or in one whose name another package has."""
        if self._package == _IMPLICIT_PACKAGE:
            return False
        top = importlib.util.find_spec(self._package.partition(".")[0])
        places = (top.submodule_search_locations or ()) if top else ()
        if not any(Path(self._folder).is_relative_to(Path(place).resolve()) for place in places):
            return False
        importlib.import_module(self._package)
        return True


def _homes(module: types.ModuleType) -> set[str]:
    """The entries of the import path in which a top-level module was found."""
    attributes = getattr(module, "__dict__", {})
    places = attributes.get("__path__") or [attributes.get("__file__")]
    return {os.path.dirname(os.path.abspath(place)) for place in places if isinstance(place, str)}


def _compile_file(path: Path) -> types.CodeType:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    not_text = UsageError(f"{path} is not Python source in UTF-8. If it is a model file, save it as UTF-8.")
    try:
        source = as_utf8(data)
        if b"\0" in source:
            raise not_text
        # Tracebacks and errors quote the text that ran. Without a time, the entry is never read again.
        lines = io.StringIO(source.decode(errors="replace"), newline=None).readlines()
        linecache.cache[str(path)] = (len(data), None, lines, str(path))
        # Python follows a `coding:` line in bytes and ignores it in a str. A byte order mark overrules it.
        return compile(source if source == data else source.decode(), str(path), "exec", dont_inherit=True)
    except UnicodeError:
        raise not_text from None
    except SyntaxError as error:
        if "'utf-8' codec" in error.msg:  # Python's parser found undecodable bytes outside a comment.
            raise not_text from None
        raise
