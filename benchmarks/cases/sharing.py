"""Several runs on one host. The GPU is simulated."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psutil

from benchmarks.cases.overhead import trivial_suite
from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio
from benchmarks.suites import Suite, muster, numbered_tests, support

_SECONDS, _LOCKED_EVERY = 0.5, 4
_ON_A_GPU = """
import sys, time, pytest
sys.path.append({simulation!r})
import simcuda

def hold(name):
    with simcuda.allocate("7GiB"), open("../log", "a", buffering=1) as log:
        print(name, 1, time.monotonic(), file=log)
        time.sleep({seconds})
        print(name, -1, time.monotonic(), file=log)
"""
_LARGE = """
@pytest.mark.needs(gpu_memory="7.5GiB", locks={locks})
def test_{number}():
    hold({name!r})
"""
_BUSY = """
def test_{number}():
    pathlib.Path("../busy").touch()
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass
"""


@contextlib.contextmanager
def _started(
    suite: Suite, variables: Mapping[str, str], slots: int
) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "pytest", "-q", *muster(slots).options]
    with subprocess.Popen(
        command, cwd=suite.root, env=variables, text=True, stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as run:  # fmt: skip
        try:
            yield run
        finally:
            run.terminate()
            run.communicate()


def _await_passes(run: subprocess.Popen[str], count: int) -> None:
    assert run.stdout
    output = run.stdout.read()
    if run.wait() or f"{count} passed in" not in output:
        raise CaseFailed(f"{count} tests should pass\n{output[-2000:]}")


def _wait_until(is_done: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not is_done():
        if time.monotonic() > deadline:
            raise CaseFailed("a run never got far enough")
        time.sleep(0.005)


class _OneCard:
    """Checkouts whose tests take 7 GiB of one 16 GiB GPU, and log when they have it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.log = folder, folder / "log"
        self._machine = support("simulated_gpu").Machine(folder, ["16GiB"], context="300MiB")
        self._variables = self._machine.environ(os.environ)

    def checkout(self, name: str, locked: list[bool], seconds: float) -> Suite:
        text = _ON_A_GPU.format(simulation=self._machine.python_path, seconds=seconds)
        for number, is_locked in enumerate(locked):
            locks, kind = (["db"], "locked") if is_locked else ([], name)
            text += _LARGE.format(number=number, locks=locks, name=kind)
        (suite := Suite(self._folder / name, {})).write({"test_gpu.py": text})
        return suite

    def start(self, stack: contextlib.ExitStack, suite: Suite) -> subprocess.Popen[str]:
        return stack.enter_context(_started(suite, self._variables, 4))

    def events(self) -> list[tuple[str, int, float]]:
        rows = map(str.split, self.log.read_text(encoding="utf-8").splitlines())
        return [(name, int(step), float(moment)) for name, step, moment in rows]

    def check(self) -> None:
        holders = 0
        for name, step, _ in self.events():
            if (holders := holders + step * (name == "locked")) > 1:
                raise CaseFailed("two tests had the lock at once")
        if self._machine.out_of_memory_count:
            raise CaseFailed("a test ran out of memory")


def three_runs(bench: Bench) -> Iterator[Figure]:
    """Two tests fit the card at once, and one in four needs the lock."""
    card, count = _OneCard(bench.folder), bench.scaled(24)
    locked = [number % _LOCKED_EVERY == 0 for number in range(count)]
    suites = [card.checkout(name, locked, _SECONDS) for name in "abc"]

    def together() -> float:
        card.log.write_bytes(b"")
        began = time.perf_counter()
        with contextlib.ExitStack() as stack:
            for run in [card.start(stack, suite) for suite in suites]:
                _await_passes(run, count)
        card.check()
        return time.perf_counter() - began

    (figure,) = bench.race(Contender("three runs", together))
    bound = Figure("lower bound", len(suites) * _SECONDS * max(count / 2, sum(locked)), "s")
    yield from (figure, bound, ratio(figure, bound, at_most=1.25))


def one_killed(bench: Bench) -> Iterator[Figure]:
    """One run has the whole card and the lock, and two others wait for them."""
    card = _OneCard(bench.folder)
    doomed = card.checkout("doomed", [False, False], 600)
    suites = [card.checkout(name, [name == "a"], _SECONDS) for name in "ab"]

    def until_both_have_started() -> float:
        card.log.write_bytes(b"")
        with contextlib.ExitStack() as stack:
            victim = psutil.Process(card.start(stack, doomed).pid)
            _wait_until(lambda: len(card.events()) == 2)
            runs = [card.start(stack, suite) for suite in suites]
            for run in runs:
                assert run.stdout
                next(line for line in run.stdout if "waiting for" in line)
            processes = victim.children(recursive=True)
            victim.kill()
            _wait_until(lambda: not any(map(_is_alive, processes)))
            ended = time.monotonic()
            for run in runs:
                _await_passes(run, 1)
        card.check()
        return max(moment for _, step, moment in card.events() if step > 0) - ended

    def alone() -> float:
        began = time.perf_counter()
        with contextlib.ExitStack() as stack:
            _await_passes(card.start(stack, suites[0]), 1)
        return time.perf_counter() - began

    after_kill, whole_run = bench.race(
        Contender("from its end to the others' tests", until_both_have_started),
        Contender("one of those runs alone", alone),
    )
    yield from (after_kill, whole_run, ratio(after_kill, whole_run, at_most=0.8))


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def quick_beside_long(bench: Bench) -> Iterator[Figure]:
    """The long run has a slot for each core, and its tests compute."""
    quick, long = (Suite(bench.folder / name, {}) for name in ("quick", "long"))
    quick.write({"test_quick.py": "def test_it(): pass"})
    long.write({"test_long.py": "import pathlib, time\n" + numbered_tests(_BUSY, 400)})
    cores, busy = len(os.sched_getaffinity(0)), bench.folder / "busy"

    def alone() -> float:
        began = time.perf_counter()
        with _started(quick, os.environ, cores) as run:
            _await_passes(run, 1)
        return time.perf_counter() - began

    def beside() -> float:
        busy.unlink(missing_ok=True)
        with _started(long, os.environ, cores):
            _wait_until(busy.exists)
            return alone()

    first, second = bench.race(Contender("alone", alone), Contender("beside a long run", beside))
    more = Figure("more", second.value - first.value, "s")
    yield from (
        first,
        second,
        ratio(more, Figure("one of the long run's tests", 1, "s"), at_most=2),
    )


def lone_run(bench: Bench) -> Iterator[Figure]:
    suite, count = trivial_suite(bench)
    shared = muster()
    alone = shared.adding("--muster-share=off")
    sharing, off = figures = bench.race(
        Contender(shared.name, lambda: suite.passing_run(shared, count)),
        Contender(alone.name, lambda: suite.passing_run(alone, count)),
    )
    yield from (*figures, ratio(sharing, off, at_most=1.03))
