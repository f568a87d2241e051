"""The user's side of a debugger's prompt: the keyboard, and a screen that nothing else writes to.

It uses only the standard descriptors, since the controller may have no controlling terminal.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_muster.history.origin import is_in_ci
from pytest_muster.processes import memo
from pytest_muster.startup.preloading import flush

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_MOST_UNANSWERED = 2  # One more Ctrl-C is for the run, as the debugger is stuck in native code.
_INPUT_MODES, _LOCAL_MODES, _SPECIAL_KEYS = 0, 3, 6  # positions in a terminal's settings


class Console:
    """Owns the terminal's settings, this process's output and its signals, while it is open."""

    def __init__(self, keyboard: int) -> None:
        self.signals: list[int] = []  # `close` raises these again, with the terminal restored.
        self.has_had_input = False
        self.is_attended = os.isatty(keyboard) and not is_in_ci()
        self.passes_keys = self.is_attended and os.isatty(1)  # Otherwise it passes whole lines.
        self._keyboard = keyboard
        self._screen = 1
        self._undo = contextlib.ExitStack()
        self._usual_settings: list[Any] = []
        self._raw_settings: list[Any] = []
        self._pause: Any = None  # The usual handler of Ctrl-Z also stops the workers and the clock.
        self._unread = b""
        self._has_ended = self._is_interrupted = self._is_mid_line = False
        self._unanswered = 0

    def open(self) -> None:
        self._unanswered, self._is_interrupted = 0, False
        for number in _ENDING_SIGNALS:
            self._handle(number, self._signalled)
        _flush()
        self._hold_back(2)
        self._screen = self._hold_back(1)
        self._undo.callback(self.end_line)
        self._undo.callback(_flush)
        if self.passes_keys:
            with contextlib.suppress(termios.error):  # The terminal has hung up.
                self._usual_settings = termios.tcgetattr(self._keyboard)
                self._undo.callback(self._set, self._usual_settings)
                self._pause = signal.getsignal(signal.SIGTSTP)
                self._handle(signal.SIGTSTP, self._suspend)
                self._make_raw()

    def close(self) -> None:
        self._undo.close()
        while self.signals:
            signal.raise_signal(self.signals.pop(0))

    @property
    def size(self) -> tuple[int, int]:
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(self._screen)
            return columns, rows
        return 0, 0

    def write(self, data: bytes) -> None:
        if data:
            self._unanswered, self._is_mid_line = 0, not data.endswith(b"\n")
            _write_all(self._screen, data)

    def end_line(self) -> None:
        if self._is_mid_line:
            self._is_mid_line = False
            _write_all(self._screen, b"\n")

    def take_interruption(self) -> bool:
        """Returns whether Ctrl-C has been pressed for the debugger."""
        was_pressed, self._is_interrupted = self._is_interrupted, False
        return was_pressed

    def take_keys(self) -> bytes | None:
        """Returns None once the terminal has hung up."""
        with contextlib.suppress(termios.error):
            if termios.tcgetattr(self._keyboard) != self._raw_settings:
                self._make_raw()  # The shell has had the terminal, after Ctrl-Z.
        self._read()
        keys, self._unread = self._unread, b""
        return None if self._has_ended else keys

    def take_line(self) -> str | None:
        """Returns None if no whole line has come yet, and nothing at the end of the input."""
        if b"\n" not in self._unread:
            self._read()
        if b"\n" not in self._unread and not self._has_ended:
            return None
        line, end, self._unread = self._unread.partition(b"\n")
        self._has_ended &= not self.is_attended  # More can be typed after Ctrl-D.
        return (line + end).decode(errors="replace")

    def give_up_on_input(self) -> None:
        self._has_ended = True

    def _read(self) -> None:
        poll = select.poll()
        poll.register(self._keyboard, select.POLLIN)
        if self._has_ended or not poll.poll(0):
            return
        try:
            data = os.read(self._keyboard, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._unread += data
        self._has_ended = not data
        self.has_had_input |= bool(data)

    def _make_raw(self) -> None:
        """The debugger's own terminal edits and echoes. Ctrl-C and Ctrl-Z stay signals."""
        settings = termios.tcgetattr(self._keyboard)
        settings[_INPUT_MODES] &= ~termios.ICRNL
        settings[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO | termios.IEXTEN)
        settings[_SPECIAL_KEYS][termios.VMIN], settings[_SPECIAL_KEYS][termios.VTIME] = 1, 0
        self._set(settings)
        self._raw_settings = termios.tcgetattr(self._keyboard)

    def _set(self, settings: list[Any]) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(self._keyboard, termios.TCSANOW, settings)

    def _hold_back(self, descriptor: int) -> int:
        """Keep what is written here, by any plugin, for later. Returns the real destination."""
        real, held = os.dup(descriptor), memo.nameless_file()
        os.dup2(held, descriptor)

        def release() -> None:
            os.dup2(real, descriptor)
            os.close(real)
            with open(held, "rb") as file:
                file.seek(0)
                while data := file.read(1 << 16):
                    _write_all(descriptor, data)

        self._undo.callback(release)
        return real

    def _handle(self, number: int, handler: Callable[[int, FrameType | None], None]) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(number) not in (None, signal.SIG_IGN):
            self._undo.callback(signal.signal, number, signal.signal(number, handler))

    def _suspend(self, number: int, frame: FrameType | None) -> None:
        """Not every shell restores the terminal when a job stops."""
        self._set(self._usual_settings)
        signal.signal(number, self._pause)
        signal.raise_signal(number)
        signal.signal(number, self._suspend)

    def _signalled(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.passes_keys and self._unanswered < _MOST_UNANSWERED:
            self._unanswered += 1
            self._is_interrupted = True
        else:
            self.signals.append(number)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        flush(stream)


def _write_all(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # The reader is gone.
        while data:
            data = data[os.write(descriptor, data) :]
