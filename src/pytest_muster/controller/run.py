"""One run under the controller, from the end of collection to the last verdict."""

from __future__ import annotations

import contextlib
import gc
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType

import pytest

from pytest_muster.compat import xdist
from pytest_muster.config.ids import bare_id
from pytest_muster.controller.dispatcher import Engine
from pytest_muster.controller.in_process import InProcess
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.reports import Sections, failed_in_call, without_running
from pytest_muster.controller.results import Results
from pytest_muster.controller.running_test import Interruption, RunningTest
from pytest_muster.controller.verdicts import Verdict
from pytest_muster.history import records
from pytest_muster.history.recorder import History
from pytest_muster.history.records import NODE, Attempt, UsageSample
from pytest_muster.protocol import messages
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.reports.terminal import Running, Terminal
from pytest_muster.scheduling.model import Task

_SLOW = 30.0
_FLUSH_EVERY = 0.25
_MOST_DEATHS = 3
_FREEZE_EVERY = 500  # verdicts
_CANNOT_LOAD_TWICE = (
    "a worker cannot load the suite, although this process has\n"
    "hint: a suite whose start takes a fixed port, a lock or a file of a fixed name cannot start "
    "twice; take that in a session fixture, with port 0 or the fixture worker_id in its name"
)
_WORDS = {"xfailed": "XFAIL", "xpassed": "XPASS", "crash": "CRASHED", "timeout": "TIMEOUT"}


