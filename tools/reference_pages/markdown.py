"""The pieces of Markdown that the generated pages share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_NOTICE = "<!-- `make docs` generates this page. Edit the code or tools/reference_pages instead. -->"
_CODE_SPAN = re.compile(r"(`[^`]*`)")


def document(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([_NOTICE, f"# {title}", *filter(None, blocks)]) + "\n"


def code(text: str) -> str:
    return f"`{text}`" if text else ""


def prose(text: str) -> str:
    """Plain text on one line. Outside code spans, the characters that Markdown would act on are escaped."""
    parts = _CODE_SPAN.split(" ".join(text.split()))
    parts[::2] = [re.sub(r"([*<]|(?<!\w)_)", r"\\\1", part) for part in parts[::2]]
    return "".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A column without any text is left out, and a table without rows is empty."""
    body = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    columns = [(title, "---", *cells) for title, *cells in zip(header, *body, strict=True) if any(cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
