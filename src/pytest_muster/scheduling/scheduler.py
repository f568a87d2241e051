"""The scheduler: a state machine that takes events and returns commands.

There is a queue for each demand. The largest demand is served first, and smaller ones fill the
gaps. A gang keeps its lease while it works through a batch of one queue. A gang that runs out of
work takes about half of the longest batch that another gang has.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import Counter, deque

from pytest_muster.scheduling import model
from pytest_muster.scheduling.claims import OtherRuns, Want
from pytest_muster.scheduling.ledger import Lease
from pytest_muster.scheduling.model import Capacity, Demand, Shape, Task
from pytest_muster.scheduling.pool import Pool
from pytest_muster.scheduling.queues import Batch, Gang, Queue, Stage, arrange, share_of_machine
from pytest_muster.scheduling.sharing import Sharing

# Quick tests are given ahead of time, so that a gang never waits for the controller.
_SECONDS_AHEAD = 0.1
_MOST_AHEAD = 512
# Left until last, tests with a lock would run one by one. Only the very largest tests go before.
_SHARE_OF_A_LOCK = 0.99
# Crashes often come in series, so a worker that replaces a crashed one collects few files. Each
# later worker collects more.
_FILES_AFTER_A_CRASH, _GROWTH, _MOST_FILES = 32, 8, 4096


class Scheduler:
    """Owns the queues and the gangs, and decides which gang runs each test, and when."""

    def __init__(
        self,
        *nodes: Capacity,
        expects_more: bool = False,
        is_slow_to_collect: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        """With `expects_more`, idle gangs wait for further tasks until the run is stopped."""
        self._is_slow_to_collect = is_slow_to_collect
        self.gangs: dict[int, Gang] = {}
        self._expects_more = expects_more
        self.sharing = sharing
        self.pool = Pool(sharing)
        self._queues: list[Queue] = []  # those with unfinished tasks, by priority
        self._queue_for: dict[tuple[int, int, Demand], Queue] = {}
        self._unfinished: Counter[Shape] = Counter()
        self._leased: Counter[Shape] = Counter()
        self._parked: dict[int, Gang] = {}
        self._admitted: list[Gang] = []
        self._free_indexes: list[list[int]] = []  # of each node
        self._exiting: Counter[int] = Counter()  # gangs on each node
        self._numbers = itertools.count()
        self._stopped = self._has_resized = False
        self._now = 0.0
        self._commands: list[model.Command] = []
        for capacity in nodes:
            self._add_node(capacity)

    @property
    def is_done(self) -> bool:
        return not self.gangs and (self._stopped or not self._queues)

    def is_routine(self, event: model.Event) -> bool:
        """Whether an event changes no lease, so that it needs no look at the host's other runs."""
        if not isinstance(event, model.TaskFinished) or event.held or event.retire:
            return False
        gang = self.gangs[event.gang]
        if gang.stage is not Stage.WORKING or len(gang.given) < 2 or gang.is_resized:
            return False
        task = gang.given[0]
        return not (task.continuation or event.gpu_elsewhere or task.demand.gpu_memory is None)

    def handle(self, event: model.Event, others: OtherRuns | None = None) -> list[model.Command]:
        """On a shared host, a scheduler takes more only if it is shown the `others`."""
        self._now = event.at
        self._commands = []
        if self.sharing:
            self.sharing.see(others)
        match event:
            case model.TaskFinished():
                self._task_finished(self.gangs[event.gang], event)
            case model.NextWanted(number, test):
                self.gangs[number].asked_after = test
                self._send_next(self.gangs[number])
            case model.TasksQueued(tasks):
                self._unfinished.update(task.demand.shape for task in tasks)
                self._enqueue(tasks)
                self._dispatch()
            case model.LockAdded(file, lock):
                self._add_lock(file, lock)
            case model.Recalled(number, count):
                self._recalled(self.gangs[number], count)
            case model.GangEnded(number):
                self._gang_ended(self.gangs[number])
            case model.NodeJoined(capacity):
                self._add_node(capacity)
                self._dispatch()
            case model.NodeLost(node, is_death):
                self._node_lost(node, is_death)
            case model.GpusResized(node, gpus):
                self._resize(node, gpus)
            case model.RunStopped():
                self._stop()
            case model.TimePassed():
                self._dispatch()
        return self._commands

    def _enqueue(self, tasks: list[Task]) -> None:
        total = self.pool.nodes.total()
        for urgency, batch in arrange(tasks, total):
            demand, tier = batch.tasks[0].demand, batch.tasks[0].tier
            queue = self._queue_for.get((tier, urgency, demand))
            if queue is None:
                share = max(share_of_machine(demand, total), _SHARE_OF_A_LOCK * bool(demand.locks))
                order = len(self._queue_for)
                stage = -1 if demand.is_urgent else int(demand.shape.retry)
                priority = (stage, tier, -urgency, -share, -(demand.gpu_memory or 0), order)
                queue = self._queue_for[tier, urgency, demand] = Queue(demand, priority)
            if not queue.unfinished:
                bisect.insort(self._queues, queue, key=lambda each: each.priority)
            queue.unfinished += len(batch.tasks)
            queue.batches.append(batch)
        self._return_unplaceable()

    def _add_lock(self, file: str, lock: str) -> None:
        moved: list[Task] = []
        for queue in [queue for queue in self._queues if lock not in queue.demand.locks]:
            for batch in *queue.batches, *(gang.batch for gang in queue.gangs.values()):
                moved += (tasks := batch.extract(lambda task: task.file == file))
                queue.unfinished -= len(tasks)
            queue.batches = deque(batch for batch in queue.batches if batch.tasks)
            if not queue.unfinished:
                self._queues.remove(queue)
        for task in moved:
            task.demand = task.demand._replace(locks=task.demand.locks | {lock})
        self._enqueue(sorted(moved, key=lambda task: task.test))
        self._dispatch()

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
                for task in gang.take_suspects():
                    self._count_finished(gang.queue, task)
                    self._commands.append(model.Suspected(task))
                    rest += [task.continuation] if task.continuation else []
            self._cancel(gang)
        self._return_unplaceable()
        for tasks in rest:
            self._enqueue(tasks)
        self._dispatch()

    def _resize(self, node: int, gpus: tuple[int, ...]) -> None:
        before = self.pool.nodes.capacities[node].gpus
        self.pool.resize(node, gpus, self.gangs.values())
        self._has_resized = True
        for gang in self._admitted[::-1]:  # These have yet to start, on room that may be gone.
            if self.pool.is_crowded_out(gang):
                self._cancel(gang)
        if any(new > old for new, old in zip(gpus, before, strict=True)):
            for queue in [queue for queue in self._queues if queue.demand.cut_from]:
                for gang in queue.gangs.values():
                    queue.batches.append(Batch(gang.batch.extract(lambda _: True)))
                if tasks := self._withdraw(queue):
                    self._commands.append(model.Unplaceable(tasks))
        self._dispatch()

    def _return_unplaceable(self) -> None:
        for queue in list(self._queues):
            if queue.batches and self.pool.nodes.layout(queue.demand) is None:
                self._commands.append(model.Unplaceable(self._withdraw(queue)))

    def _withdraw(self, queue: Queue) -> list[Task]:
        """Remove the tasks that no gang has."""
        tasks = queue.clear()
        self._unfinished.subtract(task.demand.shape for task in tasks)
        if not queue.unfinished:
            self._queues.remove(queue)
        return tasks

    # Working gangs

    def _task_finished(self, gang: Gang, event: model.TaskFinished) -> None:
        task = gang.given.popleft()
        gang.claimed = max(0, gang.claimed - 1)
        elsewhere = gang.held_elsewhere
        self._record_progress(gang, task, event)
        changed = task.continuation is not None
        if task.continuation:
            self._enqueue(task.continuation)

        if event.retire and self._is_slow_to_collect:
            gang.queue.most_files = _FILES_AFTER_A_CRASH
        if event.retire or gang.stage is Stage.FINISHING:
            self._exit(gang, holds=gang.lease if event.retire else None)
        elif not gang.given:
            self._release(gang, None)
            gang.stage = Stage.PARKED
            self._parked[gang.number] = gang
        elif event.held or task.demand.gpu_memory is None or gang.is_resized:
            changed |= self._revise_lease(gang, may_retire=event.held is not None)
            gang.is_resized &= gang.lease is not None and self.pool.must_give_way(gang)
        if gang.held_elsewhere > elsewhere:
            self._charge_for_contexts(gang)
            changed = True
        if gang.stage is Stage.WORKING:
            self._give_ahead(gang)
        if changed or gang.stage is not Stage.WORKING:
            self._dispatch()

    def _count_finished(self, queue: Queue, task: Task) -> None:
        queue.unfinished -= 1
        self._unfinished[task.demand.shape] -= 1
        if not queue.unfinished:
            self._queues.remove(queue)

    def _record_progress(self, gang: Gang, task: Task, event: model.TaskFinished) -> None:
        self._count_finished(gang.queue, task)
        if event.gpu_peak is not None and task.demand.gpu_memory is None:
            self.pool.estimator.observe(task.file, event.gpu_peak)
        if task.file != gang.file:
            gang.file, gang.setup_cost = task.file, 0.0
        gang.setup_cost = max(gang.setup_cost, event.setup_duration)
        own_time = event.duration - event.setup_duration
        gang.test_seconds = (
            own_time if gang.test_seconds is None else 0.75 * gang.test_seconds + 0.25 * own_time
        )
        gang.last_progress = self._now
        gang.held = event.held or gang.held
        if event.gpu_peak is not None:
            gang.held_elsewhere = min(event.gpu_elsewhere, gang.held.gpu_memory)
        gang.is_unmeasured = event.gpu_peak is None and bool(task.demand.shape.gpus)

    def _charge_for_contexts(self, holder: Gang) -> None:
        """The contexts are there, with room or without. Unmeasured tests may have them too."""
        is_news = self.pool.estimator.observe_context(holder.held_elsewhere)
        for gang in self.gangs.values():
            is_alike = is_news and gang.queue.demand.gpu_elsewhere is None
            if gang.lease and (gang is holder or is_alike):
                lease = self.pool.lease_to_run(gang.queue, gang.given[0], gang)
                self.pool.set_lease(gang, lease or gang.lease)

    def _revise_lease(self, gang: Gang, *, may_retire: bool) -> bool:
        """Charge a gang for the memory that it has retained, or retire it if that does not fit."""
        before = gang.lease
        lease = self.pool.lease_to_run(gang.queue, gang.given[0], gang)
        assert before
        if lease == before:
            return False
        if self.pool.change_lease(gang, lease):
            return True
        grew = lease is None or lease.memory > before.memory or gang.held.surplus_gpu_memory
        if grew and may_retire:
            self._exit(gang, holds_too_much=True)
        return False

    def _give(self, gang: Gang, count: int) -> None:
        tasks = [gang.batch.pop() for _ in range(count)]
        gang.given += tasks
        self._commands.append(model.Give(gang.number, tuple([task.test for task in tasks])))

    def _give_ahead(self, gang: Gang) -> None:
        wanted = min(_MOST_AHEAD, int(_SECONDS_AHEAD / max(gang.test_seconds or 0.0, 1e-6)))
        if len(gang.given) > wanted // 2 or gang.queue.demand.shape.backend:
            return
        if self._stopped or gang.recalling or self.pool.must_give_way(gang):
            return
        tasks = list(itertools.takewhile(gang.can_run, itertools.islice(gang.batch.tasks, wanted)))
        if gang.given[-1].losses or any(task.losses for task in tasks):
            return  # Giving these one at a time shows which of them kills a node.
        if gang.queue.demand.gpu_memory is None:  # Another file may need another lease.
            here = gang.given[-1].file
            tasks = list(itertools.takewhile(lambda task: task.file == here, tasks))
        if tasks:
            self._give(gang, len(tasks))

    def _send_next(self, gang: Gang) -> None:
        """Tell a gang that waits before a teardown to run another test, to park or to finish."""
        if not gang.is_waiting() or gang.recalling:
            return
        tasks = gang.batch.tasks
        must_go_on = bool(tasks) and tasks[0].grouped
        can_go_on = not self._stopped and (not tasks or gang.can_run(tasks[0]))
        if can_go_on and (must_go_on or not self.pool.must_give_way(gang)):
            if not tasks and not self._refill_batch(gang):
                return
            if gang.batch.tasks and (must_go_on or self._can_lease_next(gang)):
                self._give(gang, 1)
                return
        shape = gang.queue.demand.shape
        more_to_come = self._expects_more or self._unfinished[shape] > self._leased[shape]
        if more_to_come and gang.isolation is None and not self._stopped:
            gang.stage = Stage.PARKING
            self._commands.append(model.Park(gang.number))
        else:
            gang.stage = Stage.FINISHING
            self._commands.append(model.Finish(gang.number))

    def _refill_batch(self, gang: Gang) -> bool:
        """Give a gang a new batch if there is one. Returns False if it must wait for a recall."""
        source = gang.queue.source(self._now)
        if source is None:
            return not self._recall_from(gang.queue)
        batch, place = source
        if gang.can_run(batch.tasks[place]):
            gang.batch = gang.queue.take(batch, place)
        return True

    def _can_lease_next(self, gang: Gang) -> bool:
        if gang.queue.demand.gpu_memory is not None:
            return True
        lease = self.pool.lease_to_run(gang.queue, gang.batch.tasks[0], gang)
        assert gang.lease
        if lease and lease.gpus <= gang.lease.gpus:  # A lease shrinks only after the teardown.
            return True
        return self.pool.change_lease(gang, lease)

    def _recall_from(self, queue: Queue) -> bool:
        """Ask for tests that were given ahead. Returns whether any recall is unanswered."""
        for gang in queue.gangs.values():
            if not gang.recalling and gang.can_be_recalled() and gang.is_worth_splitting(self._now):
                gang.recalling = True
                self._commands.append(model.Recall(gang.number))
        return any(gang.recalling for gang in queue.gangs.values())

    def _recalled(self, gang: Gang, count: int) -> None:
        gang.recalling = False
        if gang.stage is Stage.WORKING:
            for _ in range(count):
                gang.batch.put_back(gang.given.pop())
            gang.claimed = len(gang.given)
            if not gang.given:
                self._exit(gang)
        self._send_next_to_all(gang.queue)
        self._dispatch()

    def _send_next_to_all(self, queue: Queue) -> None:
        for gang in list(queue.gangs.values()):
            self._send_next(gang)

    # Idle and exiting gangs

    def _release(self, gang: Gang, holds: Lease | None) -> None:
        """End a gang's lease, and put its unfinished tasks back in the queue."""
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
        gang.asked_after, gang.is_resized = None, False
        self.pool.set_idle_charge(gang, (holds or self.pool.idle_charge_for(gang)).while_idle())

    def _exit(self, gang: Gang, holds: Lease | None = None, holds_too_much: bool = False) -> None:
        if gang.stage is Stage.EXITING:
            return
        if holds_too_much or gang.stage is not Stage.FINISHING:
            self._commands.append(model.Finish(gang.number, holds_too_much))
        self._parked.pop(gang.number, None)
        if gang.stage is Stage.ADMITTED:
            self._admitted.remove(gang)
        self._release(gang, holds)
        gang.stage = Stage.EXITING
        self._exiting.update(placement.node for placement in gang.placements)

    def _gang_ended(self, gang: Gang) -> None:
        self._exit(gang)
        self._commands.clear()  # The gang is gone, so it needs no `Finish`.
        self._exiting.subtract(placement.node for placement in gang.placements)
        self.pool.set_idle_charge(gang, None)
        del self.gangs[gang.number]
        if gang.worker_index is not None:
            heapq.heappush(self._free_indexes[gang.first_node], gang.worker_index)
        self._send_next_to_all(gang.queue)
        self._dispatch()

    def _cancel(self, gang: Gang) -> None:
        if gang.worker_index is None:  # It has no process yet.
            self._admitted.remove(gang)
            self._release(gang, Lease())
            del self.gangs[gang.number]
        else:
            self._exit(gang)

    def _stop(self) -> None:
        self._stopped = True
        if self.sharing:
            self.sharing.forget_wants()
        for gang in list(self.gangs.values()):
            if gang.stage in (Stage.PARKED, Stage.ADMITTED):
                self._cancel(gang)
            elif gang.stage is Stage.WORKING and not gang.recalling:
                gang.recalling = True
                self._commands.append(model.Recall(gang.number))

    # Starting work

    def _dispatch(self) -> None:
        if not self._stopped and (self.sharing is None or self.sharing.is_current):
            if self._has_resized:
                self._return_unplaceable()
            self._admit_what_fits()
            self._admitted = [gang for gang in list(self._admitted) if not self._start(gang)]
            if shared := self.pool.shared:
                for gang in shared.idle_in_the_way(self._parked.values()):
                    self._exit(gang)
        if self._stopped or not (self._queues or self._expects_more):
            for gang in list(self._parked.values()):
                self._exit(gang)

    def _admit_what_fits(self) -> None:
        pool, reserved = self.pool, False
        most_free = open_gpus = 0  # These spare most queues behind the reservation a search.
        if self.sharing:
            self.sharing.forget_wants()
        for queue in list(self._queues) if pool.shared else self._queues:
            if reserved and not any(pool.free.slots):
                break
            if reserved and (queue.demand.gpu_memory or 0) > most_free:
                continue
            if reserved and queue.demand.has_collectives and queue.demand.shape.gpus > open_gpus:
                continue
            if not reserved:
                pool.lift_reservation_over(queue)
            while (waiting := queue.has_spare_work()) and self._admit(queue):
                if reserved:
                    most_free, open_gpus = pool.room_to_backfill()
            if waiting and (want := self._wait_for_other_runs(queue)) and want.is_stuck:
                continue
            if (
                waiting
                and not reserved
                and (queue.demand.is_urgent or not queue.demand.shape.retry)
            ):
                size = queue.demand.gpu_memory
                size = self.pool.estimator.estimate("") if size is None else size
                pool.reserve(queue, size, self.gangs.values())
                reserved, (most_free, open_gpus) = True, pool.room_to_backfill()
        if not reserved:
            pool.reserve(None, 0, ())

    def _wait_for_other_runs(self, queue: Queue) -> Want | None:
        """Tell them what a queue wants, if nothing but they holds it up."""
        if not (shared := self.pool.shared) or (source := queue.source(self._now)) is None:
            return None
        lease = self.pool.lease_if_alone(queue, source[0].tasks[source[1]])
        if (want := lease and shared.want(queue, lease, self._now)) is None:
            return None
        if queue.batches and shared.has_lost_patience(queue, self._now):
            shared.give_up(queue)
            self._commands.append(model.GaveUp(self._withdraw(queue), want))
        return want

    def _admit(self, queue: Queue) -> bool:
        """Take a lease for one more gang to work on a queue. Reuse an idle gang if possible."""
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
            lease = pool.lease_to_run(queue, task, gang)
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
            if devices and (queue.demand.gpu_memory or 0) > max(0, free[devices[0]]):
                continue
            if gang.queue.demand.shape == queue.demand.shape and gang.can_run(task):
                lease = self.pool.lease_to_run(queue, task, gang)
                is_valid = self.pool.is_well_placed(gang, queue.demand, size)
                if lease and is_valid and self.pool.fits(queue, lease):
                    return gang, lease
        return None, None

    def _start(self, gang: Gang) -> bool:
        """Start an admitted gang, or else evict the idle gangs that block it and return False."""
        assert gang.lease
        short_of_memory, devices = self.pool.shortage(gang.lease)
        demand = gang.queue.demand
        alone = demand.shape.exclusive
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
            if not self._free_indexes[gang.first_node]:
                self._free_an_index(gang.first_node)
                return False
            gang.worker_index = heapq.heappop(self._free_indexes[gang.first_node])
            gang.files = self._files_for(gang)
            placements = tuple(map(self.pool.nodes.with_local_devices, gang.placements))
            self._commands.append(
                model.StartGang(gang.number, gang.worker_index, demand, placements, gang.files)
            )
        gang.stage, gang.last_progress = Stage.WORKING, self._now
        self._commands.append(model.Give(gang.number, (gang.given[0].test,)))
        return True

    def _files_for(self, gang: Gang) -> frozenset[str] | None:
        """The files that a new gang needs to collect, or None for all."""
        queue, most = gang.queue, gang.queue.most_files
        if gang.isolation is not None:
            return gang.next_files(None)
        if most is None:
            return None
        queue.most_files = most * _GROWTH if most * _GROWTH <= _MOST_FILES else None
        return gang.next_files(most)

    def _free_an_index(self, node: int) -> None:
        waiting = sum(
            gang.worker_index is None and gang.first_node == node for gang in self._admitted
        )
        idle = next((gang for gang in self._parked.values() if gang.first_node == node), None)
        if idle and waiting > self._exiting[node]:
            self._exit(idle)
