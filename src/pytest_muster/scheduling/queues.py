"""The scheduler's records of work: batches of tasks, their queues, and the gangs that run them."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice, zip_longest

from pytest_muster.scheduling.ledger import Lease, slots_for
from pytest_muster.scheduling.model import Capacity, Demand, Placement, Retained, Task

_SEARCH_WIDTH = 2048
# Gangs with collectives take turns on a GPU, so small ones must start while other tests can still
# fill the rest of it. Counting them as more than this much of it leaves memory idle between turns.
_COLLECTIVE_SHARE = 1 / 4


class Batch:
    """Owns consecutive tasks. One gang works from the front, and others may split off the back."""

    __slots__ = ("split_points", "tasks")

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self.tasks = deque(tasks)
        self.split_points = sum(not task.grouped for task in self.tasks)

    def pop(self) -> Task:
        task = self.tasks.popleft()
        self.split_points -= not task.grouped
        return task

    def put_back(self, task: Task) -> None:
        self.tasks.appendleft(task)
        self.split_points += not task.grouped

    def extract(self, wanted: Callable[[Task], bool]) -> list[Task]:
        """Remove and return these tasks, apart from those that are in a group."""
        tasks, taken = list(self.tasks), []
        self.tasks.clear()
        for task, following in zip_longest(tasks, tasks[1:]):
            in_group = task.grouped or task.continuation or (following and following.grouped)
            if wanted(task) and not in_group:
                taken.append(task)
            else:
                self.tasks.append(task)
        self.split_points -= len(taken)
        return taken

    def best_split_point(self) -> int:
        """The index near the middle at which adjacent tasks share the fewest fixtures."""
        middle = len(self.tasks) // 2
        reach = min(_SEARCH_WIDTH, middle * 2 // 3 + 1)
        for start, stop in (max(0, middle - reach), middle + reach + 1), (0, len(self.tasks)):
            split_points = [
                (task.shared_scopes, abs(index - middle), index)
                for index, task in enumerate(islice(self.tasks, start, stop), start)
                if not task.grouped
            ]
            if split_points:
                break
        return min(split_points)[-1]

    def split(self, index: int) -> Batch:
        back = Batch(reversed([self.tasks.pop() for _ in range(len(self.tasks) - index)]))
        self.split_points -= back.split_points
        return back


@dataclass(eq=False, slots=True)
class Queue:
    """Owns the waiting tasks of one demand and one urgency."""

    demand: Demand
    priority: tuple[float, ...]  # lowest first
    batches: deque[Batch] = field(default_factory=deque)  # those that no gang has taken
    gangs: dict[int, Gang] = field(default_factory=dict)  # those with a lease for this queue
    unfinished: int = 0
    most_files: int | None = None  # how many files its next new gang collects; None for all

    def has_spare_work(self) -> bool:
        """Whether one more gang could be of use."""
        if self.gangs and self.demand.locks:
            return False
        if self.batches:
            return True
        return self.unfinished > len(self.gangs) and any(
            gang.batch.split_points or gang.can_be_recalled() for gang in self.gangs.values()
        )

    def source(self, now: float) -> tuple[Batch, int] | None:
        """Where the next gang's work would come from: a batch, and the index to split it at."""
        if self.batches:
            return self.batches[0], 0
        busy = [
            gang.batch
            for gang in self.gangs.values()
            if gang.batch.split_points and gang.is_worth_splitting(now)
        ]
        if not busy:
            return None
        longest = max(busy, key=lambda batch: len(batch.tasks))
        return longest, longest.best_split_point()

    def clear(self) -> list[Task]:
        """Remove and return the waiting tasks, each followed by the rest of its group."""
        tasks = []
        while self.batches:
            for task in self.batches.popleft().tasks:
                self.unfinished -= 1
                tasks += [task, *(task.continuation or ())]
                if task.continuation:
                    task.continuation[0].grouped, task.continuation = True, None
        return tasks

    def take(self, batch: Batch, index: int) -> Batch:
        return self.batches.popleft() if self.batches else batch.split(index)


class Stage(enum.Enum):
    ADMITTED = enum.auto()  # It has a lease, and waits for memory or a worker index.
    WORKING = enum.auto()
    PARKING = enum.auto()  # It is tearing down its last test, and will then wait.
    PARKED = enum.auto()
    FINISHING = enum.auto()  # It is tearing down its last test, and will then exit.
    EXITING = enum.auto()


