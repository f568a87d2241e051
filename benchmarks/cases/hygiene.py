"""What hygiene and leak checks add to a test, and how long `muster why` takes."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import commands
from benchmarks.harness import Bench, Contender, Figure, ratio
from benchmarks.suites import Runner, Suite, all_pass, numbered_tests

_IN_ORDER = ("-p", "no:randomly")
_IMPORTS = "import numpy.random\nimport torch\n"
_TEST = """
def test_{number}(tensor):
    assert tensor.sum() == 2
"""
# The clock covers the tests alone: start-up varies by more than the checks take.
_CONFTEST = """
import pathlib, time, pytest, torch

@pytest.fixture
def tensor():
    return torch.ones(2)

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    started = time.perf_counter()
    result = yield
    pathlib.Path("seconds").write_text(str(time.perf_counter() - started))
    return result
"""
_POLLUTER = """
def test_polluter():
    torch.set_default_dtype(torch.float64)
"""
_VICTIM = """
def test_victim():
    assert torch.ones(1).dtype == torch.float32
"""


def checks(bench: Bench) -> Iterator[Figure]:
    """2,000 quick tests of a torch suite, with and without hygiene and leak checks."""
    count = bench.scaled(2000)
    suite = Suite(bench.folder, all_pass("test_quick", count), _IN_ORDER)
    suite.write(
        {"conftest.py": _CONFTEST, "test_quick.py": _IMPORTS + numbered_tests(_TEST, count)}
    )

    def contender(runner: Runner) -> Contender:
        def measure() -> float:
            suite.checked_run(runner)
            return float((suite.root / "seconds").read_text()) * 1000 / count

        return Contender(runner.name, measure)

    checked = Runner("hygiene and leak checks", ("--muster-hygiene", "--muster-leaks=fail"))
    plain, ours = bench.race(contender(Runner("pytest")), contender(checked), unit="ms")
    yield from (plain, ours, ratio(ours, plain, at_most=2.5))


def why(bench: Bench) -> Iterator[Figure]:
    """One polluter among 1,000 quick tests of a torch suite."""
    count = bench.scaled(10)
    files = {f"test_{module}.py": _IMPORTS + numbered_tests(_TEST, 100) for module in range(count)}
    guilty = f"test_{count // 3}.py"
    files[guilty] += _POLLUTER
    suite = Suite(bench.folder, {}, _IN_ORDER)
    suite.write(files | {"conftest.py": _CONFTEST, "test_z.py": _IMPORTS + _VICTIM})
    muster = str(Path(sys.executable).with_name("muster"))
    question = [muster, "why", "test_z.py::test_victim", "--json"]

    def measure() -> float:
        finished = commands.run([*question, *_IN_ORDER], bench.folder)
        found = {} if finished.exit_code else json.loads(finished.output)
        if found.get("after") != [f"{guilty}::test_polluter"] or not found["confirmed"]:
            raise finished.failure("it should name the polluter, with a command that fails")
        return finished.seconds

    def whole_suite() -> float:
        finished = suite.run(Runner("pytest"))
        if "1 failed" not in finished.output:
            raise finished.failure("the victim alone should fail")
        return finished.seconds

    ours, plain = bench.race(Contender("muster why", measure), Contender("pytest", whole_suite))
    yield from (ours, plain, ratio(ours, plain, at_most=4))
