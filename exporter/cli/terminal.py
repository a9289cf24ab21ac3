"""A command's output. Standard output holds the result and nothing else."""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.status import Status
from rich.text import Text

from exporter._support import progress

JSON_VERSION = 1
# A name from a model or an artifact must not be able to steer the terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def _console(stream: TextIO) -> Console:
    return Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Terminal:
    """`say` and `table` are for people, and are silent under --json. `result` is for scripts."""

    def __init__(self, *, json: bool, debug: bool = False, owns_process: bool = False) -> None:
        self.json, self.debug = json, debug
        self._owns_process = owns_process
        self._stdout = sys.stdout
        self._out, self._err = _console(sys.stdout), _console(sys.stderr)
        self._status: Status | None = None

    def say(self, text: str | Text = "", style: str = "") -> None:
        if not self.json:
            self._print(self._out, text, style)

    def warn(self, text: str, style: str = "yellow") -> None:
        self._print(self._err, text, style)

    def notices(self, notices: Iterable[str]) -> None:
        for notice in notices:
            self.warn(f"note: {notice}")

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()
    ) -> None:
        """Nothing is cut to fit: a name must stay whole to be searched for. `numeric` columns align right."""
        lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        texts = []
        for cells in lines:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
            padded = [gaps[at] + cell if at in numeric else cell + gaps[at] for at, cell in enumerate(cells)]
            texts.append("  ".join(padded).rstrip())
        self.say(texts[0], "bold")
        if texts[1:]:
            self.say("\n".join(texts[1:]))

    def result(self, data: Mapping[str, Any]) -> None:
        if self.json:
            self.write(json.dumps({"format_version": JSON_VERSION, **_strict(data)}, indent=2))

    def write(self, text: str) -> None:
        """Put text on standard output exactly as it is, ending with one line break."""
        self._stop_progress()
        self._stdout.write(text if text.endswith("\n") else f"{text}\n")
        self._stdout.flush()

    def stream(self, pieces: Iterable[str]) -> str:
        """Shows each piece of a text as it comes, and gives the whole."""
        text, encoding = "", self._out.encoding
        for piece in pieces:
            text += piece
            if not self.json:
                self._stop_progress()
                self._stdout.write(printable(piece).encode(encoding, "backslashreplace").decode(encoding))
                self._stdout.flush()
        if not text.endswith("\n"):
            self.say()
        return text

    def reserve_stdout(self) -> None:
        """From now on `say` goes to standard error, which leaves standard output to `write`."""
        self._out = self._err

    def _print(self, console: Console, text: str | Text, style: str) -> None:
        self._stop_progress()
        shown = Text(printable(text), style) if isinstance(text, str) else text
        encoding = console.encoding
        shown.plain = shown.plain.encode(encoding, "backslashreplace").decode(encoding)
        if console.is_terminal:
            console.print(shown)
        else:
            print(shown.plain, file=console.file, flush=True)

    def _show_progress(self, stage: str) -> None:
        if self._err.is_terminal and not self._err.is_dumb_terminal:
            label = Text(printable(stage))
            if self._status is None:
                self._status = self._err.status(label, refresh_per_second=4)
                self._status.start()
            self._status.update(label)

    def _stop_progress(self) -> None:
        if self._status is not None:
            self._status.stop()
            self._status = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Shows progress, and sends all that the model and its libraries print to standard error."""
        with contextlib.ExitStack() as stack:
            if _descriptor(self._stdout) == 1:
                stack.enter_context(self._descriptor_diverted())
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            stack.enter_context(progress.listening(self._show_progress))
            stack.callback(self._stop_progress)
            yield

    @contextlib.contextmanager
    def _descriptor_diverted(self) -> Iterator[None]:
        original = self._stdout
        original.flush()
        self._stdout = os.fdopen(os.dup(1), "w", encoding=original.encoding, errors="backslashreplace")
        self._out = _console(self._stdout)
        os.dup2(2, 1)
        try:
            yield
        finally:
            # A process of our own keeps the diversion, because exit handlers print too.
            if not self._owns_process:
                original.flush()
                with contextlib.suppress(OSError, TypeError, AttributeError):
                    ctypes.CDLL(None).fflush(None)
                os.dup2(self._stdout.fileno(), 1)
                with contextlib.suppress(OSError):
                    self._stdout.close()
                self._stdout, self._out = original, _console(original)


def _descriptor(stream: TextIO) -> int | None:
    try:
        return stream.fileno()
    except (OSError, ValueError, AttributeError):
        return None


def _strict(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(data, Mapping):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [_strict(item) for item in data]
    return repr(float(data)) if isinstance(data, float) and not math.isfinite(data) else data


def byte_size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def quantity(count: float) -> str:
    return _scaled(count, ("", "k", "M", "G", "T", "P"))


def _scaled(count: float, units: Sequence[str]) -> str:
    power = 0
    while count >= 999.5 and power < len(units) - 1:
        count, power = count / 1000, power + 1
    return f"{count:.3g} {units[power]}".rstrip()
