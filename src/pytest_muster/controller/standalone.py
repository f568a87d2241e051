"""`ranks` and `needs` in a run without `--muster`, under plain pytest or xdist.

Ordinary tests stay in this process. A test with ranks, or an isolated one, goes to a gang.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator

import pytest

from pytest_muster import keys
from pytest_muster.compat import pytest_internals, xdist
from pytest_muster.compat.plugin_objects import PluginObjects
from pytest_muster.config.settings import Settings
from pytest_muster.controller import invocation
from pytest_muster.controller.dispatcher import Engine
from pytest_muster.controller.gang import Patience
from pytest_muster.controller.identities import Identities
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.reports import Sections, without_running
from pytest_muster.controller.results import Results
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.controller.specs import SpecBuilder
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.controller.verdicts import Verdict
from pytest_muster.frameworks import threads
from pytest_muster.history.recorder import History
from pytest_muster.history.records import UsageSample
from pytest_muster.node.transport import LocalTransport
from pytest_muster.protocol import messages
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.scheduling.model import Task
from pytest_muster.startup.learned import LearnedImports

_GANGS_KEPT = 2  # so that two sizes can alternate without a restart
_PATIENCE = Patience(600.0, 600.0)


class StandalonePlugin:
    """A plugin, and the engine's audience."""

    def __init__(self, session: pytest.Session) -> None:
        config = session.config
        self._session = session
        # Tests have run in this process before a gang is needed, so it is unfit to fork.
        settings = Settings.read(config)
        self._settings = settings = dataclasses.replace(
            settings, cores=_GANGS_KEPT, slots=_GANGS_KEPT, isolate="none", group="test", retries=0,
            in_order=False, cluster=None,
            start="spawn" if settings.start == "spawn" else "preload",
        )  # fmt: skip
        self._policy = policy = StartPolicy(config, settings, self.say)
        self._objects = objects = PluginObjects(config)
        self._fleet = LocalTransport(
            settings,
            policy,
            lambda: invocation.after_collection(session, objects, [], policy.suite_environment),
        )
        self._plan = plan = Plan(session, settings, self._fleet.hosts, {})
        self._numbers = {item: test for test, item in enumerate(plan.items)}
        debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
        self._remote = {
            test
            for test, request in plan.requests.items()
            if request.backend or (request.needs.isolated and not debugging)
        }
        self._results = Results(config, settings, plan, policy, History(None, print))
        self._results.publisher.is_inside_protocol = True
        self._engine: Engine | None = None
        self._stop: messages.StopRun | None = None
        if self._remote:
            self._policy.record_collection(session)

    def _start_engine(self) -> Engine:
        config, policy = self._session.config, self._policy
        hosts = self._fleet.hosts
        specs = SpecBuilder(self._settings, hosts, self._plan, policy, Identities(config))
        specs.thread_variables = threads.unclaimed(os.environ)
        origin = config.stash[keys.INITIAL_STATE]
        origin.environment |= dict.fromkeys(specs.thread_variables, "1")
        policy.suite_environment |= dict.fromkeys(specs.thread_variables, "1")
        if self._settings.preload is None:
            policy.learned_imports = LearnedImports(None)
        return Engine(
            config, self._plan, self._fleet, policy, specs, self, patience=_PATIENCE,
            expects_more=True,
        )  # fmt: skip

    def supervises(self, item: pytest.Item) -> bool:
        return self._numbers.get(item) in self._remote

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        test = self._numbers.get(item)
        if test is None or not (test in self._remote or test in self._plan.refusals):
            return None
        self._results.awaited.add(test)
        self._results.before_publishing = lambda reports: self._tear_down(item, nextitem, reports)
        if test in self._plan.refusals:
            self._results.refuse(test)
            return True
        if self._objects.is_inside_tests:
            reason = f"{self._objects.shaping}, and cannot reach this test's own processes"
            self.test_failed_to_start(test, f"{reason}\nhint: {invocation.HINT_FOR_OBJECTS}")
            return True
        self._engine = engine = self._engine or self._start_engine()
        following = self._numbers.get(nextitem) if nextitem else None
        engine.expected_next = following if following in self._remote else None
        engine.submit(
            [dataclasses.replace(self._plan.tasks[test], grouped=False, continuation=None)]
        )
        engine.run(until=lambda: bool(self._stop) or test not in self._results.awaited)
        if engine.cannot_start:
            self.finish()
            self.test_failed_to_start(test, f"its process cannot start: {engine.cannot_start}")
        if nextitem is None:
            self.finish()
        if self._stop and self._stop.kind == "exit":
            pytest.exit(self._stop.reason, self._stop.exit_code)
        if self._stop:
            self._session.shouldstop = self._stop.reason
        return True

    def _tear_down(
        self, item: pytest.Item, nextitem: pytest.Item | None, reports: list[pytest.TestReport]
    ) -> None:
        """This process still has the fixtures that its last test shared with `item`."""
        call = pytest.CallInfo.from_call(
            lambda: pytest_internals.tear_down_for(self._session, nextitem), "teardown"
        )
        if call.excinfo:
            reports[-1] = pytest.TestReport.from_item_and_call(item, call)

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
        self.finish()  # inside pytest-cov's wrapper, which combines what the gangs saved
        return result

    def finish(self) -> None:
        if engine := self._engine:
            self._engine = None
            engine.stop()
            engine.run()
            self._fleet.gather_coverage()

    def test_began(self, execution: RunningTest) -> None:
        pass

    def test_ended(
        self, execution: RunningTest, views: list[xdist.NodeStub], recipe: StartRecipe
    ) -> None:
        # No node on the reports, which xdist could not send on.
        if (again := self._results.judge(execution, [], recipe)) and self._engine:
            self._engine.submit([again])

    def test_failed_to_start(self, test: int, reason: str) -> None:
        self._results.settle(
            test, Verdict(without_running(self._plan.items[test], "failed", reason))
        )

    def test_lost(self, task: Task, node: str, others_left: int) -> Task | None:
        return None

    def measured(self, reading: UsageSample) -> None:
        pass

    def worker_failed(
        self, name: str, headline: str, evidence: Sections, *, after_test: bool = False
    ) -> None:
        self._results.publisher.worker_error(name, headline, evidence)

    def worker_said(self, message: object) -> None:
        if isinstance(message, messages.StopRun) and message.in_test:
            self._stop = message
        elif isinstance(message, messages.Recorded):
            self._results.publisher.recorded(message)

    def show_output(self, text: str) -> None:
        if reporter := self._session.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write(text, flush=True)

    def say(self, text: str) -> None:
        self.show_output(f"\nmuster: {text}\n")

    def tick(self, now: float, running: list[RunningTest]) -> None:
        pass
