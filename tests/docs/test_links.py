"""Every relative link in the docs leads to a file, and every anchor to a heading."""

import functools
import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.paths import ROOT

GUIDES = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *GUIDES]


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    addresses = [token.attrGet("href") or token.attrGet("src") for token in inline]
    return [link for link in map(urlsplit, filter(None, addresses)) if not link.scheme]


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    parsed = tokens(page)
    titles = [parsed[index + 1] for index, token in enumerate(parsed) if token.type == "heading_open"]
    texts = ["".join(child.content for child in title.children) for title in titles]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def destination(page, link):
    return (page.parent / unquote(link.path)).resolve() if link.path else page


def broken_links(page):
    def is_broken(link):
        path = destination(page, link)
        return not path.exists() or (link.fragment and link.fragment not in anchors(path))

    return [link.geturl() for link in links(page) if is_broken(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b.c`: d\n\n[1](#a-bc-d) [2](page.md#e) `[3](code.md)`\n\n| x |\n|-|\n| [4](gone.md) |\n"
    )
    assert broken_links(page) == ["page.md#e", "gone.md"]


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    listed = {destination(readme, link) for link in links(readme)}
    assert [page.name for page in PAGES if page != readme and page.resolve() not in listed] == []


def test_the_pages_that_the_code_names_exist():
    sources = [ROOT / "Makefile", ROOT / "nightly.toml"]
    sources += [path for name in ("exporter", "conformance", "tools") for path in (ROOT / name).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []
