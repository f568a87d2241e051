"""Takes a run under the controller from the end of collection to pytest's exit code."""

from __future__ import annotations

import pytest

from pytest_muster.compat.pytest_collection import forget_new_failures
from pytest_muster.config.ids import bare_id
from pytest_muster.controller.dispatcher import Dispatcher
from pytest_muster.controller.in_process import InProcess
from pytest_muster.controller.results import Results
from pytest_muster.controller.signals import EndingSignals
from pytest_muster.protocol.messages import StopRun

_CANNOT_LOAD_TWICE = (
    "a worker cannot load the suite, although this process has\n"
    "hint: a suite whose start takes a fixed port, a lock or a file of a fixed name cannot start "
    "twice; take that in a session fixture, with port 0 or the fixture worker_id in its name"
)
_HOLDS_GPU_MEMORY = (
    "they skipped or ran out of GPU memory in a worker, and loading the suite holds some here\n"
    "hint: to keep that memory free, use the GPU only in tests and fixtures"
)


class TestLoop:
    """Stands in for pytest's own loop. It owns the signal handlers and the way the run ends."""

    def __init__(self, session: pytest.Session, dispatcher: Dispatcher, results: Results) -> None:
        self.is_complete = False
        self.ran_here = False
        self._session = session
        self._dispatcher = dispatcher
        self._results = results
        self._signals = EndingSignals(dispatcher.signals)
        session.config.add_cleanup(self._signals.release)

    def run(self, reason_against_workers: str | None) -> None:
        """Run every test that has no verdict, and then raise what pytest's own loop would."""
        results, session, dispatcher = self._results, self._session, self._dispatcher
        for test in sorted(results.plan.not_runnable.keys() & results.awaited):
            results.refuse(test)
        try:
            reason = reason_against_workers or self._run_in_workers()
            if reason and results.awaited:
                self._run_here(reason)
        finally:
            self._signals.hold_for_reports()
            results.terminal.clear()
            results.history.flush(results.cut_short)
        if results.cancelled:
            self._forget_cancelled()
        self.is_complete = not (results.awaited or results.cut_short)
        stop = dispatcher.stop_request
        if dispatcher.nodes.unplaceable and not (stop or session.shouldfail):
            session.shouldstop = session.shouldstop or "no node was left that could run some tests"
        if dispatcher.budget and dispatcher.budget.gave_up and not (stop or session.shouldfail):
            session.shouldstop = session.shouldstop or dispatcher.budget.gave_up
        reason = stop.reason if stop else str(session.shouldfail or session.shouldstop)
        # Plain pytest would have run these before the test that ended the run.
        has_gaps = any(test < dispatcher.stopped_in for test in results.awaited)
        results.conclude(reason.partition("\n")[0])
        if stop and stop.kind == "exit":
            is_too_green = has_gaps and stop.exit_code == 0
            pytest.exit(
                stop.reason, pytest.ExitCode.INTERRUPTED if is_too_green else stop.exit_code
            )
        if stop:
            raise session.Interrupted(stop.reason)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop or results.tally.not_run:
            raise session.Interrupted(session.shouldstop or "some tests did not run")

    def _forget_cancelled(self) -> None:
        plan, cancelled = self._results.plan, set(self._results.cancelled)
        items = [item for n, item in enumerate(plan.items) if plan.ids[n] in cancelled]
        forget_new_failures(self._session.config, {item.nodeid: bare_id(item) for item in items})

    def _run_in_workers(self) -> str | None:
        """Returns why the remaining tests have to run in this process, if they have."""
        dispatcher, session = self._dispatcher, self._session
        self._signals.catch()
        if not (session.shouldfail or session.shouldstop):
            dispatcher.submit(self._results.first_tasks())
        dispatcher.run()
        if dispatcher.stop_request:
            return None
        if dispatcher.cannot_start is None:
            return _HOLDS_GPU_MEMORY if self._results.left_for_this_process else None
        if self._results.plan.settings.cluster:  # This machine may lack all that the tests need.
            reason = f"workers cannot start: {dispatcher.cannot_start}"
            dispatcher.stop_request = StopRun("exit", reason, pytest.ExitCode.INTERNAL_ERROR)
            return None
        self._results.terminal.say(dispatcher.cannot_start.rstrip())
        return _CANNOT_LOAD_TWICE

    def _run_here(self, reason: str) -> None:
        self.ran_here = True
        self._signals.release()  # Only the usual handlers can interrupt a test in this process.
        self._results.terminal.say(f"tests run in this process, one by one, because {reason}")
        try:
            InProcess(self._session, self._results, self._dispatcher.budget).run()
        except pytest.exit.Exception as stop:
            self._dispatcher.stop_request = StopRun("exit", stop.msg, stop.returncode)
        except KeyboardInterrupt:
            self._dispatcher.stop_request = StopRun("interrupt", "the run was interrupted")
