"""A process that will run a few files collects only those, and loses no other file's import."""

import pytest

from pytest_muster.startup.inert_files import _is_inert

pytestmark = pytest.mark.forked_runs

FILES = 150
CONFTEST = """
    SEEN = set()
    def pytest_collect_file(file_path): SEEN.add(file_path)
    @pytest.fixture
    def loaded(request): return len(request.session.items), len(SEEN)
"""


@pytest.fixture
def large(suite):
    for number in range(FILES):
        suite.file(f"test_{number:03}.py", f"def test_{number}(): pass")
    suite.write(conftest=CONFTEST, registry="OPERATORS = []", registers="import registry; registry.OPERATORS.append('by a helper')")  # fmt: skip
    suite.file("test_y.py", "import registers")
    suite.file("test_z.py", "import registry\nregistry.OPERATORS.append('by a file')\ndef test_z(): pass")  # fmt: skip
    return suite


def case(marker="", body="pass"):
    return f"""import registry
{marker}
def test_it(loaded):
    note("loaded", *loaded)
    assert registry.OPERATORS == ["by a helper", "by a file"]
    {body}
"""


@pytest.mark.parametrize(
    "marker", ["@pytest.mark.needs(isolated=True)", "@pytest.mark.ranks(1, backend='env')"]
)
def test_a_gang_or_an_isolated_test_collects_its_own_file_and_a_retry_all(large, marker):
    large.write(test_a=case(marker, "assert not first_time('failed')"))
    assert large.run_in_workers("--muster-retries=1").summary == f"{FILES + 2} passed"
    (tests, files), (tests_in_retry, _) = large.notes("loaded")
    assert (tests, tests_in_retry) == (1, FILES + 2)
    assert files < 15


def test_a_worker_that_replaces_a_crashed_one_begins_with_few_files(large):
    large.write(test_001="def test_crash(): os.abort()", test_002=case())
    result = large.run_in_workers("--muster-workers=1")
    assert result.summary == f"1 failed, {FILES} passed"
    ((tests, files),) = large.notes("loaded")
    assert tests < files < FILES / 3


def test_a_hook_that_insists_on_every_test_gets_them(suite):
    suite.write(
        conftest="def pytest_collection_modifyitems(items): assert len(items) == 2",
        test_a="@pytest.mark.ranks(2, backend='env')\ndef test_a(): pass",
        test_b="def test_b(): pass",
    )
    assert suite.run_in_workers().summary == "2 passed"


@pytest.mark.parametrize(
    ("source", "is_inert"),
    [
        ("import os\nA = [1, -2]\ndef test(a=A, b: os.PathLike = None): os.abort()", True),
        ("@pytest.mark.parametrize('a', range(3))\nclass Test(unittest.TestCase):\n @pytest.fixture\n def f(self): pass", True),
        ("torch.set_default_dtype(torch.float64)", False),
        ("torch.backends.cudnn.enabled = False", False),
        ("REGISTRY['a'] = 1", False),
        ("A += [1]", False),
        ("@register\ndef f(): pass", False),
        ("class Model(Registered): pass", False),
        ("class Model(metaclass=Registry): pass", False),
        ("class Test:\n seed(0)", False),
        ("def f(a=seed(0)): pass", False),
        ("@pytest.mark.parametrize('a', build())\ndef test(a): pass", False),
        ("pytest_plugins = ['fixtures']", False),
        ("del os.environ['A']", False),
    ],
)  # fmt: skip
def test_only_definitions_are_inert(tmp_path, source, is_inert):
    (tmp_path / "test.py").write_text(source)
    assert _is_inert(tmp_path / "test.py") == is_inert
