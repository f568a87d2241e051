"""Turns collected items into the scheduler's tasks."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import pytest

from pytest_muster.compat import ordering, pytest_internals, snapshots, timeouts
from pytest_muster.config.ids import bare_id, xdist_groups
from pytest_muster.config.settings import Settings
from pytest_muster.controller.own_processes import PORT_LOCK, OwnProcesses
from pytest_muster.controller.sizing import Learned, Sizer
from pytest_muster.frameworks.base_classes import BaseClasses
from pytest_muster.frameworks.fixed_ports import FixedPorts
from pytest_muster.history.records import Profile
from pytest_muster.keys import ORDER_IS_FIXED, TIER
from pytest_muster.markers.requests import NOTHING, Request, Requests
from pytest_muster.node.host import Host, unusable_gpu
from pytest_muster.scheduling.model import StartGang, Task
from pytest_muster.startup.inert_files import MANY_FILES
from pytest_muster.startup.rules import missing_framework
from pytest_muster.util.text import file_of

_NO_PROFILE = Profile(0.0, 0.0, None, None)
_UNKNOWN = Learned()


class NotRunnable(NamedTuple):
    """Why a test is not run at all."""

    reason: str
    is_error: bool
    is_unmet: bool = False


def why_not_runnable(
    item: pytest.Item, request: Request, sizer: Sizer, fails: bool, unusable: str = ""
) -> NotRunnable | None:
    if request is NOTHING:
        return None
    unmet, missing = sizer.unmet(request), missing_framework(request.backend)
    if not (unmet or missing):
        return None
    if (reason := pytest_internals.skip_reason(item)) is not None:
        return NotRunnable(reason, is_error=False)
    if unmet and unusable and (request.needs.gpus or request.needs.gpu_memory):
        return NotRunnable(f"{item.nodeid} {unmet}, but {unusable}", True, is_unmet=True)
    if unmet:
        return NotRunnable(f"{item.nodeid} {unmet}" if fails else unmet, fails, is_unmet=True)
    return NotRunnable(f"{item.nodeid}: {missing}", is_error=True)


class Plan:
    """Owns what is known of each test before it runs. A test's number is its place in `items`."""

    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        hosts: Sequence[Host],
        profiles: Mapping[str, Profile],
        run_alone: Container[str] = (),
        own_processes: OwnProcesses | None = None,
    ) -> None:
        self.items = session.items
        self.ids = list(map(bare_id, self.items))
        self.depended_on = ordering.depended_on(session.config, self.items)
        self.tasks: dict[int, Task] = {}  # by test number, in the order to run them
        self.requests: dict[int, Request] = {}
        self.not_runnable: dict[int, NotRunnable] = {}
        self.limits = [timeouts.default_limit(session.config, settings.timeout)] * len(self.items)
        self.settings = settings
        self.own_processes = own_processes  # None where pytest's own loop runs the tests
        self._sizer = Sizer(hosts, settings)
        self._base_classes, self._ports = BaseClasses(self._sizer.most_gpus), FixedPorts()
        self._unusable_gpu = "" if settings.unmet_skips else unusable_gpu(hosts)
        self._groups: dict[int, object] = {}
        keep_order = session.config.stash.get(ORDER_IS_FIXED, False)
        slots = sum(host.capacity.slots for host in hosts)
        self._is_one_group = settings.in_order or (keep_order and slots == 1)
        self._read_markers(session.config)
        for test, request in self.requests.items():
            if self.ids[test] in run_alone:
                self.requests[test] = request._replace(
                    needs=dataclasses.replace(request.needs, exclusive=True)
                )
        self.is_ordered_throughout = self._join_ordered_tests(session.config)
        self.results_depended_on: dict[int, bool] = {}  # whether each such test has passed
        # syrupy takes the tests that a worker did not collect for deleted ones.
        self.may_collect_in_part = not snapshots.is_active(session.config)
        self._paths: defaultdict[str, set[str]] = defaultdict(set)  # of each task's file
        self._files_with_ranks: set[str] = set()
        self._make_tasks(profiles, keep_order)

    @property
    def is_slow_to_collect(self) -> bool:
        """In such a suite, a worker that replaces another begins with only a few of the files."""
        return self.may_collect_in_part and len(self._paths) >= MANY_FILES

    def files_to_collect(self, start: StartGang) -> list[str] | None:
        """Returns None for all files. A retry needs all, or it could lose a failure's cause."""
        shape = start.demand.shape
        files = start.files or (self._files_with_ranks if shape.backend else None)
        if not (files and self.may_collect_in_part) or shape.retry or self.results_depended_on:
            return None
        return sorted(path for file in files for path in self._paths[file])

    def use_hosts(self, hosts: Sequence[Host]) -> None:
        self._sizer = Sizer(hosts, self.settings)

    def refit(self, task: Task) -> Task | None:
        """Size a task for the present hosts. Returns None if they cannot run it."""
        demand = self._sizer.fit(task.demand)
        if demand is None or self._sizer.unmet(self.requests[task.test]):
            return None
        return dataclasses.replace(task, demand=demand)

    def again(
        self, test: int, *, alone: bool, at_once: bool = False, on_host: bool = False
    ) -> Task:
        """Returns the task that repeats a test in a clean process.

        `alone` keeps this run's other tests away, and `on_host` those of other runs too.
        """
        demand = self.tasks[test].demand
        shape = demand.shape._replace(retry=True, exclusive=alone or demand.shape.exclusive)
        tolerates = alone and not (on_host or demand.shape.exclusive)
        demand = demand._replace(shape=shape, is_urgent=at_once, tolerates_other_runs=tolerates)
        demand = self._sizer.fit(demand) or demand
        if alone and shape.gpus:  # It gets the largest GPUs of its kind, whole.
            whole = demand._replace(
                gpu_memory=self._sizer.largest_card, whole_gpus=True, cut_from=0
            )
            demand = self._sizer.fit(whole) or demand
        return Task(test, demand, isolation=object())

    def _read_markers(self, config: pytest.Config) -> None:
        requests = Requests(config)

        @functools.cache
        def inherited(parent: pytest.Collector) -> list[pytest.Mark]:
            return list(parent.iter_markers())

        for test, item in enumerate(self.items):
            marks = [*item.own_markers, *inherited(item.parent)]
            try:
                request = requests.of(item, marks)
                if mark := next((mark for mark in marks if mark.name == "timeout"), None):
                    self.limits[test] = timeouts.marked_limit(mark, self.limits[test])
            except ValueError as error:
                self.not_runnable[test] = NotRunnable(f"{item.nodeid}: {error}", is_error=True)
                continue
            fails = self.settings.unmet_fails
            if refused := why_not_runnable(item, request, self._sizer, fails, self._unusable_gpu):
                self.not_runnable[test] = refused
                continue
            self.requests[test] = request
            if self._is_one_group:
                self._groups[test] = "all"
            elif any(mark.name == "xdist_group" for mark in marks):
                self._groups[test] = tuple(sorted(xdist_groups(item)))
            elif self.settings.group != "test":
                owner = item.getparent(pytest.Class) if self.settings.group == "class" else None
                self._groups[test] = owner or item.path
            elif self._base_classes.ranks_of(item).are_kept:
                self._groups[test] = item.parent

    def _join_ordered_tests(self, config: pytest.Config) -> bool:
        """Add the groups that other plugins imply. Returns whether all tests are in one."""
        implied = ordering.groups(config, self.items)
        merged = {self._groups[test]: key for test, key in implied.items() if test in self._groups}
        self._groups = implied | {test: merged.get(key, key) for test, key in self._groups.items()}
        return ordering.is_whole_selection(implied.get(0))

    def _make_tasks(self, profiles: Mapping[str, Profile], keep_order: bool) -> None:
        known = {test: profiles.get(self.ids[test], _NO_PROFILE) for test in self.requests}
        learned = self._learn(known) if profiles else {}
        if self.own_processes:
            self._foresee(learned, self.own_processes)
        members: defaultdict[object, list[int]] = defaultdict(list)
        for test in self.requests:
            members[self._groups.get(test, test)].append(test)
        demand_for = functools.cache(self._sizer.demand)
        scopes: tuple[object, ...] = ()
        has_tiers = not keep_order and any(TIER in item.stash for item in self.items[:1])
        for group in members.values():
            # A whole group shares one lease, so that it stays in one process.
            sizes = _largest([learned.get(test, _UNKNOWN) for test in group])
            demands = [demand_for(self.requests[test], sizes) for test in group]
            # A process that has waited for the rest of its group would not know their results.
            is_split = len(set(demands)) > 1 and not self.depended_on.isdisjoint(group)
            tier = min(self.items[test].stash.get(TIER, 0) for test in group) if has_tiers else 0
            for test, demand in zip(group, demands, strict=True):
                item, request = self.items[test], self.requests[test]
                file = file_of(self.ids[test])
                self._paths[file].add(str(item.path))
                if request.backend:
                    self._files_with_ranks.add(file)
                earlier, scopes = scopes, _scopes(item)
                self.tasks[test] = Task(
                    test,
                    demand,
                    0.0 if keep_order else known[test].duration,
                    known[test].setup_duration,
                    file=file,
                    shared_scopes=_shared(earlier, scopes),
                    grouped=test != group[0],
                    tier=tier,
                    isolation=self._isolation(
                        test, request, ("group", group[0]) if is_split else None
                    ),
                )

    def _isolation(self, test: int, request: Request, otherwise: object) -> object:
        if request.needs.isolated or self.settings.isolate == "test":
            return test
        return self.items[test].path if self.settings.isolate == "file" else otherwise

    def _learn(self, profiles: dict[int, Profile]) -> dict[int, Learned]:
        sizer = self._sizer
        memory = {
            test: (profile.memory or 0) * self.requests[test].ranks
            for test, profile in profiles.items()
        }
        declared = [request.needs.memory or 0 for request in self.requests.values()]
        # Where every slot can have the largest test, sizes would only keep neighbours apart.
        scarce = max([0, *memory.values(), *declared]) > sizer.slot_share
        learned, files = {}, defaultdict(list)
        for test, profile in profiles.items():
            peaks = profile.gpu_memory if sizer.largest_card else None
            learned[test] = Learned(
                sizer.round_memory(memory[test]) if scarce else 0,
                None if peaks is None else tuple(map(sizer.round_gpu_memory, peaks)),
                self.own_processes.count(self.ids[test]) if self.own_processes else 1,
            )
            files[self.items[test].parent].append(test)
        for tests in files.values():
            # Tests that share a slow fixture get one size, or it would be built for each size.
            slowest_setup = max(profiles[test].setup_duration for test in tests)
            if slowest_setup > max(0.1, sum(profiles[test].duration for test in tests) / 10):
                size = _largest([learned[test] for test in tests])
                # Too few slots only slow a test down, so one test does not decide for all.
                seconds = [profiles[test].duration + 1e-6 for test in tests]
                counts = [learned[test].processes for test in tests]
                usual = round(sum(map(operator.mul, counts, seconds)) / sum(seconds))
                learned |= dict.fromkeys(tests, size._replace(processes=usual))
        return learned

    def _foresee(self, learned: dict[int, Learned], earlier: OwnProcesses) -> None:
        """Add the ranks and ports of tests that start their own processes."""
        for test, request in self.requests.items():
            item, name = self.items[test], self.ids[test]
            # Ranks that muster starts are counted already, and have a port of their own.
            ranks = 1 if request.backend else self._base_classes.ranks_of(item).size
            locks = [] if request.backend else [f"port {port}" for port in self._ports.of(item)]
            if file_of(name) in earlier.locked_files:
                locks.append(PORT_LOCK)
            if ranks > 1 or locks or name in earlier.collided:
                learned[test] = learned.get(test, _UNKNOWN)._replace(
                    own_ranks=ranks, locks=frozenset(locks), has_collided=name in earlier.collided
                )


def _largest(sizes: Sequence[Learned]) -> Learned:
    if len(sizes) == 1:
        return sizes[0]
    known = [size.gpu_peaks for size in sizes if size.gpu_peaks is not None]
    return Learned(
        max(size.memory for size in sizes),
        tuple(map(max, zip_longest(*known, fillvalue=0))) if len(known) == len(sizes) else None,
        max(size.processes for size in sizes),
        max(size.own_ranks for size in sizes),
        frozenset().union(*(size.locks for size in sizes)),
        any(size.has_collided for size in sizes),
    )


def _scopes(item: pytest.Item) -> tuple[object, ...]:
    """Returns what decides which fixtures a test can share, widest first."""
    values = pytest_internals.wide_parameters(item)
    return (
        values.get("session"), values.get("package"), item.path, values.get("module"),
        item.parent, values.get("class"),
    )  # fmt: skip


def _shared(one: tuple[object, ...], other: tuple[object, ...]) -> int:
    if one == other:
        return len(one)
    return next((level for level, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), 0)  # noqa: B905
