"""A worker's test loop: take a ticket, run that test through pytest's hook, and report."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from pytest_muster import keys
from pytest_muster.children.tracker import ChildTracker
from pytest_muster.compat import coverage, pytest_collection, pytest_internals, snapshots
from pytest_muster.frameworks import failures
from pytest_muster.frameworks.backends.base import Backend
from pytest_muster.protocol.messages import (
    FINISH,
    PARK,
    AtTeardown,
    Done,
    NextAction,
    Phase,
    Raised,
    SharedTeardown,
    StopRun,
    ToreDown,
)
from pytest_muster.startup.hidden import Stale
from pytest_muster.startup.imports import ImportRecorder
from pytest_muster.startup.libraries import NO_LONGER_IMPORTED
from pytest_muster.util.clock import monotonic
from pytest_muster.worker.connection import Connection, ReportBuffer
from pytest_muster.worker.monitor import Health, Meter
from pytest_muster.worker.timing import PhaseTimer


class Loop:
    """Owns the worker's tickets, and decides which fixtures each teardown keeps."""

    def __init__(
        self,
        session: pytest.Session,
        items: Sequence[pytest.Item | None],
        connection: Connection,
        reports: ReportBuffer,
        meter: Meter,
        health: Health,
        backend: Backend | None,
        imports: ImportRecorder | None,
        stale: list[Stale],
        children: ChildTracker | None,
    ) -> None:
        """`stale` grows when a test imports a preloaded module that does not fit it."""
        self.next_action = NextAction.GO_ON
        self.thread_origins: dict[threading.Thread, str] = {}
        self.collection_errors = ""
        self.expected_imports: dict[int, list[str]] = {}
        self.timer = PhaseTimer()
        self._session = session
        self._items = items
        self._connection = connection
        self._reports = reports
        self._meter = meter
        self._backend = backend
        self._imports = imports
        self._stale = stale
        self._children = children
        self._health = health
        self._folder = os.getcwd()
        self._threads = threading.active_count()
        self._modules = len(sys.modules)
        self._writes_snapshots = snapshots.are_updated(session.config)
        self._coverage = coverage.Checkpoints(session.config)
        self._recorder = session.config.stash.get(keys.RECORDER, None)
        self._test = 0
        self._phase_pid = connection.pid
        self._ticket: int | None = None  # the next one, once it is claimed
        self._kept_for: pytest.Item | None = None  # The last teardown kept its fixtures.
        self._guess: pytest.Item | None = None  # the `nextitem` that the protocol was given
        self._torn_down = False
        self._tears_down_twice = False
        self._raised = False
        self._built_by: dict[object, int] = {}  # the test that set each wide fixture up
        self._in_teardown: set[object] = set()
        self._shared_teardown_failed = False

    def __iter__(self) -> Iterator[tuple[pytest.Item, pytest.Item | None]]:
        """Yield each test and its `nextitem`. The caller runs it, so this adds no frame."""
        pytest_internals.before_each_phase(self._session.config, self._phase_begins)
        ticket: int | None = None
        while self.next_action is NextAction.GO_ON:
            if ticket is None or ticket <= PARK:
                ticket = self._connection.ticket(wait=True)
            if ticket is None or ticket == FINISH:
                return
            if item := self._begin_test(ticket):
                yield item, self._guess
                self._after_test(item)
            else:
                self._report_missing()
            self._end_test()
            ticket = self._ticket

    def tear_down_outside_tests(self, following: pytest.Item | None) -> None:
        try:
            pytest_internals.tear_down_for(self._session, following)
        finally:
            if steps := self.timer.take_steps():
                self._connection.send(ToreDown(steps))

    def _begin_test(self, test: int) -> pytest.Item | None:
        connection, item = self._connection, self._items[test]
        if item and self._kept_for not in (None, item):
            self.tear_down_outside_tests(item)
        connection.send(Phase(test, "setup", []))
        self._test, self._ticket, self._torn_down, self._raised = test, None, False, False
        self._shared_teardown_failed = False
        self._health.begin_test()
        self._reports.begin_test()
        connection.begin_test(test)
        if self._backend:
            self._backend.begin_test()
        if item and self._children:
            self._children.begin_test(test, item)
        if item:
            # pytest wants a `nextitem` now. The real one is chosen at teardown.
            following = self._items[test + 1] if test + 1 < len(self._items) else None
            self._kept_for = self._guess = following
        return item

    def _end_test(self) -> None:
        connection = self._connection
        connection.end_test()
        done = self._summarize()
        connection.test = None
        if self._backend or (done.held and not done.retires):
            self.next_action = connection.ask(done)
        else:
            connection.send(done)
            if done.retires:
                self.next_action = (
                    NextAction.ABANDON if self._health.is_poisoned else NextAction.RETIRE
                )

    def _report_missing(self) -> None:
        text = f"this test was not collected in its worker\n{self.collection_errors}"
        self._health.note_error(None)  # Its module may have found no room on the GPU.
        report = pytest.TestReport("", ("", None, ""), {}, "failed", text, "setup")
        self._reports.pytest_runtest_logreport(report)

    def _after_test(self, item: pytest.Item) -> None:
        try:
            os.getcwd()
        except FileNotFoundError:
            os.chdir(self._folder)
        if threading.active_count() != self._threads:
            self._threads = threading.active_count()
            for thread in threading.enumerate():
                self.thread_origins.setdefault(thread, item.nodeid)
        pytest_internals.forget_output(item)
        if self._writes_snapshots:
            snapshots.write_queued(item.config)
        if self._backend:  # Another rank's failure may get this one killed.
            coverage.save(item.config)
        else:
            self._coverage.after_test()

    def _must_retire(self) -> bool:
        session = self._session
        stopping = session.shouldfail or session.shouldstop
        return bool(
            stopping or self._connection.interrupted or self._health.is_poisoned or self._stale
        )

    def _summarize(self) -> Done:
        session = self._session
        maxfail = session.config.option.maxfail
        if session.shouldstop and not getattr(session.config.option, "stepwise", False):
            self._connection.send(StopRun("interrupt", str(session.shouldstop)))
        elif session.shouldfail and not 0 < (maxfail or 0) <= session.testsfailed:
            # The controller counts failures for --maxfail itself.
            self._connection.send(StopRun("fail", str(session.shouldfail)))
        if self.expected_imports and not self._reports.test_has_failed:
            # Such a module may have changed what this test did, or will change later tests.
            unused = set(self.expected_imports.get(self._test, ())) - sys.modules.keys()
            self._stale += [Stale(module, NO_LONGER_IMPORTED) for module in unused]
        done = Done(self._reports.take_reports(), self._reports.take_warnings())
        done.retires, done.interrupted = self._must_retire(), self._connection.interrupted
        self._health.add_to(done)
        done.shared_teardown_failed = self._shared_teardown_failed
        done.fixtures, done.child_cpu = self.timer.take_steps(), self.timer.take_child_cpu()
        done.usage, done.held = self._meter.end_test()
        if self._imports and len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            done.imported = self._imports.new_imports()
        if self._children:
            done.children = self._children.end_test(has_failed=self._reports.test_has_failed)
        if self._recorder:
            done.trace = self._recorder.end_test()
        done.stale = self._stale or None
        if self._backend and not self._raised:
            done.sync_state = self._backend.sync_state()
        return done

    def _phase_begins(self, when: str, arguments: dict[str, Any]) -> None:
        item = arguments["item"]
        self._phase_pid = os.getpid()
        if self._phase_pid != self._connection.pid:
            return  # A plugin such as pytest-forked runs the test in a child, and reports.
        self.timer.enter_phase(when)
        if when == "setup" and not self._torn_down:
            return  # `_begin_test` has announced it.
        if when == "setup":
            self._meter.free_memory()  # A plugin is repeating the test.
        elif when == "teardown":
            self._torn_down = True
            self._prepare_teardown(arguments)
            self._meter.sample_gpus()
        elif self._backend and pytest_collection.is_unittest(item):
            pytest_collection.before_tear_down(item, self._meet_before_tear_down)
        self._connection.send(Phase(self._test, when, self._reports.take_reports()))

    def _prepare_teardown(self, arguments: dict[str, Any]) -> None:
        following, given = self._choose_next(), arguments["nextitem"]
        if given is not self._guess and given is not None and not isinstance(given, pytest.Item):
            self._kept_for = given  # A plugin that repeats the test tears down what it wants to.
        elif given is self._guess and pytest_internals.expects_failure(arguments["item"]):
            self._tears_down_twice = given is not None and given is not following
            arguments["nextitem"] = given
        else:
            arguments["nextitem"] = following

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        """`xfail` excuses the teardown that the test would have under plain pytest, and no more."""
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if self._tears_down_twice:
                self._tears_down_twice = False
                try:
                    pytest_internals.tear_down_for(self._session, self._kept_for)
                except BaseException:
                    pytest_internals.expect_no_failure(item)
                    raise

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        value = yield
        if fixturedef.scope != "function":
            self._built_by[fixturedef] = self._test
            # The last finalizer to be added runs first.
            fixturedef.addfinalizer(lambda: self._teardown_begins(fixturedef))
        return value

    def _is_shared(self, fixture: object) -> bool:
        return self._built_by.get(fixture, self._test) != self._test

    def _teardown_begins(self, fixture: object) -> None:
        """The controller must know of this beforehand, in case the teardown kills the process."""
        if self._is_shared(fixture) and os.getpid() == self._connection.pid:
            self._in_teardown.add(fixture)
            self._connection.send(SharedTeardown(is_running=True))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixturedef in self._in_teardown:
            self._in_teardown.remove(fixturedef)
            self._connection.send(SharedTeardown(is_running=False))

    def _meet_before_tear_down(self, error: BaseException | None) -> None:
        self._report_raised(error)
        self._claim_ticket()

    def _claim_ticket(self) -> int:
        """In a gang, every rank gets its ticket at once, so this is also where ranks meet."""
        if self._ticket is None and not self._backend:
            self._ticket = FINISH if self._must_retire() else self._connection.ticket(wait=False)
        if self._ticket is None:
            self._connection.send(AtTeardown(self._test))
            self._ticket = self._connection.ticket(wait=True)
        assert self._ticket is not None
        return self._ticket

    def _choose_next(self) -> pytest.Item | None:
        ticket, item = self._claim_ticket(), self._items[self._test]
        assert item
        expected = None if ticket in (FINISH, PARK) else self._items[max(ticket, PARK - 1 - ticket)]
        if expected is item:  # pytest would keep even its function's fixtures.
            expected = None
        stopping = self._session.shouldfail or self._session.shouldstop
        if expected is None and ticket != FINISH:
            expected = pytest_internals.sharing_only_the_session(item)
        self._kept_for = None if stopping else expected
        return self._kept_for

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # The controller keeps the time.

    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> None:
        error = call.excinfo.value if call.excinfo else None
        if os.getpid() != self._phase_pid:
            _end_forked_child(error)
        # A subtest reports from inside its test, which goes on.
        tells_others = self._backend and call.when != "teardown"
        tells_others = tells_others and not pytest_internals.inside_phase(sys._getframe())
        if tells_others:
            self._report_raised(error)
        # A rank that has failed may have queued a collective that no other will ever join.
        self._health.examine(call, may_wait=not self._raised)
        if tells_others and call.excinfo:  # The device may have failed it just now.
            self._report_raised(call.excinfo.value)
        for each in failures.chain(error) if error else ():
            fixtures = pytest_internals.fixtures_torn_down_in(each)
            self._shared_teardown_failed |= any(map(self._is_shared, fixtures))

    def _report_raised(self, error: BaseException | None) -> None:
        # After a skip or `pytest.xfail()`, the others go on: they may still fail.
        unittest_skip = getattr(sys.modules.get("unittest"), "SkipTest", ())
        skips = (pytest.skip.Exception, pytest.xfail.Exception, unittest_skip)
        if error and not isinstance(error, skips) and not self._raised:
            self._raised = True
            self._connection.send(
                Raised(monotonic(), failures.is_secondary(error), self._connection.interrupted)
            )


def _end_forked_child(error: BaseException | None) -> None:
    """A test forked, and its child has returned to pytest. It must not go on as a second worker."""
    if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
        os._exit(int(error.code or 0))
    if error:
        traceback.print_exception(error)
    os._exit(1 if error else 0)
