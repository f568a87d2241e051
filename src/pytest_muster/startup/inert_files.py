"""Finds inert test files, which only define tests. A worker that runs none of those skips them."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

# With fewer files there is little to gain. Parsing a larger file costs more than it saves.
MANY_FILES = 64
_LARGEST = 16 << 10
_HARMLESS_CALLS = ("pytest.mark.", "pytest.fixture.", "pytest.param.", "unittest.skip", "range.")
_HARMLESS_BASES = ("object", "unittest.TestCase")
_HARMLESS_NODES = (
    ast.Import, ast.ImportFrom, ast.alias, ast.Pass, ast.Expr, ast.Assign, ast.Constant, ast.Name,
    ast.List, ast.Tuple, ast.Dict, ast.Set, ast.keyword, ast.UnaryOp, ast.unaryop, ast.Load,
    ast.Store, ast.arguments, ast.arg,
)  # fmt: skip


class InertFiles:
    """A plugin that watches collection, and owns the list of inert files."""

    def __init__(self) -> None:
        self._candidates: list[Path] = []  # files whose import loaded no new module

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        known = len(sys.modules)
        report = yield
        if type(collector) is pytest.Module and len(sys.modules) <= known + 1:
            self._candidates.append(collector.path)
        return report

    @functools.cached_property
    def paths(self) -> list[str]:
        many = self._candidates if len(self._candidates) >= MANY_FILES else []
        return [str(path) for path in many if _is_inert(path)]


def _is_inert(path: Path) -> bool:
    try:
        return path.stat().st_size <= _LARGEST and all(
            map(is_harmless, ast.parse(path.read_bytes()).body)
        )
    except (OSError, SyntaxError, ValueError, RecursionError):  # The file has changed.
        return False


def is_harmless(node: ast.AST) -> bool:
    """Whether this code is known to change no other module."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            parts = [node.args, *filter(None, [node.returns])]
            return all(map(_is_known_call, node.decorator_list)) and all(map(is_harmless, parts))
        case ast.ClassDef(bases=bases, keywords=[]):
            return (
                all(ast.unparse(base) in _HARMLESS_BASES for base in bases)
                and all(map(_is_known_call, node.decorator_list))
                and all(map(is_harmless, node.body))
            )
        case ast.Call():
            return _is_known_call(node)
        case ast.Attribute(value, _, ast.Load()):
            return is_harmless(value)
        case ast.Name("pytest_plugins"):
            return False
    return isinstance(node, _HARMLESS_NODES) and all(map(is_harmless, ast.iter_child_nodes(node)))


def _is_known_call(node: ast.expr) -> bool:
    """Whether this decorator or call is known to change no other module."""
    if isinstance(node, ast.Call):
        return _is_known_call(node.func) and all(map(is_harmless, [*node.args, *node.keywords]))
    return f"{ast.unparse(node)}.".startswith(_HARMLESS_CALLS) and is_harmless(node)
