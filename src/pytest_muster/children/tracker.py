"""Follows each test's children from inside its worker, and learns from what they import."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_muster.children import concealment
from pytest_muster.children.commands import FORK_SERVER
from pytest_muster.children.lessons import Lesson, package_of
from pytest_muster.children.records import (
    HARMLESS_PACKAGES,
    ChildContext,
    ChildReport,
    ChildSettings,
    EventName,
    LogReader,
)
from pytest_muster.children.starter import Starter
from pytest_muster.history.records import NO_LIBRARY
from pytest_muster.processes import tree
from pytest_muster.startup.environment import Changes
from pytest_muster.util.text import file_of


@dataclass
class _Seen:
    """What one test's children of one kind have done."""

    guess: Lesson  # as it stood before them
    unused: dict[int, set[str]] = field(default_factory=dict)  # each one's packages imported ahead
    working: set[int] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    stale: dict[str, str] = field(default_factory=dict)
    variables: dict[str, Changes] = field(default_factory=dict)  # at each module's import


class ChildTracker:
    def __init__(
        self, settings: ChildSettings, context: ChildContext, announce: Callable[[], object]
    ) -> None:
        """`announce` is called before each child that may start warm."""
        self._announce = announce
        self._settings = settings
        self._log = LogReader(context.folder)
        self._starter = starter = Starter(context)
        self._report = ChildReport()
        self._seen: dict[str, _Seen] = {}
        self._alive: list[int] = []  # These outlived the test that started them.
        self._has_started = False
        self._lessons = context.lessons
        self._item: pytest.Item | None = None
        self._test = 0
        self._fixture = ""  # the wide one that is being set up
        starter.is_enabled = False
        starter.before_start = self._before_start
        starter.install()

    def begin_test(self, test: int, item: pytest.Item) -> None:
        self._test, self._item = test, item
        self._lessons.update(self._settings.guesses.get(test, ()))
        self._starter.is_enabled = test not in self._settings.cold_tests
        if self._has_started:
            self._starter.templates.begin_test()
            self._alive = list(filter(tree.is_alive, self._alive))
            self._report, self._seen = ChildReport(had_forks=bool(self._alive)), {}
        self._renew_fork_server()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        """A wide fixture's children outlive the test, so nothing could check a wrong guess."""
        __tracebackhide__ = True
        outer = self._fixture
        if fixturedef.scope != "function":
            self._fixture = f"fixture {fixturedef.argname}"
        try:
            return (yield)
        finally:
            self._fixture = outer

    def _before_start(self) -> None:
        starter, item = self._starter, self._item
        if item is None:
            return
        self._has_started = True
        if not starter.is_enabled:
            self._learn("cold", "", "")  # The controller knows why.
            return
        concealment.conceal_templates()
        self._announce()
        is_peculiar = self._test in self._settings.peculiar_tests
        starter.spawn_kind = item.nodeid if is_peculiar else file_of(item.nodeid)
        if self._fixture:
            starter.spawn_kind = f"{file_of(item.nodeid)}, {self._fixture}"
        starter.test_module = getattr(getattr(item, "module", None), "__name__", ""), str(item.path)
        self._read_log()

    def _renew_fork_server(self) -> None:
        """It lasts from test to test, so only a new one can import more, or nothing."""
        starter = self._starter
        if starter.fork_server is None:
            return
        pid, imports = starter.fork_server
        wanted = starter.lesson(FORK_SERVER).wanted() if starter.is_enabled else None
        if imports != wanted and not tree.children(pid):
            starter.fork_server = None
            with contextlib.suppress(ChildProcessError):
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is None:
                    os.kill(pid, signal.SIGKILL)
                    # multiprocessing reaps it, and then starts another.
                    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    def end_test(self, *, has_failed: bool) -> ChildReport | None:
        self._starter.is_enabled, self._item = False, None
        if not self._has_started:
            return None
        self._read_log()
        report = self._report
        report.loading, self._starter.loading = self._starter.loading, 0.0
        for kind, seen in self._seen.items():
            lesson = report.lessons[kind] = self._starter.lesson(kind)
            lesson.count = max(lesson.count, len(seen.unused))
            for module, reason in seen.stale.items():
                lesson.imports[module] = seen.variables.get(module, {})
                lesson.note_stale(module, reason)
            alive = list(filter(tree.is_alive, seen.unused))
            self._alive += alive
            lesson.note_use(seen.used, +1)
            # A library that a child has not imported may yet have changed what it did.
            judged = seen.unused.keys() & seen.working or seen.unused.keys()
            judged = set() if has_failed else judged - set(alive)
            unused = set[str]().union(*(seen.unused[pid] for pid in judged)) - HARMLESS_PACKAGES
            for package in unused & seen.used:
                lesson.leave_out(package, "is wanted by only some children of a test")
            lesson.note_use(unused - seen.used, -1)
            report.is_peculiar |= bool(unused - seen.used)
            if unused or seen.stale:
                report.wrong_guess = {kind: each.guess for kind, each in self._seen.items()}
        return report if report != ChildReport() else None

    def _read_log(self) -> None:
        for name, kind, details in self._log.new_events():
            self._learn(name, kind, *details)

    def _learn(self, name: EventName, kind: str, subject: Any, detail: Any = None) -> None:
        report = self._report
        if name == "cold":
            report.cold[subject] = report.cold.get(subject, 0) + 1
            return
        lesson = self._starter.lesson(kind)
        seen = self._seen[kind] = self._seen.get(kind) or _Seen(lesson.copy())
        match name:
            case "began":
                seen.unused[subject] = set(detail)
                report.had_forks = True
                if detail:
                    report.warm += 1
                else:
                    self._learn("cold", kind, NO_LIBRARY)
            case "working":
                seen.working.add(subject)
            case "used":
                seen.used.add(subject)
                # A child's own fork may be the one that imports.
                for pid in [detail] if detail in seen.unused else seen.unused:
                    seen.unused[pid].discard(subject)
            case "imported":
                lesson.imports.setdefault(subject, detail)
                seen.variables[subject] = detail
                seen.used.add(package_of(subject))
            case "brought":
                lesson.brings[subject] = sorted({*lesson.brings.get(subject, ()), *detail})
            case "stale":
                seen.stale[subject] = detail
            case "unsafe":
                lesson.leave_out(subject, detail)
