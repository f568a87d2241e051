"""Gives each new resource an owner, and finds those that outlive theirs."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from time import sleep  # the real one, whatever a test puts in its place
from typing import Any

import pytest

from pytest_muster import keys, options
from pytest_muster.compat.configuration import foreign_ini
from pytest_muster.compat.pytest_internals import collect_garbage
from pytest_muster.config.ids import bare_id
from pytest_muster.frameworks import runtimes, torch_cuda
from pytest_muster.hygiene import libraries, resources
from pytest_muster.hygiene.resources import Description, Resource
from pytest_muster.hygiene.spans import Observer, Span
from pytest_muster.util.sizes import format_size

_GRACE = 0.5
_FOR_DESCRIPTORS = 0.2  # their share of the grace
_LONGEST_GRACE = 600
_STEP = 0.005
_RUNNING = ("thread", "process")
# Its client starts threads and connections on demand, in whichever test first needs them.
_RAY = "ray_cluster"


@dataclass(eq=False)
class _Owner:
    name: str
    is_excused: bool = False
    uses_ray: bool = False
    made: set[Resource] = field(default_factory=set)
    gpu_bytes: int = 0
    met_a_runtime: bool = False  # which opened connections of its own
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


def _is_connected_to_ray() -> bool:
    worker = libraries.loaded("ray._private.worker", having="global_worker")
    return bool(worker and worker.global_worker.connected)


class LeakWatch(Observer):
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

    def _take_stock(self) -> None:
        """Whatever has appeared since the last time belongs to the code that is running."""
        held, gpu_bytes = resources.held(), torch_cuda.allocated()
        new, growth = held - self._held, gpu_bytes - self._gpu_bytes
        if gone := self._held - held:
            for each in (*self._running, *self._fixtures.values(), *self._ended):
                each.made -= gone
        self._held, self._gpu_bytes = held, gpu_bytes
        owner = self._running[-1] if self._running else _Owner("", is_excused=True)
        owner.made |= new
        owner.gpu_bytes += growth
        if new and (runtime := runtimes.started()) != self._runtime:
            self._runtime = runtime
            owner.met_a_runtime |= bool(runtime)
        if new and _is_connected_to_ray():  # its native threads connect at any time
            owner.met_a_runtime = True
        if not owner.name:
            self._unowned_gpu_bytes += max(0, growth)

    @contextlib.contextmanager
    def _owned_by(self, owner: _Owner) -> Iterator[None]:
        self._take_stock()
        self._running.append(owner)
        try:
            yield
        finally:
            self._take_stock()
            self._running.remove(owner)

    def _is_ignored(self, name: str) -> bool:
        return any(pattern.search(name) for pattern in self._ignored)

    @contextlib.contextmanager
    def test(self, item: pytest.Item) -> Iterator[None]:
        owner = _Owner(item.nodeid, is_excused=self._is_ignored(bare_id(item)))
        owner.uses_ray = _RAY in getattr(item, "fixturenames", ())
        with self._owned_by(owner):
            yield
        self._ended.append(owner)

    @contextlib.contextmanager
    def fixture(self, definition: pytest.FixtureDef[Any]) -> Iterator[None]:
        name, home = definition.argname, getattr(definition.func, "__module__", None) or ""
        owner = self._fixtures[definition] = _Owner(f"the {definition.scope} fixture {name!r}")
        owner.is_excused = home.startswith("pytest_muster.") or self._is_ignored(name)
        owner.uses_ray = _RAY in definition.argnames
        with self._owned_by(owner):
            yield
            if definition.scope != "function" and torch_cuda.allocated() > self._gpu_bytes:
                _free_garbage()  # or the fixture would seem to hold it
        if definition.scope != "function":  # whose teardown is part of its test
            # The last finalizer to be added is the first to run.
            definition.addfinalizer(lambda: owner.teardown.enter_context(self._owned_by(owner)))

    def first_import(self) -> Span:
        return self._owned_by(_Owner("", is_excused=True))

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
        if any(owner.made for owner in self._ended) or torch_cuda.allocated() > expected:
            self._take_stock()
            if self._suspects() or self._gpu_bytes > expected:
                self._let_go(item)
                found = [f"{owner.name} left {what.text}" for owner, _, what in self._suspects()]
                found += self._gpu_leak(self._gpu_bytes - expected)
        self._unowned_gpu_bytes = min(self._unowned_gpu_bytes, torch_cuda.allocated())
        self._ended = []
        return sorted(found)

    def _let_go(self, item: pytest.Item | None) -> None:
        """Give what is on its way out the chance to go."""
        # pytest drops these values in a moment, but only after the last report.
        (getattr(item, "funcargs", None) or {}).clear()
        _free_garbage()
        self._take_stock()
        # Steps are counted because a test may have frozen the clock.
        steps = math.ceil(self._grace / _STEP)
        for step in range(steps):
            # Another thread, perhaps a native one, may have a file open only for a moment.
            awaited = (*_RUNNING, "descriptor") if step < steps * _FOR_DESCRIPTORS else _RUNNING
            if not any(kind in awaited for _, kind, _ in self._suspects()):
                break
            sleep(_STEP)
            self._take_stock()

    def _suspects(self) -> list[tuple[_Owner, str, Description]]:
        found = []
        for owner in self._ended:
            made = [] if owner.is_excused else owner.made
            left = [(each[0], what) for each in made if (what := resources.describe(each))]
            # Pipes and sockets have no names, so those of a runtime or pool cannot be told apart.
            owns_connections = not (
                owner.met_a_runtime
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
        # Bytes have no names either. The likeliest owner is the one that took most nearly as many.
        owner = min(
            self._ended, key=lambda each: (each.gpu_bytes <= 0, abs(each.gpu_bytes - excess))
        )
        if owner.is_excused or self._is_ignored("GPU memory"):
            return []
        return [f"{owner.name} left {format_size(excess)} of GPU memory"]
