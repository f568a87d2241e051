"""Watches one start of all ranks until no process of theirs is left."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic

from pytest_muster.frameworks import mpi_segments
from pytest_muster.frameworks.failures import is_secondary
from pytest_muster.machine.gpus import Driver
from pytest_muster.processes import tree
from pytest_muster.processes.output import Follower
from pytest_muster.processes.reaper import Exited
from pytest_muster.processes.supervisor import GangProcesses, Gone, Supervisor
from pytest_muster.tools.launch.inside.sitecustomize import STACKS_SIGNAL
from pytest_muster.tools.launch.logs import Log
from pytest_muster.tools.launch.peaks import Peaks, note_memory
from pytest_muster.tools.launch.results import RankResult

_PERIOD = 0.02
_FOR_THE_CAUSE = 2.0  # to show, after a rank has only lost its connection to another
_FOR_STACKS = 2.0
_TO_EXIT_AFTER_RAISING = 5.0
_TO_DIE = 12.0


class Attempt:
    def __init__(
        self,
        supervisor: Supervisor,
        gang: GangProcesses,
        logs: dict[int, Log],
        journal: Path,
        driver: Driver | None,
        *,
        is_direct: bool,  # or else the gang is another launcher
        echo: Callable[[bytes], None] | None,
    ) -> None:
        self.ranks = {number: RankResult(number, log) for number, log in logs.items()}
        self.logs = logs
        self.raised: dict[int, str] = {}
        self.stopped: list[int] = []
        self.timed_out = False
        self.launcher_code: int | None = None
        self._failures: dict[int, bool] = {}  # in order; whether each only echoes another
        self._is_stopping = self._is_gone = False
        self._aborted: set[int] = set()  # by another launcher, so they have no status of their own
        self._pids: dict[int, int] = {}
        self._supervisor, self._gang, self._is_direct = supervisor, gang, is_direct
        self._journal, self._unread = Follower(journal), ""
        self._peaks = Peaks(self.ranks, driver)
        self._echo = echo

    @property
    def culprit(self) -> int | None:
        """The first rank to fail, unless it only noticed the end of another."""
        return min(self._failures, key=self._failures.__getitem__, default=None)

    def run(self, deadline: float, grace: float) -> None:
        """`grace` is the time from SIGTERM to SIGKILL."""
        try:
            if not self._wait_until(lambda: bool(self._failures), deadline):
                self.timed_out = self._is_stopping = True
                self._take_stacks()
            elif self._failures:
                self._wait(lambda: not all(self._failures.values()), _FOR_THE_CAUSE)
            self._stop(grace)
        finally:
            self._end()

    def _running(self) -> list[int]:
        silent = [number for number, rank in self.ranks.items() if rank.exit_code is None]
        return [number for number in silent if number not in self._aborted]

    def _take_stacks(self) -> None:
        sizes = {rank: self.logs[rank].size() for rank in self._running() if rank in self._pids}
        for rank in sizes:
            tree.send_signal(self._pids[rank], STACKS_SIGNAL)

        def has_answered(rank: int) -> bool:
            # Stacks come a few bytes at a time, and that of the script is the last.
            return " in <module>" in self.logs[rank].since(sizes[rank])

        self._wait(lambda: all(map(has_answered, sizes.keys() & self._running())), _FOR_STACKS)
        self._wait(lambda: False, 0.1)  # for the rest of what they have begun to write

    def _stop(self, grace: float) -> None:
        self._is_stopping = True
        if self._is_gone:
            return
        # Those that raised are on their way out, and are to keep their own exit status.
        self.stopped = [rank for rank in self._running() if rank not in self.raised]
        for number, seconds in (signal.SIGTERM, grace), (signal.SIGKILL, 1.0):
            self._signal(self.stopped, number)
            self._wait(lambda: not set(self.stopped) & set(self._running()), seconds)
        self._wait(lambda: not self.raised.keys() & self._running(), _TO_EXIT_AFTER_RAISING)
        self._signal(self.raised, signal.SIGKILL)
        self._wait(lambda: not self._pids.keys() & self._running(), 1.0)

    def _signal(self, ranks: Iterable[int], number: int) -> None:
        direct = dict(zip(self.ranks, self._gang.pids, strict=False)) if self._is_direct else {}
        pids = self._pids | direct
        for rank in set(ranks) & set(self._running()) & pids.keys():
            mpi_segments.unlink(pids[rank])
            for pid in pids[rank], *tree.descendants(pids[rank]):
                tree.send_signal(pid, number)

    def _end(self) -> None:
        self._is_stopping, echo, self._echo = True, self._echo, None
        with contextlib.suppress(OSError):
            # The keeper ends everything below it when we fall silent, and then hangs up.
            self._gang.reaper.socket.shutdown(socket.SHUT_WR)
        self._wait(lambda: False, _TO_DIE)
        self._journal.close()
        for log in self.logs.values():
            log.close()
        while echo and (news := next(iter(self.logs.values())).news()):
            echo(news)

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """False if the time ran out. It also ends when no process is left."""
        return self._wait_until(is_done, monotonic() + seconds)

    def _wait_until(self, is_done: Callable[[], bool], deadline: float) -> bool:
        is_late = False
        while not (self._is_gone or is_done()):
            if is_late:
                return False
            # Before listening: this process may have been held up while the news was waiting.
            is_late = monotonic() >= deadline
            self._listen()
        return True

    def _listen(self) -> None:
        polled = self._supervisor.poll(_PERIOD)
        news = [message for gang, _, message in polled if gang is self._gang]
        self._read_journal()  # after the poll, so that a rank's words precede its exit
        for message in news:
            if isinstance(message, Gone):
                self._is_gone = True
            elif isinstance(message, Exited) and self._is_direct:
                self._exited(list(self.ranks)[message.rank], message.code)
            elif isinstance(message, Exited) and not self._is_stopping:
                self.launcher_code = message.code
        self._peaks.sample({rank: self._pids[rank] for rank in self._running() & self._pids.keys()})
        if self._echo and (output := next(iter(self.logs.values())).news()):
            self._echo(output)

    def _read_journal(self) -> None:
        *lines, self._unread = (self._unread + self._journal.read()).split("\n")
        for rank, event, detail in map(json.loads, lines):
            if event == "started":
                self._pids[rank] = detail
            elif event == "peak":
                note_memory(self.ranks[rank], detail)
            elif event == "aborted":
                self._aborted.add(rank)
            elif event == "exited":
                self._exited(rank, detail)
            else:
                self.raised[rank] = detail
                self._failed(rank, detail)

    def _exited(self, rank: int, code: int) -> None:
        self.ranks[rank].exit_code = code
        if code:
            # Another launcher stops the rest by itself, and that is no cause either.
            was_stopped = not self._is_direct and code == -signal.SIGTERM
            self._failed(rank, self.logs[rank].last_lines(3), was_stopped)

    def _failed(self, rank: int, last_words: str, was_stopped: bool = False) -> None:
        if not self._is_stopping:
            self._failures.setdefault(rank, was_stopped or is_secondary(RuntimeError(last_words)))
