"""What is known of one execution of one test, rank by rank."""

from __future__ import annotations

from dataclasses import dataclass, field

import pytest

from pytest_muster.node.orders import Sampled
from pytest_muster.protocol.messages import Blocked, Done, Raised

_TO_BE_SURE_OF_A_STALL = 1.5


def worker_title(name: str, nodes: str) -> str:
    return f"worker {name} on {nodes}" if nodes else f"worker {name}"


@dataclass(slots=True)
class RankState:
    rank: int
    phase: str = "setup"
    reports: list[pytest.TestReport] = field(default_factory=list)
    raised: Raised | None = None
    arrived: bool = False  # it waits before teardown
    done: Done | None = None
    waits_since: float = 0.0  # when it arrived, or was done
    answered: bool = False  # an interruption has reached it
    blocked: Blocked | None = None
    blocked_at: float = 0.0
    stopped: bool = False  # by us, for another rank's failure
    exit_code: int | None = None  # if it died before it was done
    died_at: float = 0.0
    stacks: str = ""
    output: str = ""

    @property
    def has_crashed(self) -> bool:
        return self.exit_code is not None and not self.stopped

    def waiting_place(self, now: float) -> str | None:
        """Where it waits for other ranks, if it does."""
        return self.blocked.place if self.blocked and now - self.blocked_at < 1.0 else None

    def whereabouts(self, now: float) -> str:
        """Empty if it is simply still at work."""
        if self.done or self.arrived:
            return "had finished its teardown" if self.done else "had finished the test"
        place = self.waiting_place(now)
        return f"waited in {place}" if place else ""


@dataclass(slots=True)
class Interruption:
    """Why the controller interrupted a test."""

    kind: str  # "timeout", "stall" or "signal"
    reason: str
    phase: str
    whereabouts: dict[int, str]  # of each rank at that moment


@dataclass(slots=True)
class RunningTest:
    test: int
    ranks: list[RankState]
    started: float  # by the monotonic clock
    worker: str
    nodes: str = ""  # their names, in a cluster
    alarm: Interruption | None = None
    shared: bool = False  # whether other gangs were alive meanwhile
    out_of_memory_kill: bool = False
    descendant_memory: int = 0  # for each rank
    gpu_model: str = ""
    gpu_peaks: dict[str, int] | None = field(default_factory=dict)  # as sampled from outside
    slow_after: float = 0.0

    @property
    def title(self) -> str:
        return worker_title(self.worker, self.nodes)

    @property
    def interruption(self) -> Interruption | None:
        """The alarm, unless every rank had ended before it came."""
        was_in_time = self.alarm and any(not r.done or r.done.interrupted for r in self.ranks)
        return self.alarm if was_in_time else None

    @property
    def was_cut_short(self) -> bool:
        """By a signal to the run. It then has no verdict of its own, and resuming repeats it."""
        alarm = self.interruption
        return alarm is not None and alarm.kind == "signal"

    def add_sample(self, sample: Sampled) -> None:
        self.descendant_memory = max(self.descendant_memory, sample.descendant_memory)
        for gpu, share in sample.gpu_memory.items():
            if share is None:
                self.gpu_peaks = None
            elif share and self.gpu_peaks is not None:
                self.gpu_peaks[gpu] = max(share, self.gpu_peaks.get(gpu, 0))

    def peaks(self) -> tuple[int | None, tuple[int, ...] | None]:
        """A test's RAM for one rank, and its memory on each GPU that it used. None is unknown."""
        usages = [run.done.usage for run in self.ranks if run.done]
        sizes = [usage.memory for usage in usages if usage.memory is not None]
        memory = max(sizes) + self.descendant_memory if sizes else None
        if self.gpu_peaks is None or any(usage.gpu_memory is None for usage in usages):
            return memory, None
        inside: dict[str, int] = {}
        for usage in usages:
            for gpu, size in (usage.gpu_memory or {}).items():
                inside[gpu] = inside.get(gpu, 0) + size
        if not (inside or self.gpu_peaks):
            return memory, () if usages else None
        earlier = max((usage.earlier_surplus.surplus_gpu_memory for usage in usages), default=0)
        found = [
            max(inside.get(gpu, 0), self.gpu_peaks.get(gpu, 0)) for gpu in inside | self.gpu_peaks
        ]
        found.sort(reverse=True)
        return memory, (max(1, found[0] - earlier), *found[1:])

    def still_testing(self) -> list[RankState]:
        """The ranks that have yet to get to their teardown, or to a failure of their own."""
        return [
            run
            for run in self.ranks
            if run.exit_code is None
            and not (run.done or run.arrived or run.raised or run.phase == "teardown")
        ]

    def is_stalled(self, now: float) -> bool:
        """Whether some ranks have finished, and all the others wait for them."""
        unfinished = [run for run in self.ranks if not (run.arrived or run.done)]
        if self.alarm or len(unfinished) in (0, len(self.ranks)):
            return False
        since_last_arrival = now - max(run.waits_since for run in self.ranks)
        for run in unfinished:
            if not (run.blocked and run.waiting_place(now)):
                return False
            _, seconds, is_idle, spins = run.blocked
            # Ranks that spin look the same whether they wait, or work among themselves.
            patience = _TO_BE_SURE_OF_A_STALL * (6 if spins and unfinished[1:] else 1)
            if min(seconds, since_last_arrival) < patience or not (is_idle or spins):
                return False
        return True
