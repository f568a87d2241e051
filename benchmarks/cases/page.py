"""How long the report page of 100,000 tests takes to write, to open and to search."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import commands
from benchmarks.harness import Bench, CaseFailed, Contender, Figure
from benchmarks.suites import support
from pytest_muster.history.recorder import History
from pytest_muster.history.records import Attempt, UsageSample

_WORKERS, _GPUS, _ONE_FAILS_IN = 16, 8, 50


def large_run(bench: Bench) -> Iterator[Figure]:
    """The page must open in under 3 s."""
    browsers = support("browser")
    count = bench.scaled(100_000)
    _record(bench.folder, count)
    page = bench.folder / "page.html"

    def write() -> float:
        muster = str(Path(sys.executable).with_name("muster"))
        finished = commands.run([muster, "report", "--history=h", f"--html={page}"], bench.folder)
        if finished.exit_code:
            raise finished.failure(f"exit code {finished.exit_code}")
        return finished.seconds

    yield from bench.race(Contender("muster report --html", write))
    yield Figure("size", page.stat().st_size / 1e6, "MB")
    try:
        with browsers.chromium() as browser:
            opening, searching = bench.race(
                Contender("open", lambda: _open(browser, page, count)),
                Contender("search", lambda: _search(browser.open(page))),
            )
    except browsers.NoBrowser as reason:
        raise CaseFailed(str(reason)) from None
    yield Figure("open", opening.value, "s", at_most=3, samples=opening.samples)
    yield searching


def _open(browser: Any, page: Path, count: int) -> float:
    """From the start of navigation until the page has been painted."""
    seconds: float = browser.open(page).run("return performance.now()") / 1000
    if browser.texts("#tests h2") != [f"Tests {count:,}"] or browser.complaints():
        raise CaseFailed("the page does not list every test")
    return seconds


def _search(browser: Any) -> float:
    began = time.perf_counter()
    browser.press("/", "7")
    browser.wait_for_paint()
    seconds = time.perf_counter() - began
    if not browser.texts("#matches")[0]:
        raise CaseFailed("the search did nothing")
    return seconds


def _record(folder: Path, count: int) -> None:
    chance, history = random.Random(0), History(folder / "h", print)
    tests = [f"tests/unit/test_ops_{n // 200}.py::TestOps::test_op[f16-{n}]" for n in range(count)]
    history.begin_run(
        tests, root=folder, arguments=[], prefix="", start_mode="fork", slots=_WORKERS,
        properties={}, gpus={},
    )  # fmt: skip
    clocks = [began := time.time()] * _WORKERS
    for number, test in enumerate(tests):
        lane, seconds = clocks.index(min(clocks)), chance.expovariate(5)
        attempt = Attempt(test, "passed", started=clocks[lane], duration=seconds)
        attempt.worker, attempt.memory = f"gw{lane}", chance.randrange(2**30)
        if number % _ONE_FAILS_IN == 0:
            attempt.outcome, attempt.message = "failed", f"assert {number} == 0"
            attempt.details = f"    a line of the traceback of test {number}\n" * 60
        history.record(attempt)
        clocks[lane] += seconds
    for step in range(int(4 * (max(clocks) - began))):
        gpus = {f"GPU {gpu}": (chance.randrange(2**36), 2**36) for gpu in range(_GPUS)}
        history.record_usage(
            UsageSample(began + step / 4, "", _WORKERS, _WORKERS, (1, 2), gpus, "")
        )
    history.end_run(1, True)
