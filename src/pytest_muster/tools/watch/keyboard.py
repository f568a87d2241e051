"""The terminal between runs. During a run it has its usual settings, and only the run reads it."""

from __future__ import annotations

import contextlib
import os
import select
import termios
import time
import tty
from typing import Any


class Keyboard:
    """Owns the terminal's settings. Without a terminal, or in the background, no key ever comes."""

    def __init__(self) -> None:
        self.exists = os.isatty(0)
        self._usual: list[Any] | None = None
        self._is_listening = False
        self.release()

    def _is_ours(self) -> bool:
        try:
            return self.exists and os.tcgetpgrp(0) == os.getpgrp()
        except OSError:  # It is not the controlling terminal, so there is no job control.
            return self.exists

    def read(self, seconds: float) -> str:
        if not self._is_ours():
            time.sleep(seconds)
            return ""
        try:
            self.listen()
            if not select.select([0], [], [], seconds)[0]:
                return ""
            return os.read(0, 1).decode(errors="replace") or "q"
        except (OSError, termios.error):  # The terminal is gone.
            return "q"

    def listen(self) -> None:
        if self._is_ours() and not self._is_listening:
            self.release()
            tty.setcbreak(0, termios.TCSANOW)
            self._is_listening = True

    def release(self) -> None:
        """Restore the usual settings, also after a run that was killed with others in force."""
        self._is_listening = False
        with contextlib.suppress(termios.error):
            if self._is_ours():
                self._usual = self._usual or termios.tcgetattr(0)
                termios.tcsetattr(0, termios.TCSANOW, self._usual)

    @property
    def is_at_prompt(self) -> bool:
        """Whether the run has taken the terminal, as a debugger's prompt does."""
        with contextlib.suppress(termios.error):
            return bool(self._is_ours() and self._usual and termios.tcgetattr(0) != self._usual)
        return False
