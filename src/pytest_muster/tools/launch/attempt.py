"""Watches one start of all ranks until their processes are gone, and explains a failure."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from pytest_muster.frameworks.failures import looks_secondary
from pytest_muster.machine.gpus import Driver, GpuError
from pytest_muster.machine.usage import gpu_share, proportional_ram, ram
from pytest_muster.processes import mpi_segments, tree
from pytest_muster.processes.output import Follower
from pytest_muster.processes.reaper import Exited
from pytest_muster.processes.supervisor import GangProcesses, Gone, Supervisor
from pytest_muster.tools.launch.inside.sitecustomize import STACKS_SIGNAL
from pytest_muster.tools.launch.request import LaunchRequest
from pytest_muster.tools.launch.results import AttemptLog, RankResult
from pytest_muster.util.clock import monotonic
from pytest_muster.util.text import name_ranks

_POLL_SECONDS = 0.02
_ROOT_CAUSE_SECONDS = 2.0  # the wait for a real failure, after a rank has only lost a peer
_STACKS_SECONDS = 2.0
_EXIT_SECONDS = 5.0
_KILL_SECONDS = 12.0
_REST_FACTOR = 10  # The sampler rests this many times as long as a sample took.
_LONGEST_REST = 0.5
_MOST_LOGS = 8


class LaunchAttempt:
    """Owns the state of the ranks: which have failed, when to stop the others, and how they ended.

    Exits come from the gang's reaper. Everything else comes from the journal, a file to which
    `sitecustomize` and the rank wrapper append events.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        gang: GangProcesses,
        logs: dict[int, AttemptLog],
        journal: Path,
        driver: Driver | None,
        echo: Callable[[bytes], None] | None,
        is_direct: bool,  # False if the gang's only process is another launcher
    ) -> None:
        self.ranks = {number: RankResult(number, log) for number, log in logs.items()}
        self.logs, self._first_log = logs, next(iter(logs.values()))
        self.raised: dict[int, str] = {}
        self.stopped: list[int] = []
        self.timed_out = False
        self.launcher_code: int | None = None
        # Failed ranks are kept in order. The value is True if another failure caused this one.
        self._failures: dict[int, bool] = {}
        self._is_stopping = self._is_gone = False
        self._aborted: set[int] = set()  # Another launcher ended these, so they have no status.
        self._pids: dict[int, int] = {}
        self._supervisor, self._gang, self._is_direct = supervisor, gang, is_direct
        self._journal, self._unread = Follower(journal), ""
        self._sampler = PeakSampler(self.ranks, driver)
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
                self._wait(lambda: not all(self._failures.values()), _ROOT_CAUSE_SECONDS)
            self._stop(grace)
        finally:
            self._end()

    def _running(self) -> list[int]:
        unknown = [number for number, rank in self.ranks.items() if rank.exit_code is None]
        return [number for number in unknown if number not in self._aborted]

    def _take_stacks(self) -> None:
        sizes = {rank: self.logs[rank].size() for rank in self._running() if rank in self._pids}
        for rank in sizes:
            tree.send_signal(self._pids[rank], STACKS_SIGNAL)

        def has_answered(rank: int) -> bool:
            # Stacks arrive a few bytes at a time, and the script's own frame comes last.
            return " in <module>" in self.logs[rank].since(sizes[rank])

        self._wait(lambda: all(map(has_answered, sizes.keys() & self._running())), _STACKS_SECONDS)
        self._wait(lambda: False, 0.1)  # The last lines may still be on their way.

    def _stop(self, grace: float) -> None:
        self._is_stopping = True
        if self._is_gone:
            return
        # Ranks that raised are exiting already, and a signal would replace their exit status.
        self.stopped = [rank for rank in self._running() if rank not in self.raised]
        for number, seconds in (signal.SIGTERM, grace), (signal.SIGKILL, 1.0):
            self._signal(self.stopped, number)
            self._wait(lambda: not set(self.stopped) & set(self._running()), seconds)
        self._wait(lambda: not self.raised.keys() & self._running(), _EXIT_SECONDS)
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
            # When we hang up, the reaper kills everything below it and then exits.
            self._gang.reaper.socket.shutdown(socket.SHUT_WR)
        self._wait(lambda: False, _KILL_SECONDS)
        self._journal.close()
        for log in self.logs.values():
            log.close()
        while echo and (output := self._first_log.read_new()):
            echo(output)

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Return False if the time ran out. The wait also ends when no process is left."""
        return self._wait_until(is_done, monotonic() + seconds)

    def _wait_until(self, is_done: Callable[[], bool], deadline: float) -> bool:
        is_late = False
        while not (self._is_gone or is_done()):
            if is_late:
                return False
            # One more poll follows the deadline, because this process may have been held up.
            is_late = monotonic() >= deadline
            self._poll()
        return True

    def _poll(self) -> None:
        polled = self._supervisor.poll(_POLL_SECONDS)
        messages = [message for gang, _, message in polled if gang is self._gang]
        # The journal is read after the poll, so that a rank's events precede its exit.
        self._read_journal()
        for message in messages:
            if isinstance(message, Gone):
                self._is_gone = True
            elif isinstance(message, Exited) and self._is_direct:
                self._exited(list(self.ranks)[message.rank], message.code)
            elif isinstance(message, Exited) and not self._is_stopping:
                self.launcher_code = message.code
        running = self._running() & self._pids.keys()
        self._sampler.sample({rank: self._pids[rank] for rank in running})
        if self._echo and (output := self._first_log.read_new()):
            self._echo(output)

    def _read_journal(self) -> None:
        *lines, self._unread = (self._unread + self._journal.read()).split("\n")
        for rank, event, detail in map(json.loads, lines):
            if event == "started":
                self._pids[rank] = detail
            elif event == "peak":
                _note_memory(self.ranks[rank], detail)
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
            # Other launchers stop the remaining ranks with SIGTERM, which is not the root cause.
            was_stopped = not self._is_direct and code == -signal.SIGTERM
            self._failed(rank, self.logs[rank].last_lines(3), was_stopped)

    def _failed(self, rank: int, message: str, was_stopped: bool = False) -> None:
        if not self._is_stopping:
            self._failures.setdefault(rank, was_stopped or looks_secondary(message))


def _note_memory(rank: RankResult, size: int) -> None:
    rank.peak_memory_bytes = max(size, rank.peak_memory_bytes or 0)


class PeakSampler:
    """Samples the memory of ranks from outside, and keeps the peaks in their results."""

    def __init__(self, ranks: Mapping[int, RankResult], driver: Driver | None) -> None:
        self._ranks = ranks
        self._driver = driver
        self._due = 0.0

    def sample(self, pids: Mapping[int, int]) -> None:
        if (began := monotonic()) < self._due:
            return
        try:
            figures = list(map(self._driver.usage, self._driver.gpus)) if self._driver else []
        except GpuError:
            figures = []
        for number, pid in pids.items():
            rank, others = self._ranks[number], tree.descendants(pid)
            if own := ram(pid):
                _note_memory(rank, max(own.peak, own.now + sum(map(proportional_ram, others))))
            # Zero counts as unknown, because in a container the driver may list the host's pids.
            if held := sum(gpu_share(each, {pid, *others}) or 0 for each in figures):
                rank.peak_gpu_memory_bytes = max(held, rank.peak_gpu_memory_bytes or 0)
        self._due = monotonic() + min(_LONGEST_REST, (monotonic() - began) * _REST_FACTOR)


def explain(attempt: LaunchAttempt, request: LaunchRequest, launcher_log: AttemptLog) -> str | None:
    """Say why the attempt failed. Return None only if every rank is known to have exited with 0."""
    unknown = [number for number, rank in attempt.ranks.items() if rank.exit_code is None]
    if (culprit := attempt.culprit) is not None:
        headline, shown = _describe_failure(attempt, culprit), [culprit]
    elif attempt.timed_out:
        headline, shown = f"timed out after {request.timeout:g} s", attempt.stopped
    elif attempt.launcher_code:
        headline, shown = f"{request.launcher} {tree.describe_exit(attempt.launcher_code)}", unknown
    elif unknown:
        headline, shown = f"no exit status came from {name_ranks(unknown)}", unknown
    else:
        return None
    if attempt.stopped:
        headline += f"; stopped {name_ranks(attempt.stopped)}"
    sections = {f"rank {rank}": attempt.logs[rank].last_lines() for rank in shown[:_MOST_LOGS]}
    if culprit is None:
        sections[request.launcher or "the launcher"] = launcher_log.last_lines()
    evidence = [f"--- last lines of {who} ---\n{text}" for who, text in sections.items() if text]
    return "\n".join([headline, *evidence, f"logs: {request.log_dir.absolute()}"])


def _describe_failure(attempt: LaunchAttempt, number: int) -> str:
    rank = attempt.ranks[number]
    who = f"rank {number}" if rank.gpu is None else f"rank {number} (GPU {rank.gpu})"
    if number not in attempt.raised:
        return f"{who} {tree.describe_exit(rank.exit_code or 0)}"
    error = attempt.raised[number].splitlines()[0].removesuffix(": ")[:200]
    if rank.exit_code in (None, -signal.SIGKILL):
        return f"{who} raised {error}, and was killed before it had exited"
    return f"{who} raised {error}, and {tree.describe_exit(rank.exit_code or 0)}"
