"""A worker's turn at the user's terminal."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any

from pytest_muster.compat import debuggers
from pytest_muster.protocol.messages import Departure, LeftPrompt, WantsLine, WantsPrompt
from pytest_muster.startup.preloading import flush
from pytest_muster.worker.connection import Connection


class Prompt:
    """Owns this process's standard streams from `enter` until `leave`."""

    def __init__(self, connection: Connection) -> None:
        self.is_entered = False
        self._connection = connection
        self._undo = contextlib.ExitStack()

    def enter(self, *, is_post_mortem: bool = False) -> bool:
        """Wait for the terminal. Returns False if the controller refuses it."""
        _flush()
        device = self._connection.ask(WantsPrompt(is_post_mortem), in_test=True)
        if device is None:
            self._connection.send(LeftPrompt("resumed"))
            return False
        self.is_entered = True
        if device:
            self._attach(device)
        stream = open(0, closefd=False) if device else _Lines(self._connection)  # noqa: SIM115
        self._undo.callback(_put_back_input, stream, sys.stdin)
        sys.stdin = stream
        return True

    def leave(self, how: Departure) -> None:
        if self.is_entered:
            self.is_entered = False
            _flush()
            self._undo.close()
            self._connection.send(LeftPrompt(how))

    def _attach(self, device: str) -> None:
        terminal = os.open(device, os.O_RDWR | os.O_NOCTTY)
        self._undo.callback(os.close, terminal)
        for descriptor in 0, 1, 2:
            with contextlib.suppress(OSError):  # A test has closed it.
                self._undo.callback(_put_back, descriptor, os.dup(descriptor), terminal)
            os.dup2(terminal, descriptor)
        debuggers.restart_libedit()
        debuggers.resize_readline(*os.get_terminal_size(terminal))


class _Lines(io.TextIOBase):
    """Input that is no terminal. Each line is asked for, so later debuggers get the rest."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        _flush()
        return str(self._connection.ask(WantsLine(), in_test=True))


def _flush() -> None:
    for stream in sys.__stdout__, sys.__stderr__:
        flush(stream)


# After `continue`, pytest's capture has taken the streams back already, and must keep them.


def _put_back(descriptor: int, saved: int, terminal: int) -> None:
    with contextlib.suppress(OSError):
        if os.path.sameopenfile(descriptor, terminal):
            os.dup2(saved, descriptor)
    os.close(saved)


def _put_back_input(ours: object, earlier: Any) -> None:
    if sys.stdin is ours:
        sys.stdin = earlier