@dataclass(eq=False, slots=True)
class Gang:
    """Owns what the scheduler knows of one gang: its lease, its tasks and its speed."""

    number: int
    queue: Queue  # the one it serves, or served last
    placements: tuple[Placement, ...]
    isolation: object
    stage: Stage = Stage.ADMITTED
    worker_index: int | None = None  # None until its processes start
    files: frozenset[str] | None = None  # the files that it has collected; None for all
    lease: Lease | None = None
    idle_charge: Lease | None = None  # what it holds while it has no lease
    is_unmeasured: bool = False  # whether its use of GPU memory is unknown
    is_resized: bool = False  # whether its GPUs have changed size since it was last placed
    held: Retained = field(default_factory=Retained)
    held_elsewhere: int = 0  # on each GPU that it sees and has not leased
    batch: Batch = field(default_factory=Batch)
    given: deque[Task] = field(default_factory=deque)  # The first one is running.
    asked_after: int | None = None  # the test in its last `NextWanted`
    recalling: bool = False
    claimed: int = 0  # how many of `given` the last recall could not take back
    test_seconds: float | None = None  # a moving average, without setup
    setup_cost: float = 0.0  # the longest setup so far in its present file
    file: str = ""
    last_progress: float = 0.0

    @property
    def devices(self) -> list[int]:
        return [device for placement in self.placements for device in placement.devices]

    @property
    def first_node(self) -> int:
        """The node from which it takes its worker index."""
        return self.placements[0].node

    def is_on(self, nodes: Container[int]) -> bool:
        return any(placement.node in nodes for placement in self.placements)

    def can_run(self, task: Task) -> bool:
        has_collected = self.files is None or task.file in self.files
        return has_collected and task.isolation == self.isolation

    def next_files(self, most: int | None) -> frozenset[str]:
        """The files of its next tests. There are more than `most` only to keep a group whole."""
        files: set[str] = set()
        for task in *self.given, *self.batch.tasks:
            if most and len(files) >= most and task.file not in files and not task.grouped:
                break
            files.add(task.file)
        return frozenset(files)

    def is_waiting(self) -> bool:
        """Whether it needs to know its next test before it can tear down the present one."""
        return (
            self.stage is Stage.WORKING
            and len(self.given) == 1
            and self.given[0].test == self.asked_after
        )

    def can_be_recalled(self) -> bool:
        if len(self.given) < 2:
            return False
        # A test that answered `NextWanted` is claimed at once.
        safe = max(self.claimed, 2 if self.given[0].test == self.asked_after else 1)
        return any(not task.grouped for task in islice(self.given, safe, None))

    def take_suspects(self) -> list[Task]:
        """Remove the tasks that may have killed its node. They will run again, alone."""
        ahead = [*self.given, *islice(self.batch.tasks, 1)]
        suspects = []
        for index, task in enumerate(self.given):
            # The last reports may have been lost with the node, so any given task may be the cause.
            task.losses += 1
            in_group = task.continuation or any(each.grouped for each in ahead[index : index + 2])
            if task.losses > 1 or not (index or in_group):
                suspects.append(task)
        self.given = deque(task for task in self.given if task not in suspects)
        return suspects

    def is_worth_splitting(self, now: float) -> bool:
        """False if it should finish before another gang could set up the same fixtures."""
        tasks = self.batch.tasks
        if not tasks or tasks[-1].file != self.file:
            return True
        remaining = max(len(tasks) * (self.test_seconds or 0.0), now - self.last_progress)
        return remaining >= self.setup_cost


def share_of_machine(demand: Demand, capacity: Capacity) -> float:
    """The largest fraction of any one resource that a demand takes."""
    shares = [slots_for(demand, capacity) / (capacity.slots or 1)]
    shares.append(demand.memory / (capacity.memory or 1))
    if demand.shape.gpus:
        size = max(capacity.gpus, default=0) if demand.gpu_memory is None else demand.gpu_memory
        shares.append(demand.shape.gpus * size / (sum(capacity.gpus) or 1))
    if demand.has_collectives:
        shares.append(_COLLECTIVE_SHARE * demand.shape.gpus / (len(capacity.gpus) or 1))
    return max(shares)


def arrange(tasks: list[Task], capacity: Capacity) -> Iterator[tuple[int, Batch]]:
    """Cut tasks into batches of one demand. Yields each with its urgency, in the order to run.

    Tasks stay in their order, except those that are long enough to decide when the run ends.
    """
    demands = {task.demand for task in tasks}
    shares = {demand: share_of_machine(demand, capacity) for demand in demands}
    groups = _groups(tasks)
    durations = [sum(task.duration for task in group) for group in groups]
    work = sum(task.duration * shares[task.demand] for task in tasks)
    makespan = max([work, *durations])

    slowest_setup: dict[str, float] = {}
    for task in tasks:
        if task.setup_duration > slowest_setup.get(task.file, 0.0):
            slowest_setup[task.file] = task.setup_duration

    long: list[tuple[float, list[Task]]] = []
    rest: dict[tuple[int, Demand], list[Task]] = {}
    for group, duration in zip(groups, durations, strict=True):
        # A task that is moved away from its file may have to rebuild the file's fixtures and
        # caches.
        worth_moving = duration > 10 * slowest_setup.get(group[0].file, 0.0)
        _split_off_continuation(group)
        # Each size on a GPU has a short queue of its own, whose last tests hold up the next one.
        is_long = duration > max(makespan / (200 if group[0].demand.gpu_memory else 20), 0.1)
        if capacity.slots > 1 and worth_moving and is_long:
            long.append((duration, group))
        else:
            rest.setdefault((group[0].tier, group[0].demand), []).extend(group)

    for duration, group in sorted(long, key=lambda entry: -entry[0]):
        yield sum(duration > makespan / divisor for divisor in (2, 4)), Batch(group)
    for same_demand in rest.values():
        for _, together in groupby(same_demand, lambda task: task.isolation):
            yield 0, Batch(together)


def _groups(tasks: list[Task]) -> list[list[Task]]:
    groups: list[list[Task]] = []
    for task in tasks:
        if not (task.grouped and groups):
            groups.append([])
        groups[-1].append(task)
    return groups


def _split_off_continuation(group: list[Task]) -> None:
    """Cut a group where it needs another process. The rest is queued when the first part ends."""
    for index in range(1, len(group)):
        if (group[index].demand, group[index].isolation) != (group[0].demand, group[0].isolation):
            group[index - 1].continuation = group[index:]
            group[index].grouped = False
            del group[index:]
            return
