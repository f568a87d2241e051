"""Finds the resources that outlive the test or fixture that made them, and reports them."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
from collections.abc import Container, Generator, Iterator
from dataclasses import dataclass, field
from time import sleep  # A test may patch `time.sleep`.
from typing import Any

import pytest

from pytest_muster import keys, options
from pytest_muster.compat.pytest_collection import foreign_ini
from pytest_muster.compat.pytest_internals import collect_garbage
from pytest_muster.config.ids import bare_id
from pytest_muster.config.run_notes import record_notes
from pytest_muster.frameworks import runtimes, torch_cuda
from pytest_muster.history.records import LEAK, RunNote
from pytest_muster.hygiene import resources
from pytest_muster.hygiene.observers import Observer, Span, loaded
from pytest_muster.hygiene.resources import Description, Resource
from pytest_muster.markers.pools import RAY
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import name_fixture

_GRACE = 0.5
_GRACE_FOR_DESCRIPTORS = 0.2  # as a fraction of the grace period
_LONGEST_GRACE = 600
_STEP = 0.005
_RUNNING = ("thread", "process")


@dataclass(eq=False)
class _Owner:
    name: str
    is_ignored: bool = False
    uses_ray: bool = False  # Ray starts threads and connections in any test that needs them.
    created: set[Resource] = field(default_factory=set)
    pools: list[Container[Any]] = field(default_factory=list)  # the threads of each pool it gave
    gpu_bytes: int = 0
    started_runtime: bool = False  # A runtime opens connections of its own.
    teardown: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


def _parse_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"expected a regular expression ({error})") from None


def _parse_grace(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _LONGEST_GRACE:
            return float(text)
    raise ValueError(f"expected a number of seconds from 0 to {_LONGEST_GRACE}")


def _excluded_threads(config: pytest.Config) -> re.Pattern[str] | None:
    text = foreign_ini(config, "threadleak_exclude")
    try:
        return _parse_pattern(text) if text else None
    except ValueError as error:
        raise pytest.UsageError(f"threadleak_exclude={text}: {error}") from None


def _free_garbage() -> None:
    collect_garbage()
    torch_cuda.drop_workspaces()


def _has_own_teardown(definition: pytest.FixtureDef[Any], module: str) -> bool:
    """Watching a teardown takes two snapshots, which most function fixtures can do without."""
    if module.startswith(("_pytest.", "pytest_muster.")):
        return False
    function = inspect.unwrap(definition.func)
    yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    return yields or "request" in definition.argnames


def _is_connected_to_ray() -> bool:
    worker = loaded("ray._private.worker", having="global_worker")
    return bool(worker and worker.global_worker.connected)


class LeakWatch(Observer):
    """Owns the record of which test or fixture created each resource."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._ignored = options.read_all(config, "leak_ignore", _parse_pattern)
        self._excluded_threads = _excluded_threads(config)
        self._grace = options.read(config, "leak_grace", _parse_grace, _GRACE)
        self._running: list[_Owner] = []  # innermost last
        self._fixtures: dict[object, _Owner] = {}  # set up, and not yet torn down
        self._ended: list[_Owner] = []
        self._held: set[Resource] = set()
        self._runtime: str | None = None
        self._gpu_bytes = 0
        self._unowned_gpu_bytes = 0  # from collection, imports and leaks already reported
        self._checks_threads = True

    def _snapshot(self) -> None:
        """Assign whatever has appeared since the last snapshot to the code that is running."""
        held, gpu_bytes = resources.held(), torch_cuda.allocated()
        new, growth = held - self._held, gpu_bytes - self._gpu_bytes
        if gone := self._held - held:
            for each in (*self._running, *self._fixtures.values(), *self._ended):
                each.created -= gone
        self._held, self._gpu_bytes = held, gpu_bytes
        owner = self._running[-1] if self._running else _Owner("", is_ignored=True)
        for resource in new:
            (self._owner_of_pool(resource) or owner).created.add(resource)
        owner.gpu_bytes += growth
        if new and (runtime := runtimes.started()) != self._runtime:
            self._runtime = runtime
            owner.started_runtime |= bool(runtime)
        if new and _is_connected_to_ray():  # Ray's native threads connect at any time.
            owner.started_runtime = True
        if not owner.name:
            self._unowned_gpu_bytes += max(0, growth)

    def _owner_of_pool(self, resource: Resource) -> _Owner | None:
        """A pool starts its threads on demand, in whichever test uses it first."""
        kind, thread = resource
        owners = self._fixtures.values() if kind == "thread" else ()
        return next((each for each in owners if any(thread in pool for pool in each.pools)), None)

    @contextlib.contextmanager
    def _owned_by(self, owner: _Owner) -> Iterator[None]:
        self._snapshot()
        self._running.append(owner)
        try:
            yield
        finally:
            self._snapshot()
            self._running.remove(owner)

    def _is_ignored(self, name: str) -> bool:
        return any(pattern.search(name) for pattern in self._ignored)

    @contextlib.contextmanager
    def test(self, item: pytest.Item) -> Iterator[None]:
        owner = _Owner(item.nodeid, is_ignored=self._is_ignored(bare_id(item)))
        owner.uses_ray = RAY in getattr(item, "fixturenames", ())
        with self._owned_by(owner):
            yield
        self._ended.append(owner)

    @contextlib.contextmanager
    def fixture(self, definition: pytest.FixtureDef[Any]) -> Iterator[None]:
        name = name_fixture(definition.argname)
        module = getattr(definition.func, "__module__", None) or ""
        owner = self._fixtures[definition] = _Owner(f"the {definition.scope} fixture {name!r}")
        is_excused = self._is_ignored(name) or self._is_ignored(definition.argname)
        owner.is_ignored = module.startswith("pytest_muster.") or is_excused
        # A function fixture is part of its test, so what excuses the test excuses it too.
        if definition.scope == "function" and self._running:
            owner.is_ignored |= self._running[0].is_ignored
        owner.uses_ray = RAY in definition.argnames or any(each.uses_ray for each in self._running)
        with self._owned_by(owner):
            yield
            if definition.scope != "function" and torch_cuda.allocated() > self._gpu_bytes:
                _free_garbage()  # Otherwise the fixture would seem to hold the garbage.
        if definition.cached_result:
            owner.pools = resources.thread_pools_in(definition.cached_result[0])
        if definition.scope != "function" or _has_own_teardown(definition, module):
            # The last finalizer to be added is the first to run.
            definition.addfinalizer(lambda: owner.teardown.enter_context(self._owned_by(owner)))

    def first_import(self) -> Span:
        return self._owned_by(_Owner("", is_ignored=True))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if owner := self._fixtures.pop(fixturedef, None):
            owner.teardown.close()
            self._ended.append(owner)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        marker = item.get_closest_marker("threadleak")
        self._checks_threads = not marker or bool(marker.kwargs.get("enabled", True))
        return (yield)

    def leaks(self, item: pytest.Item | None) -> list[str]:
        """What is left by the tests and fixtures that have ended since the last call."""
        expected = self._unowned_gpu_bytes + sum(
            max(0, owner.gpu_bytes) for owner in self._fixtures.values()
        )
        found = []
        if any(owner.created for owner in self._ended) or torch_cuda.allocated() > expected:
            self._snapshot()
            if self._leftovers() or self._gpu_bytes > expected:
                self._wait_for_release(item)
                found = [f"{owner.name} left {what.text}" for owner, _, what in self._leftovers()]
                found += self._gpu_leak(self._gpu_bytes - expected)
        self._unowned_gpu_bytes = min(self._unowned_gpu_bytes, torch_cuda.allocated())
        self._ended = []
        return sorted(found)

    def _wait_for_release(self, item: pytest.Item | None) -> None:
        """Give resources that are about to be released the time to go."""
        # pytest drops these values in a moment, but only after the last report.
        (getattr(item, "funcargs", None) or {}).clear()
        _free_garbage()
        self._snapshot()
        # Steps are counted because a test may have frozen the clock.
        steps = math.ceil(self._grace / _STEP)
        for step in range(steps):
            # Another thread, perhaps a native one, may have a file open only for a moment.
            awaited = (
                (*_RUNNING, "descriptor") if step < steps * _GRACE_FOR_DESCRIPTORS else _RUNNING
            )
            if not any(kind in awaited for _, kind, _ in self._leftovers()):
                break
            sleep(_STEP)
            self._snapshot()

    def _leftovers(self) -> list[tuple[_Owner, str, Description]]:
        found = []
        for owner in self._ended:
            created = [] if owner.is_ignored else owner.created
            left = [(each[0], what) for each in created if (what := resources.describe(each))]
            # Pipes and sockets have no names, so a runtime's or a pool's look like the test's.
            owns_connections = not (
                owner.started_runtime
                or keys.RANK_INFO in self._config.stash
                or any(kind == "process" and self._is_allowed(kind, what) for kind, what in left)
            )
            found += [
                (owner, kind, what)
                for kind, what in left
                if not self._is_allowed(kind, what)
                and (owns_connections or not what.is_connection)
                and not (owner.uses_ray and (what.is_connection or kind in _RUNNING))
            ]
        return found

    def _is_allowed(self, kind: str, what: Description) -> bool:
        if what.is_lasting or self._is_ignored(what.name):
            return True
        excluded = self._excluded_threads and self._excluded_threads.match(what.name)
        return kind == "thread" and bool(excluded or not self._checks_threads)

    def _gpu_leak(self, excess: int) -> list[str]:
        if excess <= 0 or not self._ended:
            return []
        self._unowned_gpu_bytes += excess
        # GPU memory has no known owner, so blame the one whose growth is closest to the excess.
        owner = min(
            self._ended, key=lambda each: (each.gpu_bytes <= 0, abs(each.gpu_bytes - excess))
        )
        if owner.is_ignored or self._is_ignored("GPU memory"):
            return []
        return [f"{owner.name} left {format_size(excess)} of GPU memory"]


