"""What the controller knows of one attempt at a test, and of the memory that it leaves behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pytest_muster.machine.gpus import Gpu
from pytest_muster.machine.room import GPU, Level, Room
from pytest_muster.protocol.messages import Blocked, ChildKind, Done, Raised, ReportData, Sampled
from pytest_muster.scheduling.model import Retained, Shape

if TYPE_CHECKING:
    import pytest

_BLOCKED_EXPIRES = 1.0  # A rank that still waits has repeated its `Blocked` by then.


@dataclass(slots=True)
class RankState:
    """One rank's part in the attempt."""

    rank: int
    phase: str = "setup"
    report_data: list[ReportData] = field(default_factory=list)
    reports: list[pytest.TestReport] = field(default_factory=list)  # rebuilt once the test ends
    raised: Raised | None = None
    at_teardown: bool = False  # It waits for its next ticket.
    in_shared_teardown: bool = False
    had_warm_children: bool = False
    done: Done | None = None
    waits_since: float = 0.0  # when it reached its teardown, or was done
    acknowledged: bool = False  # An interruption has been raised in it.
    blocked: Blocked | None = None
    blocked_at: float = 0.0
    stopped: bool = False  # The supervisor has stopped it, so it is not to blame.
    exit_code: int | None = None  # if it died before it was done
    died_at: float = 0.0
    stacks: str = ""
    output: str = ""

    @property
    def has_crashed(self) -> bool:
        return self.exit_code is not None and not self.stopped

    def waiting_place(self, now: float) -> str | None:
        """Returns where it waits for other ranks, if it does."""
        is_current = now - self.blocked_at < _BLOCKED_EXPIRES
        return self.blocked.place if self.blocked and is_current else None

    def location(self, now: float) -> str:
        """Returns how far it has got, or nothing if it is simply still at work."""
        if self.done or self.at_teardown:
            return "had finished its teardown" if self.done else "had finished the test"
        place = self.waiting_place(now)
        return f"waited in {place}" if place else ""


@dataclass(slots=True)
class Interruption:
    """Why the controller interrupted a test."""

    kind: Literal["timeout", "stall", "signal"]
    reason: str
    phase: str
    locations: dict[int, str]  # of each rank at that moment


