"""Supervises one gang: follows its messages, keeps its deadlines and stops its ranks."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import pytest

from pytest_muster.compat.timeouts import Limit
from pytest_muster.controller.reins import Reins
from pytest_muster.controller.running_test import Interruption, RankState, RunningTest, worker_title
from pytest_muster.frameworks.backends.base import in_step
from pytest_muster.node import orders
from pytest_muster.processes.reaper import Exited
from pytest_muster.protocol import messages
from pytest_muster.protocol.messages import FINISH, Interrupt, NextAction, Reply
from pytest_muster.util.clock import monotonic
from pytest_muster.worker.connection import SIGNAL

# Seconds allowed for each step that has no limit of the user's.
_TO_ANSWER_AN_ALARM = 2.0
_TO_MAKE_WAY = 0.25  # once another rank has failed
_TO_TEAR_DOWN_AFTER_TROUBLE = 10.0
_TO_END_THE_SESSION = 120.0
_TO_EXIT = 3.0
_FOR_EXIT_HANDLERS = 30.0  # They may be saving what tests have made.
_TO_WRITE_STACKS = 0.5
_TO_DIE = 15.0


class Patience(NamedTuple):
    """In seconds."""

    to_start: float  # which includes waiting for a template, and for other ranks
    to_load: float  # for a lone worker, from its fork until it has collected


class Listener(Protocol):
    def limit(self, test: int) -> Limit: ...
    def revive(
        self, data: dict[str, Any], earlier: list[pytest.TestReport]
    ) -> pytest.TestReport: ...
    def test_began(self, crew: Crew, execution: RunningTest) -> None: ...
    def next_wanted(self, crew: Crew, test: int) -> None: ...
    def test_ended(self, crew: Crew, execution: RunningTest, retire: bool) -> None: ...


class Crew:
    def __init__(
        self,
        reins: Reins,
        name: str,
        nodes: str,
        has_backend: bool,
        listener: Listener,
        patience: Patience,
    ) -> None:
        """`nodes` names those of a cluster that it is on."""
        self.reins = reins
        self.name = name
        self.title = worker_title(name, nodes)
        self.size = sum(map(len, reins.ranks.values()))
        self.exit_codes: dict[int, int] = {}  # in the order of death
        self.remains = [orders.ExitEvidence()] * self.size
        self.is_written_off = False
        self.execution: RunningTest | None = None
        self.last_test: int | None = None
        self.ready: set[int] = set()
        self.finished: dict[int, messages.Finished] = {}
        self.troubled = False  # a verdict explains its end, so its exit needs no report
        self.told_to_finish = False
        self.overdue = ""  # the step at which it was killed, outside any test
        self._nodes = nodes
        self._has_backend = has_backend
        self._listener = listener
        self._patience = patience
        self._meeting: dict[int, object] = {}
        self._retiring = False
        self._killed = False
        self._ending = ""
        self._withdrawn = False
        self._deadline = monotonic() + patience.to_start
        self._then: Callable[[], None] = self._give_up

    @property
    def is_ready(self) -> bool:
        return len(self.ready) == self.size

    # Commands

    def give(self, tickets: tuple[int, ...]) -> None:
        self.reins.order(orders.GiveTickets(tickets))
        if self.execution is None and self.is_ready and self._deadline == math.inf:
            self._allow(self._patience.to_start, self._give_up)

    def withdraw(self) -> None:
        """The test has ended the run, and gets no verdict."""
        self.troubled = self._withdrawn = True
        self._allow(_TO_TEAR_DOWN_AFTER_TROUBLE if self.size == 1 else _TO_EXIT, self.kill)

    def write_off(self) -> None:
        """One of its nodes is lost. Its test gets no verdict from whatever ranks are left."""
        self.execution = None
        self.troubled = self.is_written_off = True
        self.kill()

    def finish(self) -> None:
        self.told_to_finish = self._retiring = True
        self.give((FINISH,))
        if self.execution is None and self.is_ready:
            self._expect_exit()

    def interrupt(self, reason: str) -> None:
        """The run is ending on a signal."""
        self._ending = reason
        if self.execution and not self.execution.alarm and not self.troubled:
            self._sound_alarm("signal", reason)
        elif not self.is_ready:
            self.troubled = True
            self.kill()
        elif not self.execution:
            self._hurry(_TO_TEAR_DOWN_AFTER_TROUBLE)

    def kill(self) -> None:
        self._killed = True
        self.reins.order(orders.Kill())
        self._allow(_TO_DIE, self._abandon)

    # Messages

    def hear(self, rank: int, message: object) -> None:
        match message:
            case messages.Phase(test, when, reports):
                run = (self.execution or self._begin(test)).ranks[rank]
                self._add_reports(run, reports)
                self._enter(run, when)
            case messages.Done():
                self._done(self._run(rank), message)
            case messages.AtTeardown():
                self._run(rank).arrived, self._run(rank).waits_since = True, monotonic()
                self._release_if_all_arrived()
            case messages.Raised():
                self._run(rank).raised = message
                self._stop_others()
            case messages.InterruptAck():
                self._run(rank).answered = True
            case messages.Blocked() if self.execution:
                self._run(rank).blocked, self._run(rank).blocked_at = message, monotonic()
                if not self._killed and self.execution.is_stalled(monotonic()):
                    self._end_stall()
            case messages.AllGather(value):
                self._meeting[rank] = value
                self._end_meeting_if_full()
            case messages.Loading() if not self._killed:
                self._allow(self._patience.to_load, self._give_up)
            case messages.Ready():
                self.ready.add(rank)
                if self.size == 1 and not (self._killed or self.overdue):
                    self._allow(self._patience.to_start, self._give_up)
            case messages.Finished():
                self.finished[rank] = message
                if len(self.finished) == self.size - len(self.exit_codes.keys() - self.finished):
                    has_threads = any(each.threads for each in self.finished.values())
                    self._hurry(_TO_EXIT if has_threads or self.troubled else _FOR_EXIT_HANDLERS)
            case orders.Sampled(test) if self.execution and self.execution.test == test:
                self.execution.add_sample(message)
            case orders.ExitEvidence(stacks):
                self.remains[rank] = message._replace(stacks=stacks or self.remains[rank].stacks)
            case Exited(_, code):
                self.exit_codes[rank] = code
                self._exited(rank, code)

    def gone(self) -> None:
        """Nothing is left of it. Conclude the test that it was running."""
        if (execution := self.execution) and not self._withdrawn:
            for run in execution.ranks:
                if run.done is None and run.exit_code is None:
                    run.exit_code = -signal.SIGKILL
            self._conclude(execution, retire=True)

    def check_deadline(self, now: float) -> None:
        if now >= self._deadline:
            self._deadline = math.inf
            self._then()

    # One test

    def _run(self, rank: int) -> RankState:
        assert self.execution
        return self.execution.ranks[rank]

    def _begin(self, test: int) -> RunningTest:
        runs = [RankState(rank) for rank in range(self.size)]
        self.execution = execution = RunningTest(test, runs, monotonic(), self.name, self._nodes)
        self.last_test = test
        for rank, code in self.exit_codes.items():  # it died just before this test
            runs[rank].exit_code = code
        if not self._killed:
            limit = self._listener.limit(test)
            self._allow(math.inf if limit.call_only else limit.seconds, self._time_out)
        if self._ending and not self._killed:  # it was taken up before the news could reach it
            self._allow(_TO_MAKE_WAY, lambda: self.interrupt(self._ending))
        self._listener.test_began(self, execution)
        return execution

    def _add_reports(self, run: RankState, reports: list[dict[str, Any]]) -> None:
        for data in reports:
            run.reports.append(self._listener.revive(data, run.reports))

    def _enter(self, run: RankState, phase: str) -> None:
        assert self.execution
        changed, run.phase = run.phase != phase, phase
        if self._killed or not changed:
            return
        if self.execution.alarm or self.troubled or self._ending:
            return
        limit = self._listener.limit(self.execution.test)
        if limit.call_only:
            self._allow(limit.seconds if phase == "call" else math.inf, self._time_out)
        elif phase == "setup":  # a plugin is repeating the test
            self._allow(limit.seconds, self._time_out)

    def _release_if_all_arrived(self) -> None:
        execution = self.execution
        assert execution
        living = [run for run in execution.ranks if run.exit_code is None and not run.done]
        if living and all(run.arrived for run in living):
            for run in living:
                run.arrived = False
            if self.troubled or execution.alarm:
                self.give((FINISH,))
            else:
                self._listener.next_wanted(self, execution.test)

    def _done(self, run: RankState, done: messages.Done) -> None:
        execution = self.execution
        assert execution
        run.done, run.waits_since = done, monotonic()
        self._add_reports(run, done.reports)
        if not self._has_backend:
            self.troubled |= done.interrupted or done.fault
            self._conclude(execution, retire=done.retires)
            if done.held and not done.retires:
                self._reply(NextAction.RETIRE if self._retiring else NextAction.GO_ON)
        elif all(each.done or each.exit_code is not None for each in execution.ranks):
            self._gang_done(execution)
        else:
            self._release_if_all_arrived()

    def _gang_done(self, execution: RunningTest) -> None:
        dones = [run.done for run in execution.ranks if run.done]
        sync_states = [done.sync_state for done in dones if done.sync_state]
        failed = any(report.failed for run in execution.ranks for report in run.reports)
        self.troubled |= bool(execution.alarm) or any(done.fault for done in dones)
        sound = len(sync_states) == self.size and in_step(sync_states) and not self.troubled
        self._retiring |= not sound or failed or any(done.retires for done in dones)
        if len(dones) == self.size:  # else its locks are held until the dead rank's children end
            self._conclude(execution, retire=self._retiring)
        else:
            self._hurry(_TO_TEAR_DOWN_AFTER_TROUBLE)
        self._reply(
            NextAction.ABANDON
            if not sound
            else NextAction.RETIRE
            if self._retiring
            else NextAction.GO_ON
        )

    def _conclude(self, execution: RunningTest, retire: bool) -> None:
        for run in execution.ranks:
            remains = self.remains[run.rank]
            if execution.alarm or run.done is None:
                run.stacks = remains.stacks
            if run.done is None:
                run.output = remains.output
            execution.out_of_memory_kill |= remains.ran_out_of_memory
        self.remains = [orders.ExitEvidence()] * self.size
        self.execution = None
        self._retiring |= retire
        if not self._killed:
            self._deadline = math.inf
        self._listener.test_ended(self, execution, retire)
        if self._retiring:
            self._expect_exit()

    def _reply(self, value: object) -> None:
        for rank in range(self.size):
            self.reins.tell(rank, Reply(value))

    def _end_meeting_if_full(self) -> None:
        if len(self._meeting) == self.size:
            values, self._meeting = [self._meeting[rank] for rank in range(self.size)], {}
            self._reply(values)

    # Trouble

    def _exited(self, rank: int, code: int) -> None:
        execution = self.execution
        if execution and not execution.ranks[rank].done:
            run = execution.ranks[rank]
            run.exit_code, run.died_at = code, monotonic()
            run.stopped &= not self._died_first(run)
            self._stop_others()
            if self._has_backend and all(
                r.done or r.exit_code is not None for r in execution.ranks
            ):
                self._gang_done(execution)
            else:
                self._release_if_all_arrived()
        elif not execution and rank not in self.finished and not self.troubled:
            self.kill()  # the other ranks would wait for it

    def _died_first(self, run: RankState) -> bool:
        """Whether the failures that we stopped it for were echoes of its own death."""
        assert self.execution
        failures = [each.raised for each in self.execution.ranks if each.raised]
        raised = [each for each in failures if not each.was_interrupted]
        we_killed = (
            run.exit_code == -signal.SIGKILL and not self.remains[run.rank].killed_externally
        )
        is_own_death = not (self._killed or we_killed or run.answered)
        return is_own_death and bool(raised) and all(each.is_secondary for each in raised)

    def _stop_others(self) -> None:
        if self.troubled:
            return
        self.troubled = True
        execution = self.execution
        assert execution
        if execution.alarm:
            return
        for run in execution.still_testing():
            run.stopped = True
            self._signal(run.rank, execution, "stopped, because another rank failed")
        latest = monotonic() + _TO_ANSWER_AN_ALARM
        self._allow(_TO_MAKE_WAY, lambda: self._kill_once_all_wait(latest))

    def _kill_once_all_wait(self, latest: float) -> None:
        """A rank that waits for another will never answer. Any other may only be slow to."""
        assert self.execution
        now = monotonic()
        if now > latest or all(run.waiting_place(now) for run in self.execution.still_testing()):
            self._kill_the_stuck()
        else:
            self._allow(0, lambda: self._kill_once_all_wait(latest))

    def _signal(self, rank: int, execution: RunningTest, reason: str) -> None:
        self.reins.tell(rank, Interrupt(execution.test, reason))
        self.reins.signal(rank, SIGNAL)

    def _time_out(self) -> None:
        assert self.execution
        seconds = self._listener.limit(self.execution.test).seconds
        self._sound_alarm("timeout", f"Timeout: still running after {seconds:g} s")

    def _end_stall(self) -> None:
        if self.troubled:  # it follows from a failure, which is the thing to report
            self._hurry(0)
        else:
            self._sound_alarm("stall", "the ranks are out of step")

    def _sound_alarm(self, kind: str, reason: str) -> None:
        execution = self.execution
        assert execution
        whereabouts = {run.rank: run.whereabouts(monotonic()) for run in execution.ranks}
        busy = [run for run in execution.ranks if not (run.done or run.arrived)]
        execution.alarm = Interruption(
            kind, reason, (busy or execution.ranks)[0].phase, whereabouts
        )
        for run in busy:
            self._signal(run.rank, execution, reason)
        # A rank that waits for another is in native code, and will not answer.
        stuck = all(whereabouts[run.rank] for run in busy) and self.size > 1
        self._allow(_TO_MAKE_WAY if stuck else _TO_ANSWER_AN_ALARM, self._kill_the_stuck)

    def _kill_the_stuck(self) -> None:
        execution = self.execution
        assert execution
        alarm = execution.alarm
        stuck = execution.still_testing()
        if alarm and alarm.phase == "teardown":
            stuck = [run for run in execution.ranks if not run.done]
        for run in stuck:
            if not (alarm and run.answered):  # it may be cleaning up in a `finally`
                self.reins.signal(run.rank, signal.SIGKILL)
        self._allow(_TO_TEAR_DOWN_AFTER_TROUBLE, self._give_up)

    def _give_up(self) -> None:
        if self.execution:
            for run in self.execution.ranks:
                run.stopped |= not self.execution.alarm and run.exit_code is None
        elif not self.is_ready:
            self.overdue = "start"
        else:
            self.overdue = "exit" if self.finished else "wait"
        for rank in range(self.size):
            self.reins.signal(rank, SIGNAL)
        self._allow(_TO_WRITE_STACKS, self.kill)

    def _abandon(self) -> None:
        # A process that is stuck in a driver call does not die. The run goes on without it.
        self.reins.order(orders.Abandon())

    def _expect_exit(self) -> None:
        self._hurry(_TO_TEAR_DOWN_AFTER_TROUBLE if self.troubled else _TO_END_THE_SESSION)

    def _hurry(self, seconds: float) -> None:
        # Giving up takes time too, and must not put off a kill that is nearer.
        if not self._killed and monotonic() + seconds + _TO_WRITE_STACKS < self._deadline:
            self._allow(seconds, self._give_up)

    def _allow(self, seconds: float, then: Callable[[], None]) -> None:
        self._deadline, self._then = monotonic() + seconds, then