class LeakReport:
    """A plugin that passes leaks from workers to the summary, and fails tests if asked to."""

    def __init__(self, config: pytest.Config, watch: LeakWatch, *, fails: bool) -> None:
        self._config = config
        self._watch = watch
        self._fails = fails
        self._test_has_failed = False
        self._of_tests: list[str] = []
        self._late: list[str] = []  # leaks of fixtures that were torn down after the last report

    def _leaks(self, item: pytest.Item | None) -> list[str]:
        leaks = self._watch.leaks(item)
        rank_info = self._config.stash.get(keys.RANK_INFO, None) if leaks else None
        return [f"{leak} on rank {rank_info.rank}" for leak in leaks] if rank_info else leaks

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._test_has_failed = report.failed or (self._test_has_failed and report.when != "setup")
        if report.when == "teardown" and (leaks := self._leaks(item)):
            report.user_properties += [(LEAK, leak) for leak in leaks]
            if self._fails and not self._test_has_failed:
                report.outcome, report.longrepr = "failed", "\n".join(leaks)
                vars(report).pop("wasxfail", None)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._of_tests += [str(text) for name, text in report.user_properties if name == LEAK]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._late += getattr(node, "workeroutput", {}).get(LEAK, [])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._late += self._leaks(None)
        record_notes(self._config, (RunNote("leak", leak) for leak in self._late))
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[LEAK] = self._late
        elif self._fails and self._late and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if leaks := dict.fromkeys(self._of_tests + self._late):
            terminalreporter.section("leaks", red=self._fails, yellow=not self._fails)
            for leak in leaks:
                terminalreporter.line(leak)