@dataclass(slots=True)
class RunningTest:
    """One attempt, from its setup until every rank is done or dead."""

    number: int
    ranks: list[RankState]
    started: float  # by the monotonic clock
    interruption: Interruption | None = None
    shared: bool = False  # Other gangs were alive on its nodes meanwhile.
    least_room: dict[str, Level] = field(default_factory=dict)  # as far as it was seen
    gpu_room_before: Room = field(default_factory=dict)  # at the last reading before it began
    most_shared_memory: int = 0  # free, on its node, at any time in the run
    was_debugged: bool = False  # The user has had a prompt in it.
    out_of_memory_kill: bool = False
    descendant_memory: int = 0  # for each rank
    processes: int = 1  # that each rank kept at work
    waited_for_children: float = 0.0
    children_seen: Counter[ChildKind] = field(default_factory=Counter)
    gpu_peaks: dict[str, int] | None = field(default_factory=dict)  # as sampled from outside
    # The dispatcher fills in the rest.
    worker: str = ""
    nodes: str = ""  # their names, in a cluster
    gpu_model: str = ""
    gpus: Sequence[Gpu] = ()  # It sees these, and the first `leased_gpus` are leased to it.
    leased_gpus: int = 0
    slow_after: float = 0.0
    started_at: float = 0.0  # since the epoch, once the history needs it

    @property
    def was_cut_short(self) -> bool:
        """A test that a signal to the run has stopped is not recorded, so resuming repeats it."""
        return self.interruption is not None and self.interruption.kind == "signal"

    @property
    def phase(self) -> str:
        """The phase in which it was interrupted, or else that of a rank that the others await."""
        if self.interruption:
            return self.interruption.phase
        return min(self.ranks, key=lambda state: bool(state.done or state.at_teardown)).phase

    @property
    def failed_in_shared_teardown(self) -> bool:
        """A retry would build that fixture anew, without what the earlier tests did to it."""
        return any(
            state.done.shared_teardown_failed if state.done else state.in_shared_teardown
            for state in self.ranks
        )

    @property
    def had_company(self) -> bool:
        """GPU memory that earlier tests left in the same process counts as company too."""
        return self.shared or self._inherited_gpu_memory() > 0

    def _inherited_gpu_memory(self) -> int:
        dones = (state.done for state in self.ranks if state.done)
        return max((done.usage.earlier_surplus.surplus_gpu_memory for done in dones), default=0)

    def note_room(self, room: Room) -> None:
        for name, level in room.items():
            self.least_room[name] = min(level, self.least_room.get(name, level))

    def allow_for_quick_neighbours(self) -> None:
        """An allocation fails at once, and a neighbour may be gone by the next reading."""
        if self.shared and any(s.done and s.done.ran_out_of == GPU for s in self.ranks):
            self.note_room(self.gpu_room_before)

    def add_sample(self, sample: Sampled) -> None:
        self.descendant_memory = max(self.descendant_memory, sample.descendant_memory)
        self.processes = max(self.processes, sample.processes)
        self.waited_for_children = max(self.waited_for_children, sample.waited)
        self.children_seen.update(sample.children or {})
        for gpu, share in sample.gpu_memory.items():
            if share is None:
                self.gpu_peaks = None
            elif share and self.gpu_peaks is not None:
                self.gpu_peaks[gpu] = max(share, self.gpu_peaks.get(gpu, 0))

    def peaks(self) -> tuple[int | None, tuple[int, ...] | None]:
        """Returns the RAM of one rank, and the memory on each GPU in use. None is unknown."""
        usages = [state.done.usage for state in self.ranks if state.done]
        sizes = [usage.memory for usage in usages if usage.memory is not None]
        memory = max(sizes) + self.descendant_memory if sizes else None
        peaks = self.peaks_by_gpu()
        return memory, None if peaks is None else tuple(sorted(peaks.values(), reverse=True))

    def peaks_by_gpu(self) -> dict[str, int] | None:
        usages = [state.done.usage for state in self.ranks if state.done]
        if self.gpu_peaks is None or any(usage.gpu_memory is None for usage in usages):
            return None
        inside: dict[str, int] = {}
        for usage in usages:
            for gpu, size in (usage.gpu_memory or {}).items():
                inside[gpu] = inside.get(gpu, 0) + size
        if not (inside or self.gpu_peaks):
            return {} if usages else None
        found = {
            gpu: max(inside.get(gpu, 0), self.gpu_peaks.get(gpu, 0))
            for gpu in inside | self.gpu_peaks
        }
        fullest = max(found, key=found.__getitem__)
        return found | {fullest: max(1, found[fullest] - self._inherited_gpu_memory())}

    def unfinished(self) -> list[RankState]:
        """Returns the ranks that are neither done nor dead."""
        return [state for state in self.ranks if state.exit_code is None and not state.done]

    def still_testing(self) -> list[RankState]:
        """Returns the ranks that have reached neither their teardown nor a failure of their own."""
        return [
            state
            for state in self.unfinished()
            if not (state.at_teardown or state.raised or state.phase == "teardown")
        ]

    def is_stalled(self, now: float, seconds: float) -> bool:
        """Returns whether some ranks have finished, and all the others have waited this long."""
        behind = [state for state in self.ranks if not (state.at_teardown or state.done)]
        if self.interruption or len(behind) in (0, len(self.ranks)):
            return False
        since_last_arrival = now - max(state.waits_since for state in self.ranks)
        for state in behind:
            if not (state.blocked and state.waiting_place(now)):
                return False
            _, waited, is_idle, spins = state.blocked
            # Ranks that spin look the same whether they wait or work among themselves.
            needed = seconds * (6 if spins and behind[1:] else 1)
            if min(waited, since_last_arrival) < needed or not (is_idle or spins):
                return False
        return True


class GangMemory:
    """Owns the figures of what one gang keeps between its tests."""

    def __init__(self, shape: Shape, gpu_sizes: Sequence[int]) -> None:
        self.gpu_peak = 0  # in its last test, or a guess if that is unknown
        self.gpu_elsewhere = 0  # its last test's highest peak on a GPU that it had not leased
        self._shape = shape
        self._gpu_sizes = gpu_sizes
        self._retained = [Retained()] * shape.ranks

    def total(self) -> Retained:
        """The ranks' figures add up, except on GPUs of which each rank has its own."""
        memory, on_gpu, surplus, surplus_on_gpu = zip(*self._retained, strict=True)
        combine: Callable[[Any], int] = max if self._shape.gpus >= self._shape.ranks else sum
        return Retained(sum(memory), combine(on_gpu), sum(surplus), combine(surplus_on_gpu))

    def update(self, test: RunningTest) -> tuple[int | None, Retained | None]:
        """Returns the GPU peak for the scheduler, and what the gang keeps if that has changed."""
        gpu_peak, has_changed = None, False
        for state in test.ranks:
            if state.done and state.done.held:
                self._retained[state.rank], has_changed = state.done.held, True
        if sizes := self._gpu_sizes:
            gpu_peaks = test.peaks()[1]
            gpu_peak = None if gpu_peaks is None else max(gpu_peaks, default=0)
            if gpu_peaks is not None and self._shape.sees_other_gpus:
                self.gpu_elsewhere = max(gpu_peaks[self._shape.gpus :], default=0)
            self.gpu_peak = min(sizes) // 4 if gpu_peak is None else gpu_peak
            # A test that ran out of memory needs more than it was seen to take.
            if any(state.done and state.done.ran_out_of == GPU for state in test.ranks):
                gpu_peak = max(sizes) // 2 + (gpu_peak or 0)
        return gpu_peak, self.total() if has_changed else None
