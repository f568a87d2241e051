import re

import pytest

from pytest_muster.tools.import_cost.budgets import Budget, read_budgets


def read(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return read_budgets(tmp_path / "pyproject.toml")


def test_tables_add_to_the_common_budget(tmp_path):
    text = """
        [tool.muster.imports]
        max-time = 2
        forbid = "pandas"
        [tool.muster.imports.lib]
        max_time = "300 ms"
        forbid = ["torch", "jax"]
        [tool.muster.imports.other.cli]
        [tool.muster.imports."import lib; lib.go()"]
        max-memory = "100MB"
        no-cuda = true
    """
    common = Budget(2, None, ("pandas",))
    assert read(tmp_path, text) == (
        common,
        {
            "import lib": Budget(0.3, None, ("pandas", "torch", "jax")),
            "import other.cli": common,
            "import lib; lib.go()": Budget(2, 100_000_000, ("pandas",), True),
        },
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.muster.imports.lib]\nmax-tiem = 1", "lib] max-tiem is unknown; expected max-time"),
        ("[tool.muster.imports.lib]\nmax-time = nan", "max-time: expected a time"),
        ("[tool.muster.imports.lib]\nmax-time = true", "max-time: expected a time"),
        ("[tool.muster.imports.lib]\nmax-memory = '1 lot'", "max-memory: expected a size"),
        ("[tool.muster.imports.lib]\nforbid = ['scikit-learn']", "as they are imported"),
        ("[tool.muster.imports.lib]\nno-cuda = 'no'", "expected true or false"),
        ("[tool.muster.imports.'import']", "neither a module nor a statement"),
        ("[tool.muster.imports.a]\n[tool.muster.imports.'import a']", "two tables"),
        ("[tool.muster]\nimports = ['lib']", "must be a table"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "pyproject.toml: ", id="deep"),
        ("[tool.muster", "pyproject.toml: "),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(tmp_path, text)
