"""Runs a job's steps in turn. Whenever it is killed, the reports on disk tell the truth."""

from __future__ import annotations

import dataclasses
import math
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_muster.history.records import CASE
from pytest_muster.reports.junit.suites import write_error_report, write_report
from pytest_muster.tools.ci import outcomes, plugin
from pytest_muster.tools.ci.launcher import Launcher
from pytest_muster.tools.ci.outcomes import Outcome
from pytest_muster.tools.ci.plan import Step

_UNFINISHED = "muster run was killed, or is still going; `muster report` has the verdicts so far"


class Runner:
    def __init__(self, folder: Path, stage: str, say: Callable[[str], None], output: int) -> None:
        """Reports go to `folder`, and what pytest prints to the descriptor `output`."""
        self.was_interrupted = False
        self._folder = folder
        self._stage = stage
        self._say = say
        self._output = output

    def run(
        self, steps: Sequence[Step], whole: Path | None, properties: Mapping[str, str]
    ) -> list[Outcome]:
        """An OSError is a failure to write a report."""
        # First of all, or a job that is killed would leave the green reports of the last one.
        if whole and not (whole.is_fifo() or whole.is_char_device()):
            write_error_report(whole, "run", _UNFINISHED)
        for step in steps:
            self._file(step, outcomes.never_ran(self._name(step), "the job did not get this far"))
        results = []
        with tempfile.TemporaryDirectory(prefix="muster-job-") as scratch:
            launcher = Launcher(Path(scratch), self._output)
            for number, step in enumerate(steps, 1):
                if launcher.signals:
                    reason = f"the job received {launcher.signals[0].name}"
                    outcome = outcomes.never_ran(self._name(step), reason)
                elif skip_reason := step.case.skip_reason:
                    outcome = outcomes.skipped(self._name(step), skip_reason)
                else:
                    title = f"case {number}/{len(steps)}: {step.case.name}"
                    self._say(f"{title} ({step.note})" if step.note else title)
                    outcome = self._run(step, launcher, Path(scratch, str(number)), properties)
                self._file(step, outcome)
                results.append(outcome)
            self.was_interrupted = bool(launcher.signals)
        if whole:
            write_report([suite for outcome in results for suite in outcome.suites], whole)
        return results

    def _run(
        self, step: Step, launcher: Launcher, draft: Path, properties: Mapping[str, str]
    ) -> Outcome:
        write_error_report(self._folder / step.report_name, self._name(step), _UNFINISHED)
        orders = dataclasses.replace(
            step.orders, properties={**step.orders.properties, **properties}
        )
        command = [sys.executable, "-m", "pytest", "-p", "muster", "-p", plugin.__name__]
        command += ["--muster", *step.arguments, f"--junitxml={draft}"]
        ending = launcher.run(command, orders.as_variables(), step.case.time_limit or math.inf)
        return outcomes.ended(self._name(step), ending, draft)

    def _name(self, step: Step) -> str:
        return f"{self._stage}/{step.case.name}" if self._stage else step.case.name

    def _file(self, step: Step, outcome: Outcome) -> None:
        for suite in outcome.suites:
            suite.properties.append((CASE, step.case.name))
        write_report(outcome.suites, self._folder / step.report_name)
