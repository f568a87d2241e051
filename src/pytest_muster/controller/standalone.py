"""`ranks` and `needs` in a run without `--muster`, under plain pytest or xdist.

Ordinary tests stay in this process. A test with ranks, or an isolated one, goes to a gang.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator

import pytest

from pytest_muster import keys
from pytest_muster.compat import pytest_internals
from pytest_muster.compat.plugin_objects import PluginObjects
from pytest_muster.config.settings import Settings
from pytest_muster.controller import specs
from pytest_muster.controller.contention import Contention
from pytest_muster.controller.dispatcher import Dispatcher
from pytest_muster.controller.gang import TimeLimits
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.publisher import Publisher
from pytest_muster.controller.results import Results
from pytest_muster.controller.specs import Identities, LoadedSuite, SpecBuilder
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.controller.warm_children import WarmChildren
from pytest_muster.frameworks import threads
from pytest_muster.history.recorder import History
from pytest_muster.node.transport import LocalTransport
from pytest_muster.protocol.spec import Invocation
from pytest_muster.reports.terminal import Terminal
from pytest_muster.startup.libraries import LearnedImports

_GANGS_KEPT = 2  # Two sizes can then alternate without a restart.


class StandalonePlugin:
    """Owns a dispatcher, which it starts for the first test that needs a gang."""

    def __init__(self, session: pytest.Session) -> None:
        config = session.config
        self._session = session
        # Tests have run in this process before a gang is needed, so it is unfit to fork.
        settings = Settings.read(config)
        settings = dataclasses.replace(
            settings, cores=_GANGS_KEPT, slots=_GANGS_KEPT, isolate="none", group="test", retries=0,
            in_order=False, cluster=None,
            start="spawn" if settings.start == "spawn" else "preload",
        )  # fmt: skip
        terminal = Terminal(config, None)
        self._policy = policy = StartPolicy(config, settings, terminal.say)
        self._objects = PluginObjects(config)
        self._transport = LocalTransport(settings, policy.templates, policy.early, self._invocation)
        self._plan = plan = Plan(session, settings, self._transport.hosts, {})
        self._numbers = {item: test for test, item in enumerate(plan.items)}
        debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
        self._remote = {
            test
            for test, request in plan.requests.items()
            if request.backend or (request.needs.isolated and not debugging)
        }
        publisher = Publisher(config, is_inside_protocol=True)
        history = History(None, print)
        self._results = Results(
            plan,
            policy,
            history,
            terminal,
            publisher,
            Contention(history, str),
            WarmChildren(plan, "off", history, str),
        )
        self._dispatcher: Dispatcher | None = None
        self._unfinished: tuple[pytest.Item, pytest.Item | None] | None = None  # and `nextitem`
        if self._remote:
            policy.record_collection(session)

    def _invocation(self) -> Invocation:
        environment = self._policy.suite_environment
        described = specs.invocation_after_collection(self._session, self._objects, [], environment)
        return described._replace(is_partial=True)  # Nobody here has noted what was deselected.

    def _start_dispatcher(self) -> Dispatcher:
        config, policy, plan = self._session.config, self._policy, self._plan
        thread_variables = threads.unclaimed(os.environ)
        config.stash[keys.INITIAL_STATE].environment |= dict.fromkeys(thread_variables, "1")
        policy.suite_environment |= dict.fromkeys(thread_variables, "1")
        if plan.settings.preload is None:
            policy.learned_imports = LearnedImports(None)
        suite = LoadedSuite(thread_variables)
        specs = SpecBuilder(self._transport, plan, policy, Identities(config), suite)
        return Dispatcher(
            self._session, self._transport, specs, self._results, TimeLimits(), is_standalone=True
        )

    def supervises(self, item: pytest.Item) -> bool:
        return self._numbers.get(item) in self._remote

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        test, results = self._numbers.get(item), self._results
        if test is None or not (test in self._remote or test in self._plan.not_runnable):
            return None
        results.awaited.add(test)
        self._unfinished = item, nextitem
        if test in self._plan.not_runnable:
            results.refuse(test)
        elif self._objects.is_inside_tests:
            reason = f"{self._objects.shaping}, and cannot reach this test's own processes"
            results.fail_before_setup(test, f"{reason}\nhint: {specs.HINT_FOR_OBJECTS}")
        else:
            self._run_in_gang(test, nextitem)
        self._unfinished = None
        return True

    def _run_in_gang(self, test: int, nextitem: pytest.Item | None) -> None:
        self._dispatcher = dispatcher = self._dispatcher or self._start_dispatcher()
        following = self._numbers.get(nextitem) if nextitem else None
        dispatcher.expected_next = following if following in self._remote else None
        task = dataclasses.replace(self._plan.tasks[test], grouped=False, continuation=None)
        dispatcher.submit([task])
        dispatcher.run(until=lambda: test not in self._results.awaited)
        if nextitem is None or dispatcher.is_stopped:
            self.finish()
        if dispatcher.cannot_start:
            reason = f"its process cannot start: {dispatcher.cannot_start}"
            self._results.fail_before_setup(test, reason)
        if stop := dispatcher.stop_request:
            if stop.kind == "exit":
                pytest.exit(stop.reason, stop.exit_code)
            self._session.shouldstop = stop.reason

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        """Tear down the fixtures that this process has kept for a test which then ran elsewhere."""
        if self._unfinished and report.when == "teardown":
            (item, nextitem), self._unfinished = self._unfinished, None
            call = pytest.CallInfo.from_call(
                lambda: pytest_internals.tear_down_for(self._session, nextitem), "teardown"
            )
            if call.excinfo:
                vars(report).update(vars(pytest.TestReport.from_item_and_call(item, call)))
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        return self.supervises(item) or None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            result = yield
        except (self._session.Failed, self._session.Interrupted):
            self.finish()
            raise
        self.finish()  # This is inside pytest-cov's wrapper, which combines what the gangs saved.
        return result

    def finish(self) -> None:
        if dispatcher := self._dispatcher:
            self._dispatcher = None
            dispatcher.stop()
            dispatcher.run()
            self._transport.gather_coverage()
