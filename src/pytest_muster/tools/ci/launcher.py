"""Runs one pytest at a time: passes signals on, keeps its deadline and leaves nothing behind."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic, sleep
from types import FrameType
from typing import NamedTuple

from pytest_muster.history.location import arguments_to_show
from pytest_muster.processes import tree
from pytest_muster.processes.output import Follower

GRACE = 60.0  # for pytest to stop its tests and write its report
_TIDYING = 2.0  # for the helpers of a pytest that died to remove their files
_KILLING = 10.0  # bounded, because a process that is stuck in a driver call does not die
_TICK = 0.05
_ERRORS_KEPT = 16_000


class Ending(NamedTuple):
    code: int  # negative for a signal
    seconds: float
    timed_out: bool
    errors: str  # the end of its standard error


class Launcher:
    """Takes over the stopping signals for the rest of this process's life."""

    def __init__(self, folder: Path, output: int) -> None:
        self.signals: list[signal.Signals] = []
        self._errors = folder / "errors"
        self._output = output
        # A shell makes the `tee` of `muster run > >(tee log)` a child of this process.
        self._bystanders = set(tree.children(os.getpid()))
        tree.adopt_orphans()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signals.append(signal.Signals(number))

    def run(self, command: Sequence[str], variables: Mapping[str, str], limit: float) -> Ending:
        began = monotonic()
        with self._errors.open("wb") as errors:
            # In a session of its own, or Ctrl-C would reach it twice, which means "kill at once".
            process = subprocess.Popen(
                command, env={**os.environ, **variables}, stdout=self._output, stderr=errors,
                start_new_session=True, preexec_fn=functools.partial(tree.die_with, os.getpid()),
            )  # fmt: skip
        passed_on, timed_out, kill_at, said = 0, False, math.inf, ""
        with contextlib.closing(Follower(self._errors)) as follower:
            while process.returncode is None:
                now = monotonic()
                if passed_on < len(self.signals):
                    process.send_signal(self.signals[passed_on])
                    passed_on, kill_at = passed_on + 1, min(kill_at, now + GRACE)
                elif now > kill_at:
                    process.kill()
                elif now - began > limit and kill_at == math.inf:
                    process.terminate()
                    timed_out, kill_at = True, now + GRACE
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_TICK)
                while text := _hide_passwords(follower.read(), command):
                    said = (said + text)[-_ERRORS_KEPT:]
                    with contextlib.suppress(OSError):  # after SIGHUP, the terminal is gone
                        print(text, end="", file=sys.stderr, flush=True)
        seconds = monotonic() - began
        self._end_leftovers()
        return Ending(process.returncode, seconds, timed_out, said)

    def _end_leftovers(self) -> None:
        began = monotonic()
        while monotonic() - began < _TIDYING + _KILLING:
            tree.reap()
            if not (orphans := set(tree.children(os.getpid())) - self._bystanders):
                return
            if monotonic() - began > _TIDYING:
                for orphan in orphans:
                    for pid in orphan, *tree.descendants(orphan):
                        tree.send_signal(pid, signal.SIGKILL)
            sleep(0.01)


def _hide_passwords(text: str, command: Sequence[str]) -> str:
    """pytest repeats the arguments that it does not know."""
    for word, shown in zip(command, arguments_to_show(command), strict=True):
        text = text.replace(word, shown)
    return text
