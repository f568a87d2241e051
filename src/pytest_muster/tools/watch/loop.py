"""Runs the tests, waits for a save or a key, and runs them again."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from pathlib import Path

from pytest_muster.tools.watch import folders, interrupts
from pytest_muster.tools.watch.changes import FileChanges
from pytest_muster.tools.watch.keyboard import Keyboard
from pytest_muster.tools.watch.run import WatchedRun
from pytest_muster.tools.watch.triggers import Triggers
from pytest_muster.util.clock import monotonic
from pytest_muster.util.text import first_few, one_line

_TICK = 0.02
_TICKS_AFTER_PROMPT = 25  # The terminal is let go for a moment between two prompts, and by Ctrl-Z.
_AFFECTED_FIRST = "--muster-affected=first"
_ADDED_BY_KEY = {"a": [_AFFECTED_FIRST], "f": [_AFFECTED_FIRST, "--lf"], "\n": [], "\r": []}
_QUIT = ("q", "\x04")
_KEYS = "a: all, f: failed, Enter: again, q: quit"


class Watch:
    """Owns the watches, the terminal and the run that is under way."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = list(arguments)
        reports = folders.reports_named_in(arguments) | folders.own_output()
        self._changes = FileChanges(folders.roots_for(arguments), reports)
        self._triggers = Triggers()
        self._keyboard = Keyboard()
        self._run: WatchedRun | None = None
        self._exit_code: int | None = None

    def until_quit(self) -> int:
        handlers = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), self._on_signal)
        handlers |= {signal.SIGQUIT: self._on_signal, signal.SIGTSTP: self._suspend}
        for number, handler in (handlers | {signal.SIGWINCH: self._on_resize}).items():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
        added: list[str] = []
        try:
            while self._exit_code is None:
                due = self._test(added)
                due, added = (due, []) if due else self._wait()
                if due:
                    _say(f"{_names(due)} changed")
        finally:
            self._keyboard.release()
            self._changes.close()
        return self._exit_code

    def _test(self, added: list[str]) -> list[Path]:
        """Make one run. Returns the files whose changes call for the next."""
        # The last value of an option wins, and no option may follow `--`.
        given, triggers = self._arguments, self._triggers
        end = given.index("--") if "--" in given else len(given)
        due: list[Path] = []
        self._keyboard.release()
        self._run = run = WatchedRun(["--muster-watched", *given[:end], *added, *given[end:]])
        with interrupts.held():
            try:
                goes_on = self._follow(run, due)
            finally:
                run.close(is_at_prompt=self._keyboard.is_at_prompt)
            self._take_interrupt()
        self._run = None
        self._keyboard.release()
        triggers.during_run(self._changes.take_all())
        if goes_on:
            triggers.run_cancelled()
            _say("the run was cancelled")
            return due
        due, own = triggers.run_ended()
        if own and not due:
            _say(f"no new run for what the tests seem to write: {_names(own)}")
        return due

    def _follow(self, run: WatchedRun, due: list[Path]) -> bool:
        """Add to `due` the saves that call for cancelling the run. Returns whether it goes on."""
        patience = 0
        while run.follow(_TICK):
            self._take_interrupt()
            due += self._triggers.during_run(self._changes.take())
            patience = _TICKS_AFTER_PROMPT if self._keyboard.is_at_prompt else patience - 1
            if self._exit_code is not None or (due and patience <= 0):
                return True
        return False

    def _take_interrupt(self) -> None:
        if interrupts.take(counts_ctrl_c=not self._keyboard.exists):
            self._exit_code = 128 + signal.SIGINT

    def _wait(self) -> tuple[list[Path], list[str]]:
        """Returns the files that have changed, or the arguments that a key adds."""
        began = monotonic()
        if self._exit_code is None:
            self._keyboard.listen()
            _say(f"waiting for a save ({_KEYS})" if self._keyboard.exists else "waiting for a save")
        while self._exit_code is None:
            if (key := self._keyboard.read(_TICK).lower()) in _QUIT:
                self._exit_code = 0
            changes = self._changes.take(at_once=key in _ADDED_BY_KEY)
            due = self._triggers.between_runs(changes, monotonic() - began)
            if due or key in _ADDED_BY_KEY:
                return due, _ADDED_BY_KEY.get(key, [])
        return [], []

    def _on_signal(self, number: int, frame: object) -> None:
        # Ctrl-C has reached the run too, which stops and shows what its tests were doing.
        if not (number == signal.SIGINT and self._run and self._keyboard.exists):
            self._exit_code = 128 + number

    def _suspend(self, number: int, frame: object) -> None:
        if self._run:
            self._run.wait_until_stopped()
        else:
            self._keyboard.release()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._suspend)

    def _on_resize(self, number: int, frame: object) -> None:
        if self._run:
            self._run.resize()


def _names(paths: list[Path]) -> str:
    return first_few(dict.fromkeys(map(os.path.relpath, paths)))


def _say(text: str) -> None:
    print(f"muster watch: {one_line(text)}", flush=True)
