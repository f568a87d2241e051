"""Several simulated runs on one imagined host. Each step checks what their tests hold together."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from pytest_muster.controller.sizing import Sizer
from pytest_muster.node.host import Host
from pytest_muster.scheduling import model
from pytest_muster.scheduling.claims import OtherRuns, RunBudget
from pytest_muster.scheduling.ledger import slots_for
from pytest_muster.scheduling.sharing import Sharing
from support.simulation import Simulation

CORES = frozenset(range(4))


class SharedHost:
    """A waiting run looks at the others every `period`. `misses` is the chance that a look fails."""

    def __init__(self, cards=(), *, period=0.02, misses=0.0, seed=0):
        self.cards, self.period, self.misses = cards, period, misses
        self.random = random.Random(seed)
        self.now, self.runs, self.claims = 0.0, [], {}
        self._agenda, self._order = [], itertools.count()

    def add(self, tasks, durations, *, at=0.0, **options):
        self.runs.append(run := HostedRun(self, tasks, durations, at, **options))
        return run

    def at(self, moment, step):
        heapq.heappush(self._agenda, (moment, next(self._order), step))

    def run(self, longest=3000):
        while not all(run.is_over for run in self.runs):
            self.now, _, step = heapq.heappop(self._agenda)
            assert self.now < longest, "the runs wait for each other"
            step()
            self._check()
        return self

    def _check(self):
        memory, on_gpu, locks, busy = 0, Counter(), Counter(), []
        for run in self.runs:
            for worker in run.workers.values():
                demand = model.Demand() if worker.running is None else run.demand_of(worker)
                if worker.running is not None:
                    busy.append((run, demand))
                memory += demand.memory
                locks.update(demand.locks)
                for card in (run.cards[device] for device in worker.start.placements[0].devices):
                    size = demand.gpu_memory or 0
                    is_whole = size and demand.whole_gpus
                    on_gpu[card] += self.cards[card] if is_whole else max(size, worker.held)
                    locks[card] += demand.has_collectives
        assert max(locks.values(), default=0) <= 1
        assert all(size <= self.cards[card] for card, size in on_gpu.items())
        assert memory <= max(run.nodes[0].memory for run in self.runs)
        # A paused run has given its slots away, and its test goes on once it is back.
        busy = [(run, demand) for run, demand in busy if not run.has_paused]
        for run, demand in busy:
            beside = [each for each in busy if each[0].cores == run.cores]
            assert len(beside) == 1 or not demand.shape.exclusive
            taken = sum(slots_for(demand, other.nodes[0]) for other, demand in beside)
            assert taken <= max(other.slots for other in self.runs if other.cores & run.cores)


class HostedRun(Simulation):
    """`cards` are the numbers of the host's cards that it sees."""

    def __init__(
        self, host, tasks, durations, at, *, slots=4, memory=100, cards=None, cores=CORES,
        patience=math.inf, **options,
    ):  # fmt: skip
        self.host, self.cores, self.arrival = host, cores, at
        self.cards = list(range(len(host.cards))) if cards is None else cards
        self.has_paused = self.is_killed = self.is_over = False
        self.gave_up, self.ended_at = [], None
        self._paused_until, self._has_arrived = 0.0, False
        sizes = tuple(host.cards[card] for card in self.cards)
        budget = RunBudget(
            slots, memory, dict(zip(map(str, self.cards), sizes, strict=True)), cores
        )
        super().__init__(
            model.Capacity(slots, memory, sizes), tasks, durations, checks=False,
            sharing=Sharing(budget, sizes, patience), **options,
        )  # fmt: skip

    now = property(lambda self: self.host.now, lambda self, value: None)

    def demand_of(self, worker):
        return self.tasks[worker.running].demand

    def kill(self, moment):
        """Its entry stays for as long as its processes do."""

        def step():
            self.is_killed = True
            self.host.at(self.now + 0.03, self._leave)

        self.host.at(moment, step)

    def pause(self, moment, seconds):
        def step():
            if self in self.host.claims and not self.is_killed:
                self.has_paused, self._paused_until = True, moment + seconds
                self.host.claims[self] = self.host.claims[self]._replace(is_paused=True)

        self.host.at(moment, step)

    def resize(self, moment, sizes):
        """From then on, it sees that other programs leave so much of each of the host's cards."""

        def step():
            gpus = tuple(sizes[card] for card in self.cards)
            self.nodes[0] = self.nodes[0]._replace(gpus=gpus)
            self._send(model.GpusResized(0, gpus, self.now))

        if self.cards:
            self._after(self.arrival + moment, step)

    def _leave(self):
        self.host.claims.pop(self, None)
        self.workers, self.is_over = {}, True
        self.ended_at = self.ended_at or self.now

    def _after(self, seconds, step):
        def unless_stopped():
            if self.now < self._paused_until:
                self.host.at(self._paused_until, unless_stopped)
            elif not (self.is_killed or self.is_over):
                step()

        self.host.at(self.now + seconds, unless_stopped)

    def _send(self, event):
        if self._has_arrived:
            super()._send(event)
        else:
            self._has_arrived = True
            self._after(self.arrival, lambda: self._send(event._replace(at=self.now)))
            self._after(self.arrival, self._tick)

    def _tick(self):
        self._send(model.TimePassed(self.now))
        self._after(self.host.period, self._tick)

    def _decide(self, event):
        host, scheduler = self.host, self.scheduler
        if scheduler.is_routine(event):
            before = scheduler.sharing.claim()
            commands = scheduler.handle(event)
            assert scheduler.sharing.claim() == before
        elif host.random.random() < host.misses:
            commands = scheduler.handle(event)
        else:
            others = [claim for run, claim in host.claims.items() if run is not self]
            commands = scheduler.handle(event, OtherRuns(others, self.now))
            host.claims[self] = scheduler.sharing.claim()
        if scheduler.is_done:
            self._after(0, lambda: scheduler.is_done and self._leave())
        return commands

    def _execute(self, command):
        if isinstance(command, model.GaveUp):
            self.gave_up += [task.test for task in command.tasks]
            return None
        if isinstance(command, model.Unplaceable):
            sizer = Sizer([Host(self.nodes[0], 1, 1, ())], SimpleNamespace(cluster=None))
            tasks = [replace(task, demand=sizer.fit(task.demand)) for task in command.tasks]
            self.tasks |= {task.test: task for task in tasks}
            return model.TasksQueued(tasks, self.now)
        return super()._execute(command)
