"""The controller's event loop, which joins the scheduler, the gangs' supervisors and the results.

Every event goes through one queue. A handler may add to the queue, but never takes from it.
"""

from __future__ import annotations

import gc
import operator
import signal
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import sleep, time
from typing import TYPE_CHECKING

import pytest

from pytest_muster.compat import debuggers, xdist
from pytest_muster.controller import exits
from pytest_muster.controller.debug_trace import DebugTrace
from pytest_muster.controller.gang import (
    AllExited,
    AttemptBegan,
    AttemptEnded,
    GangDown,
    GangSupervisor,
    NodeGone,
    RankMessage,
    RunInterrupted,
    Scheduled,
    State,
    SupervisorEvent,
    SupervisorInput,
    TimeLimits,
)
from pytest_muster.controller.host_budget import LOOK_EVERY, HostBudget
from pytest_muster.controller.nodes import NodeTracker
from pytest_muster.controller.outside_memory import CrowdedOut, OutsideMemory
from pytest_muster.controller.own_processes import COLLISIONS_TO_LOCK_A_FILE, PORT_LOCK
from pytest_muster.controller.results import Results
from pytest_muster.controller.running_test import GangMemory, Interruption, RunningTest
from pytest_muster.controller.specs import SpecBuilder
from pytest_muster.controller.teardowns import GangTeardowns
from pytest_muster.frameworks.failures import shortage_in
from pytest_muster.machine.gpus import Gpu
from pytest_muster.machine.room import SHM, Level
from pytest_muster.node.host import describe, gpu_model
from pytest_muster.node.transport import Transport
from pytest_muster.protocol import messages
from pytest_muster.protocol.messages import GangEvent, NodeCommand, StopRun
from pytest_muster.protocol.spec import ForkFailure, StartRecipe
from pytest_muster.scheduling import model
from pytest_muster.scheduling.scheduler import Scheduler
from pytest_muster.util.clock import monotonic

if TYPE_CHECKING:
    from pytest_muster.controller.prompts import Prompts

_TICK = 0.1
_BATCH_SECONDS = 0.01
_MOST_STARTUP_FAILURES = 3
_FREEZE_EVERY = 500  # verdicts

Event = messages.NodeEvent | model.Event | SupervisorEvent | Scheduled | RunInterrupted


@dataclass(eq=False)
class _Gang:
    """The dispatcher's record of a gang, from its start until its nodes have their memory back."""

    number: int
    shape: model.Shape
    supervisor: GangSupervisor
    memory: GangMemory
    recipe: StartRecipe
    xdist_nodes: list[xdist.NodeStub]  # one for each rank
    rank_nodes: list[int]  # the node of each rank
    node_names: str  # in a cluster
    gpu_model: str
    gpus: list[Gpu]  # those that it sees on its first node, the leased ones first
    collects_in_part: bool
    occupied: set[int]  # nodes that still have its processes
    unfreed: set[int]  # nodes that may still have its GPU memory
    has_run_a_test: bool = False
    had_company: bool = False  # Another gang has lived on one of its nodes.
    is_excused: bool = False  # It has said why it exits, so that needs no report.
    cannot_join: str = ""
    fork_failures: dict[int, ForkFailure] = field(default_factory=dict)  # by node
    teardowns: GangTeardowns = field(default_factory=GangTeardowns)

    @property
    def name(self) -> str:
        return str(self.xdist_nodes[0].gateway.id)


