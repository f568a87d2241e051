"""The ranks of one gang that are on this machine, with the files that they write."""

from __future__ import annotations

import shutil
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_muster.node.orders import ExitEvidence, News, Output, Sampled
from pytest_muster.processes import output
from pytest_muster.processes.supervisor import GangProcesses, Template
from pytest_muster.protocol.spec import OutputFiles
from pytest_muster.util.clock import monotonic

_ORDERS_TO_DIE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


@dataclass(slots=True)
class TestSample:
    """One test's time in these ranks."""

    test: int
    began: float
    ranks: set[int] = field(default_factory=set)  # that are still in it
    peaks: dict[str, float] = field(default_factory=dict)

    def is_peak(self, sample: Sampled) -> bool:
        sizes = {"": sample.descendant_memory} | {
            gpu: float("inf") if size is None else size for gpu, size in sample.gpu_memory.items()
        }
        higher = {name: size for name, size in sizes.items() if size > self.peaks.get(name, 0)}
        self.peaks |= higher
        return bool(higher)


class LocalGang:
    """Ranks go by their numbers in the whole gang."""

    def __init__(self, number: int, gang: GangProcesses, ranks: range, template: Template) -> None:
        self.number = number
        self.gang = gang
        self.ranks = ranks
        self.template = template
        self.stint: TestSample | None = None
        self.gpu_pids: set[int] = set()
        self.is_abandoned = False
        self._followers: dict[int, output.Follower] = {}
        self._signalled: dict[int, int] = {}  # the last signal to each rank, in this test

    def processes(self) -> list[int]:
        return [pid for index in range(len(self.ranks)) for pid in self.gang.processes(index)]

    def signal(self, rank: int, number: int) -> None:
        if self._signalled.get(rank) != signal.SIGKILL:
            self._signalled[rank] = number
        self.gang.signal(self.ranks.index(rank), number)

    def became_ready(self, rank: int) -> None:
        # Before that, its output is only evidence.
        self._followers[rank] = output.Follower(self._files(rank).uncaptured)

    def entered(self, rank: int, test: int) -> None:
        self.stint = self.stint or TestSample(test, monotonic())
        self.stint.ranks.add(rank)

    def left_test(self, rank: int) -> None:
        if self.stint:
            self.stint.ranks.discard(rank)
            self.stint = self.stint if self.stint.ranks else None

    def echo(self) -> Iterator[News]:
        for rank, follower in self._followers.items():
            if text := follower.read():
                yield self.number, rank, Output(text)

    def stacks_if_signalled(self, rank: int) -> ExitEvidence | None:
        if self._signalled.get(rank, signal.SIGKILL) == signal.SIGKILL:
            return None
        del self._signalled[rank]
        path = self._files(rank).stacks
        stacks = output.tail(path)
        path.write_bytes(b"")  # it may have ended just in time, and go on to other tests
        return ExitEvidence(stacks)

    def remains(self, rank: int, code: int) -> ExitEvidence:
        files = self._files(rank)
        texts = (output.tail(path) for path in (files.uncaptured, files.stdout, files.stderr))
        return ExitEvidence(
            output.tail(files.stacks),
            "\n".join(text.rstrip("\n") for text in texts if text),
            killed_externally=-code in _ORDERS_TO_DIE and self._signalled.get(rank) != -code,
        )

    def close(self) -> None:
        for follower in self._followers.values():
            follower.close()
        shutil.rmtree(self.gang.folder, ignore_errors=True)

    def _files(self, rank: int) -> OutputFiles:
        return OutputFiles.of(self.gang.folder, rank)
