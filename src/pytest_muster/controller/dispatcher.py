"""The controller's loop: carries out the scheduler's commands, and feeds it what stations say."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from time import sleep
from typing import Any

import pytest

from pytest_muster.compat import xdist
from pytest_muster.compat.serialization import Reviver
from pytest_muster.compat.timeouts import Limit
from pytest_muster.controller import exits
from pytest_muster.controller.audience import Audience
from pytest_muster.controller.gang import Crew, Patience
from pytest_muster.controller.nodes import Roster
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.posts import Post, Posts
from pytest_muster.controller.reins import Reins
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.controller.specs import SpecBuilder
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.node import orders
from pytest_muster.node.host import describe
from pytest_muster.node.transport import (
    ClusterLost,
    NodeConnected,
    NodeDisconnected,
    NodeRefused,
    Transport,
)
from pytest_muster.protocol import messages
from pytest_muster.scheduling import model
from pytest_muster.scheduling.scheduler import Scheduler
from pytest_muster.util.clock import monotonic

_TICK = 0.1
_NAP = 0.01
_MOST_FALSE_STARTS = 3


class Engine:
    def __init__(
        self,
        config: pytest.Config,
        plan: Plan,
        fleet: Transport,
        policy: StartPolicy,
        specs: SpecBuilder,
        audience: Audience,
        *,
        patience: Patience,
        wait_for_nodes: float = 0.0,
        expects_more: bool = False,
    ) -> None:
        capacities = (host.capacity for host in fleet.hosts)
        self.scheduler = Scheduler(
            *capacities, expects_more=expects_more, is_slow_to_collect=plan.is_slow_to_collect
        )
        self.cannot_start: str | None = None  # what became of the worker that showed this
        self.roster = Roster(fleet, plan, wait_for_nodes)
        self.expected_next: int | None = None  # whose fixtures a parked gang should keep
        self._config = config
        self._reviver = Reviver(config)
        self._plan = plan
        self._fleet = fleet
        self._policy = policy
        self._specs = specs
        self._audience = audience
        self._patience = patience
        self._posts = Posts()
        self._events: deque[model.Event] = deque()
        self._is_handling = False
        self._false_starts: Counter[int] = Counter()  # in a row, on each node
        self._last_lost = ""
        self._next_tick = 0.0
        self._last_wanted = 0.0
        self._ended_lately = 0

    def submit(self, tasks: list[model.Task]) -> None:
        self._handle(model.TasksQueued(tasks, monotonic()))

    def stop(self) -> None:
        """Start no further test."""
        self.roster.stop()
        self._handle(model.RunStopped(monotonic()))

    def interrupt(self, reason: str) -> None:
        self.stop()
        for post in self._posts.at_work():
            post.crew.interrupt(reason)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while not until() and (not self.scheduler.is_done or self.roster.is_waiting):
            self.turn()

    def turn(self) -> None:
        """Wait briefly for news, and act on it."""
        if self._ended_lately and monotonic() - self._last_wanted > 5 * _NAP:
            # Every gang has tests in hand. Hearing them in bulk leaves the cores to them.
            sleep(_NAP)
        self._ended_lately = 0
        for node, gang, rank, message in self._fleet.poll():
            if gang == orders.NO_GANG:
                self._hear_of_node(node, message)
            elif node in self.roster.living:
                self._hear_of_gang(self._posts[gang], node, rank, message)
        now = monotonic()
        if now >= self._next_tick:
            self._next_tick = now + _TICK
            self._handle(model.TimePassed(now))
            if suspects := self.roster.release_suspects():
                self.submit(suspects)
            crews = [post.crew for post in self._posts.at_work()]
            self._audience.tick(now, [crew.execution for crew in crews if crew.execution])
        for post in self._posts.at_work():
            post.crew.check_deadline(now)

    # News

    def _hear_of_gang(self, post: Post, node: int, rank: int, message: object) -> None:
        match message:
            case orders.GangExited(fault):
                post.faults |= {node: fault} if fault else {}
                self._left(post, node)
            case orders.GpuMemoryFreed(complaint):
                if complaint:
                    self._audience.say(complaint)
                self._vacated(post, node)
            case orders.Output(text):
                self._audience.show_output(text)
            case _ if post.crew.is_written_off:
                pass
            case messages.Phase() | messages.Done():
                post.crew.hear(rank, message)
            case orders.TakenBack(count):
                self._handle(model.Recalled(post.number, count, monotonic()))
            case messages.StaleModules(found, imports):
                post.excused = True
                self._policy.avoid_stale(post.recipe, post.start.demand.shape, found, imports)
            case messages.CannotJoin(reason):
                post.cannot_join = post.cannot_join or f"rank {rank}: {reason}"
            case messages.OtherTests() if not self._fleet.hosts[node].name:
                # One library's import may have added to another's registry before its time.
                post.excused = True
                self._policy.go_cold("a worker that had its libraries ready collected other tests")
            case messages.OtherTests():
                self._dismiss(node, exits.other_tests(self._fleet.hosts[node].name, message))
            case messages.StopRun():
                if message.in_test:
                    post.crew.withdraw()
                self._audience.worker_said(message)
            case messages.Recorded() | messages.Ready() | messages.Finished():
                if isinstance(message, messages.Ready):
                    self._announce(post.views[rank])
                if rank == 0 or isinstance(message, messages.Finished):
                    self._audience.worker_said(message)
                post.crew.hear(rank, message)
            case _:
                post.crew.hear(rank, message)

    def _announce(self, view: xdist.NodeStub) -> None:
        view.call("pytest_testnodeready")
        if xdist.is_implemented(self._config, "pytest_xdist_node_collection_finished"):
            ids = [item.nodeid for item in self._plan.items]
            view.call("pytest_xdist_node_collection_finished", ids=ids)

    def _hear_of_node(self, node: int, message: object) -> None:
        match message:
            case orders.NodeUsage() if node in self.roster.living:
                self.roster.heard_from(node)
                self._audience.measured(self.roster.reading(node, message, self.scheduler.pool))
            case NodeConnected():
                host = self._fleet.hosts[node]
                self._audience.say(f"node {host.name} has joined, with {describe([host])}")
                self._handle(model.NodeJoined(host.capacity, monotonic()))
                self.submit(self.roster.add(node))
            case NodeDisconnected() if node in self.roster.living:
                name = self._fleet.hosts[node].name
                self._audience.say(f"node {name} is lost; its unfinished tests will run again")
                self._lose(node, is_death=True)
            case NodeRefused(reason):
                self._audience.worker_failed("node", reason, [])
            case ClusterLost(reason):
                self.roster.wait = 0
                self._audience.say(reason)

    # The scheduler

    def _handle(self, event: model.Event) -> None:
        self._events.append(event)
        if self._is_handling:
            return
        self._is_handling = True
        try:
            while self._events:
                for command in self.scheduler.handle(self._events.popleft()):
                    self._carry_out(command)
        finally:
            self._is_handling = False

    def _carry_out(self, command: model.Command) -> None:
        match command:
            case model.StartGang():
                self._start(command)
            case model.Suspected(task):
                left = len(self.roster.living)
                if again := self._audience.test_lost(task, self._last_lost, left):
                    self.roster.detain(again)
            case model.Unplaceable(tasks):
                self._strand(tasks)
            case _ if self._posts[command.gang].occupied:
                self._command(self._posts[command.gang], command)
            case model.Recall(number):  # it is gone, and its memory is not yet back
                self._handle(model.Recalled(number, 0, monotonic()))

    def _command(self, post: Post, command: model.Command) -> None:
        match command:
            case model.Give(_, tests):
                post.first_test = tests[0] if post.first_test is None else post.first_test
                post.crew.give(tests)
            case model.Recall(number) if post.start.demand.shape.backend:
                # Its ranks would not all be reached before they take a ticket.
                self._handle(model.Recalled(number, 0, monotonic()))
            case model.Recall():
                post.crew.reins.order(orders.TakeBack())
            case model.Park():
                hint = self.expected_next
                post.crew.give((messages.PARK - (0 if hint is None else 1 + hint),))
            case model.Finish(_, holds_too_much):
                if holds_too_much:
                    self._audience.say(exits.retirement(post, self._plan.items))
                post.crew.finish()

    def _start(self, start: model.StartGang) -> None:
        shape, nodes = start.demand.shape, [placement.node for placement in start.placements]
        recipe = self._policy.recipe_for(shape)
        specs, views = self._specs.assign(start, recipe)
        ranks = {node: each.site.ranks for node, each in zip(nodes, specs, strict=True)}
        names = ", ".join(self._fleet.hosts[node].name for node in nodes)
        reins = Reins(self._fleet, start.gang, ranks)
        crew = Crew(reins, views[0].gateway.id, names, bool(shape.backend), self, self._patience)
        views[0].name_machine(names)
        held = [model.Retained()] * shape.ranks
        post = Post(start, crew, recipe, views, held, {*nodes}, {*nodes})
        post.collects_in_part = specs[0].files is not None
        self._posts.add(post)
        for node, spec in zip(nodes, specs, strict=True):
            self._fleet.obey(node, start.gang, orders.StartRanks(recipe, spec))

    def _strand(self, tasks: list[model.Task]) -> None:
        was_waiting = self.roster.awaits_a_node
        if fitted := self.roster.refit(tasks):
            self.submit(fitted)
        if self.roster.awaits_a_node and not was_waiting:
            test, wait = self._plan.items[self.roster.stranded[0].test].nodeid, self.roster.wait
            self._audience.say(f"no node that is left can run {test}; waiting {wait:g} s for one")

    # What crews tell

    def limit(self, test: int) -> Limit:
        return self._plan.limit(test)

    def revive(self, data: dict[str, Any], earlier: list[pytest.TestReport]) -> pytest.TestReport:
        return self._reviver(data, earlier)

    def test_began(self, crew: Crew, execution: RunningTest) -> None:
        for node in crew.reins.ranks:
            if execution.test == self._posts[crew.reins.gang].first_test:
                self._false_starts[node] = 0
            execution.shared |= self._posts.is_crowded(node)
        self._audience.test_began(execution)

    def next_wanted(self, crew: Crew, test: int) -> None:
        self._last_wanted = now = monotonic()
        self._handle(model.NextWanted(crew.reins.gang, test, now))

    def test_ended(self, crew: Crew, execution: RunningTest, retire: bool) -> None:
        post = self._posts[crew.reins.gang]
        self._ended_lately += not post.start.demand.shape.backend
        finished = post.account_for(
            execution, self._fleet.hosts[post.start.placements[0].node], retire
        )
        if stale := [each for run in execution.ranks if run.done for each in run.done.stale or ()]:
            self._policy.avoid_stale(post.recipe, post.start.demand.shape, stale)
        # The audience first: it may stop the run, and then nothing more should be handed out.
        self._audience.test_ended(execution, post.views, post.recipe)
        self._handle(finished)

    # Ends

    def _left(self, post: Post, node: int) -> None:
        crew = post.crew
        if post.occupied != {node}:
            post.occupied.discard(node)
            if node in post.faults:
                crew.kill()  # its ranks elsewhere would wait
            return
        was_testing = crew.execution is not None
        crew.gone()
        post.occupied.clear()
        ending = None if was_testing or post.excused else exits.describe(crew, self._plan.items)
        for rank in sorted(crew.ready):
            finished = crew.finished.get(rank)
            post.views[rank].ended(
                finished and finished.output, None if finished else "the worker died"
            )
        if ending:
            self._deal_with(post, ending)
        crew.reins.order(orders.AwaitGpuMemory(post.gpu_peak))

    def _vacated(self, post: Post, node: int) -> None:
        if self._posts.vacate(post, node):
            self._handle(model.GangEnded(post.number, monotonic()))

    def _deal_with(self, post: Post, ending: exits.WorkerExit) -> None:
        node = post.crew.reins.node_of(ending.rank)
        if ending.is_harmless:
            self._audience.say(ending.text)
            return
        for node, fault in post.faults.items():
            if self._policy.recover(post.recipe, fault):
                return
            ending = exits.never_forked(self._fleet.hosts[node].name, fault)
        if post.crew.last_test is not None:
            self._audience.worker_failed(
                post.crew.name, ending.headline, ending.evidence, after_test=True
            )
            return
        if post.collects_in_part and not (post.faults or post.cannot_join or post.crew.overdue):
            self._plan.may_collect_in_part = False  # A hook may insist on seeing every test.
            return
        has_work = bool(self.scheduler.gangs[post.number].given)
        # Else a node that cannot load a conftest file would fail one test after another.
        is_the_nodes_fault = post.faults or (ending.is_usage_error and len(self.roster.living) > 1)
        if post.start.demand.shape.backend and has_work and not is_the_nodes_fault:
            # Ranks that cannot find each other are one test's failure, and others may fare better.
            assert post.first_test is not None
            reason = f"the ranks could not start: {post.cannot_join or ending.text}"
            self._handle(model.TaskFinished(post.number, retire=True, at=monotonic()))
            self._audience.test_failed_to_start(post.first_test, reason)
        elif self._fleet.hosts[node].name:
            self._false_start_on_node(post, node, ending)
        else:
            self._false_start_here(post, ending)

    def _false_start_here(self, post: Post, ending: exits.WorkerExit) -> None:
        """No test has failed, so nothing is reported: tests run in another worker, or here."""
        is_warm = bool(post.recipe.libraries.imports or post.recipe.learned)
        if is_warm and not post.crew.overdue:
            self._policy.go_cold(ending.headline)
            return
        self._false_starts[0] += 1
        if post.crew.overdue or self._false_starts[0] >= _MOST_FALSE_STARTS:
            self._give_up_on_workers(ending)
        elif self._false_starts[0] == 1:
            self._audience.say(f"{ending.headline}; starting another")

    def _false_start_on_node(self, post: Post, node: int, ending: exits.WorkerExit) -> None:
        self._false_starts[node] += 1
        if self._false_starts[node] == 1:
            self._audience.worker_failed(post.crew.name, ending.headline, ending.evidence)
        elif self._false_starts[node] >= _MOST_FALSE_STARTS and node in self.roster.living:
            self._dismiss(node, ending, is_reported=True)

    def _give_up_on_workers(self, ending: exits.WorkerExit) -> None:
        """Tests that are running go on to their end."""
        self.cannot_start = self.cannot_start or ending.text
        self.stop()
        for post in self._posts.at_work():
            if not post.crew.is_ready:
                post.crew.interrupt("")

    def _dismiss(self, node: int, ending: exits.WorkerExit, is_reported: bool = False) -> None:
        """No worker can run a test on this node."""
        if len(self.roster.living) == 1:
            self._give_up_on_workers(ending)
            return
        if not is_reported:
            self._audience.worker_failed("node", ending.headline, ending.evidence)
        self._audience.say(f"going on without node {self._fleet.hosts[node].name}")
        self._fleet.dismiss(node)
        self._lose(node, is_death=False)

    def _lose(self, node: int, *, is_death: bool) -> None:
        posts, self._last_lost = self._posts.on(node), self._fleet.hosts[node].name
        self.roster.remove(node)
        for post in posts:
            post.excused = True
            post.crew.write_off()
        self._handle(model.NodeLost(node, is_death, monotonic()))
        for post in posts:
            if node in post.occupied:
                self._left(post, node)
            self._vacated(post, node)
