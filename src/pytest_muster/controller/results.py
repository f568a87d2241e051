"""Gives each test its one verdict. It decides on retries, and records and publishes the rest."""

from __future__ import annotations

import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element

import pytest

from pytest_muster import keys, options
from pytest_muster.compat import pytest_internals, reruns, xdist
from pytest_muster.controller import failures
from pytest_muster.controller.contention import Contention, has_strict_xfail, is_skipped_anyway
from pytest_muster.controller.failures import FailureRepr, Reports, Sections
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.publisher import Publisher
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.controller.teardowns import SlowTeardowns
from pytest_muster.controller.verdict import Verdict, attempt_of, judge
from pytest_muster.controller.warm_children import Cleared, FailsCold, Stands, WarmChildren
from pytest_muster.history import records
from pytest_muster.history.recorder import History
from pytest_muster.history.records import (
    FAILURES,
    NODE,
    Attempt,
    Unfinished,
)
from pytest_muster.history.summary import is_flaky
from pytest_muster.machine.room import GPU
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.reports.junit import cases
from pytest_muster.reports.terminal import Running, Terminal
from pytest_muster.scheduling.model import Task
from pytest_muster.selection.unstable import excuse
from pytest_muster.util.clock import monotonic

if TYPE_CHECKING:
    from pytest_muster.affected.plugin import AffectedTests

# Importing a learned module puts others in `sys.modules` too, which may fail a test about imports.
_FIRST_IMPORT = re.compile(r"sys\.modules|DID NOT WARN")
_NOT_REPEATABLE = "is not retried: it failed in the teardown of a fixture that other tests used"
_RESULT_IS_VOID = "runs again, since a module that was imported ahead may have decided its result"
_MOST_LONE_RETRIES = 8
_LACK_OF_MEMORY = ("contention", "out-of-memory")
_SKIPS = ("skipped", "xfailed")
_SLOW = 30.0
_FLUSH_EVERY = 0.25


class PreviousAttempt(NamedTuple):
    attempt: Attempt
    reports: Reports


@dataclasses.dataclass
class Tally:
    flaky: list[str] = dataclasses.field(default_factory=list)
    contention: list[str] = dataclasses.field(default_factory=list)
    collided: list[str] = dataclasses.field(default_factory=list)
    failed: int = 0
    unmet: int = 0
    not_run: int = 0
    resumed: int = 0


