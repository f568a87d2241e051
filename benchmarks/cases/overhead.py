"""What the runner itself costs, shown on generated suites."""

from __future__ import annotations

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from benchmarks import commands
from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio
from benchmarks.suites import Runner, Suite, all_pass, both_runs, numbered_tests, xdist
from benchmarks.verdicts import FAILED, PASSED

_TRIVIAL_TEST = """
def test_{number}():
    assert {number} >= 0
"""


def _against(figures: list[Figure], target: float) -> Iterator[Figure]:
    """`figures` are those of a first run, of one with history, and of the peer."""
    first, later, peer = figures
    yield from (*figures, ratio(first, peer, at_most=1.0), ratio(later, peer, at_most=target))


def trivial_suite(bench: Bench) -> tuple[Suite, int]:
    """10,000 tests that do nothing."""
    modules, tests_each = bench.scaled(100), 100
    suite = Suite(bench.folder, {})
    text = numbered_tests(_TRIVIAL_TEST, tests_each)
    suite.write({f"test_{module}.py": text for module in range(modules)})
    return suite, modules * tests_each


def trivial(bench: Bench) -> Iterator[Figure]:
    suite, count = trivial_suite(bench)

    def contender(runner: Runner) -> Contender:
        return Contender(runner.name, lambda: suite.passing_run(runner, count))

    yield from _against(bench.race(*map(contender, (*both_runs(), xdist()))), 0.7)


_TORCH_TEST = """
def test_{number}():
    assert torch.ones({number}).sum() == {number}
"""
_CRASHING_TEST = """
def test_{number}():
    signal.raise_signal(signal.SIGSEGV)
"""


def crashes(bench: Bench) -> Iterator[Figure]:
    """100 tests with torch imported, of which every fifth kills its process."""
    text, expected = "import signal\nimport torch\n", {}
    for number in range(5 * bench.scaled(20)):
        template, verdict = (_CRASHING_TEST, FAILED) if number % 5 == 2 else (_TORCH_TEST, PASSED)
        text += template.format(number=number)
        expected[f"test_crashes::test_{number}"] = verdict
    suite = Suite(bench.folder, expected)
    suite.write({"test_crashes.py": text})
    restarting = xdist().adding("--max-worker-restart=100")
    yield from _against(bench.race(*map(suite.timed, (*both_runs(), restarting))), 0.2)


_HOLD = """
import os
import time
from pathlib import Path

import torch

def hold():
    assert (torch.ones(8, 8) @ torch.ones(8, 8)).sum() == 512
    Path("busy", str(os.getpid())).touch()
    while not Path("busy", "measured").exists():
        time.sleep(0.05)
"""
_HOLDING_TEST = """
def test_{number}():
    hold()
"""


def memory(bench: Bench) -> Iterator[Figure]:
    """The proportional set size of the whole process tree while 8 workers are inside a test."""
    workers = bench.scaled(8)
    tests = 8 * workers  # Enough to reach every worker, however a runner batches them.
    suite = Suite(bench.folder, all_pass("test_memory", tests))
    suite.write({"test_memory.py": _HOLD + numbered_tests(_HOLDING_TEST, tests)})
    busy = bench.folder / "busy"

    def contender(runner: Runner) -> Contender:
        def measure() -> float:
            sizes: list[int] = []

            def weigh_when_busy(process: subprocess.Popen[bytes]) -> None:
                give_up = time.monotonic() + 180
                while process.poll() is None and time.monotonic() < give_up:
                    if len(list(busy.iterdir())) >= workers:
                        tree = psutil.Process().children(recursive=True)
                        sizes.extend(member.memory_full_info().pss for member in tree)
                        break
                    time.sleep(0.1)
                (busy / "measured").touch()

            busy.mkdir()
            suite.checked_run(runner, weigh_when_busy)
            shutil.rmtree(busy)
            if not sizes:
                raise CaseFailed(f"{workers} workers were never busy at once")
            return sum(sizes) / 2**20

        return Contender(runner.name, measure)

    runners = (*both_runs(workers), xdist(workers))
    yield from _against(bench.race(*map(contender, runners), unit="MiB"), 0.35)


_TIMED_IMPORT = """
import time, {earlier}
began = time.perf_counter()
import {module}
print(time.perf_counter() - began)
"""


def idle_import(bench: Bench) -> Iterator[Figure]:
    """What every pytest run pays for having the plugin installed."""

    def milliseconds(script: str) -> float:
        finished = commands.run([sys.executable, "-c", script], bench.folder)
        if finished.exit_code:
            raise finished.failure("the import has failed")
        return 1000 * float(finished.output.split()[-1])

    def contender(module: str, earlier: str) -> Contender:
        script = _TIMED_IMPORT.format(module=module, earlier=earlier)
        return Contender(module, lambda: statistics.median(milliseconds(script) for _ in range(5)))

    ours, theirs = bench.race(
        contender("pytest_muster.plugin", "pytest"), contender("pytest", "sys"), unit="ms"
    )
    yield from (ours, theirs, ratio(ours, theirs, at_most=0.05))


_WIDE_FIXTURE = """
import time

import pytest

def compute(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass

@pytest.fixture(scope="module", params={seconds})
def model(request):
    compute(request.param)
    return request.param
"""
_FIXTURE_TEST = """
def test_{number}(model):
    compute(model * ({number} + 1) / 63)
"""
_SECONDS_TO_BUILD = ((0.3, 2.4, 0.6, 1.2), (0.15, 0.9, 1.8, 0.45))


def wide_fixture(bench: Bench) -> Iterator[Figure]:
    """Two modules build a fixture four times each. A build's six tests take a third as long."""
    files = {}
    expected: dict[str, str] = {}
    for module, full_size in enumerate(_SECONDS_TO_BUILD):
        seconds = [each * bench.scale for each in full_size]
        text = _WIDE_FIXTURE.format(seconds=seconds) + numbered_tests(_FIXTURE_TEST, 6)
        files[f"test_{module}.py"] = text
        tests = all_pass(f"test_{module}", 6)
        expected |= {f"{test}[{each}]": PASSED for test in tests for each in seconds}
    suite = Suite(bench.folder, expected)
    suite.write(files)
    yield from _against(bench.race(*map(suite.timed, (*both_runs(), xdist()))), 1.0)
