"""A worker's connection to the controller: its messages, reports, tickets and interruptions."""

from __future__ import annotations

import _thread
import builtins
import contextlib
import faulthandler
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from time import process_time, sleep  # These stay real, whatever a test patches.
from types import FrameType, SimpleNamespace
from typing import Any

import pytest

from pytest_muster.compat import interruption
from pytest_muster.compat.pytest_internals import abridge, abridge_sections
from pytest_muster.frameworks.backends.base import Backend
from pytest_muster.processes import channel
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.protocol.messages import (
    SIGNAL,
    AllGather,
    Blocked,
    Interrupt,
    InterruptAck,
    Phase,
    Recorded,
    Reply,
    ReportData,
    Warned,
    WorkerMessage,
    pack,
)
from pytest_muster.startup import code
from pytest_muster.worker import own_threads

_HEARTBEAT = 0.25


class Connection:
    """Owns the worker's sockets, the handler of the interrupting signal, and the watchdog."""

    def __init__(self, messages: int, ticket_reader: int, stacks: Path) -> None:
        self.test: int | None = None  # the one that may be interrupted
        self.interrupted = False
        self.backend: Backend | None = None
        self.on_interruption: Callable[[], object] = str
        self.pid = os.getpid()
        self._channel = Channel(adopt(messages))
        # The usual buffer holds some seventy tests' reports, and the controller reads in bulk.
        with contextlib.suppress(OSError):  # Linux cuts the size down, and macOS refuses it.
            self._channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self._tickets = adopt(ticket_reader)
        self._stacks = os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._heartbeats = 0
        self._listening = False
        self._interrupt: Interrupt | None = None
        signal.signal(SIGNAL, self._signalled)
        faulthandler.register(SIGNAL, self._stacks, chain=True)
        signal.siginterrupt(SIGNAL, True)
        self.catch_crashes()
        self._main = _thread.get_ident()
        own_threads.keep_receiving(SIGNAL)  # A test that blocks signals and hangs needs stacks too.
        own_threads.excuse_at_forks()

    def send(self, message: WorkerMessage) -> None:
        self._channel.send(pack(message))

    def catch_crashes(self) -> None:
        faulthandler.enable(self._stacks)

    def watch_for_waits(self, backend: Backend) -> None:
        self.backend = backend
        own_threads.start(self._watchdog, SIGNAL)

    def ticket(self, *, wait: bool) -> int | None:
        self._listening = True
        try:
            return channel.take_ticket(self._tickets, wait=wait)
        finally:
            self._listening = False

    def ask(
        self, message: WorkerMessage, timeout: float | None = None, *, in_test: bool = False
    ) -> Any:
        """Returns None if no answer comes in time. The controller can then send no other."""
        self._listening = True
        try:
            self.send(message)
            if timeout is not None and not self._channel.readable(timeout):
                self._channel.socket.shutdown(socket.SHUT_RD)
                return None
            while not isinstance(answer := self._channel.receive()[0], Reply):
                if in_test:  # Otherwise this interruption has come too late.
                    self._interrupt = answer
            return answer.value
        finally:
            self._listening = False

    def gather(self, value: object) -> list[Any]:
        return list(self.ask(AllGather(value)))

    def begin_test(self, test: int) -> None:
        self.test = test
        if self.backend:  # Another rank may have failed before this one has begun the test.
            self._read_interruptions()
            self._interrupt_test(None)

    def end_test(self) -> None:
        """A test that was told to stop has been interrupted, even if it ran on to its end.

        One that had stopped its own process, for instance, may end before the signal is handled.
        """
        self._read_interruptions()
        self.interrupted |= self._interrupt is not None and self._interrupt.test == self.test

    def _read_interruptions(self) -> None:
        self._listening = True  # A second signal must not take the message that we wait for.
        try:
            while self._channel.readable():
                # An early worker that hangs while it loads has its spec waiting here.
                if isinstance(message := self._channel.receive()[0], Interrupt):
                    self._interrupt = message
        finally:
            self._listening = False

    def _signalled(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        self._heartbeats += 1
        signal.siginterrupt(SIGNAL, True)  # faulthandler resets this each time.
        if self._listening or os.getpid() != self.pid:
            return
        self._read_interruptions()
        self._interrupt_test(frame)

    def _interrupt_test(self, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        # In our code the exception could cut a message.
        in_ours = frame is not None and frame.f_code.co_filename == channel.__file__
        if not self._interrupt or self._interrupt.test != self.test:
            return
        greenlet = interruption.waiting_greenlet()
        if in_ours or (greenlet is None and not interruption.is_safe(frame)):
            interruption.at_next_entrance(self._interrupt_test)
            return
        reason, self._interrupt = self._interrupt.reason, None
        self.interrupted = True
        self.send(InterruptAck())
        self.on_interruption()
        if greenlet is None or interruption.is_eventlet_waiting(frame):
            pytest.fail(reason)
        greenlet.throw(pytest.fail.Exception(reason))

    def _watchdog(self) -> None:
        """Tell the controller when the main thread waits for other ranks."""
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


class ReportBuffer:
    """This plugin keeps reports and warnings until the next message takes them."""

    def __init__(self, config: pytest.Config, connection: Connection) -> None:
        self.has_failures = self.test_has_failed = False
        self._config = config
        self._connection = connection
        self._reports: list[ReportData] = []
        self._first: ReportData | None = None  # of the running test
        self._sections: list[Any] = []  # of its last report
        self._warnings: list[Warned] = []
        self._subtest_failed = False

    def begin_test(self) -> None:
        self._first, self._sections, self.test_has_failed = None, [], False

    def take_reports(self) -> list[ReportData]:
        reports, self._reports = self._reports, []
        return reports

    def take_warnings(self) -> list[Warned]:
        found, self._warnings = self._warnings, []
        return found

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        self.has_failures |= report.failed
        self.test_has_failed |= report.failed
        if self._subtest_failed:
            # This is where pytest fails a test for its subtests, by a count that only we have.
            config.hook.pytest_report_teststatus(report=report, config=config)
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        if self._sections or data.get("sections"):
            self._sections = abridge_sections(data, self._sections)
        self._reports.append(abridge(data, self._first))
        self._first = self._first or data
        test = self._connection.test
        if report.failed and type(report) is not pytest.TestReport and test is not None:
            self._subtest_failed = True
            # A subtest's failure goes out at once, as the test may yet crash.
            self._connection.send(Phase(test, "call", self.take_reports()))

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        kind = warning_message.category
        bases = (base for base in kind.__mro__ if base.__module__ == builtins.__name__)
        built_in = next((base for base in bases if issubclass(base, Warning)), Warning)
        self._warnings.append(
            Warned(
                _text(warning_message.message),
                (str(kind.__module__), kind.__name__, built_in.__name__), warning_message.filename,
                warning_message.lineno, when, nodeid,
            )
        )  # fmt: skip


def _text(warning: object) -> str:
    try:
        return str(warning)
    except Exception:  # Its `__str__` is the suite's.
        return object.__repr__(warning)


class JunitForwarder:
    """Takes the calls that pytest's fixtures make on the writer of the JUnit file."""

    def __init__(self, config: pytest.Config, connection: Connection) -> None:
        self.family = config.getini("junit_family")
        self._connection = connection

    def add_global_property(self, name: str, value: object) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name parameter needs to be a string, but {type(name).__name__} given")
        self._connection.send(Recorded(None, name, str(value)))

    def node_reporter(self, test: object) -> SimpleNamespace:
        def add_attribute(name: str, value: object) -> None:
            self._connection.send(Recorded(str(test), str(name), str(value)))

        return SimpleNamespace(add_attribute=add_attribute)
