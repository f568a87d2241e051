"""The processes of a server. No import can be taken back, so each is made in a fork, a *branch*.

No process waits for another's imports. An order waits for them, in the parent's list.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_muster.compat import pytest_internals
from pytest_muster.machine import limits
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, Socket, socket_pair
from pytest_muster.server import validity
from pytest_muster.server.orders import Command, Order, TellImports
from pytest_muster.server.validity import Validity
from pytest_muster.startup import cuda_check, environment
from pytest_muster.startup.preloading import ImportRecord, Preloader
from pytest_muster.startup.served import ImportStage, WantTemplate
from pytest_muster.util.clock import monotonic

_MOST_BRANCHES = 3  # of each process
_SPARE_RAM = 4  # Only one is kept unless one part in so many of the RAM is available.
_TO_LOAD = 300  # seconds
_TICK = 1.0


class LeaveLoop(BaseException):
    """This takes a fork out of the server's loops, so that it has none of their frames."""


class Delivery(NamedTuple):
    order: Order
    descriptors: list[int]

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


@dataclass(eq=False)
class _Fork:
    """A process's record of one of its branches."""

    stage: ImportStage
    channel: Channel
    waiting: list[Delivery]
    validity: Validity | None = None  # It is None while the branch imports.
    used: float = field(default_factory=monotonic)

    def close(self) -> None:
        self.channel.close()
        for each in self.waiting:
            each.close()


class Branches:
    """Owns the branches below this process, and the orders that wait for them."""

    def __init__(self, preloader: Preloader, idle_limit: float) -> None:
        self._preloader = preloader
        self._idle_limit = idle_limit
        self._forks: list[_Fork] = []
        self._unfit: list[ImportStage] = []
        self._queue: list[Delivery] = []

    def wait(self, sockets: Iterable[Socket]) -> set[int]:
        """Look after the branches for a moment. Returns the descriptors that are readable."""
        loading = {fork.channel.socket.fileno(): fork for fork in self._forks if not fork.validity}
        poll = select.poll()
        for each in *sockets, *loading:
            poll.register(each, select.POLLIN)
        ready = dict(poll.poll(_TICK * 1000))
        tree.reap()
        for descriptor in ready.keys() & loading.keys():
            self._take_result(loading[descriptor])
        for fork in [each for each in self._forks if monotonic() - each.used > self._idle_limit]:
            self._drop(fork)
        self.deliver()
        return ready.keys() - loading.keys()

    def deliver(self, *deliveries: Delivery) -> None:
        """Pass orders on, or fork for them. A fork raises `LeaveLoop` with what it is to do."""
        self._queue += deliveries
        while self._queue:
            delivery = self._queue.pop(0)
            if not self._pass_on(delivery):
                self._fulfil(delivery)

    def close(self) -> None:
        while self._forks:
            self._forks.pop().close()
        while self._queue:
            self._queue.pop().close()

    def _pass_on(self, delivery: Delivery) -> bool:
        order = delivery.order
        if not order.stages or (stage := order.stages[0]) in self._unfit:
            return False
        for fork in [each for each in self._forks if _suits(each, stage, order.command)]:
            fork.used = monotonic()
            if fork.validity is None:
                fork.waiting.append(delivery)
                return True
            if fork.validity.has_same_files() and self._send(fork, delivery):
                return True
            self._drop(fork)
        # A template's imports may depend on values that no other run will have.
        return not isinstance(order.purpose, WantTemplate | TellImports) and self._grow(
            stage, delivery
        )

    def _send(self, fork: _Fork, delivery: Delivery) -> bool:
        order = delivery.order
        rest = order._replace(stages=order.stages[1:], done=(*order.done, order.stages[0]))
        try:
            fork.channel.send(rest, delivery.descriptors)
        except OSError:
            return False
        delivery.close()
        return True

    def _take_result(self, fork: _Fork) -> None:
        with contextlib.suppress(EOFError):
            fork.validity = fork.channel.receive()[0]
        waiting, fork.waiting = fork.waiting, []
        # If the imports do not hold even for the order that asked for them, they never will.
        holds = fork.validity and fork.validity.has_same_files()
        if not (holds and _suits(fork, fork.stage, waiting[0].order.command)):
            self._unfit.append(fork.stage)
            self._drop(fork)
        self._queue += waiting

    def _drop(self, fork: _Fork) -> None:
        self._forks.remove(fork)
        fork.close()

    def _grow(self, stage: ImportStage, delivery: Delivery) -> bool:
        total, available = limits.memory()
        keep = _MOST_BRANCHES - 1 if available > total // _SPARE_RAM else 0
        ready = sorted((each for each in self._forks if each.validity), key=lambda f: -f.used)
        for fork in ready[keep:]:
            self._drop(fork)
        ours, theirs = map(Channel, socket_pair())
        self._forks.append(_Fork(stage, ours, [delivery]))
        parent = os.getpid()
        if not tree.fork_quietly():
            tree.die_with(parent)
            raise LeaveLoop(lambda: self._serve_as_branch(theirs, stage, delivery.order.command))
        theirs.close()
        return True

    def _fulfil(self, delivery: Delivery) -> None:
        order = delivery.order
        if isinstance(order.purpose, TellImports):
            modules = [each.module for stage in order.done for each in stage.wanted.imports]
            client = Socket(fileno=delivery.descriptors[0])
            Channel(client).try_send(modules)
            client.detach()
        elif order.purpose and not tree.fork_quietly():
            raise LeaveLoop(delivery)
        delivery.close()

    def _serve_as_branch(self, parent: Channel, stage: ImportStage, command: Command) -> None:
        self._unfit = []
        signal.alarm(_TO_LOAD)
        parent.send(result := _load(self._preloader, stage, command))
        signal.alarm(0)
        with contextlib.closing(parent), contextlib.closing(self):
            while result:
                if self.wait([parent.socket]):
                    self.deliver(Delivery(*parent.receive()))


def _suits(fork: _Fork, stage: ImportStage, command: Command) -> bool:
    if fork.validity is None:
        return fork.stage == stage
    wanted = stage.wanted._replace(forbidden=fork.stage.wanted.forbidden)
    return (
        fork.stage == stage._replace(wanted=wanted)
        and fork.validity.modules.isdisjoint(stage.wanted.forbidden)
        and fork.validity.holds_for(command)
    )


def _load(preloader: Preloader, stage: ImportStage, command: Command) -> Validity | None:
    """Make the imports as the client's run would. Returns None if this process is then unfit."""
    command.adopt()
    environment.apply(stage.variables)
    count, files, began = len(preloader.steps), validity.loaded_files(), time.time_ns()
    rewriting = pytest_internals.rewriting_plugins(each.module for each in stage.wanted.imports)
    with cuda_check.guarded(), rewriting if stage.are_plugins else contextlib.nullcontext():
        unsafe = preloader.load(stage.wanted)
    records = preloader.steps[count:]
    found = Validity.of(records, validity.loaded_files() - files, command, began)
    os.chdir("/")
    if stage.are_plugins:  # They stay in sight, since pytest imports them before all else.
        del preloader.steps[count:]
        if not all(map(_keep_effects, records)):
            return None
    return None if unsafe else found


def _keep_effects(record: ImportRecord) -> bool:
    """Returns False if a fork would lose some of what this import has done."""
    warnings.filters[:0] = record.filters  # type: ignore[index]
    return not (record.variables_set or record.random_state)
