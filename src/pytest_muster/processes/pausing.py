"""Passes Ctrl-Z on to processes in other sessions, which the terminal does not reach."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType

from pytest_muster.processes import memo, tree
from pytest_muster.util import clock

_MOST_SWEEPS = 20
_OWNERS_CLOCK = "MUSTER_CLOCK"


@functools.cache
def shared_clock() -> int:
    """Returns the descriptor by which other processes leave this one's pauses out of their time."""
    try:
        descriptor = os.open(os.environ.get(_OWNERS_CLOCK, ""), os.O_RDWR)
    except OSError:  # No program above this one pauses it.
        descriptor = memo.nameless_file()
        os.write(descriptor, clock.record_of_pauses())
    clock.share_pauses(descriptor)
    return descriptor


def share_clock_through(path: Path) -> dict[str, str]:
    """Returns the variable by which a run below this process leaves out this one's pauses."""
    path.write_bytes(clock.record_of_pauses())
    with path.open("r+b") as file:
        clock.share_pauses(file.fileno())
    return {_OWNERS_CLOCK: str(path)}


class Pauser:
    """Owns the handler of SIGTSTP, unless the program has one of its own."""

    def __init__(self, processes: Callable[[], Iterable[int]]) -> None:
        self._processes = processes
        self._pid = os.getpid()
        self.on_pause: Callable[[], None] | None = None
        self._is_postponing = self._is_due = False

    def postpone(self) -> None:
        """Do not stop until `allow` is called, since other programs wait for this one."""
        self._is_postponing = True

    def allow(self) -> None:
        self._is_postponing = False
        if self._is_due:
            self._is_due = False
            self._pause(signal.SIGTSTP, None)

    def install(self) -> None:
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTSTP, self._pause)

    def remove(self) -> None:
        if signal.getsignal(signal.SIGTSTP) == self._pause:
            with contextlib.suppress(ValueError):
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    def _pause(self, number: int, frame: FrameType | None) -> None:
        if self._is_postponing:
            self._is_due = True
            return
        is_owner, began = os.getpid() == self._pid, clock.monotonic()
        stopped: list[int] = []
        try:
            # A process may start another just before it stops.
            for _ in range(_MOST_SWEEPS if is_owner else 0):
                known = set(stopped)
                if not (running := [pid for pid in self._processes() if pid not in known]):
                    break
                stopped += running
                for pid in running:
                    tree.send_signal(pid, signal.SIGSTOP)
            if is_owner and self.on_pause:
                self.on_pause()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        finally:
            self.install()
            if is_owner:
                clock.set_back_to(began)
            for pid in reversed(stopped):  # No parent then finds its child stopped.
                tree.send_signal(pid, signal.SIGCONT)
