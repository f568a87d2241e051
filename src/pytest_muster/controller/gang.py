"""The supervisor of one gang. It decides when a test has timed out or stalled, and whom to kill.

Like the scheduler, it does no I/O and reads no clock: events and the time go in, and commands for
the gang's nodes and events for the dispatcher come out.
"""

from __future__ import annotations

import enum
import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_muster.compat.timeouts import Limit
from pytest_muster.controller.running_test import Interruption, RankState, RunningTest
from pytest_muster.frameworks.backends.base import in_step
from pytest_muster.protocol import messages
from pytest_muster.protocol.messages import FINISH, SIGNAL, Interrupt, NextAction, Reply
from pytest_muster.scheduling import model


class State(enum.Enum):
    STARTING = enum.auto()  # Some rank has yet to load the suite.
    IDLE = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()  # The test has failed or been interrupted, and its ranks are to end it.
    FINISHING = enum.auto()  # The gang runs no test, and is to end its session and exit.
    KILLED = enum.auto()
    LOST = enum.auto()  # One of its nodes is gone, so nothing that it says counts.
    EXITED = enum.auto()


@dataclass(frozen=True)
class TimeLimits:
    """The seconds allowed for each step that has no limit of the user's."""

    start: float = 600.0  # This includes waiting for a template, and for other ranks.
    load: float = 600.0  # for a lone worker, from its fork until it has collected
    stall: float = 1.5  # for ranks to wait on one that has finished
    acknowledge: float = 2.0  # for a rank to answer an interruption
    grace: float = 0.25  # for a rank that is known to wait for another
    teardown: float = 10.0  # for a teardown that follows a failure
    end_session: float = 120.0
    exit: float = 3.0
    exit_handlers: float = 30.0  # They may be saving what tests have made.
    write_stacks: float = 0.5
    die: float = 15.0


class RunInterrupted(NamedTuple):
    reason: str


class NodeGone(NamedTuple):
    """A node with some of the gang's ranks is lost."""


class AllExited(NamedTuple):
    """No process of the gang is left on any node."""


class Scheduled(NamedTuple):
    """The scheduler has heard of the last attempt, and has retired the gang if it wants to."""

    gang: int


class AttemptBegan(NamedTuple):
    gang: int
    test: RunningTest


class AttemptEnded(NamedTuple):
    gang: int
    test: RunningTest
    retire: bool
    awaits_scheduler: bool  # The ranks get their `NextAction` only after `Scheduled`.


class GangDown(NamedTuple):
    gang: int
    was_testing: bool


# Only the supervisor needs these messages. The dispatcher acts on the next ones too.
RankMessage = (
    messages.Phase | messages.TestProgress | messages.Loading | messages.AllGather
    | messages.Sampled | messages.ExitEvidence | messages.RankExited
)  # fmt: skip
SessionMessage = (
    messages.Ready | messages.StopRun | messages.Finished | messages.WantsPrompt
    | messages.LeftPrompt
)  # fmt: skip
Control = model.Give | model.Finish | model.TimePassed | Scheduled | RunInterrupted | messages.Kill
SupervisorInput = RankMessage | SessionMessage | Control | NodeGone | AllExited
SupervisorEvent = AttemptBegan | model.NextWanted | AttemptEnded | GangDown
SupervisorOutput = SupervisorEvent | messages.NodeCommand


