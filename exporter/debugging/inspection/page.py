"""The picture of the graph: one HTML page that needs no other file, program or network."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any


def render_page(title: str, survey: Mapping[str, Any]) -> str:
    files = resources.files(__package__)
    # No name from the model can close the script element, and the script only ever sets text.
    data = json.dumps({"title": title, **survey}, separators=(",", ":")).replace("<", "\\u003c")
    script = "".join((files / name).read_text("utf-8") for name in ("layout.js", "page.js"))
    return (files / "page.html").read_text("utf-8").replace("/* script */", f"const DATA = {data};\n{script}")
