"""Waiting work: tasks in stretches of neighbours, in one queue for each demand."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

from pytest_muster.scheduling.ledger import Lease, slots_for
from pytest_muster.scheduling.model import Capacity, Demand, Placement, Retained, Task

_SEARCH_WIDTH = 2048


class Batch:
    """Tasks in order. One gang works from the front, and others may split off the back."""

    __slots__ = ("split_points", "tasks")

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self.tasks = deque(tasks)
        self.split_points = sum(
            not task.grouped for task in self.tasks
        )  # places where it can be split

    def pop(self) -> Task:
        task = self.tasks.popleft()
        self.split_points -= not task.grouped
        return task

    def put_back(self, task: Task) -> None:
        self.tasks.appendleft(task)
        self.split_points += not task.grouped

    def best_split_point(self) -> int:
        """The place near the middle where neighbours share the fewest fixtures."""
        middle = len(self.tasks) // 2
        reach = min(_SEARCH_WIDTH, middle * 2 // 3 + 1)
        for start, stop in (max(0, middle - reach), middle + reach + 1), (0, len(self.tasks)):
            split_points = [
                (task.shared_scopes, abs(place - middle), place)
                for place, task in enumerate(islice(self.tasks, start, stop), start)
                if not task.grouped
            ]
            if split_points:
                break
        return min(split_points)[-1]

    def split(self, place: int) -> Batch:
        back = Batch(reversed([self.tasks.pop() for _ in range(len(self.tasks) - place)]))
        self.split_points -= back.split_points
        return back


def share_of_machine(demand: Demand, capacity: Capacity) -> float:
    """The largest fraction of any one resource that a demand takes."""
    shares = [slots_for(demand, capacity) / (capacity.slots or 1)]
    shares.append(demand.memory / (capacity.memory or 1))
    if demand.shape.gpus:
        size = max(capacity.gpus, default=0) if demand.gpu_memory is None else demand.gpu_memory
        shares.append(demand.shape.gpus * size / (sum(capacity.gpus) or 1))
    return max(shares)


def arrange(tasks: list[Task], capacity: Capacity) -> Iterator[tuple[int, Batch]]:
    """Cut tasks into stretches of one demand, in the order to take them, each with its urgency.

    Tasks stay with their neighbours, apart from those long enough to decide when the run ends.
    """
    demands = {task.demand for task in tasks}
    shares = {demand: share_of_machine(demand, capacity) for demand in demands}
    groups = _groups(tasks)
    durations = [sum(task.duration for task in group) for group in groups]
    work = sum(task.duration * shares[task.demand] for task in tasks)
    makespan = max([work, *durations])

    dearest_setup: dict[str, float] = {}
    for task in tasks:
        if task.setup_duration > dearest_setup.get(task.file, 0.0):
            dearest_setup[task.file] = task.setup_duration

    long: list[tuple[float, list[Task]]] = []
    rest: dict[Demand, list[Task]] = {}
    for group, duration in zip(groups, durations, strict=True):
        # Taken from its neighbours, a task may have to build their fixtures and caches again.
        worth_moving = duration > 10 * dearest_setup.get(group[0].file, 0.0)
        _chain(group)
        if capacity.slots > 1 and worth_moving and duration > max(makespan / 20, 0.1):
            long.append((duration, group))
        else:
            rest.setdefault(group[0].demand, []).extend(group)

    for duration, group in sorted(long, key=lambda entry: -entry[0]):
        yield sum(duration > makespan / part for part in (2, 4)), Batch(group)
    for alike in rest.values():
        for _, together in groupby(alike, lambda task: task.isolation):
            yield 0, Batch(together)


def _groups(tasks: list[Task]) -> list[list[Task]]:
    groups: list[list[Task]] = []
    for task in tasks:
        if not (task.grouped and groups):
            groups.append([])
        groups[-1].append(task)
    return groups


def _chain(group: list[Task]) -> None:
    """Cut a group where it needs another process. The rest follows when the first part is done."""
    for place in range(1, len(group)):
        if (group[place].demand, group[place].isolation) != (group[0].demand, group[0].isolation):
            group[place - 1].continuation = group[place:]
            group[place].grouped = False
            del group[place:]
            return


class Stage(enum.Enum):
    ADMITTED = enum.auto()  # has its lease, and waits for others' memory or lane
    WORKING = enum.auto()
    PARKING = enum.auto()  # tearing down its last test, and will wait
    PARKED = enum.auto()
    FINISHING = enum.auto()  # tearing down its last test, and will exit
    EXITING = enum.auto()


@dataclass(eq=False, slots=True)
class Queue:
    demand: Demand
    priority: tuple[float, ...]  # lowest first
    batches: deque[Batch] = field(default_factory=deque)  # that no gang has taken
    gangs: dict[int, Gang] = field(default_factory=dict)  # that hold a lease for this queue
    unfinished: int = 0
    most_files: int | None = None  # that its next gang is to collect

    def has_spare_work(self) -> bool:
        """Whether one more gang could be of use."""
        if self.batches:
            return True
        return self.unfinished > len(self.gangs) and any(
            gang.batch.split_points or gang.can_be_recalled() for gang in self.gangs.values()
        )

    def source(self, now: float) -> tuple[Batch, int] | None:
        """Where its next work would come from: a stretch, and the place to take it from."""
        if self.batches:
            return self.batches[0], 0
        busy = [
            gang.batch
            for gang in self.gangs.values()
            if gang.batch.split_points and gang.is_worth_relieving(now)
        ]
        if not busy:
            return None
        longest = max(busy, key=lambda batch: len(batch.tasks))
        return longest, longest.best_split_point()

    def clear(self) -> list[Task]:
        """Give up the tasks that no gang has taken, each followed by the rest of its group."""
        tasks = []
        while self.batches:
            for task in self.batches.popleft().tasks:
                self.unfinished -= 1
                tasks += [task, *(task.continuation or ())]
                if task.continuation:
                    task.continuation[0].grouped, task.continuation = True, None
        return tasks

    def take(self, batch: Batch, place: int) -> Batch:
        return self.batches.popleft() if self.batches else batch.split(place)


@dataclass(eq=False, slots=True)
class Gang:
    number: int
    queue: Queue  # the one it serves, or served last
    placements: tuple[Placement, ...]
    isolation: object
    stage: Stage = Stage.ADMITTED
    worker_index: int | None = None  # None until its processes start
    files: frozenset[str] | None = None  # if it has collected only some
    lease: Lease | None = None
    idle_charge: Lease | None = None  # what it holds while it has no lease
    is_unmeasured: bool = False  # what it holds on its GPUs is unknown
    held: Retained = field(default_factory=Retained)
    batch: Batch = field(default_factory=Batch)
    given: deque[Task] = field(default_factory=deque)  # the first is running
    asked_after: int | None = None  # the last test at whose teardown it had nothing in hand
    recalling: bool = False
    taken_up: int = 0  # how many of `given` a recall has shown to be beyond reach
    pace: float | None = None  # seconds for a test, lately
    setup_cost: float = 0.0  # of the dearest fixture in its present file
    file: str = ""
    last_progress: float = 0.0

    @property
    def devices(self) -> list[int]:
        return [device for placement in self.placements for device in placement.devices]

    @property
    def home(self) -> int:
        """The node whose lane it takes."""
        return self.placements[0].node

    def is_on(self, nodes: Container[int]) -> bool:
        return any(placement.node in nodes for placement in self.placements)

    def can_run(self, task: Task) -> bool:
        has_it = self.files is None or task.file in self.files
        return has_it and task.isolation == self.isolation

    def next_files(self, most: int | None) -> frozenset[str]:
        """The files of its next tests: about so many, as a group must stay whole."""
        files: set[str] = set()
        for task in *self.given, *self.batch.tasks:
            if most and len(files) >= most and task.file not in files and not task.grouped:
                break
            files.add(task.file)
        return frozenset(files)

    def is_waiting(self) -> bool:
        """Whether it stands before a teardown, for want of a next test."""
        return (
            self.stage is Stage.WORKING
            and len(self.given) == 1
            and self.given[0].test == self.asked_after
        )

    def can_be_recalled(self) -> bool:
        if len(self.given) < 2:
            return False
        # A test given in answer to a request is as good as taken up.
        safe = max(self.taken_up, 2 if self.given[0].test == self.asked_after else 1)
        return any(not task.grouped for task in islice(self.given, safe, None))

    def give_up_suspects(self) -> list[Task]:
        """Its node has died. Take out the tasks that are to run alone, lest they kill another."""
        ahead = [*self.given, *islice(self.batch.tasks, 1)]
        suspects = []
        for place, task in enumerate(self.given):
            # News of the last tests may have died with the node, so any of them could be at fault.
            task.losses += 1
            in_group = task.continuation or any(each.grouped for each in ahead[place : place + 2])
            if task.losses > 1 or not (place or in_group):
                suspects.append(task)
        self.given = deque(task for task in self.given if task not in suspects)
        return suspects

    def is_worth_relieving(self, now: float) -> bool:
        """False while it should finish sooner than another gang could build the same fixtures."""
        tasks = self.batch.tasks
        if not tasks or tasks[-1].file != self.file:
            return True
        remaining = max(len(tasks) * (self.pace or 0.0), now - self.last_progress)
        return remaining >= self.setup_cost
