"""Which edits of a Python file stay within functions."""

import sys

import pytest

from pytest_muster.affected.outline import difference

SOURCE = """
import os
class Model:
    size = 1
    @staticmethod
    def forward(x=2):
        "Its docstring."
        def inner(): return 3
        return 4
def pytest_configure(): return 5
@pytest.fixture
def test_data(): return 6
@pytest.mark.parametrize("x", [7])
def test_it(x): return 8
"""


def after(old, new):
    assert old in SOURCE
    return difference("test_a.py", SOURCE.encode(), SOURCE.replace(old, new).encode())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size = 1", "size = 0"), ("x=2", "x=0"), ("staticmethod", "classmethod"), ("Its", "A"),
        ("forward", "renamed"), ("return 4", "yield 4"), ("return 4", "break"), ("return 4", "("),
        ("return 5", "return 0"), ("    size = 1", "    size = 1\n    def __eq__(s, o): pass"),
        ("import os", "import os\n@pytest.fixture(autouse=True)\ndef test_setup(): pass"),
        ("[7]", "[compute()]"), ("import os", "import re"),
    ],
)  # fmt: skip
def test_a_change_of_what_runs_at_import(old, new):
    assert after(old, new) is None


def test_a_change_within_functions():
    assert after("import os", "\n# A comment.\nimport  os") == (set(), set())
    closures = {"inner"} if sys.version_info < (3, 11) else set()
    assert after("return 4", "return 0") == ({"Model.forward", "forward", *closures}, set())
    assert "Model.forward.<locals>.inner" in after("return 3", "return 0").functions
    assert "Model.forward" not in after("return 3", "return 0").functions
    assert after("[7]", "[7, 0]") == ({"test_it"}, set())
    assert after("import os", "import os\ndef test_new(): pass") == (set(), {"test_new"})
