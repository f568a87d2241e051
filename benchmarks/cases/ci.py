"""What a CI job adds around its tests: waives, merging reports, and splitting into shards."""

from __future__ import annotations

import json
import random
import sys
from collections import Counter
from collections.abc import Iterator

from benchmarks import commands
from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio
from benchmarks.suites import Runner, Suite

_PARAMETRIZED = """
import pytest

@pytest.mark.parametrize("n", range({count}))
def test_op(n):
    pass
"""
# Collecting 100,000 tests varies by more than the target, so this times the rest: from the start
# of configuration, where waives are read, to the summary, less the collection of files.
_STOPWATCH = """
import gc, time
import pytest

marks = []

@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main():
    marks.append(time.perf_counter())

def pytest_sessionstart():
    marks.append(time.perf_counter())

@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_collection_modifyitems():
    marks.append(time.perf_counter())  # the watch stops while pytest sorts tests by their fixtures
    yield
    gc.collect()  # or a pause that collection has made due would fall on one side by chance
    marks.append(time.perf_counter())

class Outermost:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        marks.append(time.perf_counter())
        yield
        marks.append(time.perf_counter())
        self.waived = sum(bool(item.get_closest_marker("skip")) for item in items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self):
        marks.append(time.perf_counter())
        yield
        marks.append(time.perf_counter())
        print("stopwatch", self.waived, sum(marks[1::2]) - sum(marks[::2]))

def pytest_collection(session):
    session.config.pluginmanager.register(Outermost())
"""


def waives(bench: Bench) -> Iterator[Figure]:
    """10,000 waives, a hundred of them stale, against 100,000 tests."""
    modules = range(bench.scaled(100))
    suite = Suite(bench.folder, {})
    files = {f"test_{module}.py": _PARAMETRIZED.format(count=1000) for module in modules}
    lines = [f"{file}::test_op[{n}] SKIP (bug {n})" for file in files for n in range(10, 1010, 10)]
    files |= {"pytest.ini": "[pytest]", "conftest.py": _STOPWATCH, "waives.txt": "\n".join(lines)}
    for name, text in files.items():
        (bench.folder / name).write_text(text, encoding="utf-8")

    whole: dict[str, float] = {}

    def contender(runner: Runner, waived: int, stale: str) -> Contender:
        def seconds() -> float:
            finished = suite.run(runner, "--collect-only", "-q", "-pmuster")
            _, found, rest = finished.output.rpartition(f"stopwatch {waived} ")
            if finished.exit_code or not found or stale not in finished.output:
                raise finished.failure(f"expected {waived} waived tests, and {stale!r}")
            whole[runner.name] = finished.seconds
            return float(rest.split()[0])

        return Contender(runner.name, seconds, most_rounds=1)

    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    waiving = Runner("with waives", ["--muster-waives=waives.txt"], alone)
    ours, plain = bench.race(
        contender(waiving, 99 * len(modules), f"match no test: {len(modules)}\n"),
        contender(Runner("without", variables=alone), 0, ""),
    )
    added = Figure("added", ours.value - plain.value, "s")
    collection = Figure("collection without waives", whole[plain.name], "s")
    yield from (added, collection, ratio(added, collection, at_most=0.1))


_WITH_PEAK = """
import pathlib, re, sys
{}
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
_MERGE = "from pytest_muster.cli.main import main; assert main() == 0"
_JOIN_UNCHECKED = """
from xml.etree import ElementTree
root = ElementTree.Element("testsuites")
root.extend([ElementTree.parse(name).getroot() for name in sys.argv[1:]])
ElementTree.ElementTree(root).write("joined.xml")
"""


def merge(bench: Bench) -> Iterator[Figure]:
    """100 shards' reports of 1,000 cases, of which every twentieth failed with a long trace."""
    count = bench.scaled(100)
    trace = "a line of the trace, and its source\n" * 30
    failure = f'<failure message="assert 1 == 2">{trace}</failure>'
    for shard in range(1, count + 1):
        claims = {"shard": f"{shard}/{count}", "shard.tests": 1000, "run.tests": 1000 * count}
        properties = "".join(
            f'<property name="muster.{name}" value="{value}"/>'
            for name, value in (claims | {"run.digest": "d"}).items()
        )
        cases = "".join(
            f'<testcase classname="tests.ops.test_{shard}.TestOps" name="test_op[float16-{n}]"'
            f' time="0.25">{failure * (n % 20 == 0)}</testcase>'
            for n in range(1000)
        )
        text = f"<testsuite><properties>{properties}</properties>{cases}</testsuite>"
        (bench.folder / f"{shard}.xml").write_text(text, encoding="utf-8")
    files = [f"{shard}.xml" for shard in range(1, count + 1)]
    peaks: dict[str, Figure] = {}

    def contender(name: str, source: str, arguments: list[str], right: str = "") -> Contender:
        def seconds() -> float:
            command = [sys.executable, "-c", _WITH_PEAK.format(source), *arguments]
            finished = commands.run(command, bench.folder)
            if finished.exit_code or not finished.output.startswith(right):
                raise finished.failure(f"it should print {right!r} and exit with 0")
            peak = int(finished.output.split()[-1]) * 1024 / 1e6
            peaks[name] = Figure(f"{name}: peak memory", peak, "MB")
            return finished.seconds

        return Contender(name, seconds)

    totals = f"all.xml: {50 * count} failed, {950 * count} passed\n"
    ours, plain = bench.race(
        contender("muster merge", _MERGE, ["merge", *files, "-o", "all.xml"], totals),
        contender("ElementTree", _JOIN_UNCHECKED, files),
    )
    yield from (ours, plain, ratio(ours, plain, at_most=5))
    yield from (*peaks.values(), ratio(peaks[ours.name], peaks[plain.name], at_most=3))


def shards(bench: Bench) -> Iterator[Figure]:
    """8 shards of 400 tests, whose durations have a long tail."""
    count, generator = max(8, bench.scaled(400)), random.Random(0)
    durations = {f"test_a.py::test_op[{n}]": generator.lognormvariate(1, 1.3) for n in range(count)}
    suite = Suite(bench.folder, {})
    suite.write(
        {"test_a.py": _PARAMETRIZED.format(count=count), "durations.json": json.dumps(durations)}
    )
    loads, given = [], Counter[str]()
    for shard in range(1, 9):
        options = f"--muster-shard={shard}/8", "--muster-durations=durations.json"
        finished = suite.run(Runner("shard"), "--collect-only", *options)
        tests = [line for line in finished.output.splitlines() if line in durations]
        if finished.exit_code or not tests:
            raise finished.failure(f"shard {shard} should list its tests")
        given.update(tests)
        loads.append(sum(durations[test] for test in tests))
    if given != Counter(durations.keys()):
        raise CaseFailed("each test should be in exactly one shard")
    yield Figure("longest shard / shortest", max(loads) / min(loads), "x", at_most=1.05)
