"""Compares two versions of a Python file, without regard to comments and line numbers."""

from __future__ import annotations

import ast
import os
import sys
import warnings
from collections import defaultdict
from typing import NamedTuple

from pytest_muster.startup.inert_files import is_harmless

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Outline(NamedTuple):
    at_import: str  # all but the functions' bodies
    functions: dict[str, list[str]]  # by qualified name, which several may have
    tests: set[str]  # These are missing from `at_import`, since defining one affects no other file.


class Difference(NamedTuple):
    functions: set[str]  # under every name by which a code object may call itself
    other_tests: set[str]  # those that are new or gone, without their classes


def difference(path: str, old: bytes, new: bytes) -> Difference | None:
    """Returns None if what the file does at import has changed."""
    name = os.path.basename(path)
    is_test_file = name.startswith("test_") or name.endswith("_test.py")
    try:
        before, after = _outline(old, is_test_file), _outline(new, is_test_file)
    except (SyntaxError, ValueError, RecursionError):
        return None
    if before.at_import != after.at_import:
        return None
    changed = [
        name.split(".") for name, body in before.functions.items() if after.functions[name] != body
    ]
    names = {".".join(parts[start:]) for parts in changed for start in range(len(parts))}
    if sys.version_info < (3, 11):  # The code of a closure does not name the function around it.
        for name in map(".".join, changed):
            names |= {
                each.split(".")[-1] for each in before.functions if each.startswith(f"{name}.")
            }
            if any("Lambda(" in text for text in before.functions[name]):
                names.add("<lambda>")
    return Difference(names, {name.split(".")[-1] for name in before.tests ^ after.tests})


def _outline(source: bytes, is_test_file: bool) -> Outline:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(source, "", "exec", dont_inherit=True)  # The parser alone lets some errors pass.
        tree = ast.parse(source)
    functions: dict[str, list[str]] = defaultdict(list)
    tests = set()

    def take_out_bodies(parent: ast.AST, prefix: str) -> None:
        for node in list(_statements(parent)):
            if isinstance(node, ast.ClassDef):
                take_out_bodies(node, f"{prefix}{node.name}.")
            elif not isinstance(node, _Function):
                take_out_bodies(node, prefix)
            # pytest may call a hook in the controller alone, where nothing is recorded.
            elif not node.name.startswith("pytest_"):
                name = prefix + node.name
                take_out_bodies(node, f"{name}.<locals>.")
                functions[name].append(text := ast.dump(node))
                siblings = getattr(parent, "body", [])
                if is_test_file and _is_plain_test(name, node) and node in siblings:
                    tests.add(name)
                    siblings.remove(node)
                else:  # These two can be seen without a call.
                    is_generator = "Yield(" in text or "YieldFrom(" in text
                    node.body = [ast.Expr(ast.Constant(f"{is_generator} {_docstring(node)}"))]

    take_out_bodies(tree, "")
    return Outline(ast.dump(tree), functions, tests)


def _statements(node: ast.AST) -> list[ast.AST]:
    return [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)]


def _docstring(node: _Function) -> str:
    return repr(ast.get_docstring(node, clean=False))


def _is_plain_test(name: str, node: _Function) -> bool:
    is_fixture = any("fixture" in ast.unparse(each).split("(")[0] for each in node.decorator_list)
    is_test = node.name.startswith("test") and "<locals>" not in name and not is_fixture
    return is_test and is_harmless(node)
