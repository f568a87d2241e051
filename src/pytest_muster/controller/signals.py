"""The signals that end a run, which must not end it before its reports are written."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any

from pytest_muster.util.clock import monotonic

# `muster run` allows 60 s from the first signal, and stopping the tests takes a part of those.
_SECONDS_TO_REPORT = 30.0
_SECONDS_TO_INSIST = 2.0  # A Ctrl-C that comes sooner belongs to the same burst.


class EndingSignals:
    """Owns the handlers of SIGINT, SIGTERM and SIGHUP, and adds each one's name to `received`."""

    def __init__(self, received: list[str]) -> None:
        self._received = received
        self._usual: dict[int, Any] = {}
        self._reporter: int | None = None  # the pid, once only the reports are left
        self._timer: threading.Timer | None = None
        self._held_since: float | None = None
        self._is_overdue = False

    def catch(self) -> None:
        if self._usual or threading.current_thread() is not threading.main_thread():
            return
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            earlier = signal.getsignal(number)
            is_under_nohup = number == signal.SIGHUP and earlier == signal.SIG_IGN
            if earlier is not None and not is_under_nohup:
                self._usual[number] = signal.signal(number, self._note)

    def hold_for_reports(self) -> None:
        """The run is about to end anyway, so a signal now acts only if a plugin hangs."""
        self._reporter = os.getpid()
        self.catch()

    def release(self) -> None:
        while self._usual:
            signal.signal(*self._usual.popitem())
        if self._timer and self._reporter == os.getpid():
            self._timer.cancel()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._reporter is None:
            self._received.append(signal.Signals(number).name)
        elif self._reporter != os.getpid() or self._may_act(number):  # A plugin may have forked.
            self.release()
            signal.raise_signal(number)
        elif self._timer is None:
            self._held_since = monotonic()
            self._timer = threading.Timer(_SECONDS_TO_REPORT, self._send_again, [number])
            self._timer.daemon = True
            with contextlib.suppress(RuntimeError):  # The limit on processes allows no thread.
                self._timer.start()

    def _may_act(self, number: int) -> bool:
        """The timer may have no thread, and a person at a plugin's prompt will not wait for it."""
        if self._held_since is None:
            return False
        limit = _SECONDS_TO_INSIST if number == signal.SIGINT else _SECONDS_TO_REPORT
        return self._is_overdue or monotonic() - self._held_since >= limit

    def _send_again(self, number: int) -> None:
        self._is_overdue = True
        if main := threading.main_thread().ident:
            signal.pthread_kill(main, number)
