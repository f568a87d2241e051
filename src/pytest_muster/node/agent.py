"""Carries out the controller's orders on this machine, and tells what its gangs say and do.

It decides nothing: deadlines and verdicts are the controller's, wherever that runs.
"""

from __future__ import annotations

import signal
import socket
from collections import deque
from collections.abc import Callable, Iterator
from time import sleep

from pytest_muster.machine import limits
from pytest_muster.machine.gpus import Driver
from pytest_muster.node import orders
from pytest_muster.node.early import EarlyWorkers
from pytest_muster.node.host import Host
from pytest_muster.node.orders import News
from pytest_muster.node.party import LocalGang
from pytest_muster.node.sampler import GpuReleaseWaiter, Sampler
from pytest_muster.node.templates import Templates
from pytest_muster.processes.reaper import Exited
from pytest_muster.processes.supervisor import GangProcesses, Gone
from pytest_muster.protocol import messages
from pytest_muster.protocol.spec import Invocation
from pytest_muster.util.clock import monotonic

_ECHO_EVERY = 0.1


class NodeAgent:
    def __init__(
        self,
        host: Host,
        driver: Driver | None,
        templates: Templates,
        invocation: Callable[[], Invocation],
        level_every: float,
        early: EarlyWorkers | None = None,
    ) -> None:
        """`invocation` is asked for once, when the first gang starts."""
        self._early = early
        self._host = host
        self._driver = driver
        self._templates = templates
        self._supervisor = templates.supervisor
        self._invocation: Callable[[], Invocation] | None = invocation
        self._level_every = level_every
        self._parties: dict[int, LocalGang] = {}  # until they are released
        self._living: dict[GangProcesses, LocalGang] = {}
        self._answers: deque[News] = deque()
        self._sampler = Sampler(driver, host.gpus)
        self._returning = GpuReleaseWaiter(self._sampler)
        self._kernel_kills = limits.out_of_memory_kills()
        self._echo_due = self._level_due = 0.0

    def obey(self, gang: int, order: orders.NodeCommand) -> None:
        if isinstance(order, orders.StartRanks):
            self._start(gang, order)
        elif isinstance(order, orders.AwaitGpuMemory):
            self._returning.expect(self._parties.pop(gang), order.gpu_memory)
        elif (party := self._parties.get(gang)) and party.gang in self._living:
            self._pass_on(party, order)

    def _start(self, number: int, order: orders.StartRanks) -> None:
        recipe, spec = order
        if self._invocation:
            self._invocation().save(self._supervisor.folder)
            self._invocation = None
        if self._driver and self._host.gpus:
            by_uuid = {gpu.uuid: gpu for gpu in self._host.gpus}
            visible = [by_uuid[uuid] for uuid in spec.visible_gpus]
            spec.environment |= self._driver.visibility(visible)
        ranks = spec.site.ranks
        if self._early is not None and (taken := self._early.take(recipe, spec)):
            gang, template = taken
        else:
            folder = self._supervisor.folder / str(number)
            folder.mkdir()
            spec.save(folder)
            template = self._templates.get(recipe)
            gang = self._supervisor.start(template, folder, len(ranks))
        self._parties[number] = self._living[gang] = LocalGang(number, gang, ranks, template)

    def _pass_on(self, party: LocalGang, order: orders.NodeCommand) -> None:
        gang = party.gang
        match order:
            case orders.GiveTickets(tickets):
                for queue in gang.tickets:
                    queue.give(tickets)
            case orders.TakeBack():
                answer = orders.TakenBack(len(gang.tickets[0].take_back()))
                self._answers.append((party.number, party.ranks[0], answer))
            case orders.Send(rank, message):
                gang.channels[party.ranks.index(rank)].try_send(message)
            case orders.SendSignal(rank, number):
                party.signal(rank, number)
            case orders.Kill():
                for rank in party.ranks:
                    party.signal(rank, signal.SIGKILL)
                if not gang.pids:
                    gang.reaper.try_send("end")
            case orders.Abandon():
                party.is_abandoned = True
                gang.reaper.socket.shutdown(socket.SHUT_RDWR)

    def poll(self) -> Iterator[News]:
        """Wait briefly for news. Orders may be given while it is read."""
        if self._early is not None:
            self._early.end_first_wave()
            self._early = None
        sampler = self._sampler
        sampler.take(self._living.values(), monotonic())
        patience = 0 if sampler.has_samples or self._answers else sampler.period / 2
        for gang, index, message in self._supervisor.poll(patience):
            while self._answers:
                yield self._answers.popleft()
            yield from self._hear(self._living[gang], index, messages.unpack(message))
        while self._answers:
            yield self._answers.popleft()
        yield from sampler.commit()
        now = monotonic()
        yield from self._returning.back(now)
        if now >= self._echo_due:
            self._echo_due = now + _ECHO_EVERY
            for party in list(self._living.values()):
                yield from party.echo()
        if now >= self._level_due:
            self._level_due = now + self._level_every
            yield orders.NO_GANG, 0, sampler.level()

    def _hear(self, party: LocalGang, index: int, message: object) -> Iterator[News]:
        rank = party.ranks[max(0, index)]
        match message:
            case messages.Phase(test):
                party.entered(rank, test)
            case messages.Done():
                party.left_test(rank)
                yield from party.echo()
                if stacks := party.stacks_if_signalled(rank):
                    yield party.number, rank, stacks
            case messages.Ready():
                party.became_ready(rank)
            case Exited(_, code):
                party.left_test(rank)
                yield party.number, rank, self._examine(party, rank, code)
            case Gone():
                yield from party.echo()
                message = self._part_with(party)
        yield party.number, rank, message

    def _examine(self, party: LocalGang, rank: int, code: int) -> orders.ExitEvidence:
        remains = party.remains(rank, code)
        if not (remains.killed_externally and code == -signal.SIGKILL):
            return remains
        kills, self._kernel_kills = self._kernel_kills, limits.out_of_memory_kills()
        return remains._replace(ran_out_of_memory=self._kernel_kills > kills)

    def _part_with(self, party: LocalGang) -> orders.GangExited:
        del self._living[party.gang]
        party.close()
        if party.gang.pids:
            return orders.GangExited()
        if party.is_abandoned:  # its template hangs
            party.template.kill()
            sleep(0.1)
        return orders.GangExited(self._templates.fault(party.template))