class Dispatcher:
    """Owns the event queue, the gangs, and the decision to stop the run."""

    def __init__(
        self,
        session: pytest.Session,
        transport: Transport,
        specs: SpecBuilder,
        results: Results,
        limits: TimeLimits,
        *,
        is_standalone: bool = False,
        trace: DebugTrace | None = None,
        budget: HostBudget | None = None,
    ) -> None:
        """With `is_standalone`, pytest's own loop submits tests one by one and decides to stop."""
        cluster = results.plan.settings.cluster
        self.nodes = NodeTracker(transport.hosts, results.plan, cluster.wait if cluster else 0)
        self.budget = budget
        self.signals: list[str] = []  # A signal handler appends the names.
        self.stop_request: StopRun | None = None
        self.stopped_in = 0  # the test that made that request
        self.is_stopped = False
        self.cannot_start: str | None = None  # what became of the worker that showed this
        self.expected_next: int | None = None  # A parked gang keeps this test's fixtures.
        self._session = session
        self._transport = transport
        self._specs = specs
        self._results = results
        self._plan, self._policy, self._terminal = results.plan, results.policy, results.terminal
        self._limits = limits
        self._is_standalone = is_standalone
        self._trace = trace
        self._scheduler = Scheduler(
            *(host.capacity for host in transport.hosts),
            expects_more=is_standalone,
            is_slow_to_collect=self._plan.is_slow_to_collect,
            sharing=budget.new_sharing() if budget else None,
        )
        self._outside: defaultdict[int, OutsideMemory] = defaultdict(OutsideMemory)  # by node
        self._crowded_out = CrowdedOut(self._plan, self._terminal.say)
        self._queue: deque[Event] = deque()
        self._gangs: dict[int, _Gang] = {}
        self._gangs_on: defaultdict[int, set[_Gang]] = defaultdict(set)  # by node
        self._startup_failures: Counter[int] = Counter()  # in a row, on each node
        self._most_shared_memory: Counter[int] = Counter()  # free, on each node
        self._gpu_room: dict[str, Level] = {}  # as last read
        self._collisions: defaultdict[str, set[int]] = defaultdict(set)  # the tests, by file
        self._has_seen_signal = False
        self._next_tick = self._next_look = self._last_wanted = 0.0
        self._may_batch_reads = False
        self._prompts: Prompts | None = None  # once a debugger has started

    @property
    def is_at_prompt(self) -> bool:
        """Whether a debugger has the terminal, so that the run may not end for hours."""
        return self._prompts is not None and self._prompts.is_at_prompt

    def submit(self, tasks: list[model.Task]) -> None:
        if tasks:
            self._queue.append(model.TasksQueued(tasks, monotonic()))

    def stop(self) -> None:
        """Start no further test."""
        if not self.is_stopped:
            self.is_stopped = True
            self._queue.append(model.RunStopped(monotonic()))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Handle events until all work is done, `until` is true, or a second signal has come."""
        try:
            self._run(until)
        finally:
            if self._prompts:
                self._prompts.close()

    def _run(self, until: Callable[[], bool]) -> None:
        while True:
            self._drain()
            if self.signals and not self._has_seen_signal:
                self._has_seen_signal = True
                self._queue.append(RunInterrupted(f"the run received {self.signals[0]}"))
                continue
            # Retries wait until all else is done. pytest's own loop cannot wait for that.
            is_done = self._scheduler.is_done and (self.is_stopped or not self._crowded_out.tasks)
            is_idle = is_done or self._is_standalone
            if is_idle and not self.is_stopped and (retries := self._results.take_retries()):
                self.submit(retries)
                continue
            awaits_nodes = not self.is_stopped and self.nodes.is_waiting(monotonic())
            is_forced = self._has_seen_signal and len(self.signals) > 1
            if until() or is_forced or (is_done and not awaits_nodes):
                if self._plan.own_processes:
                    self._plan.own_processes.remember()
                return
            self._poll()

    def _poll(self) -> None:
        if self._may_batch_reads and monotonic() - self._last_wanted > 5 * _BATCH_SECONDS:
            # Every gang has tests in hand. Reading in bulk saves CPU that they can use.
            sleep(_BATCH_SECONDS)
        self._may_batch_reads = False
        for event in self._transport.poll():
            if not isinstance(event, GangEvent) or event.node in self.nodes.living:
                self._queue.append(event)
                self._drain()
        now, running = monotonic(), [gang for gang in self._gangs.values() if gang.occupied]
        if now >= self._next_tick:
            self._next_tick = now + _TICK
            self._queue.append(model.TimePassed(now))
            self.submit(self.nodes.release_held_back() + self._crowded_out.due(now))
            self._results.tick(now, [g.supervisor.test for g in running if g.supervisor.test])
        elif self.budget and self.budget.is_waiting and now >= self._next_look:
            self._next_look = now + LOOK_EVERY
            self._queue.append(model.TimePassed(now))
        for gang in running:
            if now >= gang.supervisor.deadline or gang.supervisor.debugging:
                self._supervise(gang, model.TimePassed(now))
        if self._prompts:
            is_ending = bool(self.stop_request or self.signals)
            self._prompts.advance(now, is_stopped=self.is_stopped, is_ending=is_ending)

    def _drain(self) -> None:
        while self._queue:
            event = self._queue.popleft()
            if self._trace:
                self._trace.event(event)
            self._handle(event)

    def _handle(self, event: Event) -> None:
        match event:
            case GangEvent(number, rank, message, node):
                self._gang_message(self._gangs[number], node, rank, message)
            case AttemptBegan(number, test):
                self._attempt_began(self._gangs[number], test)
            case AttemptEnded(number):
                self._attempt_ended(self._gangs[number], event)
            case _ if isinstance(event, model.Event):
                self._schedule(event)
            case Scheduled(number):
                self._supervise(self._gangs[number], event)
            case GangDown(number, was_testing):
                self._gang_down(self._gangs[number], was_testing)
            case RunInterrupted(reason):
                self._interrupt(reason)
            case messages.NodeUsage(node=node):
                if node in self.nodes.living:
                    sample = self.nodes.heard_from(event, self._scheduler.pool, monotonic())
                    self._results.history.record_usage(sample)
                    self._note_room(event)
                    self._follow_outside_memory(event)
                    self._scheduler.pool.set_short_of_ram(node, event.is_short_of_ram)
            case messages.NodeConnected(node):
                host = self._transport.hosts[node]
                self._terminal.say(f"node {host.name} has joined, with {describe([host])}")
                self._queue.append(model.NodeJoined(host.capacity, monotonic()))
                self.submit(self.nodes.add(node, monotonic()))
            case messages.NodeDisconnected(node):
                if node in self.nodes.living:
                    name = self._transport.hosts[node].name
                    self._terminal.say(f"node {name} is lost; its unfinished tests will run again")
                    self._lose(node, is_death=True)
            case messages.NodeRefused(reason):
                self._report_error("node", exits.WorkerExit(reason, []))
            case messages.ClusterLost(reason):
                self.nodes.wait = 0
                self._terminal.say(reason)

    # Gangs

    def _gang_message(
        self, gang: _Gang, node: int, rank: int, message: messages.GangMessage
    ) -> None:
        if isinstance(message, RankMessage):
            self._supervise(gang, message, rank)
            return
        is_from_node = (messages.GangExited, messages.GpuMemoryFreed, messages.Output)
        if gang.supervisor.state is State.LOST and not isinstance(message, is_from_node):
            return
        match message:
            case messages.Loaded():
                pass  # The early worker has been sent its spec already.
            case messages.Ready(unexpected):
                gang.xdist_nodes[rank].announce(self._plan.items)
                if rank == 0:
                    self._results.add_unexpected_tests(unexpected)
                self._stop_if_due()
                self._supervise(gang, message, rank)
            case messages.Finished():
                if message.trace and (affected := self._results.affected):
                    affected.note_end_of_worker(message.trace, has_failed=bool(message.error))
                self._results.publisher.warnings(message.warnings)
                self._supervise(gang, message, rank)
            case StopRun(kind, reason):
                if kind == "fail":
                    self._session.shouldfail = reason
                elif self.stop_request is None:
                    self.stop_request, self.stopped_in = message, gang.supervisor.last_test or 0
                self._supervise(gang, message, rank)
                self._stop_if_due()
            case messages.Recorded():
                if rank == 0:
                    self._results.publisher.recorded(message)
            case messages.ToreDown(steps):
                gang.teardowns.add(rank, steps, time())
                if gang.shape.ranks == 1:  # No slower rank is to be waited for.
                    self._record_teardowns(gang)
            case messages.StaleModules(found, imports):
                gang.is_excused = True
                self._policy.avoid_stale(gang.recipe, gang.shape, found, imports)
            case messages.OtherTests():
                if name := self._transport.hosts[node].name:
                    self._dismiss(node, exits.other_tests(name, message))
                else:  # One library's import may have added to another's registry too soon.
                    gang.is_excused = True
                    self._policy.go_cold("a worker with preloaded libraries collected other tests")
            case messages.CannotJoin(reason):
                # A rank that has run out of memory makes the others fail, and they may be quicker.
                if not gang.cannot_join or shortage_in(reason):
                    gang.cannot_join = f"rank {rank}: {reason}"
            case messages.TakenBack(count):
                self._queue.append(model.Recalled(gang.number, count, monotonic()))
            case messages.WantsPrompt(is_post_mortem):
                self._supervise(gang, message, rank)
                self._queue_for_prompt(gang, rank, is_post_mortem)
            case (
                messages.WantsLine() | messages.LeftPrompt() | messages.Output() | messages.Screen()
            ):
                self._prompt_message(gang, rank, message)
            case messages.GangExited(fork_failure):
                self._gang_exited(gang, node, fork_failure)
            case messages.GpuMemoryFreed(complaint):
                if complaint:
                    self._terminal.say(complaint)
                self._gangs_on[node].discard(gang)
                if gang.unfreed == {node}:
                    self._queue.append(model.GangEnded(gang.number, monotonic()))
                gang.unfreed.discard(node)

    def _queue_for_prompt(self, gang: _Gang, rank: int, is_post_mortem: bool) -> None:
        from pytest_muster.controller.console import Console
        from pytest_muster.controller.prompts import Prompts, Turn

        if self._prompts is None:
            console = Console(debuggers.real_input(self._session.config))
            self._prompts = Prompts(console, self._terminal)
        supervisor, test = gang.supervisor, gang.supervisor.test
        title = exits.worker_title(gang.name, self._transport.hosts[gang.rank_nodes[rank]].name)
        if test:
            title = f"{self._plan.items[test.number].nodeid} in {title}"
        if supervisor.size > 1:
            title += f", rank {rank} of {supervisor.size}"
        turn = Turn(supervisor, rank, test, is_post_mortem, title, lambda it: self._send(gang, it))
        self._prompts.add(turn, monotonic())

    def _prompt_message(self, gang: _Gang, rank: int, message: messages.PromptMessage) -> None:
        prompts = self._prompts
        is_taken = prompts and prompts.receive(gang.supervisor, rank, message, monotonic())
        if isinstance(message, messages.LeftPrompt):
            self._supervise(gang, message, rank)
        elif isinstance(message, messages.WantsLine) and not is_taken:
            self._send(gang, messages.Send(rank, messages.Reply("")))
        elif isinstance(message, messages.Output) and not is_taken:
            label = f"[rank {rank}] " if gang.shape.ranks > 1 else ""
            self._terminal.show_output(message.text, label)

    def _supervise(self, gang: _Gang, event: SupervisorInput, rank: int = 0) -> None:
        for output in gang.supervisor.handle(event, monotonic(), rank):
            if isinstance(output, SupervisorEvent):
                self._queue.append(output)
            else:
                self._send(gang, output)
        if self._trace:
            self._trace.state(gang.number, gang.supervisor.state)

    def _send(self, gang: _Gang, command: NodeCommand, node: int | None = None) -> None:
        """Without `node`, the command goes to the node of its rank, or else to all the gang's."""
        if self._trace:
            self._trace.command(gang.number, command)
        if isinstance(command, messages.RankCommand):
            node = gang.rank_nodes[command.rank]
        for each in set(gang.rank_nodes) if node is None else (node,):
            self._transport.send(each, gang.number, command)

    def _attempt_began(self, gang: _Gang, test: RunningTest) -> None:
        test.worker, test.nodes, test.gpu_model = gang.name, gang.node_names, gang.gpu_model
        test.gpus, test.leased_gpus = gang.gpus, gang.shape.gpus
        test.gpu_room_before = self._gpu_room
        for node in gang.occupied:
            test.shared |= len(self._gangs_on[node]) > 1
            if not gang.has_run_a_test:
                self._startup_failures[node] = 0
        test.shared |= self.budget is not None and self.budget.has_company
        gang.has_run_a_test = True

    def _attempt_ended(self, gang: _Gang, event: AttemptEnded) -> None:
        test, results = event.test, self._results
        self._record_teardowns(gang)
        self._may_batch_reads |= not gang.shape.backend
        test.shared |= gang.had_company and any(s.done and s.done.repeats_error for s in test.ranks)
        test.allow_for_quick_neighbours()
        if self.signals:
            _excuse_if_preempted(test, self.signals)
        # xdist could not send on a report that refers to one of our node stubs.
        origin = None if self._is_standalone else gang.xdist_nodes[0]
        if again := results.add_attempt(test, origin, gang.recipe, may_retry=not self.is_stopped):
            self.submit([again])
        # The stop goes into the queue first, so that the scheduler hands out nothing more.
        self._stop_if_due()
        self._note_processes(test)
        reports = test.ranks[0].reports
        duration, setup = sum([r.duration for r in reports]), reports[0].duration if reports else 0
        gpu_peak, retained = gang.memory.update(test)
        self._queue.append(
            model.TaskFinished(
                gang.number, duration, setup, gpu_peak, retained, event.retire, monotonic(),
                gang.memory.gpu_elsewhere,
            )
        )  # fmt: skip
        if event.awaits_scheduler:
            self._queue.append(Scheduled(gang.number))
        if len(results.awaited) % _FREEZE_EVERY == 1 and not self._is_standalone:
            # pytest keeps every report, and each full collection would go through them all again.
            gc.collect(1)
            gc.freeze()

    def _note_processes(self, test: RunningTest) -> None:
        name, file = self._plan.ids[test.number], self._plan.tasks[test.number].file
        if self._plan.own_processes and all(state.done for state in test.ranks):
            self._plan.own_processes.note(name, test.processes)
        if self._results.contention.met_a_busy_port(name):
            self._collisions[file].add(test.number)
            if len(self._collisions[file]) == COLLISIONS_TO_LOCK_A_FILE:
                self._queue.append(model.LockAdded(file, PORT_LOCK, monotonic()))

    def _note_room(self, usage: messages.NodeUsage) -> None:
        """A neighbour may have freed its memory by the time that a failed test looks."""
        in_use = zip(self._transport.hosts[usage.node].gpus, usage.gpu_memory, strict=False)
        on_gpus = {gpu.uuid: Level(gpu.total - used, gpu.total) for gpu, used in in_use}
        room, self._gpu_room = {**(usage.room or {}), **on_gpus}, self._gpu_room | on_gpus
        most = self._most_shared_memory
        most[usage.node] = max(most[usage.node], room[SHM].free if SHM in room else 0)
        for gang in self._gangs_on[usage.node]:
            if test := gang.supervisor.test:
                test.note_room(room)
                test.most_shared_memory = most[usage.node]

    def _follow_outside_memory(self, usage: messages.NodeUsage) -> None:
        if not usage.not_ours:
            return
        host, now, budget = self._transport.hosts[usage.node], monotonic(), self.budget
        outside, leased = self._outside[usage.node], self._scheduler.pool.held_on_gpus(usage.node)
        sizes = outside.usable(host, usage, leased, budget.others if budget else {}, now)
        if budget:
            budget.note_reading(outside.bounds, now)
        if sizes != host.capacity.gpus:
            has_grown = any(map(operator.gt, sizes, host.capacity.gpus))
            self.nodes.resize(usage.node, sizes)
            self._queue.append(model.GpusResized(usage.node, sizes, now))
            self.submit(self._crowded_out.after_resize(has_grown=has_grown))

    def _stop_if_due(self) -> None:
        session = self._session
        if self.stop_request or (
            (session.shouldfail or session.shouldstop) and not self._is_standalone
        ):
            self.stop()

    def _interrupt(self, reason: str) -> None:
        self.stop_request = StopRun("interrupt", reason)
        self._terminal.say(f"{reason}; stopping tests, which a second signal kills at once")
        self.stop()
        for gang in self._gangs.values():
            if gang.occupied:
                self._supervise(gang, RunInterrupted(f"Interrupted: {reason}"))

    # The scheduler

    def _schedule(self, event: model.Event) -> None:
        if isinstance(event, model.NextWanted):
            self._last_wanted = event.at
        elif isinstance(event, model.GangEnded):
            del self._gangs[event.gang]
        elif isinstance(event, model.Recalled) and event.gang not in self._gangs:
            return
        budget, scheduler = self.budget, self._scheduler
        if budget is None or scheduler.is_routine(event):
            budget, commands = None, scheduler.handle(event)
        else:
            commands = budget.decide(scheduler, event, is_paused=self.is_at_prompt)
        for command in commands:
            if self._trace:
                self._trace.decision(command)
            self._execute(command)
        if budget and budget.has_company:
            _note_company(self._gangs.values())

    def _execute(self, command: model.Command) -> None:
        match command:
            case model.Give(number):
                if (gang := self._gangs[number]).occupied:
                    self._supervise(gang, command)
            case model.Park(number):
                hint = 0 if self.expected_next is None else 1 + self.expected_next
                self._execute(model.Give(number, (messages.PARK - hint,)))
            case model.Finish(number, holds_too_much):
                if (gang := self._gangs[number]).occupied:
                    if holds_too_much:
                        self._terminal.say(self._describe_retirement(gang))
                    self._supervise(gang, command)
            case model.Recall(number):
                # In a gang, one rank could take a ticket that is taken back from another.
                if (gang := self._gangs[number]).occupied and not gang.shape.backend:
                    self._send(gang, messages.TakeBack())
                else:
                    self._queue.append(model.Recalled(number, 0, monotonic()))
            case model.StartGang():
                self._start(command)
            case model.Suspected(task):
                self._blame_for_lost_node(task)
            case model.GaveUp():  # Its tests stay without a verdict, and so count as not run.
                assert self.budget
                self.budget.note_giving_up(command)
            case model.Unplaceable(tasks):
                was_waiting = self.nodes.awaits_a_node(now := monotonic())
                # Where tests run in this process too, it may itself be what holds the memory.
                if not self._is_standalone:
                    tasks = self._crowded_out.hold_back(tasks, now)
                self.submit(self.nodes.refit(tasks, now))
                if self.nodes.awaits_a_node(now) and not was_waiting and not self.is_stopped:
                    test = self._plan.items[self.nodes.unplaceable[0].test].nodeid
                    wait = f"waiting {self.nodes.wait:g} s for one"
                    self._terminal.say(f"no node that is left can run {test}; {wait}")

    def _start(self, start: model.StartGang) -> None:
        shape, nodes = start.demand.shape, [each.node for each in start.placements]
        hosts = [self._transport.hosts[node] for node in nodes]
        recipe = self._policy.recipe_for(shape)
        specs, xdist_nodes = self._specs.build(start, recipe)
        by_uuid = {gpu.uuid: gpu for gpu in hosts[0].gpus}
        gang = self._gangs[start.gang] = _Gang(
            number=start.gang,
            shape=shape,
            supervisor=GangSupervisor(
                start.gang, shape, self._plan.limits, self._limits, monotonic()
            ),
            memory=GangMemory(shape, hosts[0].capacity.gpus),
            recipe=recipe,
            xdist_nodes=xdist_nodes,
            rank_nodes=[each.node for each in start.placements for _ in range(each.ranks)],
            node_names=", ".join(host.name for host in hosts),
            gpu_model=gpu_model(hosts[:1]),
            gpus=[by_uuid[uuid] for uuid in specs[0].visible_gpus],
            collects_in_part=specs[0].files is not None,
            occupied=set(nodes),
            unfreed=set(nodes),
        )
        xdist_nodes[0].name_machine(gang.node_names)
        for node, spec in zip(nodes, specs, strict=True):
            if self._gangs_on[node]:
                _note_company([gang, *self._gangs_on[node]])
            self._gangs_on[node].add(gang)
            self._send(gang, messages.StartRanks(recipe, spec), node)

    def _describe_retirement(self, gang: _Gang) -> str:
        assert gang.supervisor.last_test is not None
        title = exits.worker_title(gang.name, gang.node_names)
        test = self._plan.items[gang.supervisor.last_test]
        return exits.retirement(title, gang.memory.total(), test)

    # Exits

    def _gang_exited(self, gang: _Gang, node: int, fork_failure: ForkFailure | None) -> None:
        gang.occupied.discard(node)
        if fork_failure:
            gang.fork_failures[node] = fork_failure
        if not gang.occupied:
            self._supervise(gang, AllExited())
        elif fork_failure:  # Its ranks on other nodes would wait for these.
            self._supervise(gang, messages.Kill())

    def _record_teardowns(self, gang: _Gang) -> None:
        for teardown in gang.teardowns.take(gang.shape.ranks):
            self._results.history.record_teardown(teardown)

    def _gang_down(self, gang: _Gang, was_testing: bool) -> None:
        supervisor = gang.supervisor
        self._record_teardowns(gang)
        for rank in sorted(supervisor.ready):
            finished = supervisor.finished.get(rank)
            error = None if finished else "the worker died"
            gang.xdist_nodes[rank].ended(finished and finished.output, error)
        if not (was_testing or gang.is_excused):
            title = exits.worker_title(gang.name, gang.node_names)
            if worker_exit := exits.describe(supervisor, title, self._plan.items):
                self._unexpected_exit(gang, worker_exit)
        self._send(gang, messages.AwaitGpuMemory(gang.memory.gpu_peak))

    def _unexpected_exit(self, gang: _Gang, worker_exit: exits.WorkerExit) -> None:
        node, overdue = gang.rank_nodes[worker_exit.rank], gang.supervisor.overdue
        if worker_exit.is_harmless:
            self._terminal.say(worker_exit.text)
            return
        for node, failure in gang.fork_failures.items():
            if self._policy.recover(gang.recipe, failure):
                return
            worker_exit = exits.never_forked(self._transport.hosts[node].name, failure)
        given = self._scheduler.gangs[gang.number].given
        # A node that cannot load a conftest file would otherwise fail one test after another.
        has_spare_node = len(self.nodes.living) > 1
        is_the_nodes_fault = gang.fork_failures or (worker_exit.is_usage_error and has_spare_node)
        if gang.has_run_a_test:
            # After a signal, the exit is not held against a run that resumes this one.
            self._report_error(gang.name, worker_exit, is_after_test=not self.signals)
        elif gang.collects_in_part and not (gang.fork_failures or gang.cannot_join or overdue):
            self._plan.may_collect_in_part = False  # A hook may insist on seeing every test.
        elif gang.shape.backend and given and not is_the_nodes_fault:
            # Ranks that cannot find each other are one test's failure. Others may fare better.
            reason = f"the ranks could not start: {gang.cannot_join or worker_exit.text}"
            is_contention = gang.had_company and bool(shortage_in(reason))
            self._results.fail_before_setup(given[0].test, reason, is_contention=is_contention)
            self._stop_if_due()
            self._queue.append(model.TaskFinished(gang.number, retire=True, at=monotonic()))
        elif self._transport.hosts[node].name:
            self._startup_failed_on_node(gang, node, worker_exit)
        else:
            self._startup_failed_here(gang, worker_exit)

    def _startup_failed_here(self, gang: _Gang, worker_exit: exits.WorkerExit) -> None:
        """No test has failed, so nothing is reported. Tests run in another worker, or here."""
        has_hung = bool(gang.supervisor.overdue)
        if (gang.recipe.libraries.imports or gang.recipe.learned) and not has_hung:
            self._policy.go_cold(worker_exit.headline)
            return
        self._startup_failures[0] += 1
        if has_hung or self._startup_failures[0] >= _MOST_STARTUP_FAILURES:
            self._give_up_on_workers(worker_exit)
        elif self._startup_failures[0] == 1:
            self._terminal.say(f"{worker_exit.headline}; starting another")

    def _startup_failed_on_node(
        self, gang: _Gang, node: int, worker_exit: exits.WorkerExit
    ) -> None:
        self._startup_failures[node] += 1
        if self._startup_failures[node] == 1:
            self._report_error(gang.name, worker_exit)
        elif self._startup_failures[node] >= _MOST_STARTUP_FAILURES and node in self.nodes.living:
            self._dismiss(node, worker_exit, is_reported=True)

    def _give_up_on_workers(self, worker_exit: exits.WorkerExit) -> None:
        """Tests that are running go on to their end."""
        self.cannot_start = self.cannot_start or worker_exit.text
        self.stop()
        for gang in self._gangs.values():
            if gang.occupied and not gang.supervisor.is_ready:
                self._supervise(gang, RunInterrupted(""))

    def _report_error(
        self, name: str, worker_exit: exits.WorkerExit, *, is_after_test: bool = False
    ) -> None:
        headline, evidence = worker_exit.headline, worker_exit.evidence
        self._results.add_worker_error(name, headline, evidence, is_after_test=is_after_test)
        self._stop_if_due()

    # Nodes

    def _dismiss(self, node: int, cause: exits.WorkerExit, is_reported: bool = False) -> None:
        """No worker can run a test on this node."""
        if len(self.nodes.living) == 1:
            self._give_up_on_workers(cause)
            return
        if not is_reported:
            self._report_error("node", cause)
        self._terminal.say(f"going on without node {self._transport.hosts[node].name}")
        self._transport.dismiss(node)
        self._lose(node, is_death=False)

    def _lose(self, node: int, *, is_death: bool) -> None:
        self.nodes.remove(node, monotonic())
        self._queue.append(model.NodeLost(node, is_death, monotonic()))
        for gang in self._gangs_on[node]:
            self._supervise(gang, NodeGone())
            # These stand in for the last events that the node would have sent.
            if node in gang.occupied:
                self._queue.append(GangEvent(gang.number, 0, messages.GangExited(), node))
            self._queue.append(GangEvent(gang.number, 0, messages.GpuMemoryFreed(), node))

    def _blame_for_lost_node(self, task: model.Task) -> None:
        if reason := self.nodes.suspect(task):
            self._results.fail_as_crashed(task.test, reason)
            self._stop_if_due()
        else:
            detail = f"node {self.nodes.last_lost} died; it will run again, alone"
            self._terminal.retry(0, self._plan.items[task.test].nodeid, detail)


def _note_company(gangs: Iterable[_Gang]) -> None:
    for gang in gangs:
        gang.had_company = True
        if gang.supervisor.test:
            gang.supervisor.test.shared = True


def _excuse_if_preempted(test: RunningTest, signals: list[str]) -> None:
    """Slurm and systemd signal every process of a job. A worker that dies of it has not crashed."""
    deaths = {-signal.Signals[name] for name in signals}
    killed = next((state for state in test.ranks if state.exit_code in deaths), None)
    if killed and not test.interruption:
        reason = f"Interrupted: the run received {signals[0]}"
        locations = {state.rank: "" for state in test.ranks}
        test.interruption = Interruption("signal", reason, killed.phase, locations)
