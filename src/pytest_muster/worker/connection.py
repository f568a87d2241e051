"""A worker's ties to the controller: messages, tickets and the interrupting signal."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import process_time, sleep  # the real ones, whatever a test puts in their place
from types import FrameType
from typing import Any

import pytest

from pytest_muster.compat.pytest_internals import inside_phase
from pytest_muster.frameworks.backends.base import Backend
from pytest_muster.processes import channel
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.protocol.messages import AllGather, Blocked, Interrupt, InterruptAck, Reply
from pytest_muster.startup import code

# One that suites do not use for their own ends. It writes every thread's stack, and then
# interrupts the test if a message says so.
SIGNAL = signal.SIGRTMIN + 6 if sys.platform == "linux" else signal.SIGXCPU
_HEARTBEAT = 0.25


class Connection:
    def __init__(self, messages: int, ticket_reader: int, stacks: Path) -> None:
        self.test: int | None = None  # the one that may be interrupted
        self.interrupted = False
        self.backend: Backend | None = None
        self.pid = os.getpid()
        self._channel = Channel(adopt(messages))
        # The usual buffer holds some seventy tests' reports, and the controller reads in bulk.
        with contextlib.suppress(OSError):  # Linux cuts the size down, and macOS refuses it
            self._channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self._tickets = adopt(ticket_reader)
        self._stacks = os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._heartbeats = 0
        self._listening = False
        self._overdue: Interrupt | None = None
        self.send: Callable[[object], None] = self._channel.send
        signal.signal(SIGNAL, self._signalled)
        faulthandler.register(SIGNAL, self._stacks, chain=True)
        signal.siginterrupt(SIGNAL, True)
        self.catch_crashes()
        # Not a `threading.Thread`, which suites that look for leaked threads would find.
        mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {SIGNAL})
        self._main = threading.get_ident()
        self._has_peers = threading.Event()
        _thread.start_new_thread(self._look_out, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def catch_crashes(self) -> None:
        faulthandler.enable(self._stacks)

    def watch_for_waits(self, backend: Backend) -> None:
        self.backend = backend
        self._has_peers.set()

    def ticket(self, *, wait: bool) -> int | None:
        self._listening = True
        try:
            return channel.take_ticket(self._tickets, wait=wait)
        finally:
            self._listening = False

    def ask(self, message: object) -> Any:
        self._listening = True
        self.send(message)
        return self._reply()

    def _reply(self) -> Any:
        self._listening = True
        try:
            while not isinstance(answer := self._channel.receive()[0], Reply):
                pass  # an interruption that came too late
            return answer.value
        finally:
            self._listening = False

    def ask_within(self, message: object, seconds: float) -> Any:
        """Returns None if no answer comes in time. The controller can then send no other."""
        self.send(message)
        if not self._channel.readable(seconds):
            self._channel.socket.shutdown(socket.SHUT_RD)
            return None
        return self._reply()

    def gather(self, value: object) -> list[Any]:
        return list(self.ask(AllGather(value)))

    def end_test(self) -> None:
        """A test that was told to stop has been interrupted, even if it ran on to its end.

        One that had stopped its own process, for instance, may end before the signal is handled.
        """
        self._read_interruptions()
        self.interrupted |= self._overdue is not None and self._overdue.test == self.test

    def _read_interruptions(self) -> None:
        self._listening = True  # or a second signal could take the message that we are to wait for
        try:
            while self._channel.readable():
                # An early worker that hangs while it loads has its assignment waiting here.
                if isinstance(message := self._channel.receive()[0], Interrupt):
                    self._overdue = message
        finally:
            self._listening = False

    def _signalled(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        self._heartbeats += 1
        signal.siginterrupt(SIGNAL, True)  # faulthandler resets this each time
        if self._listening or os.getpid() != self.pid:
            return
        self._read_interruptions()
        # Outside a phase the exception would end pytest, and in our code it could cut a message.
        in_ours = frame is not None and frame.f_code.co_filename == channel.__file__
        if (
            self._overdue
            and self._overdue.test == self.test
            and inside_phase(frame)
            and not in_ours
        ):
            reason, self._overdue = self._overdue.reason, None
            self.interrupted = True
            self.send(InterruptAck())
            pytest.fail(reason)

    def _look_out(self) -> None:
        """Tell when the main thread waits for other ranks.

        Even in a lone worker this thread has a use: it takes the signal, and so writes the stacks,
        when the main thread has blocked signals.
        """
        self._has_peers.wait()
        seconds, cpu = 0.0, process_time()
        while True:
            heartbeats = self._heartbeats
            # The handler runs only between bytecodes, so never during one long native call.
            if self.test is not None:
                _thread.interrupt_main(SIGNAL)  # type: ignore[arg-type]
            else:
                heartbeats = -1
            sleep(_HEARTBEAT)
            cpu, earlier_cpu = process_time(), cpu
            is_stuck = heartbeats == self._heartbeats and not self._listening
            if is_stuck and (place := self._waiting_place()):
                assert self.backend
                seconds += _HEARTBEAT
                is_idle = cpu - earlier_cpu < _HEARTBEAT / 10
                self._channel.try_send(Blocked(place, seconds, is_idle, self.backend.spins))
            else:
                seconds = 0.0

    def _waiting_place(self) -> str | None:
        frame: FrameType | None = sys._current_frames()[self._main]
        if not (self.backend and frame and self.backend.is_communicating(frame)):
            return None
        return code.describe_call(frame)
