"""Renders a function or a class from its source.

The source is read because the text of a live annotation or default differs between versions of Python.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from .markdown import code, prose, table

_LINE_LENGTH = 100
# The sections of a docstring that list names, and the heading of each one's first column.
_LISTS = {"Args": "argument", "Attributes": "attribute", "Raises": "raises"}


@dataclass
class Docstring:
    """A docstring in Google's style: paragraphs, and sections such as `Args:` that describe names."""

    paragraphs: list[str] = field(default_factory=list)
    lists: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str | None) -> Docstring:
        parsed = cls()
        for paragraph in inspect.cleandoc(text or "").split("\n\n"):
            heading, _, body = paragraph.partition(":\n")
            if heading in _LISTS:
                entries = (entry.split(":", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
                parsed.lists[heading] = {name: prose(meaning) for name, meaning in entries}
            else:
                parsed.paragraphs.append(prose(paragraph))
        return parsed

    def blocks(self) -> Iterator[str]:
        yield from self.paragraphs
        for heading, entries in self.lists.items():
            yield table([_LISTS[heading], "meaning"], [[code(name), text] for name, text in entries.items()])


def describe(definition: Callable[..., object], name: str, fields_only: bool = False) -> Iterator[str]:
    """The Markdown blocks for a function or a class. `fields_only` leaves out methods and properties."""
    source = textwrap.dedent(inspect.getsource(definition))
    for base in getattr(definition, "__bases__", ()):
        if base.__name__.startswith("_"):  # A private base has no section, so its members are listed here.
            source += "\n" + inspect.getsource(base).partition("\n")[2]
    (node,) = ast.parse(source).body
    yield f"### {code(name)}"
    if isinstance(node, ast.ClassDef):
        yield from _class(node, source.splitlines(), fields_only)
    else:
        assert isinstance(node, ast.FunctionDef)
        yield from _function(node)


def _function(node: ast.FunctionDef) -> Iterator[str]:
    yield f"```python\n{_signature(node)}\n```"
    yield from Docstring.parse(ast.get_docstring(node)).blocks()


def _signature(node: ast.FunctionDef) -> str:
    def parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    arguments = node.args
    defaults = [*[None] * (len(arguments.args) - len(arguments.defaults)), *arguments.defaults]
    parts = [parameter(*pair) for pair in zip(arguments.args, defaults, strict=True) if pair[0].arg != "self"]
    if arguments.vararg or arguments.kwonlyargs:
        parts.append("*" + (parameter(arguments.vararg) if arguments.vararg else ""))
    parts += [parameter(*pair) for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    if arguments.kwarg:
        parts.append("**" + parameter(arguments.kwarg))
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if len(line := f"{node.name}({', '.join(parts)}){result}") <= _LINE_LENGTH:
        return line
    return "\n".join([f"{node.name}(", *(f"    {part}," for part in parts), f"){result}"])


def _class(node: ast.ClassDef, lines: Sequence[str], fields_only: bool) -> Iterator[str]:
    docstring = Docstring.parse(ast.get_docstring(node))
    described = docstring.lists.pop("Attributes", {})
    attributes = {name: ["", "", meaning] for name, meaning in described.items()}
    methods = []
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            name = ast.unparse(member.target)
            meaning = described.get(name) or _comment_above(member, lines)
            attributes[name] = [_expression(member.annotation), _expression(_default(member.value)), meaning]
        elif isinstance(member, ast.FunctionDef) and _is_public(member) and not fields_only:
            if any(name.endswith("property") for name in _decorators(member)):
                attributes[member.name] = [_expression(member.returns), "", _summary(member)]
            else:
                methods.append(member)
    yield from docstring.blocks()
    yield table(
        ["attribute", "type", "default", "meaning"], [[code(name), *row] for name, row in attributes.items()]
    )
    for method in methods:
        is_abstract = "abc.abstractmethod" in _decorators(method)
        yield f"#### {code(f'{node.name}.{method.name}')}" + " (abstract)" * is_abstract
        yield from _function(method)


def _is_public(method: ast.FunctionDef) -> bool:
    """A method without a docstring is internal. So is a static one, which is a constructor of ours."""
    is_named = method.name == "__call__" or not method.name.startswith("_")
    return is_named and bool(ast.get_docstring(method)) and "staticmethod" not in _decorators(method)


def _decorators(method: ast.FunctionDef) -> list[str]:
    return [ast.unparse(decorator) for decorator in method.decorator_list]


def _summary(method: ast.FunctionDef) -> str:
    return prose(ast.get_docstring(method) or "")


def _expression(node: ast.expr | None) -> str:
    return code(ast.unparse(node)) if node else ""


def _default(value: ast.expr | None) -> ast.expr | None:
    """An attribute's default, looking inside a call of `dataclasses.field`."""
    if not (isinstance(value, ast.Call) and ast.unparse(value.func).endswith("field")):
        return value
    keywords = {keyword.arg: keyword.value for keyword in value.keywords}
    if factory := keywords.get("default_factory"):
        return ast.Call(factory, [], [])
    return keywords.get("default")


def _comment_above(node: ast.stmt, lines: Sequence[str]) -> str:
    above = (line.strip() for line in reversed(lines[: node.lineno - 1]))
    comments = [line[1:] for line in itertools.takewhile(lambda line: line.startswith("#"), above)]
    return prose(" ".join(reversed(comments)))
