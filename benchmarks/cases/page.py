"""How long the report page of 100,000 tests takes to write, to open and to search."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import commands
from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio
from benchmarks.suites import support
from pytest_muster.history.recorder import History
from pytest_muster.history.records import Attempt, UsageSample

_WORKERS, _GPUS, _ONE_FAILS_IN = 16, 8, 50


def large_run(bench: Bench) -> Iterator[Figure]:
    """The baseline is a page that has only the tests' names and times, as plain text."""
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
    listing = bench.folder / "listing.html"
    rows = (f"{_name(number)} passed 0.25 s" for number in range(count))
    listing.write_text("<pre>{}</pre>".format("\n".join(rows)), encoding="utf-8")
    try:
        with browsers.chromium() as browser:
            opening, text, searching = bench.race(
                Contender("open", lambda: _open(browser, page, count)),
                Contender("open as plain text", lambda: _open_text(browser, listing)),
                Contender("search", lambda: _search(browser.open(page))),
            )
    except browsers.NoBrowser as reason:
        raise CaseFailed(str(reason)) from None
    yield from (opening, text, ratio(opening, text, at_most=2), searching)


def _name(number: int) -> str:
    return f"tests/unit/test_ops_{number // 200}.py::TestOps::test_op[f16-{number}]"


def _open_text(browser: Any, page: Path) -> float:
    browser.driver.get(page.as_uri())
    browser.wait_for_paint()
    return float(browser.run("return performance.now()") / 1000)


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
    tests = list(map(_name, range(count)))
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
