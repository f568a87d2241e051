"""Carries out the controller's commands on one machine, and reports what its gangs do.

Deadlines and verdicts belong to the controller, wherever that runs. The agent decides only what
cannot wait for an answer: to kill a worker before its container runs out of RAM.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import socket
from collections import deque
from collections.abc import Callable, Iterator
from time import sleep
from typing import TYPE_CHECKING, Any

from pytest_muster.machine import limits, room
from pytest_muster.machine.gpus import Driver
from pytest_muster.node import ram_guard
from pytest_muster.node.early import EarlyWorkers
from pytest_muster.node.gpu_owners import Tenant
from pytest_muster.node.host import Host
from pytest_muster.node.sampler import GpuReleaseWaiter, SampledGang, SampledTest, Sampler
from pytest_muster.node.templates import Templates
from pytest_muster.processes import output
from pytest_muster.processes.reaper import Exited, Hold
from pytest_muster.processes.supervisor import GangProcesses, Gone, Template
from pytest_muster.protocol import messages
from pytest_muster.protocol.messages import AgentEvent, ExitEvidence, GangEvent, NodeCommand
from pytest_muster.protocol.spec import Invocation, OutputFiles
from pytest_muster.util.clock import monotonic

if TYPE_CHECKING:
    from pytest_muster.node.pseudo_terminal import DebuggersTerminal

_FORWARD_OUTPUT_EVERY = 0.1
_ECHO_EVERY = 0.01
_WAIT_FOR_LINE = 0.5
_STEPS_OF_A_GPU = 64
_KILLING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


class LocalGang(SampledGang):
    """Owns one gang's ranks on this machine, and their files. Rank numbers are gang-wide."""

    def __init__(
        self,
        number: int,
        processes: GangProcesses,
        ranks: range,
        tenant: Tenant,
        template: Template,
    ) -> None:
        super().__init__(number, processes, ranks, tenant)
        self.template = template
        self.is_abandoned = self.was_killed_for_ram = False
        self.in_shared_teardown: set[int] = set()
        self.terminals: dict[int, DebuggersTerminal] = {}
        self.at_prompt: set[int] = set()
        self._followers: dict[int, output.Follower] = {}
        self._signalled: dict[int, int] = {}  # the last signal to each rank in this test

    @property
    def can_be_retried(self) -> bool:
        """Whether a death now would count as its test's, and a retry could make up for it."""
        all_in_test = self.test is not None and len(self.test.ranks) == len(self.ranks)
        return all_in_test and not (self.in_shared_teardown or self._signalled)

    def signal(self, rank: int, number: int) -> None:
        if self._signalled.get(rank) != signal.SIGKILL:
            self._signalled[rank] = number
        self.processes.signal(self.ranks.index(rank), number)

    def follow_output(self, rank: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # A test is emptying the temporary folder.
            self._followers[rank] = output.Follower(self._files(rank).uncaptured)

    def enter_test(self, rank: int, test: int, phase: str) -> None:
        now = monotonic()
        self.test = self.test or SampledTest(test, now)
        self.test.waits.enter_phase(phase, now)
        self.test.ranks.add(rank)
        self.tenant.is_active = True

    def leave_test(self, rank: int) -> None:
        if self.test:
            self.test.ranks.discard(rank)
            self.test = self.test if self.test.ranks else None

    def new_output(self, *all_of: int) -> Iterator[GangEvent]:
        """Ranks' lines would cut into each other, so a line's start waits briefly for its end."""
        for rank, follower in self._followers.items():
            waits = len(self.ranks) > 1 and rank not in all_of
            for text in follower.lines(monotonic(), _WAIT_FOR_LINE if waits else 0):
                yield GangEvent(self.number, rank, messages.Output(text))

    def open_terminal(self, rank: int, columns: int, rows: int) -> str:
        from pytest_muster.node.pseudo_terminal import DebuggersTerminal

        if rank not in self.terminals:
            self.terminals[rank] = DebuggersTerminal()
        self.terminals[rank].resize(columns, rows)
        self.at_prompt.add(rank)
        return self.terminals[rank].device

    def new_screens(self) -> Iterator[GangEvent]:
        for rank in list(self.at_prompt):
            if data := self.terminals[rank].read():
                yield GangEvent(self.number, rank, messages.Screen(data))

    def leave_prompt(self, rank: int) -> Iterator[GangEvent]:
        yield from self.new_screens()
        self.at_prompt.discard(rank)

    def stacks_if_signalled(self, rank: int) -> ExitEvidence | None:
        if self._signalled.get(rank, signal.SIGKILL) == signal.SIGKILL:
            return None
        del self._signalled[rank]
        path = self._files(rank).stacks
        stacks = output.tail(path)
        with contextlib.suppress(FileNotFoundError):
            os.truncate(path, 0)  # The test may have ended just in time, and others may follow it.
        return ExitEvidence(stacks)

    def evidence(self, rank: int, code: int) -> ExitEvidence:
        files = self._files(rank)
        texts = (output.tail(path) for path in (files.uncaptured, files.stdout, files.stderr))
        return ExitEvidence(
            output.tail(files.stacks),
            "\n".join(text.rstrip("\n") for text in texts if text),
            killed_externally=-code in _KILLING_SIGNALS and self._signalled.get(rank) != -code,
            room=room.of_host() if code else None,
        )

    def close(self) -> None:
        for follower in self._followers.values():
            follower.close()
        for terminal in self.terminals.values():
            terminal.close()
        shutil.rmtree(self.processes.folder, ignore_errors=True)

    def _files(self, rank: int) -> OutputFiles:
        return OutputFiles.of(self.processes.folder, rank)


class NodeAgent:
    """Owns the gangs on this machine, from their start until their GPU memory is awaited."""

    def __init__(
        self,
        host: Host,
        driver: Driver | None,
        templates: Templates,
        invocation: Callable[[], Invocation],
        usage_every: float,
        early: EarlyWorkers | None = None,
    ) -> None:
        """`invocation` is called once, when the first gang starts."""
        self.held_open: int | None = None  # a descriptor that each gang keeps open while it lives
        self.longest_pause = math.inf  # in `poll`
        self._early = early
        self._host = host
        self._driver = driver
        self._templates = templates
        self._supervisor = templates.supervisor
        self._invocation: Callable[[], Invocation] | None = invocation
        self._usage_every = usage_every
        self._gangs: dict[int, LocalGang] = {}
        self._living: dict[GangProcesses, LocalGang] = {}
        self._answers: deque[GangEvent] = deque()
        self._sampler = Sampler(driver, host.gpus)
        self._gpu_release = GpuReleaseWaiter(self._sampler)
        self._ram_guard = ram_guard.RamGuard()
        self._kernel_kills = limits.out_of_memory_kills()
        self._output_due = self._usage_due = 0.0
        self._shared_free = 0  # as last reported
        self._not_ours: list[int] = []

    def execute(self, number: int, command: NodeCommand) -> None:
        if isinstance(command, messages.StartRanks):
            self._start(number, command)
            return
        gang = self._gangs.get(number)
        applies_after_exit = isinstance(command, messages.AwaitGpuMemory)
        if gang is None or not (applies_after_exit or gang.processes in self._living):
            return
        processes = gang.processes
        match command:
            case messages.GiveTickets(tickets):
                for queue in processes.tickets:
                    queue.give(tickets)
            case messages.TakeBack():
                answer = messages.TakenBack(len(processes.tickets[0].take_back()))
                self._answers.append(GangEvent(number, gang.ranks[0], answer))
            case messages.Send(rank, message):
                processes.channels[gang.ranks.index(rank)].try_send(message)
            case messages.SendSignal(rank, signal_number):
                gang.signal(rank, signal_number)
            case messages.OpenTerminal(rank, columns, rows):
                device = gang.open_terminal(rank, columns, rows)
                self.execute(number, messages.Send(rank, messages.Reply(device)))
            case messages.PressKeys(rank, keys):
                if rank in gang.at_prompt:
                    gang.terminals[rank].press(keys)
            case messages.Kill():
                for rank in gang.ranks:
                    gang.signal(rank, signal.SIGKILL)
                if not processes.pids:
                    processes.reaper.try_send("end")
            case messages.Abandon():
                gang.is_abandoned = True
                processes.reaper.socket.shutdown(socket.SHUT_RDWR)
            case messages.AwaitGpuMemory(size):
                self._gpu_release.expect(self._gangs.pop(number), size)

    def _start(self, number: int, command: messages.StartRanks) -> None:
        recipe, spec = command.recipe, command.spec
        if self._invocation:
            self._supervisor.tell_workers(self._invocation())
            self._invocation = None
        driver = self._driver
        # Libraries take other paths once there is a device list, so none is set without need.
        if driver and self._host.gpus and not (spec.visible_gpus and driver.needs_no_list):
            by_uuid = {gpu.uuid: gpu for gpu in self._host.gpus}
            spec.environment |= driver.visibility([by_uuid[u] for u in spec.visible_gpus])
        ranks = spec.site.ranks
        if self._early is not None and (taken := self._early.take(recipe, spec)):
            processes, template = taken
        else:
            folder = self._supervisor.new_folder(str(number))
            template = self._templates.get(recipe)
            processes = self._supervisor.start_workers(template, folder, len(ranks), spec)
        if self.held_open is not None:
            processes.reaper.try_send(Hold(), [self.held_open])
        leased = spec.visible_gpus[: max(1, spec.gpus_per_rank * len(ranks))]
        self._sampler.owners.tenants.add(tenant := Tenant(len(ranks), leased, spec.visible_gpus))
        self._gangs[number] = self._living[processes] = LocalGang(
            number, processes, ranks, tenant, template
        )

    def poll(self) -> Iterator[AgentEvent]:
        """Wait briefly for events. Commands may be executed while they are read."""
        if self._early is not None:
            self._early.end_first_wave()
            self._early = None
        sampler = self._sampler
        sampler.take(self._living.values(), monotonic())
        pause = ram_guard.PERIOD if self._ram_guard.is_needed else sampler.period / 2
        for gang in [gang for gang in self._living.values() if gang.at_prompt]:
            pause = _ECHO_EVERY
            yield from gang.new_screens()
        timeout = 0 if sampler.has_samples or self._answers else min(pause, self.longest_pause)
        for processes, index, data in self._supervisor.poll(timeout):
            while self._answers:
                yield self._answers.popleft()
            gang = self._living[processes]
            yield from self._receive(gang, gang.ranks[max(0, index)], data)
        while self._answers:
            yield self._answers.popleft()
        yield from sampler.commit()
        now = monotonic()
        self._ram_guard.check(self._living.values(), now)
        yield from self._gpu_release.freed(now)
        if now >= self._output_due:
            self._output_due = now + _FORWARD_OUTPUT_EVERY
            for gang in list(self._living.values()):
                yield from gang.new_output()
        yield from self._usage_if_due(now)

    def _usage_if_due(self, now: float) -> Iterator[messages.NodeUsage]:
        """A large step is reported at once. A small /dev/shm fills and empties within a period."""
        shared, not_ours = room.shared_memory(), self._sampler.not_ours()
        steps = [
            size * _STEPS_OF_A_GPU // (gpu.total or 1)
            for gpu, (size, _) in zip(self._host.gpus, not_ours, strict=False)
        ]
        has_stepped = abs(shared.free - self._shared_free) > shared.total // 16
        if now >= self._usage_due or has_stepped or steps != self._not_ours:
            self._usage_due = now + self._usage_every
            self._shared_free, self._not_ours = shared.free, steps
            yield self._sampler.usage()._replace(
                room=room.of_host(), is_short_of_ram=self._ram_guard.is_short, not_ours=not_ours
            )

    def _receive(self, gang: LocalGang, rank: int, data: Any) -> Iterator[GangEvent]:
        """Evidence and output go ahead of the message that they explain."""
        message: messages.GangMessage
        if isinstance(data, Exited):
            gang.leave_test(rank)
            yield from gang.leave_prompt(rank)
            yield GangEvent(gang.number, rank, self._examine(gang, rank, data.code))
            message = messages.RankExited(data.code)
        elif isinstance(data, Gone):
            yield from gang.new_output(*gang.ranks)
            message = self._remove(gang)
        elif isinstance(message := messages.unpack(data), messages.Phase):
            gang.enter_test(rank, message.test, message.when)
        elif isinstance(message, messages.Done):
            yield from self._sampler.complete(gang, rank, message)
            gang.leave_test(rank)
            yield from gang.new_output(rank)
            if stacks := gang.stacks_if_signalled(rank):
                yield GangEvent(gang.number, rank, stacks)
        elif isinstance(message, messages.SharedTeardown):
            gang.in_shared_teardown -= {rank}
            gang.in_shared_teardown |= {rank} if message.is_running else set()
        elif isinstance(message, messages.DebuggerMessage):
            yield from gang.leave_prompt(rank)
            yield from gang.new_output(rank)
        elif isinstance(message, messages.Ready):
            gang.follow_output(rank)  # What it has written until now is only evidence.
        yield GangEvent(gang.number, rank, message)

    def _examine(self, gang: LocalGang, rank: int, code: int) -> ExitEvidence:
        evidence = gang.evidence(rank, code)
        if not (evidence.killed_externally and code == -signal.SIGKILL):
            return evidence
        if gang.was_killed_for_ram:
            return evidence._replace(ran_out_of_memory=True)
        kills, self._kernel_kills = self._kernel_kills, limits.out_of_memory_kills()
        return evidence._replace(ran_out_of_memory=self._kernel_kills > kills)

    def _remove(self, gang: LocalGang) -> messages.GangExited:
        del self._living[gang.processes]
        gang.close()
        if gang.processes.pids:
            return messages.GangExited()
        if gang.is_abandoned:  # It was never forked, so its template hangs.
            gang.template.kill()
            sleep(0.1)
        return messages.GangExited(self._templates.fault(gang.template))
