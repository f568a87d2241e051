"""The scheduler: a state machine that takes events and returns commands.

Queues are served largest demand first, and smaller ones fill the gaps. A gang keeps its lease while
it works through a stretch of one queue. A gang without work splits the longest stretch of another.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import Counter

from pytest_muster.scheduling.ledger import Lease, lease_for
from pytest_muster.scheduling.model import (
    Capacity,
    Command,
    Demand,
    Event,
    Finish,
    GangEnded,
    Give,
    NextWanted,
    NodeJoined,
    NodeLost,
    Park,
    Placement,
    Recall,
    Recalled,
    RunStopped,
    Shape,
    StartGang,
    Suspected,
    Task,
    TaskFinished,
    TasksQueued,
    TimePassed,
    Unplaceable,
)
from pytest_muster.scheduling.pool import Pool
from pytest_muster.scheduling.queues import Batch, Gang, Queue, Stage, arrange, share_of_machine

# Quick tests are given ahead of time, so that a gang never waits for the controller.
_SECONDS_AHEAD = 0.1
_MOST_AHEAD = 512
# Crashes come in series, so a replacement collects few files, and each of its successors more.
_FILES_AFTER_A_CRASH, _GROWTH, _MOST_FILES = 32, 8, 4096


class Scheduler:
    def __init__(
        self, *nodes: Capacity, expects_more: bool = False, is_slow_to_collect: bool = False
    ) -> None:
        """With `expects_more`, idle gangs wait for further tasks until the run is stopped."""
        self._is_slow_to_collect = is_slow_to_collect
        self.gangs: dict[int, Gang] = {}
        self._expects_more = expects_more
        self.pool = Pool()
        self._queues: list[Queue] = []  # those with unfinished tasks, by priority
        self._queue_for: dict[tuple[int, Demand], Queue] = {}
        self._unfinished: Counter[Shape] = Counter()
        self._leased: Counter[Shape] = Counter()
        self._parked: dict[int, Gang] = {}
        self._admitted: list[Gang] = []
        self._free_indexes: list[list[int]] = []  # of each node
        self._exiting: Counter[int] = Counter()  # gangs on each node
        self._numbers = itertools.count()
        self._stopped = False
        self._now = 0.0
        self._commands: list[Command] = []
        for capacity in nodes:
            self._add_node(capacity)

    @property
    def is_done(self) -> bool:
        return not self.gangs and (self._stopped or not self._queues)

    def handle(self, event: Event) -> list[Command]:
        self._now = event.at
        self._commands = []
        match event:
            case TaskFinished():
                self._task_finished(self.gangs[event.gang], event)
            case NextWanted(number, test):
                self.gangs[number].asked_after = test
                self._answer(self.gangs[number])
            case TasksQueued(tasks):
                self._unfinished.update(task.demand.shape for task in tasks)
                self._enqueue(tasks)
                self._dispatch()
            case Recalled(number, count):
                self._recalled(self.gangs[number], count)
            case GangEnded(number):
                self._gang_ended(self.gangs[number])
            case NodeJoined(capacity):
                self._add_node(capacity)
                self._dispatch()
            case NodeLost(node, is_death):
                self._node_lost(node, is_death)
            case RunStopped():
                self._stop()
            case TimePassed():
                self._dispatch()
        return self._commands

    def _enqueue(self, tasks: list[Task]) -> None:
        total = self.pool.nodes.total()
        for urgency, batch in arrange(tasks, total):
            demand = batch.tasks[0].demand
            queue = self._queue_for.get((urgency, demand))
            if queue is None:
                share = share_of_machine(demand, total)
                order = len(self._queue_for)
                priority = (demand.shape.retry, -urgency, -share, -(demand.gpu_memory or 0), order)
                queue = self._queue_for[urgency, demand] = Queue(demand, priority)
            if not queue.unfinished:
                bisect.insort(self._queues, queue, key=lambda each: each.priority)
            queue.unfinished += len(batch.tasks)
            queue.batches.append(batch)
        self._hand_back_stranded()

    # Nodes

    def _add_node(self, capacity: Capacity) -> None:
        first = sum(each.slots for each in self.pool.nodes.capacities)
        self._free_indexes.append(list(range(first, first + capacity.slots)))
        self.pool.add_node(capacity)

    def _node_lost(self, node: int, is_death: bool) -> None:
        self.pool.remove_node(node)
        rest: list[list[Task]] = []
        for gang in [gang for gang in self.gangs.values() if gang.is_on([node])]:
            if is_death and gang.stage is not Stage.ADMITTED:
                for task in gang.give_up_suspects():
                    self._count_off(gang.queue, task)
                    self._commands.append(Suspected(task))
                    rest += [task.continuation] if task.continuation else []
            self._dismiss(gang)
        self._hand_back_stranded()
        for tasks in rest:
            self._enqueue(tasks)
        self._dispatch()

    def _hand_back_stranded(self) -> None:
        for queue in list(self._queues):
            if queue.batches and self.pool.nodes.layout(queue.demand) is None:
                tasks = queue.clear()
                self._unfinished.subtract(task.demand.shape for task in tasks)
                self._commands.append(Unplaceable(tasks))
                if not queue.unfinished:
                    self._queues.remove(queue)

    # Gangs at work

    def _task_finished(self, gang: Gang, event: TaskFinished) -> None:
        task = gang.given.popleft()
        gang.taken_up = max(0, gang.taken_up - 1)
        self._note_progress(gang, task, event)
        changed = task.continuation is not None
        if task.continuation:
            self._enqueue(task.continuation)

        if event.retire and self._is_slow_to_collect:
            gang.queue.most_files = _FILES_AFTER_A_CRASH
        if event.retire or gang.stage is Stage.FINISHING:
            self._exit(gang, holds=gang.lease if event.retire else None)
        elif not gang.given:
            self._park(gang)
        elif event.held or task.demand.gpu_memory is None:
            changed |= self._revise_lease(gang, may_retire=event.held is not None)
        if gang.stage is Stage.WORKING:
            self._give_ahead(gang)
        if changed or gang.stage is not Stage.WORKING:
            self._dispatch()

    def _count_off(self, queue: Queue, task: Task) -> None:
        queue.unfinished -= 1
        self._unfinished[task.demand.shape] -= 1
        if not queue.unfinished:
            self._queues.remove(queue)

    def _note_progress(self, gang: Gang, task: Task, event: TaskFinished) -> None:
        self._count_off(gang.queue, task)
        if event.gpu_peak is not None and task.demand.gpu_memory is None:
            self.pool.guesses.observe(task.file, event.gpu_peak)
        if task.file != gang.file:
            gang.file, gang.setup_cost = task.file, 0.0
        gang.setup_cost = max(gang.setup_cost, event.setup_duration)
        own_time = event.duration - event.setup_duration
        gang.pace = own_time if gang.pace is None else 0.75 * gang.pace + 0.25 * own_time
        gang.last_progress = self._now
        gang.held = event.held or gang.held
        gang.is_unmeasured = event.gpu_peak is None and bool(task.demand.shape.gpus)

    def _revise_lease(self, gang: Gang, *, may_retire: bool) -> bool:
        """Charge a gang for what it has come to hold, or retire it if there is no room."""
        before = gang.lease
        lease = self.pool.price(gang.queue, gang.given[0], gang)
        assert before
        if lease == before:
            return False
        if self.pool.change_lease(gang, lease):
            return True
        grew = lease is None or lease.memory > before.memory or gang.held.surplus_gpu_memory
        if grew and may_retire:
            self._exit(gang, Finish(gang.number, holds_too_much=True))
        return False

    def _give(self, gang: Gang, count: int) -> None:
        tasks = [gang.batch.pop() for _ in range(count)]
        gang.given += tasks
        self._commands.append(Give(gang.number, tuple([task.test for task in tasks])))

    def _give_ahead(self, gang: Gang) -> None:
        wanted = min(_MOST_AHEAD, int(_SECONDS_AHEAD / max(gang.pace or 0.0, 1e-6)))
        if len(gang.given) > wanted // 2 or gang.queue.demand.shape.backend:
            return
        if self._stopped or gang.recalling or self.pool.is_in_the_way(gang):
            return
        tasks = list(itertools.takewhile(gang.can_run, itertools.islice(gang.batch.tasks, wanted)))
        if gang.given[-1].losses or any(task.losses for task in tasks):
            return  # one at a time, so that it is known which one a node dies of
        if gang.queue.demand.gpu_memory is None:  # another file may need another lease
            here = gang.given[-1].file
            tasks = list(itertools.takewhile(lambda task: task.file == here, tasks))
        if tasks:
            self._give(gang, len(tasks))

    def _answer(self, gang: Gang) -> None:
        """Tell a gang that stands before a teardown what comes next."""
        if not gang.is_waiting() or gang.recalling:
            return
        tasks = gang.batch.tasks
        must_go_on = bool(tasks) and tasks[0].grouped
        can_go_on = not self._stopped and (not tasks or gang.can_run(tasks[0]))
        if can_go_on and (must_go_on or not self.pool.is_in_the_way(gang)):
            if not tasks and not self._find_more(gang):
                return
            if gang.batch.tasks and (must_go_on or self._can_afford_next(gang)):
                self._give(gang, 1)
                return
        shape = gang.queue.demand.shape
        more_to_come = self._expects_more or self._unfinished[shape] > self._leased[shape]
        if more_to_come and gang.isolation is None and not self._stopped:
            gang.stage = Stage.PARKING
            self._commands.append(Park(gang.number))
        else:
            gang.stage = Stage.FINISHING
            self._commands.append(Finish(gang.number))

    def _find_more(self, gang: Gang) -> bool:
        """Refill a gang's stretch if possible. False if the answer depends on a recall."""
        source = gang.queue.source(self._now)
        if source is None:
            return not self._recall_from(gang.queue)
        batch, place = source
        if gang.can_run(batch.tasks[place]):
            gang.batch = gang.queue.take(batch, place)
        return True

    def _can_afford_next(self, gang: Gang) -> bool:
        if gang.queue.demand.gpu_memory is not None:
            return True
        lease = self.pool.price(gang.queue, gang.batch.tasks[0], gang)
        assert gang.lease
        if lease and lease.gpus <= gang.lease.gpus:  # it shrinks only once the teardown is over
            return True
        return self.pool.change_lease(gang, lease)

    def _recall_from(self, queue: Queue) -> bool:
        """Ask for tests that were given ahead. True while any such request is open."""
        for gang in queue.gangs.values():
            if not gang.recalling and gang.can_be_recalled() and gang.is_worth_relieving(self._now):
                gang.recalling = True
                self._commands.append(Recall(gang.number))
        return any(gang.recalling for gang in queue.gangs.values())

    def _recalled(self, gang: Gang, count: int) -> None:
        gang.recalling = False
        if gang.stage is Stage.WORKING:
            for _ in range(count):
                gang.batch.put_back(gang.given.pop())
            gang.taken_up = len(gang.given)
            if not gang.given:
                self._exit(gang, Finish(gang.number))
        self._answer_all(gang.queue)
        self._dispatch()

    def _answer_all(self, queue: Queue) -> None:
        for gang in list(queue.gangs.values()):
            self._answer(gang)

    # Gangs at rest

    def _release(self, gang: Gang, holds: Lease | None) -> None:
        """End a gang's lease, and hand back what it did not get to."""
        queue = gang.queue
        if holds is None and gang.is_unmeasured:
            holds = gang.lease or gang.idle_charge
        if gang.lease:
            self.pool.set_lease(gang, None)
            del queue.gangs[gang.number]
            self._leased[queue.demand.shape] -= 1
        while gang.given:
            gang.batch.put_back(gang.given.pop())
        if gang.batch.tasks:
            queue.batches.appendleft(gang.batch)
            gang.batch = Batch()
        gang.asked_after = None
        if holds is None:
            holds = lease_for(queue.demand, gang.held.gpu_memory, gang.placements, self.pool.nodes)
            holds = holds._replace(memory=gang.held.memory)
        self.pool.set_idle_charge(gang, holds.at_rest())

    def _park(self, gang: Gang) -> None:
        self._release(gang, None)
        gang.stage = Stage.PARKED
        self._parked[gang.number] = gang

    def _exit(self, gang: Gang, command: Finish | None = None, holds: Lease | None = None) -> None:
        if gang.stage is Stage.EXITING:
            return
        if command is None and gang.stage is not Stage.FINISHING:
            command = Finish(gang.number)
        if command:
            self._commands.append(command)
        self._parked.pop(gang.number, None)
        if gang.stage is Stage.ADMITTED:
            self._admitted.remove(gang)
        self._release(gang, holds)
        gang.stage = Stage.EXITING
        self._exiting.update(placement.node for placement in gang.placements)

    def _gang_ended(self, gang: Gang) -> None:
        self._exit(gang)
        self._commands.clear()  # there is nobody left to tell
        self._exiting.subtract(placement.node for placement in gang.placements)
        self.pool.set_idle_charge(gang, None)
        del self.gangs[gang.number]
        if gang.worker_index is not None:
            heapq.heappush(self._free_indexes[gang.home], gang.worker_index)
        self._answer_all(gang.queue)
        self._dispatch()

    def _dismiss(self, gang: Gang) -> None:
        if gang.worker_index is None:  # it has no process yet
            self._admitted.remove(gang)
            self._release(gang, Lease())
            del self.gangs[gang.number]
        else:
            self._exit(gang)

    def _stop(self) -> None:
        self._stopped = True
        for gang in list(self.gangs.values()):
            if gang.stage in (Stage.PARKED, Stage.ADMITTED):
                self._dismiss(gang)
            elif gang.stage is Stage.WORKING and not gang.recalling:
                gang.recalling = True
                self._commands.append(Recall(gang.number))

    # Starting work

    def _dispatch(self) -> None:
        if not self._stopped:
            self._admit_what_fits()
            self._admitted = [gang for gang in list(self._admitted) if not self._launch(gang)]
        if self._stopped or not (self._queues or self._expects_more):
            for gang in list(self._parked.values()):
                self._exit(gang)

    def _admit_what_fits(self) -> None:
        pool, reserved = self.pool, False
        roomiest = max(pool.free.gpus, default=0)
        for queue in self._queues:
            if reserved and not any(pool.free.slots):
                break
            if reserved and (queue.demand.gpu_memory or 0) > roomiest:
                continue
            if not reserved:
                pool.lift_reservation_over(queue)
            while (waiting := queue.has_spare_work()) and self._admit(queue):
                roomiest = max(pool.free.gpus, default=0)
            if waiting and not reserved and not queue.demand.shape.retry:
                size = queue.demand.gpu_memory
                size = self.pool.guesses.guess("") if size is None else size
                pool.reserve(queue, size, self.gangs.values())
                reserved = True
        if not reserved:
            pool.reserve(None, 0, ())

    def _admit(self, queue: Queue) -> bool:
        """Lease room for one more gang to work on a queue, reusing an idle one if possible."""
        demand, pool = queue.demand, self.pool
        if (placements := pool.place(queue, demand.gpu_memory or 0)) is None:
            return False
        if (source := queue.source(self._now)) is None:
            self._recall_from(queue)
            return False
        task = source[0].tasks[source[1]]
        if demand.gpu_memory is None:
            placements = pool.place(queue, pool.gpu_size(queue, task))
        if placements is None:
            return False

        gang, lease = self._reusable(queue, task)
        if gang is None:
            gang = Gang(next(self._numbers), queue, placements, task.isolation)
            lease = pool.price(queue, task, gang)
            self.gangs[gang.number] = gang
        self._parked.pop(gang.number, None)
        pool.set_idle_charge(gang, None)
        gang.queue, gang.stage = queue, Stage.ADMITTED
        gang.batch = queue.take(*source)
        gang.given.append(gang.batch.pop())
        pool.set_lease(gang, lease)
        queue.gangs[gang.number] = gang
        self._leased[demand.shape] += 1
        self._admitted.append(gang)
        return True

    def _reusable(self, queue: Queue, task: Task) -> tuple[Gang | None, Lease | None]:
        free, size = self.pool.free.gpus, self.pool.gpu_size(queue, task)
        for gang in reversed(self._parked.values()):
            devices = gang.placements[0].devices
            if devices and size > free[devices[0]] < self.pool.nodes.gpus[devices[0]]:
                continue
            if gang.queue.demand.shape == queue.demand.shape and gang.can_run(task):
                lease = self.pool.price(queue, task, gang)
                suits = self.pool.suits(queue.demand, size, gang.placements)
                if lease and suits and self.pool.fits(queue, lease):
                    return gang, lease
        return None, None

    def _launch(self, gang: Gang) -> bool:
        """Set an admitted gang to work, or else evict the idle gangs that are in its way."""
        assert gang.lease
        short_of_memory, devices = self.pool.shortage(gang.lease)
        alone = gang.queue.demand.shape.exclusive
        if alone or short_of_memory or devices:
            nodes = [placement.node for placement in gang.placements]
            for idle in [idle for idle in self._parked.values() if idle.is_on(nodes)]:
                assert idle.idle_charge
                on_device = any(
                    size and device in devices for device, size in idle.idle_charge.gpus
                )
                if alone or on_device or (idle.idle_charge.memory and idle.is_on(short_of_memory)):
                    self._exit(idle)
            if short_of_memory or devices or any(self._exiting[node] for node in nodes):
                return False
        if gang.worker_index is None:
            if not self._free_indexes[gang.home]:
                self._free_an_index(gang.home)
                return False
            gang.worker_index = heapq.heappop(self._free_indexes[gang.home])
            first = [self.pool.nodes.devices[placement.node].start for placement in gang.placements]
            placements = tuple(
                Placement(node, ranks, tuple(device - start for device in numbers))
                for (node, ranks, numbers), start in zip(gang.placements, first, strict=True)
            )
            gang.files = self._files_for(gang)
            self._commands.append(
                StartGang(gang.number, gang.worker_index, gang.queue.demand, placements, gang.files)
            )
        gang.stage, gang.last_progress = Stage.WORKING, self._now
        self._commands.append(Give(gang.number, (gang.given[0].test,)))
        return True

    def _files_for(self, gang: Gang) -> frozenset[str] | None:
        queue, most = gang.queue, gang.queue.most_files
        if gang.isolation is not None:
            return gang.next_files(None)
        if most is None:
            return None
        queue.most_files = most * _GROWTH if most * _GROWTH <= _MOST_FILES else None
        return gang.next_files(most)

    def _free_an_index(self, node: int) -> None:
        waiting = sum(gang.worker_index is None and gang.home == node for gang in self._admitted)
        idle = next((gang for gang in self._parked.values() if gang.home == node), None)
        if idle and waiting > self._exiting[node]:
            self._exit(idle)
