"""A `ranks` marker that a hook adds, or that is on a parameter, may give several sizes."""

import pytest

pytestmark = pytest.mark.forked_runs

HOOKS = {
    "itemcollected": "def pytest_itemcollected(item): mark(item)",
    "modifyitems": "def pytest_collection_modifyitems(items): list(map(mark, items))",
}
MARK = """
def mark(item):
    if "marked" in item.name:
        item.add_marker(pytest.mark.ranks(1, 2, backend="env"))
    if "xfail" in item.name:
        item.add_marker(pytest.mark.xfail)
"""
TESTS = """
    import unittest

    @pytest.fixture(scope="module")
    def size(world_size): return world_size

    @pytest.mark.parametrize("word", ["a"])
    def test_marked(word, size, request):
        assert request.node.name == f"test_marked[{word}-{size}]"
        assert size == int(os.environ["WORLD_SIZE"]) == 1

    def test_marked_xfail(): assert False

    @pytest.mark.parametrize("word", [pytest.param("a", marks=pytest.mark.ranks(1, 2, backend="env")), "b"])
    def test_parameter(word): assert word == "a"

    class TestClass:
        def test_marked_method(self): assert isinstance(self, TestClass)

    class TestCase(unittest.TestCase):
        def test_marked_case(self): assert os.environ["WORLD_SIZE"] in "12"
"""


def test_each_size_is_a_test(suite):
    suite.write(conftest=MARK + HOOKS["itemcollected"], test_it=TESTS)
    failures = {"test_marked[a-2]": "failure", "test_parameter[b]": "failure"}
    passes = [
        "test_marked[a-1]", "test_parameter[a-1]", "test_parameter[a-2]", "test_marked_method[1]",
        "test_marked_method[2]", "test_marked_case[1]", "test_marked_case[2]",
    ]  # fmt: skip
    expected = dict.fromkeys(["test_marked_xfail[1]", "test_marked_xfail[2]"], "xfailed")
    assert suite.run_in_workers().verdicts == failures | expected | dict.fromkeys(passes, "passed")
    assert suite.pytest("--lf").verdicts == failures


@pytest.mark.parametrize("hook", HOOKS)
def test_a_keyword_chooses_a_size(suite, hook):
    suite.write(conftest=MARK + HOOKS[hook], test_it=TESTS)
    output = suite.pytest("--collect-only", "-q", "-k", "method[2]").output
    assert [line for line in output.splitlines() if "::" in line] == [
        "test_it.py::TestClass::test_marked_method[2]"
    ]
