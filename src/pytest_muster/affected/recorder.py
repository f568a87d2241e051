"""Works out, inside a worker, what each test has depended on."""

from __future__ import annotations

import math
import os
import sys
from collections import Counter
from collections.abc import Generator, Iterable
from time import process_time
from typing import Any

import pytest

from pytest_muster import keys, options
from pytest_muster.affected import marks, offspring
from pytest_muster.affected.inputs import STARTS_A_PROCESS
from pytest_muster.affected.marks import Mark, Trace
from pytest_muster.affected.memory import Reachable
from pytest_muster.affected.observer import KEEPS_TRACES, ProcessObserver
from pytest_muster.compat.cpython import namespace
from pytest_muster.config.ids import bare_id
from pytest_muster.startup import insulation
from pytest_muster.startup.preloading import ImportRecord

# A look at the globals that takes longer than this comes only after so many times as much work.
_QUICK_LOOK, _WORK_PER_LOOK = 0.0003, 40


def start(config: pytest.Config) -> None:
    """Call this before the suite loads, in a process that will run tests or fork those that do."""
    insulation.insulate()
    recorder = config.stash[keys.RECORDER] = DependencyRecorder(config)
    config.pluginmanager.register(recorder)


class WideFixture:
    """A fixture that outlives a test: what went into its value, and a watch on that value."""

    def __init__(self, used: set[Mark], contents: Reachable) -> None:
        self.used = used
        self.contents = contents
        self.users: list[str] = []


