"""The gangs as the engine knows them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_muster.compat import xdist
from pytest_muster.controller.gang import Crew
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.node.host import Host, gpu_model
from pytest_muster.protocol.spec import ForkFailure, StartRecipe
from pytest_muster.scheduling.model import Retained, StartGang, TaskFinished
from pytest_muster.util.clock import monotonic


@dataclass(eq=False)
class Post:
    start: StartGang
    crew: Crew
    recipe: StartRecipe
    views: list[xdist.NodeStub]  # one for each rank
    held: list[Retained]  # by each rank
    occupied: set[int]  # nodes that still have its processes
    unvacated: set[int]  # nodes that may still have its GPU memory
    first_test: int | None = None
    collects_in_part: bool = False
    excused: bool = False  # its end needs no report
    cannot_join: str = ""
    faults: dict[int, ForkFailure] = field(default_factory=dict)  # of nodes that never forked it
    gpu_peak: int = 0  # in its last test, or a guess if that is unknown

    @property
    def number(self) -> int:
        return self.start.gang

    def total_held(self) -> Retained:
        """Ranks add up, apart from on GPUs of which each has its own."""
        memory, on_gpu, surplus, surplus_on_gpu = zip(*self.held, strict=True)
        shape = self.start.demand.shape
        combine: Callable[[Any], int] = max if shape.gpus >= shape.ranks else sum
        return Retained(sum(memory), combine(on_gpu), sum(surplus), combine(surplus_on_gpu))

    def account_for(self, execution: RunningTest, host: Host, retire: bool) -> TaskFinished:
        """Note what a test has left in this gang, and put its end in the scheduler's words."""
        dones = {run.rank: run.done for run in execution.ranks if run.done}
        changes = {rank: done.held for rank, done in dones.items() if done.held}
        for rank, held in changes.items():
            self.held[rank] = held
        gpu_peak = None
        if cards := host.capacity.gpus:
            execution.gpu_model = gpu_model([host])
            gpu_peaks = execution.peaks()[1]
            gpu_peak = None if gpu_peaks is None else max(gpu_peaks, default=0)
            self.gpu_peak = min(cards) // 4 if gpu_peak is None else gpu_peak
            if any(done.ran_out_of == "gpu" for done in dones.values()):
                gpu_peak = max(cards) // 2 + (gpu_peak or 0)
        reports = execution.ranks[0].reports
        duration = sum(report.duration for report in reports)
        setup = reports[0].duration if reports else 0.0
        total = self.total_held() if changes else None
        return TaskFinished(self.number, duration, setup, gpu_peak, total, retire, monotonic())


class Posts:
    """Each gang, from its start until all its nodes have their memory back."""

    def __init__(self) -> None:
        self._by_number: dict[int, Post] = {}
        self._on: defaultdict[int, set[Post]] = defaultdict(set)

    def __getitem__(self, number: int) -> Post:
        return self._by_number[number]

    def on(self, node: int) -> list[Post]:
        return list(self._on[node])

    def at_work(self) -> list[Post]:
        return [post for post in self._by_number.values() if post.occupied]

    def is_crowded(self, node: int) -> bool:
        return len(self._on[node]) > 1

    def add(self, post: Post) -> None:
        self._by_number[post.number] = post
        for node in post.occupied:
            for other in self._on[node]:
                if other.crew.execution:
                    other.crew.execution.shared = True
            self._on[node].add(post)

    def vacate(self, post: Post, node: int) -> bool:
        """Whether that was the last of the gang."""
        post.unvacated.discard(node)
        self._on[node].discard(post)
        return not post.unvacated and self._by_number.pop(post.number, None) is not None
