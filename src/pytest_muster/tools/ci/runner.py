"""Runs a job's cases in turn. Whenever it is killed, the reports on disk are accurate."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_muster.history.arguments import arguments_to_show
from pytest_muster.history.records import CASE
from pytest_muster.processes import pausing
from pytest_muster.processes.child import Child
from pytest_muster.processes.output import Follower
from pytest_muster.reports.junit.suites import write_error_report, write_report
from pytest_muster.tools.ci import outcomes, plugin
from pytest_muster.tools.ci.outcomes import CaseExit, CaseOutcome
from pytest_muster.tools.ci.plan import CasePlan
from pytest_muster.tools.ci.witness import Witness
from pytest_muster.util.clock import monotonic

_SECONDS_TO_STOP = 60.0  # for pytest to stop its tests and write its report
_SECONDS_TO_TIDY = 2.0  # for the templates of a pytest that died to remove their files
_TICK = 0.05
_ERRORS_KEPT = 16_000
_UNFINISHED = "muster run was killed, or is still going; `muster report` has the verdicts so far"


class JobRunner:
    """Owns the job's reports and each case's pytest. `run` takes over the stopping signals."""

    def __init__(self, folder: Path, stage: str, say: Callable[[str], None], output: int) -> None:
        """Reports go to `folder`, and what pytest prints to the descriptor `output`."""
        self.signals: list[signal.Signals] = []  # those that the job has received
        self._folder = folder
        self._stage = stage
        self._say = say
        self._output = output

    def run(
        self, plans: Sequence[CasePlan], whole: Path | None, properties: Mapping[str, str]
    ) -> list[CaseOutcome]:
        """An OSError is a failure to write a report."""
        # These are written first, or a killed job would leave the passing reports of the last one.
        if whole and not (whole.is_fifo() or whole.is_char_device()):
            write_error_report(whole, "run", _UNFINISHED)
        for plan in plans:
            self._write(plan, outcomes.never_ran(self._name(plan), "the job did not get this far"))
        results = []
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda got, _: self.signals.append(signal.Signals(got)))
        for position, plan in enumerate(plans, 1):
            if self.signals:
                reason = f"the job received {self.signals[0].name}"
                outcome = outcomes.never_ran(self._name(plan), reason)
            elif skip_reason := plan.case.skip_reason:
                outcome = outcomes.skipped(self._name(plan), skip_reason)
            else:
                title = f"case {position}/{len(plans)}: {plan.case.name}"
                self._say(f"{title} ({plan.note})" if plan.note else title)
                outcome = self._run(plan, properties)
            self._write(plan, outcome)
            results.append(outcome)
        if whole:
            write_report([suite for outcome in results for suite in outcome.suites], whole)
        return results

    def _run(self, plan: CasePlan, properties: Mapping[str, str]) -> CaseOutcome:
        write_error_report(self._folder / plan.report_name, self._name(plan), _UNFINISHED)
        settings = replace(plan.settings, properties={**plan.settings.properties, **properties})
        scratch = Path(tempfile.mkdtemp(prefix="muster-job-"))
        draft = scratch / "report.xml"
        command = [sys.executable, "-m", "pytest", *plugin.LOADING_ARGUMENTS]
        command += ["--muster", *plan.arguments, f"--junitxml={draft}"]
        clock = pausing.share_clock_through(scratch / "pauses")
        with Child(
            command, scratch, os.environ | settings.as_variables() | clock,
            stdin=None, stdout=self._output, grace=_SECONDS_TO_TIDY,
        ) as child:  # fmt: skip
            pauser = pausing.Pauser(child.processes)
            pauser.install()
            try:
                case_exit = self._watch(child, command, plan.case.time_limit or math.inf)
            finally:
                pauser.remove()
            return outcomes.ended(self._name(plan), case_exit, draft)

    def _watch(self, child: Child, command: Sequence[str], limit: float) -> CaseExit:
        """Pass signals on to pytest, show its standard error, and stop it at the limit."""
        began = monotonic()
        passed_on, timed_out, kill_at, ended = 0, False, math.inf, None
        errors = ""
        child.wait(0)  # pytest starts first, so that it gets any signal that the witness gets.
        with (
            contextlib.closing(Follower(child.log)) as follower,
            contextlib.closing(Witness()) as witness,
        ):
            while ended is None:
                now = monotonic()
                if passed_on < len(self.signals):
                    if passed_on or not witness.also_got(self.signals[0]):
                        child.send_signal(self.signals[passed_on])
                    passed_on, kill_at = passed_on + 1, min(kill_at, now + _SECONDS_TO_STOP)
                elif now > kill_at:
                    child.send_signal(signal.SIGKILL)
                elif now - began > limit and kill_at == math.inf:
                    child.send_signal(signal.SIGTERM)
                    timed_out, kill_at = True, now + _SECONDS_TO_STOP
                ended = child.wait(_TICK)
                if text := _hide_passwords(follower.read(), command):
                    errors = (errors + text)[-_ERRORS_KEPT:]
                    with contextlib.suppress(OSError):  # After SIGHUP, the terminal is gone.
                        print(text, end="", file=sys.stderr, flush=True)
        return CaseExit(ended.code, ended.seconds, timed_out, errors)

    def _name(self, plan: CasePlan) -> str:
        return f"{self._stage}/{plan.case.name}" if self._stage else plan.case.name

    def _write(self, plan: CasePlan, outcome: CaseOutcome) -> None:
        for suite in outcome.suites:
            suite.properties.append((CASE, plan.case.name))
        write_report(outcome.suites, self._folder / plan.report_name)


def _hide_passwords(text: str, command: Sequence[str]) -> str:
    """pytest repeats the arguments that it does not know."""
    for word, shown in zip(command, arguments_to_show(command), strict=True):
        if word != shown:
            text = re.sub(rf"(?<![\w-]){re.escape(word)}(?!\w)", shown.replace("\\", r"\\"), text)
    return text
