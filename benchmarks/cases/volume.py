"""Jobs with much output or many failures, whose cost must grow no faster than they do."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Iterator
from functools import partial

import psutil

from benchmarks.commands import Watcher
from benchmarks.harness import Bench, Contender, Figure, ratio
from benchmarks.suites import Runner, Suite, muster, numbered_tests

_PRINTING_TEST = """
def test_{number}():
    print(("x" * 99 + "\\n") * 10_000, end="")
"""
_FAILING_TEST = """
def test_{number}():
    assert {number} < 0
"""


def _timed(suite: Suite, runner: Runner, summary: str, watch: Watcher | None = None) -> float:
    finished = suite.run(runner, watch=watch)
    if not finished.output.rstrip().rpartition("\n")[2].startswith(f"{summary} in "):
        raise finished.failure(f"the run should end with {summary!r}")
    return finished.seconds


def _peak_memory(suite: Suite, runner: Runner, summary: str) -> dict[str, float]:
    """Returns the MiB of the largest process, and of all processes together."""
    samples: list[list[int]] = []

    def weigh(process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = psutil.Process().children(recursive=True)
                samples.append([each.memory_full_info().pss for each in tree] or [0])
            time.sleep(0.005)

    _timed(suite, runner, summary, weigh)
    return {"largest": max(map(max, samples)) / 2**20, "all": max(map(sum, samples)) / 2**20}


def output(bench: Bench) -> Iterator[Figure]:
    """100 tests print 1 MB each. Memory is the peak PSS, sampled in runs of its own."""
    count, suite = bench.scaled(100), Suite(bench.folder, {})
    suite.write({"test_output.py": numbered_tests(_PRINTING_TEST, count)})
    summary = f"{count} passed"
    for option in "--capture=fd", "--capture=no":
        runners = muster().adding(option), Runner("pytest").adding(option)
        ours, plain = bench.race(
            *(Contender(each.name, partial(_timed, suite, each, summary)) for each in runners)
        )
        yield from (ours, plain, ratio(ours, plain, at_most=1.5))
        peaks = {each.name: _peak_memory(suite, each, summary) for each in runners}
        for kind in "largest", "all":
            ours, plain = (Figure(f"{name}: {kind}", peaks[name][kind], "MiB") for name in peaks)
            yield from (ours, plain, ratio(ours, plain, at_most=1.5))


def _failing(bench: Bench, modules: int, runner: Runner) -> Contender:
    suite, count = Suite(bench.folder / str(modules), {}), 100 * modules
    suite.write({f"test_{each}.py": numbered_tests(_FAILING_TEST, 100) for each in range(modules)})
    return Contender(f"{runner.name}, {count:,}", lambda: _timed(suite, runner, f"{count} failed"))


def retries(bench: Bench) -> Iterator[Figure]:
    """200 tests fail, with and without a retry."""
    runners = muster().adding("--muster-retries=1"), muster()
    retried, once = bench.race(*(_failing(bench, bench.scaled(2), each) for each in runners))
    yield from (retried, once, ratio(retried, once, at_most=3))


def failures(bench: Bench) -> Iterator[Figure]:
    """50,000 and 5,000 tests fail, and the summary shows each."""
    many, few = bench.race(*(_failing(bench, bench.scaled(size), muster()) for size in (500, 50)))
    yield from (many, few, ratio(many, few, at_most=12))
