"""The files that a run leaves in its folder."""

from __future__ import annotations

import json
from typing import Any

from exporter._support.stored import write_whole

from .findings import Findings
from .html import html_page
from .junit import junit_xml
from .markdown import markdown
from .report import REPORT_FILE

HTML_FILE = "report.html"


def write_reports(findings: Findings) -> None:
    out = findings.out
    write_whole(out / REPORT_FILE, _json_by_lines(findings.to_json()))
    write_whole(out / "junit.xml", junit_xml(findings))
    write_whole(out / "summary.md", markdown(findings))
    write_whole(out / HTML_FILE, html_page(findings))


def _json_by_lines(data: dict[str, Any]) -> str:
    """A line for each result, which suits grep and diff."""

    def text(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'"{key}": {text(value)}' for key, value in data.items()) + "\n}\n"