class Run:
    """The engine's audience."""

    def __init__(
        self,
        session: pytest.Session,
        plan: Plan,
        results: Results,
        terminal: Terminal,
        history: History,
        *,
        is_cluster: bool,
    ) -> None:
        self._is_cluster = is_cluster
        self.is_complete = False
        self._session = session
        self._plan = plan
        self._results = results
        self._terminal = terminal
        self._history = history
        self._engine: Engine | None = None
        self._signals: list[str] = []
        self._stopping: messages.StopRun | None = None
        self._cut_short: list[str] = []
        self._flushed = 0.0
        self.runs_here = False
        self._unexpected: set[str] = set()
        self._deaths: defaultdict[int, list[str]] = defaultdict(list)  # of each test's nodes
        results.on_verdict = self._show

    def replay(self, unfinished: records.Run) -> None:
        self._results.publisher.earlier_errors(unfinished.findings)
        by_test = defaultdict(list)
        for attempt in unfinished.attempts:
            by_test[attempt.test].append(attempt)
        for test, item in enumerate(self._plan.items):
            self._results.replay(test, by_test.pop(bare_id(item), []))

    def drive(self, engine: Engine, *, without_workers: str | None = None) -> None:
        """Run every test that has no verdict. Ends as pytest's own loop would.

        `without_workers` is a reason to run the tests in this process.
        """
        self._engine = engine
        results, session = self._results, self._session
        for test in sorted(self._plan.refusals.keys() & results.awaited):
            results.refuse(test)
        try:
            without_workers = without_workers or self._run_in_workers(engine)
            if without_workers and results.awaited:
                self._run_here(without_workers)
        finally:
            self._terminal.clear()
            self._history.flush(self._cut_short)
        self.is_complete = not (results.awaited or self._cut_short)
        if engine.roster.stranded and not (self._stopping or session.shouldfail):
            session.shouldstop = session.shouldstop or "no node was left that could run some tests"
        stop = self._stopping
        reason = stop.reason if stop else str(session.shouldfail or session.shouldstop)
        results.conclude(reason.partition("\n")[0])
        if stop and stop.kind == "exit":
            pytest.exit(stop.reason, stop.exit_code)
        if stop and stop.kind == "interrupt":
            raise session.Interrupted(stop.reason)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop or results.tally.not_run:
            raise session.Interrupted(session.shouldstop or "some tests did not run")

    def _run_in_workers(self, engine: Engine) -> str | None:
        """Returns why the rest has to run in this process, if it has."""
        results, session = self._results, self._session
        tasks = [results.first_task(test) for test in self._plan.tasks if test in results.awaited]
        with self._catching_signals():
            if tasks and not (session.shouldfail or session.shouldstop):
                engine.submit(tasks)
            engine.run(until=lambda: bool(self._signals))
            if self._signals:
                self._interrupt(engine)
        if engine.cannot_start is None or self._stopping:
            return None
        if self._is_cluster:  # This machine may lack all that the tests need.
            reason = f"workers cannot start: {engine.cannot_start}"
            self._stopping = messages.StopRun("exit", reason, pytest.ExitCode.INTERNAL_ERROR)
            return None
        self._terminal.say(engine.cannot_start.rstrip())
        return _CANNOT_LOAD_TWICE

    def _run_here(self, reason: str) -> None:
        self.runs_here = True
        self._terminal.say(f"tests run in this process, one by one, because {reason}")
        try:
            InProcess(self._session, self._plan, self._results, self._history).run()
        except pytest.exit.Exception as stop:
            self._stopping = messages.StopRun("exit", stop.msg, stop.returncode)
        except KeyboardInterrupt:
            self._stopping = messages.StopRun("interrupt", "the run was interrupted")

    def _interrupt(self, engine: Engine) -> None:
        reason = f"the run received {self._signals[0]}"
        self._stopping = messages.StopRun("interrupt", reason)
        self._results.may_retry = False
        self._terminal.say(f"{reason}; stopping tests, which a second signal kills at once")
        engine.interrupt(f"Interrupted: {reason}")
        engine.run(until=lambda: len(self._signals) > 1)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: FrameType | None) -> None:
            self._signals.append(signal.Signals(number).name)

        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                    earlier = signal.getsignal(number)
                    if earlier is not None and (
                        earlier != signal.SIG_IGN or number != signal.SIGHUP
                    ):
                        undo.callback(signal.signal, number, signal.signal(number, note))
            yield

    def _stop_if_due(self) -> None:
        session = self._session
        if self._results.may_retry and (self._stopping or session.shouldfail or session.shouldstop):
            assert self._engine
            self._results.may_retry = False
            self._engine.stop()

    def _show(self, item: pytest.Item, attempt: Attempt, is_flaky: bool) -> None:
        nodes = dict(attempt.properties).get(NODE)
        name = f"{item.nodeid} on {nodes}" if nodes else item.nodeid
        if not attempt.final:
            shared = "ran out of memory beside other tests; it will run again, alone"
            detail = shared if attempt.cause == "contention" else attempt.message
            self._terminal.retry(attempt.duration, name, detail)
            return
        if len(self._results.awaited) % _FREEZE_EVERY == 1 and not self.runs_here:
            # pytest keeps every report, and each full collection would go through them all again.
            gc.collect(1)
            gc.freeze()
        failed = attempt.outcome in ("failed", "error")
        word = _WORDS.get(attempt.cause if failed else attempt.outcome, attempt.outcome.upper())
        self._terminal.verdict(
            "FLAKY" if is_flaky else word, attempt.duration, name, attempt.message
        )

    def test_began(self, execution: RunningTest) -> None:
        execution.slow_after = min(_SLOW, self._plan.limit(execution.test).seconds / 2)

    def test_ended(
        self, execution: RunningTest, views: list[xdist.NodeStub], recipe: StartRecipe
    ) -> None:
        assert self._engine
        self._excuse_if_preempted(execution)
        if execution.was_cut_short:
            self._cut_short.append(bare_id(self._plan.items[execution.test]))
        if again := self._results.judge(execution, views, recipe):
            self._engine.submit([again])
        self._stop_if_due()

    def _excuse_if_preempted(self, execution: RunningTest) -> None:
        """Slurm and systemd signal every process of a job. Dying of that is not a crash."""
        deaths = {-signal.Signals[name] for name in self._signals}
        killed = next((run for run in execution.ranks if run.exit_code in deaths), None)
        if killed and not execution.alarm:
            reason = f"Interrupted: the run received {self._signals[0]}"
            places = {run.rank: "" for run in execution.ranks}
            execution.alarm = Interruption("signal", reason, killed.phase, places)

    def test_failed_to_start(self, test: int, reason: str) -> None:
        reports = without_running(self._plan.items[test], "failed", reason)
        self._results.settle(test, Verdict(reports))
        self._stop_if_due()

    def test_lost(self, task: Task, node: str, others_left: int) -> Task | None:
        item, deaths = self._plan.items[task.test], self._deaths[task.test]
        deaths.append(node)
        # Chance can kill two nodes under a test. It gets a third only if that is not the last.
        was_alone = task.demand.shape.retry and task.demand.shape.exclusive
        if was_alone and len(deaths) >= (_MOST_DEATHS if others_left > 1 else _MOST_DEATHS - 1):
            reason = (
                f"{len(deaths)} nodes died while they ran this test, "
                f"the last with no other test on it: {', '.join(deaths)}"
            )
            self._results.settle(task.test, Verdict(failed_in_call(item, reason), "crash"))
            self._stop_if_due()
            return None
        self._terminal.retry(0, item.nodeid, f"node {node} died; it will run again, alone")
        again = self._plan.again(task.test, alone=True)
        again.losses = task.losses
        return again

    def worker_failed(
        self, name: str, headline: str, evidence: Sections, *, after_test: bool = False
    ) -> None:
        self._terminal.say(headline)
        is_aftermath = after_test and not self._signals  # which may be what killed it
        self._results.publisher.worker_error(name, headline, evidence, is_aftermath=is_aftermath)
        self._stop_if_due()

    def worker_said(self, message: object) -> None:
        match message:
            case messages.StopRun("fail", reason):
                self._session.shouldfail = reason
            case messages.StopRun():
                self._stopping = self._stopping or message
            case messages.Recorded():
                self._results.publisher.recorded(message)
            case messages.Finished():
                self._results.publisher.warnings(message.warnings)
            case messages.Ready(unexpected) if set(unexpected) - self._unexpected:
                self._unexpected.update(unexpected)
                headline = "a worker collected tests that the controller did not, so they never run"
                self.worker_failed("collection", headline, [("tests", "\n".join(unexpected))])
        self._stop_if_due()

    def show_output(self, text: str) -> None:
        self._terminal.show_output(text)

    def say(self, text: str) -> None:
        self._terminal.say(text)

    def measured(self, reading: UsageSample) -> None:
        self._history.record_usage(reading)

    def tick(self, now: float, running: list[RunningTest]) -> None:
        items = self._plan.items
        for execution in running:
            if now - execution.started > execution.slow_after:
                self._terminal.slow(execution.slow_after, items[execution.test].nodeid)
                execution.slow_after *= 4
        self._terminal.refresh(
            now,
            [Running(each.worker, now - each.started, items[each.test].nodeid) for each in running],
        )
        if now - self._flushed > _FLUSH_EVERY:
            self._flushed = now
            self._history.flush(
                [*self._cut_short, *(bare_id(items[each.test]) for each in running)]
            )