class DependencyRecorder:
    """Owns the marks of the running test, of the wide fixtures, and of the whole process."""

    def __init__(self, config: pytest.Config) -> None:
        self._root = os.path.realpath(config.rootpath)
        self._are_subprocesses_warm = options.read(config, "warm-children", str, "") == "all"
        self._observer = ProcessObserver(self._root)
        config.pluginmanager.register(self._observer)
        self._inputs = self._observer.inputs
        self._process = ""
        self._own: set[Mark] = set()
        self._shared: set[Mark] = set()
        self._sent: set[Mark] = set()
        self._fixtures: dict[pytest.FixtureDef[Any], WideFixture] = {}
        self._building: list[set[Mark]] = []
        self._ending: dict[pytest.FixtureDef[Any], set[Mark]] = {}
        self._teardowns: list[tuple[list[str], list[Mark]]] = []
        self._requested: set[str] = set()
        self._globals = Reachable(self._observer.file_of_module)
        self._since_look: set[Mark] = set()  # what tests have used since the last look at those
        self._look_seconds, self._next_look = math.inf, 0.0
        # Suites keep values on the config and the session. Each has pytest's own attributes here.
        self._holders: dict[pytest.Config | pytest.Session, set[str]] = {config: {*vars(config)}}
        self._offspring: offspring.Offspring | None = None

    def _gather(self) -> None:
        """Credit what has happened since the last call to the test, and to fixtures being built."""
        found = self._observer.take() | (self._offspring.collect() if self._offspring else set())
        for used in self._own, *self._building, *self._ending.values():
            used |= found

    def so_far(self) -> set[Mark]:
        self._gather()
        return self._own

    def _globals_have_changed(self) -> bool:
        observer = self._observer
        values: list[object] = []
        for module in *map(sys.modules.get, observer.project_modules()), *observer.conftests:
            variables = namespace(module).copy()
            variables.pop("__warningregistry__", None)  # Any warning changes it.
            values += variables.values()
        # pytest's objects change with every test, so only the project's parts of them are watched.
        our_keys = [value for value in values if type(value) is pytest.StashKey]
        for holder in self._holders:
            added = vars(holder).keys() - self._holders[holder]
            kept = [vars(holder)[name] for name in sorted(added & observer.names)]
            values += [each for each in kept if not type(each).__module__.startswith("_pytest.")]
            values += [holder.stash[key] for key in our_keys if key in holder.stash]
        return self._globals.has_changed(values)

    def _may_have_left_a_value(self, used: set[Mark]) -> bool:
        """Any test since the last look may have left one, so `used` gets their marks too."""
        used |= self._since_look
        if (began := process_time()) < self._next_look:
            self._since_look = marks.inherited(used) - self._shared
            return False
        has_changed, self._since_look = self._globals_have_changed(), set()
        self._look_seconds = seconds = min(self._look_seconds, process_time() - began)
        self._next_look = began + seconds * _WORK_PER_LOOK * (seconds > _QUICK_LOOK)
        return has_changed

    def _share(self, used: set[Mark]) -> None:
        self._shared |= marks.inherited(used)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._holders[session] = {*vars(session)}
        return (yield)

    def end_loading(self, preloaded: Iterable[ImportRecord], folder: str) -> None:
        """Every test depends on all that has happened so far. `folder` is the worker's own."""
        self._process = os.urandom(8).hex()
        self._gather()
        self._share(self._own | ({STARTS_A_PROCESS} if offspring.are_at_work() else set()))
        for record in preloaded:
            self._shared |= {(f"${name}", marks.BY_LIBRARY) for name in record.variables_read}
            files = map(self._inputs.project_file, map(os.path.abspath, record.files_read))
            self._shared |= {(path, marks.READ) for path in files}
        self._globals_have_changed()
        self._own, self._inputs.is_loading = set(), False
        self._inputs.own_folders = (os.path.realpath(os.path.dirname(folder)) + os.sep,)
        self._offspring = offspring.Offspring(
            self._observer, self._root, folder, are_warm=self._are_subprocesses_warm
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        self._gather()
        self._building.append(used := set[Mark]())
        try:
            return (yield)
        finally:
            self._gather()
            self._building.pop()
            # It may have asked for a fixture by name, and got one that was built earlier.
            used.update(*(each.used for each in self._named(set(request.fixturenames)).values()))
            self._fixtures[fixturedef] = fixture = WideFixture(
                used, Reachable(self._observer.file_of_module)
            )
            fixture.contents.has_changed(_value_of(fixturedef))
            fixturedef.addfinalizer(lambda: self._begin_teardown(fixturedef))  # It runs first.

    def _begin_teardown(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._gather()
        self._ending[fixturedef] = set()

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        """The running test may not use the fixture, so running that again would show nothing."""
        if fixturedef in self._ending and fixturedef in self._fixtures:
            self._gather()
            used = self._ending.pop(fixturedef)
            self._teardowns.append((self._fixtures[fixturedef].users, _to_send(used)))

    def _named(self, names: set[str]) -> dict[pytest.FixtureDef[Any], WideFixture]:
        return {key: each for key, each in self._fixtures.items() if key.argname in names}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        request = getattr(
            item, "_request", None
        )  # It also knows those that were asked for by name.
        self._requested.update(getattr(request or item, "fixturenames", ()))
        for fixture in self._named(self._requested).values():
            self._own |= fixture.used
            fixture.users.append(bare_id(item))
        path = self._inputs.project_file(str(item.path))
        # A doctest or another plugin's test is made from its file's text.
        self._own.add((path, marks.COLLECTED if isinstance(item, pytest.Function) else marks.READ))
        return (yield)

    def end_test(self) -> Trace:
        self._gather()
        own, inputs = self._own, self._inputs
        self._fixtures = {key: each for key, each in self._fixtures.items() if key.cached_result}
        fixtures = self._named(self._requested)
        for key, fixture in fixtures.items():
            if fixture.contents.has_changed(_value_of(key)):
                fixture.used |= own
        is_new_process = STARTS_A_PROCESS in own and not any(
            STARTS_A_PROCESS in each.used for each in fixtures.values()
        )
        has_changed = self._may_have_left_a_value(own)
        if has_changed or KEEPS_TRACES in own or (is_new_process and offspring.are_at_work()):
            self._share(own)
        self._shared |= inputs.lasting
        news = self._shared - self._sent if len(self._shared) > len(self._sent) else set()
        self._sent |= news
        trace = Trace(
            self._process, _to_send(own - self._shared), _to_send(news), inputs.opens,
            list(inputs.written), self._teardowns,
        )  # fmt: skip
        self._own, self._requested, inputs.opens, inputs.written = set(), set(), Counter(), set()
        self._teardowns = []
        return trace


def _to_send(found: set[Mark]) -> list[Mark]:
    return [mark for mark in found if mark[0]]


def _value_of(fixture: pytest.FixtureDef[Any]) -> list[object]:
    return list(fixture.cached_result[:1]) if fixture.cached_result else []
