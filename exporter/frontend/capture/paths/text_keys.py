"""Tells a number that a model spells as a key, as in `experts[f"expert_{i}"]`, from one in a message."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from types import CodeType, FrameType

_SPELLERS = frozenset({"str", "repr", "format"})
_LOOK_UPS = frozenset((
    "getattr", "hasattr", "get", "pop", "setdefault", "index", "startswith", "endswith", "get_submodule",
    "get_parameter", "get_buffer", "len", "int", "float", "hash",
))  # fmt: skip


def spells_a_key(frame: FrameType) -> bool:
    """Whether the frame is making a text that its function then looks up or compares."""
    return _spells_a_key(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _spells_a_key(code: CodeType, offset: int) -> bool:
    position = next(itertools.islice(code.co_positions(), offset // 2, None))
    return position in _positions_of_keys("".join(linecache.getlines(code.co_filename)))


@functools.lru_cache(maxsize=64)
def _positions_of_keys(source: str) -> set[tuple[int | None, ...]]:
    parents = {child: node for node in ast.walk(ast.parse(source)) for child in ast.iter_child_nodes(node)}
    return {
        (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset)
        for node in parents
        if isinstance(node, ast.expr) and _makes_text(node) and _is_a_key(node, parents, set())
    }


def _called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _makes_text(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _called(node) in _SPELLERS
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Mod) and isinstance(node.left, ast.Constant)
    return isinstance(node, (ast.JoinedStr, ast.FormattedValue))


def _is_a_key(text: ast.AST, parents: dict[ast.AST, ast.AST], seen: set[str]) -> bool:
    match use := parents[text]:
        case ast.Subscript() | ast.Compare() | ast.Match():
            return True
        case ast.Call() if _called(use) in _LOOK_UPS:
            return True
        case ast.Call() if text is not use.func and _called(use) not in (*_SPELLERS, "join"):
            return False
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.NamedExpr(target=ast.Name(id=name)):
            if name in seen:
                return False
            seen.add(name)
            scope: ast.AST = use
            while not isinstance(scope, (ast.FunctionDef, ast.Lambda, ast.Module)):
                scope = parents[scope]
            reads = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name)
            return any(_is_a_key(node, parents, seen) for node in reads if isinstance(node.ctx, ast.Load))
    return isinstance(use, ast.expr) and _is_a_key(use, parents, seen)