class GangSupervisor:
    """Owns one gang's state, its one deadline, and the record of its running test."""

    def __init__(
        self, number: int, shape: model.Shape, test_limits: Sequence[Limit], limits: TimeLimits,
        now: float,
    ) -> None:  # fmt: skip
        """`test_limits` are the user's, by test number."""
        self.state = State.STARTING
        self.size = shape.ranks
        self.deadline = now + limits.start  # It needs `TimePassed` no sooner than this.
        self.test: RunningTest | None = None
        self.last_test: int | None = None
        self.ready: set[int] = set()
        self.finished: dict[int, messages.Finished] = {}
        self.exit_codes: dict[int, int] = {}  # in the order of death
        self.evidence = [messages.ExitEvidence()] * self.size
        self.is_retiring = False  # It starts no test after those that it has taken.
        self.exit_is_explained = False  # A verdict or a signal says why it ends.
        self.overdue: Literal["", "start", "wait", "exit"] = ""  # the step that took too long
        self.debugging: set[int] = set()  # These ranks are at a debugger's prompt, or wait for it.
        self._owes_stop = (
            False  # A rank has failed meanwhile, and the others are yet to be stopped.
        )
        self._number = number
        self._has_backend = bool(shape.backend)
        self._test_limits = test_limits
        self._limits = limits
        self._at_deadline: Callable[[], None] = self._dump_then_kill
        self._gathered: dict[int, object] = {}
        self._run_interrupted: str | None = None  # the reason
        self._is_withdrawn = False  # The run ends here, and an unfinished test gets no verdict.
        self._now = now
        self._outputs: list[SupervisorOutput] = []

    @property
    def is_ready(self) -> bool:
        return len(self.ready) == self.size

    @property
    def _is_over(self) -> bool:
        return self.state in (State.KILLED, State.LOST, State.EXITED)

    def handle(self, event: SupervisorInput, now: float, rank: int = 0) -> list[SupervisorOutput]:
        """`rank` is the one that the event comes from or is about, if there is one."""
        if self.debugging:
            self._leave_out(now - self._now)
        self._now, self._outputs = now, []
        if self.state is State.LOST and not isinstance(event, AllExited | model.TimePassed):
            return []
        match event:
            case messages.Phase(number, when, reports):
                state = (self.test or self._begin(number)).ranks[rank]
                state.report_data += reports
                self._enter_phase(state, when)
            case (
                messages.Done()
                | messages.AtTeardown()
                | messages.Blocked()
                | messages.WarmChildStarts()
            ):
                self._progress(rank, event)
            case messages.Raised() | messages.InterruptAck() | messages.SharedTeardown():
                self._progress(rank, event)
            case messages.Sampled(number):
                if self.test and self.test.number == number:
                    self.test.add_sample(event)
            case messages.Loading():
                if self.state is State.STARTING and not self.overdue:
                    self._set_deadline(self._limits.load, self._dump_then_kill)
            case messages.Ready():
                self._ready(rank)
            case messages.AllGather(value):
                self._gather(rank, value)
            case messages.WantsPrompt():
                if not (self._is_over or self._is_withdrawn) and self._run_interrupted is None:
                    self.debugging.add(rank)
            case messages.LeftPrompt():
                self._left_prompt(rank)
            case messages.StopRun():
                if event.in_test:
                    self._withdraw()
            case messages.Finished():
                self._finished(rank, event)
            case messages.ExitEvidence(stacks):
                self.evidence[rank] = event._replace(stacks=stacks or self.evidence[rank].stacks)
            case messages.RankExited(code):
                self._rank_exited(rank, code)
            case model.Give(_, tickets):
                self._give(tickets)
            case model.Finish():
                self.is_retiring = True
                self._give((FINISH,))
                self._finish_if_idle()
            case Scheduled():
                self._reply(NextAction.RETIRE if self.is_retiring else NextAction.GO_ON)
            case model.TimePassed():
                if now >= self.deadline and not self.debugging:
                    self.deadline = math.inf
                    self._at_deadline()
            case RunInterrupted(reason):
                self._run_interrupted = reason
                self.debugging.clear()
                self._end_for_the_run(reason)
            case messages.Kill():
                self._kill()
            case NodeGone():
                # The ranks that are left must not give the test a verdict.
                self.test, self.exit_is_explained = None, True
                self._kill()
                self.state = State.LOST
            case AllExited():
                self._all_exited()
        return self._outputs

    # Between tests

    def _ready(self, rank: int) -> None:
        self.ready.add(rank)
        if self.state is State.STARTING and self.is_ready and not self.overdue:
            self.state = State.IDLE
            self._set_deadline(self._limits.start, self._dump_then_kill)
            self._finish_if_idle()

    def _give(self, tickets: tuple[int, ...]) -> None:
        self._outputs.append(messages.GiveTickets(tickets))
        if self.state is State.IDLE and self.deadline == math.inf:
            self._set_deadline(self._limits.start, self._dump_then_kill)

    def _gather(self, rank: int, value: object) -> None:
        self._gathered[rank] = value
        if len(self._gathered) == self.size:
            self._reply([self._gathered.pop(each) for each in range(self.size)])

    def _reply(self, value: object) -> None:
        self._outputs += [messages.Send(rank, Reply(value)) for rank in range(self.size)]

    def _finish_if_idle(self) -> None:
        if self.state is State.IDLE and self.is_retiring:
            self.state, limits = State.FINISHING, self._limits
            self._shorten_deadline(
                limits.teardown if self.exit_is_explained else limits.end_session
            )

    def _finished(self, rank: int, message: messages.Finished) -> None:
        self.finished[rank] = message
        if len(self.finished.keys() | self.exit_codes.keys()) == self.size:
            has_threads = any(each.threads for each in self.finished.values())
            may_hang = has_threads or self.exit_is_explained
            self._shorten_deadline(self._limits.exit if may_hang else self._limits.exit_handlers)

    # One attempt

    def _begin(self, number: int) -> RunningTest:
        ranks = [RankState(rank) for rank in range(self.size)]
        self.test = test = RunningTest(number, ranks, self._now)
        self.last_test, self._owes_stop = number, False
        for rank, code in self.exit_codes.items():  # These died just before the test.
            ranks[rank].exit_code = code
        if self._is_over:
            for state in test.unfinished():
                state.stopped = True
            self._is_withdrawn |= self._run_interrupted is not None
        elif self._is_withdrawn:
            self.state = State.STOPPING
        elif (reason := self._run_interrupted) is not None:
            # The worker took its ticket before the run's end could reach it.
            self.state = State.RUNNING
            self._set_deadline(self._limits.grace, lambda: self._end_for_the_run(reason))
        else:
            self.state, limit = State.RUNNING, self._test_limits[number]
            self._set_deadline(math.inf if limit.call_only else limit.seconds, self._time_out)
        self._outputs.append(AttemptBegan(self._number, test))
        return test

    def _enter_phase(self, state: RankState, phase: str) -> None:
        is_new, state.phase = state.phase != phase, phase
        if is_new and self.test and self.state is State.RUNNING and self._run_interrupted is None:
            limit = self._test_limits[self.test.number]
            if limit.call_only:
                self._set_deadline(limit.seconds if phase == "call" else math.inf, self._time_out)
            elif phase == "setup":  # A plugin is repeating the test.
                self._set_deadline(limit.seconds, self._time_out)

    def _progress(self, rank: int, message: messages.TestProgress) -> None:
        if (test := self.test) is None:
            return
        state = test.ranks[rank]
        match message:
            case messages.Done():
                self._rank_done(test, state, message)
            case messages.AtTeardown():
                state.at_teardown, state.waits_since = True, self._now
                self._start_teardown_if_all_wait(test)
            case messages.Raised():
                state.raised = message
                self._stop_other_ranks(test)
            case messages.InterruptAck():
                state.acknowledged = True
            case messages.SharedTeardown(is_running):
                state.in_shared_teardown = is_running
            case messages.WarmChildStarts():
                state.had_warm_children = True
            case messages.Blocked():
                self._blocked(test, state, message)

    def _start_teardown_if_all_wait(self, test: RunningTest) -> None:
        unfinished = test.unfinished()
        if unfinished and all(state.at_teardown for state in unfinished):
            for state in unfinished:
                state.at_teardown = False
            if self.state is State.RUNNING:
                self._outputs.append(model.NextWanted(self._number, test.number, self._now))
            else:
                self._give((FINISH,))

    def _rank_done(self, test: RunningTest, state: RankState, done: messages.Done) -> None:
        state.done, state.waits_since = done, self._now
        state.report_data += done.reports
        if self._has_backend:
            self._rank_left_test(test)
        else:
            self.exit_is_explained |= done.interrupted or done.fault
            self._conclude(test, done.retires, awaits=bool(done.held) and not done.retires)

    def _rank_left_test(self, test: RunningTest) -> None:
        """A rank with a back end is done or dead. The gang is reused only if all went well."""
        if test.unfinished():
            self._start_teardown_if_all_wait(test)
            return
        dones = [state.done for state in test.ranks if state.done]
        sync_states = [done.sync_state for done in dones if done.sync_state]
        outcomes = (data.get("outcome") for state in test.ranks for data in state.report_data)
        self.exit_is_explained |= bool(test.interruption) or any(done.fault for done in dones)
        is_usable = len(sync_states) == self.size and in_step(sync_states)
        is_usable &= not self.exit_is_explained
        self.is_retiring |= not is_usable or "failed" in outcomes or any(d.retires for d in dones)
        if not is_usable:
            self._reply(NextAction.ABANDON)
        if len(dones) == self.size:
            self._conclude(test, self.is_retiring, awaits=is_usable)
        else:  # The test keeps its lease and locks until the dead rank's children have ended.
            self._shorten_deadline(self._limits.teardown)

    def _conclude(self, test: RunningTest, retire: bool, *, awaits: bool) -> None:
        if test.interruption and all(s.done and not s.done.interrupted for s in test.ranks):
            test.interruption = None  # It came after the test had ended in every rank.
        for state, evidence in zip(test.ranks, self.evidence, strict=True):
            if test.interruption or state.done is None:
                state.stacks = evidence.stacks
            if state.done is None:
                state.output = evidence.output
            test.out_of_memory_kill |= evidence.ran_out_of_memory
            test.note_room((state.done or evidence).room or {})
        self.evidence = [messages.ExitEvidence()] * self.size
        self.test = None
        self.is_retiring |= retire
        self._outputs.append(AttemptEnded(self._number, test, retire, awaits))
        if not self._is_over:
            self.state, self.deadline = State.IDLE, math.inf
            self._finish_if_idle()

    # Debuggers

    def _leave_out(self, seconds: float) -> None:
        """Time that any rank has spent on a debugger's prompt counts against no limit."""
        self.deadline += seconds
        if self.test:
            self.test.started += seconds

    def _left_prompt(self, rank: int) -> None:
        if rank not in self.debugging:
            return
        self.debugging.remove(rank)
        if self.test and not self.debugging:
            for state in self.test.ranks:
                state.waits_since = self._now  # A stall is counted from here.
            if self._owes_stop:
                self._stop_other_ranks(self.test)

    # Failures

    def _rank_exited(self, rank: int, code: int) -> None:
        self.exit_codes[rank] = code
        test = self.test
        if test and not (state := test.ranks[rank]).done:
            state.exit_code, state.died_at = code, self._now
            state.stopped &= not self._died_first(test, state)
            self._stop_other_ranks(test)
            if self._has_backend:
                self._rank_left_test(test)
        elif not (test or rank in self.finished or self.exit_is_explained):
            self._kill()  # The other ranks would wait for it.
        self._left_prompt(rank)

    def _died_first(self, test: RunningTest, state: RankState) -> bool:
        """Returns whether the failures for which it was stopped came from its own death."""
        raised = [s.raised for s in test.ranks if s.raised and not s.raised.was_interrupted]
        by_sigkill = state.exit_code == -signal.SIGKILL
        we_killed = by_sigkill and not self.evidence[state.rank].killed_externally
        is_own_death = not (self._is_over or we_killed or state.acknowledged)
        return is_own_death and bool(raised) and all(each.is_secondary for each in raised)

    def _all_exited(self) -> None:
        test, self.state, self.deadline = self.test, State.EXITED, math.inf
        self.debugging.clear()
        if test and not self._is_withdrawn:
            for state in test.unfinished():
                state.exit_code = -signal.SIGKILL
            self._conclude(test, retire=True, awaits=False)
        self.test = None
        self._outputs.append(GangDown(self._number, was_testing=test is not None))

    def _withdraw(self) -> None:
        self.exit_is_explained = self._is_withdrawn = True
        self.debugging.clear()
        if not self._is_over:
            self.state = State.STOPPING if self.test else State.FINISHING
            self._set_deadline(
                self._limits.teardown if self.size == 1 else self._limits.exit, self._kill
            )

    def _end_for_the_run(self, reason: str) -> None:
        if self.test and self.state is State.RUNNING:
            self._interrupt(self.test, "signal", reason)
        elif not self.is_ready:
            self.exit_is_explained = True
            self._kill()
        elif not self.test:
            self._shorten_deadline(self._limits.teardown)

    def _stop_other_ranks(self, test: RunningTest) -> None:
        self.exit_is_explained = True
        self._owes_stop = bool(self.debugging)
        if self.state is not State.RUNNING or self.debugging:
            return
        self.state = State.STOPPING
        for state in test.still_testing():
            state.stopped = True
            self._send_interrupt(test, state.rank, "stopped, because another rank failed")
        latest = self._now + self._limits.acknowledge
        self._set_deadline(self._limits.grace, lambda: self._kill_once_all_wait(test, latest))

    def _kill_once_all_wait(self, test: RunningTest, latest: float) -> None:
        """A rank that waits for another will never answer, but any other may only be slow."""
        now = self._now
        if now > latest or all(state.waiting_place(now) for state in test.still_testing()):
            self._kill_stuck_ranks(test)
        else:
            self._set_deadline(0, lambda: self._kill_once_all_wait(test, latest))

    def _time_out(self) -> None:
        assert self.test
        seconds = self._test_limits[self.test.number].seconds
        self._interrupt(self.test, "timeout", f"Timeout: still running after {seconds:g} s")

    def _blocked(self, test: RunningTest, state: RankState, message: messages.Blocked) -> None:
        state.blocked, state.blocked_at = message, self._now
        if self.debugging or not test.is_stalled(self._now, self._limits.stall):
            return
        if self.state is State.RUNNING:
            self._interrupt(test, "stall", "the ranks are out of step")
        else:  # The stall follows from a failure, which is the thing to report.
            self._shorten_deadline(0)

    def _interrupt(
        self, test: RunningTest, kind: Literal["timeout", "stall", "signal"], reason: str
    ) -> None:
        self.state = State.STOPPING
        locations = {state.rank: state.location(self._now) for state in test.ranks}
        busy = [state for state in test.ranks if not (state.done or state.at_teardown)]
        test.interruption = Interruption(kind, reason, (busy or test.ranks)[0].phase, locations)
        for state in busy:
            self._send_interrupt(test, state.rank, reason)
        # A rank that waits for another is in native code, and will not answer.
        are_stuck = self.size > 1 and all(state.waiting_place(self._now) for state in busy)
        seconds = self._limits.grace if are_stuck else self._limits.acknowledge
        self._set_deadline(seconds, lambda: self._kill_stuck_ranks(test))

    def _send_interrupt(self, test: RunningTest, rank: int, reason: str) -> None:
        self._outputs.append(messages.Send(rank, Interrupt(test.number, reason)))
        self._outputs.append(messages.SendSignal(rank, SIGNAL))

    def _kill_stuck_ranks(self, test: RunningTest) -> None:
        interruption = test.interruption
        in_teardown = interruption and interruption.phase == "teardown"
        for state in test.unfinished() if in_teardown else test.still_testing():
            if not (interruption and state.acknowledged):  # It may be cleaning up in a `finally`.
                self._outputs.append(messages.SendSignal(state.rank, signal.SIGKILL))
        self._set_deadline(self._limits.teardown, self._dump_then_kill)

    def _dump_then_kill(self) -> None:
        """Have every rank write its stacks, and then kill the gang."""
        if self.test:
            for state in self.test.ranks:
                state.stopped |= not self.test.interruption and state.exit_code is None
        elif not self.is_ready:
            self.overdue = "start"
        else:
            self.overdue = "exit" if self.finished else "wait"
        self._outputs += [messages.SendSignal(rank, SIGNAL) for rank in range(self.size)]
        self._set_deadline(self._limits.write_stacks, self._kill)

    def _kill(self) -> None:
        if not self._is_over:
            self.state = State.KILLED
            self.debugging.clear()
            self._outputs.append(messages.Kill())
            # A process that is stuck in a driver call does not die. The run goes on without it.
            self._set_deadline(self._limits.die, lambda: self._outputs.append(messages.Abandon()))

    def _shorten_deadline(self, seconds: float) -> None:
        # Giving up takes time too, and must not put off a kill that is nearer.
        if not self._is_over and self._now + seconds + self._limits.write_stacks < self.deadline:
            self._set_deadline(seconds, self._dump_then_kill)

    def _set_deadline(self, seconds: float, then: Callable[[], None]) -> None:
        self.deadline, self._at_deadline = self._now + seconds, then
