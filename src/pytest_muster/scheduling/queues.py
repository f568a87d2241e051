"""Waiting work: tasks in stretches of neighbours, in one queue for each demand."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from pytest_muster.scheduling.ledger import slots_for
from pytest_muster.scheduling.model import Capacity, Demand, Task

_SEARCH_WIDTH = 2048


class Stretch:
    """Tasks in order. One gang works from the front, and others may split off the back."""

    __slots__ = ("seams", "tasks")

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self.tasks = deque(tasks)
        self.seams = sum(not task.grouped for task in self.tasks)  # places where it can be split

    def pop(self) -> Task:
        task = self.tasks.popleft()
        self.seams -= not task.grouped
        return task

    def put_back(self, task: Task) -> None:
        self.tasks.appendleft(task)
        self.seams += not task.grouped

    def best_seam(self) -> int:
        """The place near the middle where neighbours share the fewest fixtures."""
        middle = len(self.tasks) // 2
        reach = min(_SEARCH_WIDTH, middle * 2 // 3 + 1)
        for start, stop in (max(0, middle - reach), middle + reach + 1), (0, len(self.tasks)):
            seams = [
                (task.bond, abs(place - middle), place)
                for place, task in enumerate(islice(self.tasks, start, stop), start)
                if not task.grouped
            ]
            if seams:
                break
        return min(seams)[-1]

    def split(self, place: int) -> Stretch:
        back = Stretch(reversed([self.tasks.pop() for _ in range(len(self.tasks) - place)]))
        self.seams -= back.seams
        return back


def share_of_machine(demand: Demand, capacity: Capacity) -> float:
    """The largest fraction of any one resource that a demand takes."""
    shares = [slots_for(demand, capacity) / (capacity.slots or 1)]
    shares.append(demand.memory / (capacity.memory or 1))
    if demand.shape.gpus:
        size = max(capacity.gpus, default=0) if demand.gpu_memory is None else demand.gpu_memory
        shares.append(demand.shape.gpus * size / (sum(capacity.gpus) or 1))
    return max(shares)


def arrange(tasks: list[Task], capacity: Capacity) -> Iterator[tuple[int, Stretch]]:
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
        if task.setup_duration > dearest_setup.get(task.neighbourhood, 0.0):
            dearest_setup[task.neighbourhood] = task.setup_duration

    long: list[tuple[float, list[Task]]] = []
    rest: dict[Demand, list[Task]] = {}
    for group, duration in zip(groups, durations, strict=True):
        # Taken from its neighbours, a task may have to build their fixtures and caches again.
        worth_moving = duration > 10 * dearest_setup.get(group[0].neighbourhood, 0.0)
        _chain(group)
        if capacity.slots > 1 and worth_moving and duration > max(makespan / 20, 0.1):
            long.append((duration, group))
        else:
            rest.setdefault(group[0].demand, []).extend(group)

    for duration, group in sorted(long, key=lambda entry: -entry[0]):
        yield sum(duration > makespan / part for part in (2, 4)), Stretch(group)
    for alike in rest.values():
        for _, together in groupby(alike, lambda task: task.isolation):
            yield 0, Stretch(together)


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
            group[place - 1].then = group[place:]
            group[place].grouped = False
            del group[place:]
            return