class Results:
    """Owns the set of tests that still await a verdict, and their earlier attempts."""

    def __init__(
        self,
        plan: Plan,
        policy: StartPolicy,
        history: History,
        terminal: Terminal,
        publisher: Publisher,
        contention: Contention,
        children: WarmChildren,
    ) -> None:
        self.plan = plan
        self.policy = policy
        self.history = history
        self.terminal = terminal
        self.publisher = publisher
        self.contention = contention
        self.children = children
        self.tally = Tally()
        self.awaited = set(range(len(plan.items)))
        # A signal has stopped these, and resuming repeats them.
        self.cut_short: list[Unfinished] = []
        self.holds_gpu_memory = False  # whether this process does, since it loaded the suite
        self.affected: AffectedTests | None = None
        self.teardowns: SlowTeardowns | None = None
        self.left_for_this_process: set[int] = set()
        self._rebuild = pytest_internals.ReportReader(publisher.config)
        self._earlier: dict[int, list[PreviousAttempt]] = {}
        self._retries: list[int] = []
        self._doubtful_skips: dict[int, tuple[Verdict, RunningTest]] = {}  # They run again, alone.
        self._sharing: set[int] = set()  # Their retries run in one process.
        self._unconfirmed: dict[int, tuple[Verdict, RunningTest]] = {}  # They failed there.
        self._confirming: int | None = None
        self._has_failed_alone = False
        self._unexpected: set[str] = set()
        self._flushed = 0.0

    def add_attempt(
        self,
        test: RunningTest,
        origin: xdist.NodeStub | None,
        recipe: StartRecipe,
        *,
        may_retry: bool,
    ) -> Task | None:
        """Judge an attempt that has ended. Returns a task if it must be repeated at once."""
        number, item = test.number, self.plan.items[test.number]
        for state in test.ranks:
            state.reports = self._rebuild(state.report_data)
        verdict = judge(item, test)
        if origin:
            fields = {
                "node": origin, "worker_id": test.worker, "item_index": number,
                "testrun_uid": origin.workerinput["testrunuid"],
            }  # fmt: skip
            for report in verdict.reports:
                vars(report).update(fields)
        if test.nodes:
            last = verdict.reports[-1]
            last.user_properties = [*last.user_properties, (NODE, test.nodes)]
        children = self.children
        is_checked = children.is_checking(number)
        has_failed = any(report.failed for report in verdict.reports)
        is_void = children.learn(test, has_failed=has_failed)
        is_void &= not (is_checked or test.was_cut_short)
        is_void |= self._learn_imports(test, verdict, recipe)
        if self.affected:
            traces = [state.done.trace if state.done else None for state in test.ranks]
            is_doubtful = is_void or test.was_debugged  # The user may have changed anything.
            self.affected.note_attempt(self.plan.ids[number], traces, verdict.reports, is_doubtful)
        if is_void:
            if test.was_debugged:
                self.terminal.say(f"{item.nodeid} {_RESULT_IS_VOID}")
            return self._again(number, alone=number in self._earlier) if may_retry else None
        if is_checked and not test.was_cut_short:
            return self._check_children(verdict, test, may_retry=may_retry)
        may_retry &= not test.was_debugged
        if number in self._sharing and may_retry and has_failed:
            self._unconfirmed[number] = verdict, test
        else:
            self._accept(verdict, test, may_retry=may_retry)
        self._sharing.discard(number)
        if may_retry and children.is_checking(number) and number in self._retries:
            self._retries.remove(number)
            return self._task_for_check(number)
        # With `-x`, the run must not go on for long after what will probably be its last failure.
        is_suspect = self._retries[-1:] == [number] and number in self._earlier
        if is_suspect and self.publisher.config.option.maxfail and not self.plan.settings.retries:
            return self._again(self._retries.pop(), alone=True, at_once=True)
        return None

    def _again(self, number: int, *, alone: bool, at_once: bool = False) -> Task:
        on_host = self.contention.needs_whole_host(self.plan.ids[number])
        return self.plan.again(number, alone=alone, at_once=at_once, on_host=on_host)

    def _accept(self, verdict: Verdict, test: RunningTest, *, may_retry: bool) -> None:
        number = test.number
        if may_retry and self._lacked_our_memory(verdict, test):
            self.left_for_this_process.add(number)
            return
        if number in self._doubtful_skips:
            verdict, test = self._after_doubtful_skip(verdict, test)
        elif may_retry and self._is_doubtful_skip(verdict, test):
            self._doubtful_skips[number] = verdict, test
            self._retries.append(number)
            return
        if warned := [each for state in test.ranks if state.done for each in state.done.warnings]:
            self.publisher.warnings(warned if len(test.ranks) == 1 else dict.fromkeys(warned))
        attempt = self._settle(test.number, verdict, test)
        self._has_failed_alone |= test.number == self._confirming and attempt.outcome in FAILURES
        if may_retry and not attempt.final:  # A resumed run makes up for a retry that is owed.
            self.terminal.attempt(self.plan.items[test.number].nodeid, attempt)
            self._retries.append(test.number)

    def _task_for_check(self, number: int) -> Task:
        at_once = bool(self.publisher.config.option.maxfail)
        return self._again(number, alone=len(self._earlier[number]) > 1, at_once=at_once)

    def _check_children(
        self, verdict: Verdict, test: RunningTest, *, may_retry: bool
    ) -> Task | None:
        """Take an attempt that checks a failure with warm children, and act on what it shows."""
        number, failure = test.number, self._earlier[test.number][-1]
        attempt = self._attempt_to_record(number, verdict, test)
        match self.children.check(failure.attempt, attempt, verdict, test):
            case None:
                return self._task_for_check(number) if may_retry else None
            case Cleared(verdict, attempt):
                self._put_down_to(number, "warm-children")
            case FailsCold(verdict, attempt):
                pass
            case Stands(why) if why:
                verdict, attempt = _still_failed(failure, attempt, why)
            case _:  # The warm attempt is the one to show, since its children write their stacks.
                verdict, attempt = Verdict(failure.reports), dataclasses.replace(failure.attempt)
        attempt.final = True
        self._record(number, attempt, verdict.reports)
        return None

    def _put_down_to(self, number: int, cause: records.Cause) -> None:
        for each in self._earlier[number]:
            each.attempt.cause = cause
        self.history.put_down_to(self.plan.ids[number], cause)

    def _lacked_our_memory(self, verdict: Verdict, test: RunningTest) -> bool:
        """Returns whether the GPU memory that this process holds may have decided the result."""
        number, dones = test.number, [state.done for state in test.ranks if state.done]
        if not self.holds_gpu_memory or self.plan.requests[number].backend:
            return False
        if test.was_cut_short or test.failed_in_shared_teardown:
            return False
        outcome = attempt_of(self.plan.ids[number], verdict, None).outcome
        if outcome == "skipped" and number not in self._earlier:
            is_free = not (
                self.plan.tasks[number].grouped or is_skipped_anyway(self.plan.items[number])
            )
            return is_free and any(done.started_gpu for done in dones)
        is_alone = not test.had_company or number in self._earlier
        return is_alone and outcome in FAILURES and any(done.ran_out_of == GPU for done in dones)

    def _is_doubtful_skip(self, verdict: Verdict, test: RunningTest) -> bool:
        """Returns whether the test may have skipped for lack of the memory that others held."""
        number, reports = test.number, verdict.reports
        if not (test.gpus and any(each.skipped for each in reports)) or number in self._earlier:
            return False
        attempt = attempt_of(self.plan.ids[number], verdict, test)
        item, contention = self.plan.items[number], self.contention
        if attempt.outcome not in _SKIPS or is_skipped_anyway(item):
            return False
        if contention.suspects(attempt, test, reports, must_fail=has_strict_xfail(item)):
            return True
        return contention.suspects_marker(attempt, test, item)

    def _after_doubtful_skip(
        self, verdict: Verdict, alone: RunningTest
    ) -> tuple[Verdict, RunningTest]:
        """Returns the attempt that counts: the one alone, unless the test needs its group."""
        number = alone.number
        first = self._doubtful_skips.pop(number)
        attempt = attempt_of(self.plan.ids[number], verdict, alone)
        needs_group = self.plan.tasks[number].grouped and not alone.was_cut_short
        if needs_group and not self.contention.explains(attempt, alone):
            return first
        if attempt.outcome in ("passed", "xpassed"):
            self.tally.contention.append(self.plan.items[number].nodeid)
        return verdict, alone

    def take_retries(self) -> list[Task]:
        """Returns the tasks for the retries that are due. They run one at a time.

        Each new process loads the whole suite, so many retries share one. A failure there may come
        from an earlier retry, so it is repeated alone, until one such failure has proved real.
        """
        if self._unconfirmed and not self._has_failed_alone:
            del self._unconfirmed[number := min(self._unconfirmed)]
            self._confirming = number
            return [self._again(number, alone=True)]
        for number in sorted(self._unconfirmed):
            self._accept(*self._unconfirmed.pop(number), may_retry=True)
        numbers, self._retries = sorted(self._retries), []
        self._confirming, self._has_failed_alone = None, False
        tasks, shared = [self._again(number, alone=True) for number in numbers], object()
        for task in tasks:
            earlier = self._earlier.get(task.test)
            needs_memory = earlier and earlier[-1].attempt.cause in _LACK_OF_MEMORY
            if self.children.is_checking(task.test):
                continue
            if self.contention.met_a_busy_port(self.plan.ids[task.test]):
                needs_memory = False
            may_share = len(tasks) > _MOST_LONE_RETRIES or task.test in self._doubtful_skips
            if may_share and self.plan.tasks[task.test].isolation is None and not needs_memory:
                task.isolation = shared
                self._sharing.add(task.test)
        return tasks

    def _learn_imports(self, test: RunningTest, verdict: Verdict, recipe: StartRecipe) -> bool:
        """Note what the test imported. Returns whether preloading may have decided its result."""
        task, is_void = self.plan.tasks[test.number], False
        for done in (state.done for state in test.ranks if state.done):
            if done.stale:
                self.policy.avoid_stale(recipe, task.demand.shape, done.stale)
                is_void = True
            if done.imported and self.policy.learned_imports:
                self.policy.learned_imports.learn(
                    task.file, done.imported, self.plan.ids[test.number]
                )
        if recipe.learned and (failure := next((r for r in verdict.reports if r.failed), None)):
            is_void |= bool(_FIRST_IMPORT.search(failure.longreprtext))
        return is_void and not test.was_cut_short

    def _attempt_to_record(
        self, number: int, verdict: Verdict, test: RunningTest | None
    ) -> Attempt:
        attempt = attempt_of(self.plan.ids[number], verdict, test)
        attempt.children = self.children.account_for(test) if test else None
        return attempt

    def _settle(self, number: int, verdict: Verdict, test: RunningTest | None = None) -> Attempt:
        _excuse_if_unstable(self.plan.items[number], verdict.reports)
        attempt = self._attempt_to_record(number, verdict, test)
        earlier = self._earlier.get(number, [])
        has_failed = attempt.outcome in FAILURES
        if (
            len(earlier) == 1
            and test
            and not has_failed
            and self.contention.explains(attempt, test)
        ):
            self._put_down_to(number, "contention")
        if earlier and not has_failed and (why := self._why_failure_stands(number, attempt)):
            verdict, attempt = _still_failed(earlier[-1], attempt, why)
            attempt.final = True
        elif test and has_failed and test.was_debugged:
            attempt.final = True  # The user has seen this failure, and a retry could hide it.
        elif test and has_failed and self._is_retry_due(attempt, test, verdict.reports):
            attempt.final = test.failed_in_shared_teardown
            if attempt.final:
                attempt.cause = "out-of-memory" if attempt.cause == "contention" else attempt.cause
                self.terminal.say(f"{self.plan.items[number].nodeid} {_NOT_REPEATABLE}")
        elif test and has_failed and self.children.doubts(attempt, test):
            attempt.final = False
        else:
            attempt.final = attempt.cause != "contention"
        is_typical = test and not (test.was_cut_short or test.was_debugged)
        if attempt.final and is_typical and (has_failed or not earlier):
            self.contention.note_verdict(attempt, was_contention=False)
        if test and test.was_cut_short:
            self.cut_short.append(self._unfinished(test)._replace(stopped=time.time()))
        self._record(
            number, attempt, verdict.reports, was_cut_short=bool(test and test.was_cut_short)
        )
        return attempt

    @property
    def cancelled(self) -> list[str]:
        """Under `muster watch`, a test that was cut short is no failure for the next run."""
        is_watched = options.is_watched(self.publisher.config)
        return [each.test for each in self.cut_short] if is_watched else []

    def _unfinished(self, test: RunningTest) -> Unfinished:
        # The start is worked out once, since any change to it would cost a write.
        test.started_at = test.started_at or time.time() - (monotonic() - test.started)
        return Unfinished(self.plan.ids[test.number], test.started_at, len(test.ranks), test.phase)

    def _record(
        self, number: int, attempt: Attempt, reports: Reports, *, was_cut_short: bool = False
    ) -> None:
        earlier = self._earlier.get(number, [])
        attempt.number = len(earlier) + 1
        if not was_cut_short:
            self.history.record(attempt)
        if self.teardowns:
            self.teardowns.note(attempt)
        if attempt.final:
            self._publish(number, attempt, reports)
        else:
            self._earlier[number] = [*earlier, PreviousAttempt(attempt, reports)]

    def _is_retry_due(self, attempt: Attempt, test: RunningTest, reports: Reports) -> bool:
        if test.was_cut_short:
            return False
        # A retry runs alone, so only a first attempt can be another test's fault.
        if test.number not in self._earlier and self.contention.suspects(attempt, test, reports):
            return True
        return self._retries_left(test.number, attempt) > 0

    def _retries_left(self, number: int, failure: Attempt) -> int:
        allowed = self.plan.settings.retries
        # pytest-rerunfailures cannot repeat a test whose process or gang is lost.
        if failure.cause in ("crash", "timeout") or self.plan.requests[number].backend:
            allowed = max(allowed, reruns.allowed(self.plan.items[number]))
        earlier = self._earlier.get(number, ())
        return allowed - sum(each.attempt.cause != "contention" for each in earlier)

    def _why_failure_stands(self, number: int, retry: Attempt) -> str:
        """Only a pass shows that a failure is gone, and only on a retry that the user allows."""
        is_expected = retry.outcome == "xfailed" and self.plan.items[number].get_closest_marker(
            "xfail"
        )
        if is_expected and self._earlier[number][-1].attempt.cause == "contention":
            return ""  # Lack of memory had kept it from the failure that its marker expects.
        if retry.outcome in _SKIPS:
            return f"its retry was {retry.outcome} ({retry.message})"
        if self._retries_left(number, self._earlier[number][-1].attempt) < 0:
            return "it passed alone, but nothing shows that other tests had taken its memory"
        return ""

    def _publish(self, number: int, attempt: Attempt, reports: Reports) -> None:
        self.publisher.test(self.plan.items[number], reports, self._close(number, attempt))

    def _close(self, number: int, attempt: Attempt) -> list[Element]:
        """Count and show a test's last attempt. Returns the earlier ones as JUnit elements."""
        name = self.plan.items[number].nodeid
        earlier = [each.attempt for each in self._earlier.pop(number, ())]
        flaky = bool(earlier) and is_flaky([*earlier, attempt])
        if earlier and attempt.outcome not in FAILURES and earlier[-1].cause != "warm-children":
            has_collided = self.contention.met_a_busy_port(attempt.test)
            cleared = self.tally.collided if has_collided else self.tally.contention
            (self.tally.flaky if flaky else cleared).append(name)
            self.contention.note_verdict(attempt, was_contention=not flaky)
        if self.affected:
            # A cancelled test loses its last pass, as a skipped one does, but has not failed.
            outcome = "skipped" if attempt.test in self.cancelled else attempt.outcome
            self.affected.note_verdict(self.plan.ids[number], outcome, is_flaky=flaky)
        self.awaited.discard(number)
        self.tally.failed += attempt.outcome in FAILURES
        if number in self.plan.depended_on:
            self.plan.results_depended_on[number] = attempt.outcome in ("passed", "xpassed")
        self.terminal.attempt(name, attempt, is_flaky=flaky)
        return [cases.earlier_attempt(each, flaky) for each in earlier]

    # Verdicts that no worker gives

    def refuse(self, number: int) -> None:
        reason, is_error, is_unmet = self.plan.not_runnable[number]
        outcome = "failed" if is_error else "skipped"
        self.tally.unmet += is_unmet and not is_error
        reports = failures.without_running(self.plan.items[number], outcome, reason)
        self._settle(number, Verdict(reports, "unmet" if is_unmet else ""))

    def fail_before_setup(self, number: int, reason: str, *, is_contention: bool = False) -> None:
        """With `is_contention`, a first attempt is followed by one alone."""
        reports = failures.without_running(self.plan.items[number], "failed", reason)
        cause: records.Cause = "contention" if is_contention and number not in self._earlier else ""
        if not (attempt := self._settle(number, Verdict(reports, cause))).final:
            self.terminal.attempt(self.plan.items[number].nodeid, attempt)
            self._retries.append(number)

    def fail_as_crashed(self, number: int, reason: str) -> None:
        self._settle(
            number, Verdict(failures.failed_in_call(self.plan.items[number], reason), "crash")
        )

    def ran_here(self, number: int, reports: Reports) -> None:
        """Record a test that has run in this process, and whose reports pytest has published."""
        item = self.plan.items[number]
        attempt = attempt_of(
            self.plan.ids[number], Verdict(reports or failures.complete(item, [])), None
        )
        attempt.number, attempt.final = len(self._earlier.get(number, ())) + 1, True
        self.history.record(attempt)
        self._close(number, attempt)

    def replay(self, unfinished: records.Run) -> None:
        """Take over the attempts that an earlier part of this run has recorded."""
        self.publisher.earlier_errors(unfinished.notes)
        by_test = defaultdict(list)
        for attempt in unfinished.attempts:
            by_test[attempt.test].append(attempt)
        for number, item in enumerate(self.plan.items):
            for attempt in by_test.pop(self.plan.ids[number], ()):
                reports = failures.reports_of(item, attempt)
                if not attempt.final:
                    self._earlier.setdefault(number, []).append(PreviousAttempt(attempt, reports))
                    self.contention.resume(attempt)
                    continue
                self.tally.resumed += 1
                self.tally.unmet += attempt.cause == "unmet" and attempt.outcome == "skipped"
                _excuse_if_unstable(item, reports)
                self._publish(number, attempt, reports)
                break

    def first_tasks(self) -> list[Task]:
        """Returns a task for each awaited test, apart from the retries that a resumed run owes."""
        awaited = [number for number in self.plan.tasks if number in self.awaited]
        self._retries += [number for number in awaited if number in self._earlier]
        return [self.plan.tasks[number] for number in awaited if number not in self._earlier]

    def conclude(self, reason: str) -> None:
        """The run is over. Account for each test that has no verdict."""
        for number in sorted(self.awaited):
            earlier = self._earlier.get(number)
            if earlier and earlier[-1].attempt.cause != "contention":
                attempt, reports = earlier.pop()  # Its retry never came, so the failure stands.
                self._publish(number, dataclasses.replace(attempt, final=True), reports)
            else:
                self.tally.not_run += 1
                self.publisher.not_run(self.plan.items[number], cases.not_run(reason))
        self.awaited.clear()
        self.contention.remember()
        self.children.remember()
        if self.teardowns:
            self.teardowns.remember()

    # What belongs to no single verdict

    def add_worker_error(
        self, worker: str, headline: str, evidence: Sections, *, is_after_test: bool = False
    ) -> None:
        self.terminal.say(headline)
        self.tally.failed += 1
        self.publisher.worker_error(worker, FailureRepr(headline, None, evidence), is_after_test)

    def add_unexpected_tests(self, tests: list[str]) -> None:
        if set(tests) - self._unexpected:
            self._unexpected.update(tests)
            headline = "a worker collected tests that the pytest process did not, so they never run"
            self.add_worker_error("collection", headline, [("tests", "\n".join(tests))])

    def tick(self, now: float, running: Sequence[RunningTest]) -> None:
        """Show the running tests, and store what has been recorded."""
        plan = self.plan
        for test in running:
            test.slow_after = test.slow_after or min(_SLOW, plan.limits[test.number].seconds / 2)
            if now - test.started > test.slow_after:
                self.terminal.slow(test.slow_after, plan.items[test.number].nodeid)
                test.slow_after *= 4
        shown = [Running(t.worker, now - t.started, plan.items[t.number].nodeid) for t in running]
        self.terminal.refresh(now, shown)
        if now - self._flushed > _FLUSH_EVERY:
            self._flushed = now
            self.history.flush([*self.cut_short, *map(self._unfinished, running)])


def _still_failed(previous: PreviousAttempt, retry: Attempt, why: str) -> tuple[Verdict, Attempt]:
    """Returns the earlier failure as the result of a retry that does not clear it."""
    note = f"{why}, so this failure stands"
    failure = next(report for report in previous.reports if report.failed)
    failure.longrepr = FailureRepr(note, failure.longrepr)
    cause = "out-of-memory" if previous.attempt.cause == "contention" else previous.attempt.cause
    attempt = dataclasses.replace(
        previous.attempt, cause=cause, details=f"{note}\n{previous.attempt.details}",
        started=retry.started, duration=retry.duration, worker=retry.worker,
    )  # fmt: skip
    return Verdict(previous.reports, cause), attempt


def _excuse_if_unstable(item: pytest.Item, reports: Reports) -> None:
    if keys.UNSTABLE in item.stash:
        for report in reports:
            excuse(report, item.stash[keys.UNSTABLE])
