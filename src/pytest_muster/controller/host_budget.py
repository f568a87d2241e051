"""Keeps a run within the budget that it shares with the other runs on its host."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from time import sleep

from pytest_muster.config.settings import Settings
from pytest_muster.machine import limits
from pytest_muster.node.host import gpu_budget
from pytest_muster.node.transport import LocalTransport
from pytest_muster.scheduling import model
from pytest_muster.scheduling.claims import MEMORY, Claim, OtherRuns, Resource, RunBudget, Want
from pytest_muster.scheduling.scheduler import Scheduler
from pytest_muster.scheduling.sharing import Sharing
from pytest_muster.sharing import entries, words
from pytest_muster.sharing.entries import RunEntry
from pytest_muster.sharing.folder import SharedFolder, is_inside_one_of
from pytest_muster.sharing.place import Place
from pytest_muster.util.clock import host_monotonic, monotonic

LOOK_EVERY = 0.02  # while this run waits for another
_WRITE_EVERY = entries.SILENCE / 5
_TO_GET_THE_LOCK, _LOCKED_FOR_TOO_LONG = 0.25, 10.0
_TO_READ_THE_GPUS = 0.1
_WORTH_SAYING = 0.5  # seconds of waiting


class HostBudget:
    """Owns this run's entry, and shows the scheduler the others whenever it may take more."""

    def __init__(
        self,
        place: Place,
        settings: Settings,
        transport: LocalTransport,
        root: Path,
        say: Callable[[str], None],
    ) -> None:
        """This adds to the transport's host what the other runs hold of it just now."""
        self.others: Mapping[str, RunEntry] = {}
        self.gave_up = ""  # why tests have not run
        self._transport = transport
        self._patience = settings.share_wait
        self._say = say
        self._folder: SharedFolder | None = SharedFolder(place)
        self._pauser = transport.supervisor.pauser
        self._locked_out_since = math.inf
        self._outside: Mapping[str, tuple[int, int]] = {}
        self._said: set[object] = set()
        self._departed: list[tuple[float, RunEntry]] = []
        host = transport.hosts[0]
        self._labels = {gpu.uuid: f"GPU {gpu.index}" for gpu in host.gpus}
        self._lock_key = functools.cache(self._name_lock)
        budget = RunBudget(
            host.capacity.slots, host.capacity.memory, {}, limits.affinity(), limits.cpu_group(),
            limits.memory_group(), limits.physical_memory(),
        )  # fmt: skip
        self._own = RunEntry(Claim(budget, {}, {}), os.getpid(), entries.label(str(root)), {}, {})
        self._pauser.on_pause = self._note_pause
        self._pauser.install()
        self._await_first_sight()
        if is_inside_one_of(set(self.others)):
            self.close()
        self._add_what_others_hold(has_fixed_memory=settings.memory is not None)

    def _await_first_sight(self) -> None:
        """A run that had overlooked its parent would wait for it. A locked folder is given up."""
        while True:
            with self._turn() as has_turn:
                if has_turn:
                    return
            sleep(LOOK_EVERY)

    def _add_what_others_hold(self, *, has_fixed_memory: bool) -> None:
        """What was free as this run began is less than there is, and the others know how much."""
        host, own = self._transport.hosts[0], self._own.claim.budget
        claims, sizes, most = [entry.claim for entry in self.others.values()], [], []
        for gpu in host.gpus:
            held = sum(claim.holding(Resource("gpu-memory", gpu.uuid)) for claim in claims)
            usable = max((claim.budget.gpus.get(gpu.uuid, 0) for claim in claims), default=0)
            sizes.append(gpu_budget(max(gpu.free, min(gpu.free + held, usable, gpu.total))))
            most.append(gpu.total if usable else gpu.free)
        alike = [claim for claim in claims if claim.budget.memory_group == own.memory_group]
        memory = own.memory
        if alike and not has_fixed_memory:
            held = sum(claim.holding(MEMORY) for claim in alike)
            usable = max(claim.budget.memory for claim in alike)
            memory = max(memory, min(memory + held, usable, host.memory))
        host = host._replace(capacity=host.capacity._replace(memory=memory))
        # Their tests may have outgrown their leases. So for a failure, all use of the card counts.
        self._transport.hosts[0] = host.with_gpu_memory(tuple(most)).with_gpu_memory(tuple(sizes))

    def new_sharing(self) -> Sharing:
        host = self._transport.hosts[0]
        gpus = {gpu.uuid: size for gpu, size in zip(host.gpus, host.capacity.gpus, strict=True)}
        budget = self._own.claim.budget._replace(memory=host.capacity.memory, gpus=gpus)
        return Sharing(budget, [gpu.total for gpu in host.gpus], self._patience, self._lock_key)

    def _name_lock(self, name: str) -> str:
        self._labels[key := entries.lock_key(name)] = entries.label(name)
        return key

    @property
    def has_company(self) -> bool:
        return any(entry.claim.working or entry.claim.idle for entry in self.others.values())

    @property
    def is_waiting(self) -> bool:
        return bool(self._own.claim.wants)

    def decide(
        self, scheduler: Scheduler, event: model.Event, *, is_paused: bool = False
    ) -> list[model.Command]:
        """Have the scheduler handle an event, while no other run can take anything."""
        assert scheduler.sharing
        with self._turn() as has_turn:
            claims = [entry.claim for entry in self.others.values()]
            claims += [entry.claim for _, entry in self._departed]
            others = OtherRuns(claims, host_monotonic()) if has_turn else None
            commands = scheduler.handle(event, others)
            if has_turn:
                self._publish(scheduler.sharing.claim()._replace(is_paused=is_paused))
        self._transport.agent.longest_pause = LOOK_EVERY if self.is_waiting else math.inf
        for want in self._own.claim.wants:
            self._say_if_new(want)
        return commands

    def wait_for_room(self, task: model.Task) -> bool:
        """Lease room for a test in this process, until the next call. Returns whether it has."""
        scheduler = Scheduler(self._transport.hosts[0].capacity, sharing=self.new_sharing())
        task = replace(task, grouped=False, continuation=None)
        self._outside, self._departed = {}, []  # Nothing reads the GPUs from now on.
        commands = self.decide(scheduler, model.TasksQueued([task], monotonic()))
        while not commands:
            sleep(LOOK_EVERY)
            commands = self.decide(scheduler, model.TimePassed(monotonic()))
        if isinstance(commands[0], model.GaveUp):
            self.note_giving_up(commands[0])
            return False
        return True

    def note_reading(self, outside: Mapping[str, tuple[int, int]], now: float) -> None:
        """What runs that have ended left on the GPUs now counts as other programs' memory."""
        self._outside = outside
        self._departed = [each for each in self._departed if now < each[0] + _TO_READ_THE_GPUS]

    def close(self) -> None:
        if self._folder:
            self._folder.leave()
        self._folder, self.others, self._departed = None, {}, []
        self._transport.agent.held_open = self._pauser.on_pause = None

    # The folder

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        """Yields whether `others` is up to date, and will stay so."""
        with contextlib.ExitStack() as stack:
            self._pauser.postpone()
            stack.callback(self._pauser.allow)
            try:
                has_turn = self._folder is None or self._look(self._folder, stack)
            except OSError as error:
                self._give_up_sharing(error)
                has_turn = True
            yield has_turn

    def _look(self, folder: SharedFolder, stack: contextlib.ExitStack) -> bool:
        patience = _TO_GET_THE_LOCK if self._locked_out_since == math.inf else 0
        if not stack.enter_context(folder.locked(patience)):
            self._locked_out_since = min(self._locked_out_since, monotonic())
            if monotonic() > self._locked_out_since + _LOCKED_FOR_TOO_LONG:
                raise TimeoutError("another process keeps it locked")
            return False
        self._locked_out_since = math.inf
        earlier, self.others = self.others, folder.read()
        for name in earlier.keys() - self.others.keys():
            self._note_departure(earlier[name])
        return True

    def _note_departure(self, entry: RunEntry) -> None:
        """A driver takes a while to get a killed run's memory back."""
        claim = entry.claim
        on_gpus = (each for each in (*claim.working, *claim.idle) if each.kind == "gpu-memory")
        if held := {gpu: claim.holding(gpu) for gpu in on_gpus if gpu.name in self._outside}:
            rest = Claim(claim.budget._replace(slots=0, memory=0), held, {})
            self._departed.append((monotonic(), entry._replace(claim=rest)))

    def _publish(self, claim: Claim) -> None:
        own, now, folder = self._own, host_monotonic(), self._folder
        is_same = (claim, self._outside) == (own.claim, own.outside) and folder and folder.own
        if is_same and now < own.written + _WRITE_EVERY:
            return
        parts = claim.working, *(want.amounts for want in claim.wants)
        names = {*claim.budget.gpus, *(each.name for part in parts for each in part if each.name)}
        labels = {name: self._labels[name] for name in names}
        self._own = own._replace(claim=claim, labels=labels, outside=self._outside, written=now)
        if folder:
            try:
                folder.write(self._own)
                self._transport.agent.held_open = folder.own
            except OSError as error:
                self._give_up_sharing(error)

    def _note_pause(self) -> None:
        with self._turn() as has_turn:
            if has_turn:
                self._publish(self._own.claim._replace(is_paused=True))

    # Messages

    def _give_up_sharing(self, error: OSError) -> None:
        assert self._folder
        path = self._folder.place.path
        self.close()
        self._say(
            f"warning: this run shares no budget with others, because it cannot use {path}: "
            f"{error.strerror or error}"
        )

    def _say_if_new(self, want: Want) -> None:
        if host_monotonic() < want.since + _WORTH_SAYING:
            return
        runs, _ = words.in_the_way(want, self._own.claim.budget, self.others.values())
        news = {(want.lacking, want.is_stuck, run.pid, run.checkout) for run in runs} - self._said
        if news:
            self._said |= news
            deadline = f"; giving up in {self._patience:g} s" if want.is_stuck else ""
            self._say(f"waiting for {self._describe(want)}{deadline}")

    def note_giving_up(self, command: model.GaveUp) -> None:
        self.gave_up = f"gave up waiting for {self._describe(command.want)}"
        self._say(f"{self.gave_up}; --muster-share-wait sets how long to wait")

    def _describe(self, want: Want) -> str:
        own = self._own._replace(labels=self._labels)
        return words.describe_wait(want, own, self.others.values())
