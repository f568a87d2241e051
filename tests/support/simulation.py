"""Drives the scheduler as the controller would, with imagined workers and an imagined clock."""

import heapq
import itertools
import random
import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace

from pytest_muster.scheduling import model
from pytest_muster.scheduling.ledger import slots_for
from pytest_muster.scheduling.nodes import Nodes, portion
from pytest_muster.scheduling.scheduler import Scheduler

FINISH, PARK = "finish", "park"


@dataclass
class Worker:
    start: model.StartGang
    queue: deque = field(default_factory=deque)
    state: str = "starting"  # then idle, testing, asking, tearing down, exiting
    running: int | None = None
    claimed: object = None
    held: int = 0  # on each of its GPUs
    held_elsewhere: int = 0  # on each of its nodes' other GPUs
    history: list = field(default_factory=list)


class Simulation:
    """`durations` are the true ones. `crashes` is the chance that any step kills a worker.

    `capacity` is that of one node, or a list. `latency` delays the answer to a recall.
    """

    def __init__(
        self,
        capacity,
        tasks,
        durations,
        *,
        seed=0,
        crashes=0.0,
        context=0,
        checks=True,
        setups=None,
        latency=0,
        sharing=None,
    ):
        self.nodes = list(capacity) if isinstance(capacity, list) else [capacity]
        self.durations, self.latency = durations, latency
        self.suspected, self.unplaceable, self.lost = [], [], set()
        self.tasks = {task.test: task for task in tasks}
        self.scheduler = Scheduler(*self.nodes, sharing=sharing)
        self.random, self.crashes, self.context, self.checks = (
            random.Random(seed), crashes, context, checks,
        )  # fmt: skip
        self.setups = setups or {}  # seconds to build each file's fixture
        self.builds = Counter()
        self.now, self.workers, self.everyone = 0.0, {}, []
        self.began, self.ended, self.runs = {}, {}, Counter()
        self.decisions, self.thinking = 0, 0.0
        self._agenda, self._order = [], itertools.count()
        self._send(model.TasksQueued(list(tasks)))
        self.decisions, self.thinking = 0, 0.0

    def run(self, stop_at=None):
        if stop_at is not None:
            self._after(stop_at, lambda: self._send(model.RunStopped(self.now)))
        while not self.scheduler.is_done:
            assert self._agenda, "the scheduler waits, and nothing is going to happen"
            self.now, _, step = heapq.heappop(self._agenda)
            step()
            if self.checks:
                self._check()
        assert not self.workers
        return self

    def join(self, moment, capacity):
        def step():
            self.nodes.append(capacity)
            self._send(model.NodeJoined(capacity, self.now))

        self._after(moment, step)

    def lose(self, moment, node):
        def step():
            self.lost.add(node)
            affected = [
                w for w in self.workers.values() if node in [b.node for b in w.start.placements]
            ]
            for worker in affected:
                if worker.running is not None:
                    self.runs[worker.running] -= 1
                worker.state, worker.running = "lost", None
            self._send(model.NodeLost(node, at=self.now))
            for worker in affected:
                self._end(worker, is_loss=True)

        self._after(moment, step)

    def _after(self, seconds, step):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), step))

    def _send(self, event):
        began = time.perf_counter()
        commands = self._decide(event)
        self.thinking += time.perf_counter() - began
        self.decisions += 1
        answers = [answer for command in commands if (answer := self._execute(command))]
        for answer in answers:
            self._send(answer)

    def _decide(self, event):
        return self.scheduler.handle(event)

    def _execute(self, command):
        if isinstance(command, model.StartGang):
            worker = self.workers[command.gang] = Worker(command)
            self.everyone.append(worker)
            self._step(worker, 0.01, self._become_idle)
            return None
        if isinstance(command, model.Suspected):
            self.suspected.append(command.task.test)
            return model.TasksQueued(
                [replace(command.task, grouped=False, continuation=None)], self.now
            )
        if isinstance(command, model.Unplaceable):
            self.unplaceable += [task.test for task in command.tasks]
            return None
        worker = self.workers[command.gang]
        match command:
            case model.Recall():
                count = 0 if worker.start.demand.shape.backend else len(worker.queue)
                for _ in range(count):
                    assert isinstance(worker.queue.pop(), int)
                if not self.latency:
                    return model.Recalled(command.gang, count, self.now)
                self._after(self.latency, lambda: self._answer_recall(worker, count))
            case model.Give():
                worker.queue += command.tests
            case model.Park():
                worker.queue.append(PARK)
            case model.Finish():
                worker.queue.append(FINISH)
        self._after(0, lambda: self._wake(worker))
        return None

    def _answer_recall(self, worker, count):
        if worker.start.gang in self.workers:
            self._send(model.Recalled(worker.start.gang, count, self.now))

    def _step(self, worker, seconds, step):
        if self.random.random() < self.crashes:
            seconds, step = seconds * self.random.random(), self._die
        self._after(seconds, lambda: worker.state == "lost" or step(worker))

    def _die(self, worker):
        worker.state = "exiting"
        if worker.running is not None:
            self._report(worker, retire=True)
        self._after(0.02, lambda: self._end(worker))

    def _end(self, worker, is_loss=False):
        if worker.state == "lost" and not is_loss:
            return
        del self.workers[worker.start.gang]
        self._send(model.GangEnded(worker.start.gang, self.now))

    def _become_idle(self, worker):
        worker.state = "idle"
        self._wake(worker)

    def _wake(self, worker):
        if worker.state == "idle" and worker.queue:
            self._claim(worker, worker.queue.popleft())
        elif worker.state == "asking" and worker.queue:
            self._tear_down(worker)

    def _claim(self, worker, entry):
        if entry == FINISH:
            worker.state = "exiting"
            self._after(0.02, lambda: self._end(worker))
        elif entry == PARK:
            worker.history.append(None)
            self._become_idle(worker)
        else:
            file, last = self.tasks[entry].file, (worker.history or [None])[-1]
            is_new = last is None or self.tasks[last].file != file
            self.builds[file] += is_new
            worker.setup = self.setups.get(file, 0.0) * is_new
            worker.state, worker.running = "testing", entry
            worker.history.append(entry)
            self.began[entry] = self.now
            self.runs[entry] += 1
            self._step(worker, worker.setup + self.durations[entry], self._arrive)

    def _arrive(self, worker):
        worker.state = "asking"
        if worker.queue:
            self._tear_down(worker)
        else:
            self._send(model.NextWanted(worker.start.gang, worker.running, self.now))

    def _tear_down(self, worker):
        worker.state, worker.claimed = "tearing down", worker.queue.popleft()
        self._step(worker, 0.0001, self._finish)

    def _finish(self, worker):
        self._report(worker, retire=False)
        retired = FINISH in worker.queue and worker.claimed not in (FINISH, PARK)
        if retired and self.scheduler.gangs[worker.start.gang].stage.name == "EXITING":
            worker.claimed = FINISH
        self._claim(worker, worker.claimed)

    def _report(self, worker, retire):
        test, worker.running = worker.running, None
        self.ended[test] = self.now
        held = None
        if self.context and self.tasks[test].demand.gpu_memory and not (worker.held or retire):
            worker.held, held = self.context, model.Retained(gpu_memory=self.context)
        if self.tasks[test].demand.gpu_elsewhere and not retire:
            worker.held_elsewhere = min(self.tasks[test].demand.gpu_elsewhere, worker.held)
        times = self.now - self.began[test], worker.setup
        self._send(
            model.TaskFinished(
                worker.start.gang, *times, 0, held, retire, self.now, worker.held_elsewhere
            )
        )

    def _check(self):
        slots, memory, on_gpu, locks = Counter(), Counter(), Counter(), Counter()
        collectives = Counter()
        indexes = [worker.start.worker_index for worker in self.workers.values()]
        assert len(set(indexes)) == len(indexes)
        assert all(0 <= worker_index < self.slots for worker_index in indexes)
        gangs = Counter(b.node for worker in self.workers.values() for b in worker.start.placements)
        assert not self.lost & gangs.keys()
        for worker in self.workers.values():
            size, elsewhere, placements = 0, 0, worker.start.placements
            if worker.running is not None:
                demand = self.tasks[worker.running].demand
                assert demand.shape == worker.start.demand.shape
                assert sum(placement.ranks for placement in placements) == demand.shape.ranks
                assert len({placement.node for placement in placements}) == len(placements)
                assert len(placements) == 1 or demand.shape.may_span
                for node, ranks, devices in placements:
                    part = portion(demand, ranks)
                    assert len(set(devices)) == part.shape.gpus
                    assert not demand.shape.exclusive or gangs[node] == 1
                    slots[node] += slots_for(part, self.nodes[node])
                    memory[node] += part.memory
                    collectives.update((node, gpu) for gpu in devices if demand.has_collectives)
                locks.update(demand.locks)
                size, elsewhere = demand.gpu_memory or 0, demand.gpu_elsewhere or 0
            for node, _, devices in placements:
                for gpu, whole in enumerate(self.nodes[node].gpus):
                    if gpu not in devices:
                        on_gpu[node, gpu] += max(elsewhere, worker.held_elsewhere)
                    elif size and (demand.whole_gpus or size >= 0.9 * whole):
                        on_gpu[node, gpu] += whole
                    else:
                        on_gpu[node, gpu] += max(size, worker.held)
        assert all(taken <= self.nodes[node].slots for node, taken in slots.items())
        assert all(taken <= self.nodes[node].memory for node, taken in memory.items())
        assert all(size <= self.nodes[node].gpus[gpu] for (node, gpu), size in on_gpu.items())
        assert max([0, *locks.values(), *collectives.values()]) <= 1

    @property
    def slots(self):
        return sum(node.slots for node in self.nodes)

    def lower_bound(self):
        """No schedule can be shorter than the longest test, or than any resource allows."""
        capacity = Nodes(self.nodes).total()
        slots = gpu = turns = 0.0
        for test, task in self.tasks.items():
            slots += self.durations[test] * slots_for(task.demand, capacity)
            gpu += self.durations[test] * (task.demand.gpu_memory or 0) * task.demand.shape.gpus
            turns += self.durations[test] * task.demand.has_collectives * task.demand.shape.gpus
        longest = max(self.durations[test] for test in self.tasks)
        on_gpus = max(gpu / (sum(capacity.gpus) or 1), turns / (len(capacity.gpus) or 1))
        return max(longest, slots / capacity.slots, on_gpus)
