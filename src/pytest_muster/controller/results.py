"""Gives each test of a run its one verdict: retries it if that is due, publishes and records it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest

from pytest_muster.compat import ordering, reruns, xdist
from pytest_muster.config.settings import Settings
from pytest_muster.controller.attempts import attempt_of, reports_of
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.publisher import Publisher, excuse_if_unstable
from pytest_muster.controller.reports import Reports, complete, without_running
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.controller.verdicts import Verdict, judge
from pytest_muster.history.recorder import History
from pytest_muster.history.records import NODE, Attempt
from pytest_muster.metrics.plugin import gather_metrics
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.reports.junit import cases
from pytest_muster.scheduling.model import Task

# A learned module appears together with those that were learned before it, which a test may notice.
_FIRST_IMPORT = re.compile(r"sys\.modules|DID NOT WARN")


class PreviousAttempt(NamedTuple):
    attempt: Attempt
    reports: Reports


@dataclasses.dataclass
class Tally:
    flaky: list[str] = dataclasses.field(default_factory=list)
    contention: list[str] = dataclasses.field(default_factory=list)
    unmet: int = 0
    not_run: int = 0
    resumed: int = 0


class Results:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        plan: Plan,
        policy: StartPolicy,
        history: History,
    ) -> None:
        self.tally = Tally()
        self.publisher = Publisher(config)
        self.awaited = set(range(len(plan.items)))
        self.on_verdict: Callable[[pytest.Item, Attempt, bool], None] = lambda *_: None
        self.before_publishing: Callable[[Reports], None] = lambda _: None
        self.may_retry = True
        self._settings = settings
        self._plan = plan
        self._policy = policy
        self._history = history
        self._earlier: dict[int, list[PreviousAttempt]] = {}

    def refuse(self, test: int) -> None:
        reason, is_error, is_unmet = self._plan.refusals[test]
        reports = without_running(
            self._plan.items[test], "failed" if is_error else "skipped", reason
        )
        self.tally.unmet += is_unmet and not is_error
        self.settle(test, Verdict(reports, "unmet" if is_unmet else ""))

    def replay(self, test: int, attempts: list[Attempt]) -> None:
        """Take over the attempts that an earlier part of this run recorded."""
        item = self._plan.items[test]
        for attempt in attempts:
            if attempt.final:
                self.tally.resumed += 1
                self.tally.unmet += attempt.cause == "unmet" and attempt.outcome == "skipped"
                excuse_if_unstable(item, reports := reports_of(item, attempt))
                self._publish(test, attempt, reports)
                return
            self._earlier.setdefault(test, []).append(
                PreviousAttempt(attempt, reports_of(item, attempt))
            )

    def first_task(self, test: int) -> Task:
        """A retry that a resumed run still owes runs alone, like any other."""
        return (
            self._plan.again(test, alone=True) if test in self._earlier else self._plan.tasks[test]
        )

    def judge(
        self, execution: RunningTest, views: list[xdist.NodeStub], recipe: StartRecipe
    ) -> Task | None:
        """Returns the task that repeats the test, if that is due and the run goes on."""
        test, item = execution.test, self._plan.items[execution.test]
        verdict = judge(item, execution)
        gather_metrics([run.reports for run in execution.ranks], verdict.reports[0])
        if views:
            origin = {
                "node": views[0], "worker_id": execution.worker, "item_index": test,
                "testrun_uid": views[0].workerinput["testrunuid"],
            }  # fmt: skip
            for report in verdict.reports:
                vars(report).update(origin)
        if execution.nodes:
            last = verdict.reports[-1]
            last.user_properties = [*last.user_properties, (NODE, execution.nodes)]
        for run in execution.ranks:
            if run.done and run.done.imported and self._policy.learned_imports:
                self._policy.learned_imports.learn(self._plan.tasks[test].file, run.done.imported)
        if _is_void(execution, verdict, recipe):
            return self._plan.again(test, alone=False) if self.may_retry else None
        warned = [each for run in execution.ranks if run.done for each in run.done.warnings]
        self.publisher.warnings(warned if len(execution.ranks) == 1 else dict.fromkeys(warned))
        return self.settle(test, verdict, execution)

    def settle(
        self, test: int, verdict: Verdict, execution: RunningTest | None = None
    ) -> Task | None:
        item = self._plan.items[test]
        excuse_if_unstable(item, verdict.reports)
        attempt = attempt_of(item, verdict, execution)
        earlier = self._earlier.get(test, [])
        attempt.number = len(earlier) + 1
        attempt.final = not (execution and self._is_retry_due(attempt, execution, earlier))
        if not (execution and execution.was_cut_short):
            self._history.record(attempt)
        if attempt.final:
            self._publish(test, attempt, verdict.reports)
            return None
        self._earlier[test] = [*earlier, PreviousAttempt(attempt, verdict.reports)]
        if not self.may_retry:
            return None  # a resumed run makes up for it
        self.on_verdict(item, attempt, False)
        return self._plan.again(test, alone=True)

    def ran_here(self, test: int, reports: Reports) -> None:
        """Record a test that has run in this process, and whose reports pytest has published."""
        item = self._plan.items[test]
        attempt = attempt_of(item, Verdict(reports or complete(item, [])), None)
        attempt.number, attempt.final = len(self._earlier.pop(test, ())) + 1, True
        self._history.record(attempt)
        self.awaited.discard(test)
        self.on_verdict(item, attempt, False)

    def conclude(self, reason: str) -> None:
        """The run is over. Account for each test that has no verdict."""
        for test in sorted(self.awaited):
            earlier = self._earlier.get(test)
            if earlier and earlier[-1].attempt.cause != "contention":
                attempt, reports = earlier.pop()  # its retry never came, so the failure stands
                self._publish(test, dataclasses.replace(attempt, final=True), reports)
            else:
                self.tally.not_run += 1
                self.publisher.not_run(self._plan.items[test], cases.not_run(reason))
        self.awaited.clear()

    def _publish(self, test: int, attempt: Attempt, reports: Reports) -> None:
        item, passed = self._plan.items[test], attempt.outcome not in ("failed", "error")
        earlier = [each.attempt for each in self._earlier.pop(test, ())]
        is_flaky = passed and any(each.cause != "contention" for each in earlier)
        if earlier and passed:
            (self.tally.flaky if is_flaky else self.tally.contention).append(item.nodeid)
        self.awaited.discard(test)
        if ordering.is_depended_on(item):
            self._plan.results_depended_on[test] = attempt.outcome in ("passed", "xpassed")
        self.before_publishing(reports)
        self.on_verdict(item, attempt, is_flaky)
        self.publisher.test(
            item, reports, [cases.earlier_attempt(each, passed) for each in earlier]
        )

    def _is_retry_due(
        self, attempt: Attempt, execution: RunningTest, earlier: list[PreviousAttempt]
    ) -> bool:
        if attempt.outcome not in ("failed", "error") or execution.was_cut_short:
            return False
        causes = [each.attempt.cause for each in earlier]
        if attempt.cause == "contention":
            if not earlier:
                return True
            attempt.cause = "out-of-memory"  # retries run alone
        allowed = self._settings.retries
        if attempt.cause in ("crash", "timeout") or self._plan.requests[execution.test].backend:
            allowed = max(allowed, reruns.allowed(self._plan.items[execution.test]))
        return len(causes) - causes.count("contention") < allowed


def _is_void(execution: RunningTest, verdict: Verdict, recipe: StartRecipe) -> bool:
    """Whether modules that were imported ahead may have decided the result."""
    if execution.was_cut_short:
        return False
    if any(run.done and run.done.stale for run in execution.ranks):
        return True
    failure = next((report for report in verdict.reports if report.failed), None)
    return bool(recipe.learned and failure and _FIRST_IMPORT.search(failure.longreprtext))
