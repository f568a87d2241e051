"""Runs one trial at a time, from a template or in a new interpreter, and watches from outside."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.processes import memo, tree
from pytest_muster.processes.output import tail
from pytest_muster.processes.reaper import Exited
from pytest_muster.processes.supervisor import GangProcesses, Gone
from pytest_muster.scheduling.model import Shape
from pytest_muster.startup.environment import Changes
from pytest_muster.startup.hidden import Stale
from pytest_muster.tools.why.trial_main import TargetResult, TrialSpec, TrialTestStarted
from pytest_muster.util.clock import monotonic

_SECONDS_TO_EXIT = 5.0
_SECONDS_TO_DIE = 15.0
_LONGEST_WAIT = 3600.0


class Trial(NamedTuple):
    outcome: str  # the target's: passed, failed, skipped, or "not run"
    message: str
    blocker: str | None = None  # the earlier test that crashed or hung

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"


@dataclass
class Trials:
    """Owns the processes of each trial, from its start until all of them are gone."""

    policy: StartPolicy
    target: str
    arguments: Sequence[str]
    limit_of: Callable[[str | None], float]  # seconds for a test, or for starting up
    undo: Changes  # restores the variables that the user had before the controller's were set
    count: int = 0

    def after(self, earlier: Sequence[str]) -> Trial:
        """Run the target after these tests, with the whole suite collected."""
        order, is_spawn = [*earlier, self.target], self.policy.mode == "spawn"
        return self._run(TrialSpec([*self.arguments], self.target, order, is_spawn, {}))

    def command(self, arguments: Sequence[str]) -> Trial:
        """Run pytest with exactly these arguments, as the user's shell would."""
        return self._run(TrialSpec([*arguments], self.target, None, True, self.undo))

    def _run(self, spec: TrialSpec) -> Trial:
        self.count += 1
        while (trial := self._attempt(spec)) is None:
            pass
        return trial

    def _attempt(self, spec: TrialSpec) -> Trial | None:
        """None if the trial must be repeated, because a preloaded library has turned out unfit."""
        policy, supervisor = self.policy, self.policy.templates.supervisor
        folder = supervisor.folder / str(self.count)
        folder.mkdir()
        recipe = policy.recipe_for(Shape())
        template = policy.templates.get(recipe)
        memo.write(descriptor := memo.nameless_file(), spec)
        gang = supervisor.start(template, folder, 1, [descriptor])
        os.close(descriptor)
        try:
            trial, stale = self._watch(gang, folder)
        finally:
            self._end(gang)
            shutil.rmtree(folder, ignore_errors=True)
        if stale:
            policy.avoid_stale(recipe, Shape(), stale)
            return None
        if not gang.pids and policy.recover(recipe, policy.templates.fault(template)):
            return None
        return trial

    def _end(self, gang: GangProcesses) -> None:
        """Wait until all that the trial started is gone, as it could disturb the next one."""
        supervisor = self.policy.templates.supervisor
        gang.reaper.try_send("end")
        deadline = monotonic() + _SECONDS_TO_DIE
        while gang.pids and not gang.reaper.ended and monotonic() < deadline:
            list(supervisor.poll(0.1))
        supervisor.forget(gang)

    def _watch(self, gang: GangProcesses, folder: Path) -> tuple[Trial, list[Stale]]:
        running: str | None = None
        result: TargetResult | None = None
        stale: list[Stale] = []
        cause = ""
        limit = self.limit_of(None)
        deadline = monotonic() + limit
        while not cause:
            # The clock is read first, so that every message sent before the deadline counts.
            is_late = monotonic() >= deadline
            wait = max(0, min(deadline - monotonic(), _LONGEST_WAIT))
            for _, _, event in self.policy.templates.supervisor.poll(wait):
                match event:
                    case TrialTestStarted(test):
                        running, limit = test, self.limit_of(test)
                        deadline = monotonic() + limit
                    case TargetResult(outcome):
                        result = event
                        if outcome != "failed":  # A failure is reported before its teardown.
                            deadline = monotonic() + _SECONDS_TO_EXIT
                    case Stale():
                        stale.append(event)
                    case Exited() | Gone():
                        cause = f"its process {tree.describe_exit(gang.exit_codes.get(0, 1))}"
            if is_late and not cause and monotonic() >= deadline:
                cause = f"it was still running after {limit:g} s"
        if result:
            return Trial(*result), stale
        if running == self.target:
            return Trial("failed", cause), stale
        last_line = tail(folder / "output").strip().rpartition("\n")[2]
        return Trial("not run", cause if running else f"{cause}: {last_line}", running), stale
