"""Runs tests in the controller's own process, for a suite that cannot have workers."""

from __future__ import annotations

import contextlib
import gc
import math
import signal
import threading
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_muster.compat import interruption, xdist
from pytest_muster.controller.failures import Reports
from pytest_muster.controller.host_budget import HostBudget
from pytest_muster.controller.results import Results
from pytest_muster.controller.standalone import StandalonePlugin
from pytest_muster.scheduling.model import Task


class InProcess:
    """This plugin runs the tests and records their reports, which pytest publishes itself."""

    def __init__(
        self, session: pytest.Session, results: Results, budget: HostBudget | None
    ) -> None:
        self._budget = budget
        self._session = session
        self._plan = results.plan
        self._results = results
        self._reports: Reports = []
        self._test = 0

    def run(self) -> None:
        """Run each test that has no verdict, until the session is told to stop."""
        session, config = self._session, self._session.config
        gc.unfreeze()
        xdist.stop_posing(config)
        self._standalone = StandalonePlugin(session)
        for plugin in self, self._standalone:
            config.pluginmanager.register(plugin)
        tests = sorted(self._results.awaited)
        items = [self._plan.items[test] for test in tests]
        try:
            for self._test, item, following in zip(tests, items, [*items[1:], None], strict=False):
                if session.shouldfail or session.shouldstop:
                    break
                if self._budget and not self._budget.wait_for_room(self._task()):
                    break  # The last test has kept its fixtures for this one.
                self._results.history.flush([self._plan.ids[self._test]])
                self._reports = []
                with self._time_limit(for_call=False):
                    config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                self._results.ran_here(self._test, self._reports)
        finally:
            self._standalone.finish()

    def _task(self) -> Task:
        """The GPUs may have changed size while tests still ran in workers."""
        task = self._plan.tasks[self._test]
        return self._plan.refit(task) or task

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        with self._time_limit(for_call=True):
            return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # The time is kept here.

    def pytest_enter_pdb(self) -> None:
        limit = self._plan.limits[self._test]
        if math.isfinite(limit.seconds):
            signal.setitimer(signal.ITIMER_REAL, 0)

    @contextlib.contextmanager
    def _time_limit(self, *, for_call: bool) -> Iterator[None]:
        limit = self._plan.limits[self._test]
        applies = limit.call_only == for_call and math.isfinite(limit.seconds)
        is_main = threading.current_thread() is threading.main_thread()
        if not (applies and is_main) or self._standalone.supervises(self._plan.items[self._test]):
            yield
            return

        def expire(number: int, frame: Any) -> None:
            __tracebackhide__ = True
            if interruption.is_safe(frame):
                pytest.fail(f"Timeout: still running after {limit.seconds:g} s")

        usual = signal.signal(signal.SIGALRM, expire)
        # The timer repeats, as a signal may come between two phases or the teardown may hang too.
        signal.setitimer(signal.ITIMER_REAL, limit.seconds, limit.seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, usual)
