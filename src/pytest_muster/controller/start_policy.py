"""Chooses where each gang comes from, and goes another way when that turns out unfit."""

from __future__ import annotations

import importlib.util
import random
from collections.abc import Callable

import pytest

from pytest_muster import keys
from pytest_muster.config.settings import Settings
from pytest_muster.node.early import EarlyWorkers
from pytest_muster.node.templates import Templates
from pytest_muster.processes.supervisor import Supervisor
from pytest_muster.protocol.spec import NOTHING, Fault, Source
from pytest_muster.scheduling.model import Shape
from pytest_muster.startup import environment, project
from pytest_muster.startup.hidden import Stale
from pytest_muster.startup.imports import Import, is_within
from pytest_muster.startup.learned import Lessons
from pytest_muster.startup.libraries import Libraries
from pytest_muster.startup.preloading import Order
from pytest_muster.worker import main

_MOST_NEW_TEMPLATES = 16  # Each imports all libraries again.


class Launcher:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        say: Callable[[str], None],
        main: str = main.__name__,
    ) -> None:
        """The module `main` has the function that templates run."""
        # Ids may depend on the order of a set, so workers must agree on it.
        self.hash_seed = str(random.SystemRandom().randrange(1, 2**32))
        self._origin = config.stash[keys.ORIGIN]
        self.templates = Templates(
            Supervisor(), self._origin, config.invocation_params.dir, self.hash_seed, main
        )
        config.add_cleanup(self.templates.supervisor.close)
        self.early = EarlyWorkers(self.templates)
        self.mode = settings.mode
        self.libraries = Libraries(project.packages(config), {})
        self.preloads_libraries = self.mode == "preload" and settings.preload is None
        self.lessons: Lessons | None = None
        self.preloaded: set[str] = set()  # the learned modules that the last gang was given
        self.suite_environment: dict[str, str] = {}
        self._say = say
        self._named = list(settings.preload or ())
        self._orders: dict[bool, Order] = {}  # by whether a gang has a back end
        self._templates_lost = 0

    def take_stock(self, session: pytest.Session) -> None:
        """Note what collection has done to this process, before any test adds to it."""
        for name in self._named:
            if importlib.util.find_spec(name.partition(".")[0]) is None:
                raise pytest.UsageError(f"--muster-preload: there is no module named {name!r}")
        self.suite_environment = environment.snapshot()
        self.libraries.project |= project.holding_tests(session)
        if self.libraries.log is None:
            self.libraries.guess(self._suite_changes())
        elif self.preloads_libraries:
            for module in self.libraries.log.running_the_project():
                self._leave_out(module, "imports a module of the project")

    def _suite_changes(self) -> environment.Changes:
        return environment.changes(self._origin.environment, self.suite_environment)

    def library_order(self, *, for_ranks: bool = False) -> Order:
        if not self.preloads_libraries:
            return NOTHING
        if for_ranks not in self._orders:
            self._orders[for_ranks] = self.libraries.order(for_ranks=for_ranks)
        return self._orders[for_ranks]

    def source_for(self, shape: Shape) -> Source:
        for_ranks = bool(shape.backend)
        source = Source(self.mode, self.library_order(for_ranks=for_ranks))
        excluded = self.libraries.excluded(for_ranks=for_ranks)
        learned = self.lessons.modules if self.lessons else ()
        wanted = self._named or [module for module in learned if not is_within(module, excluded)]
        if self.mode == "spawn" or shape.retry or not wanted:
            return source
        self.preloaded = set(wanted)
        changes = {} if self.mode == "fork" else self._suite_changes()
        forbidden = excluded.union(self.lessons.left_out) if self.lessons else frozenset()
        ahead = [Import(module, changes) for module in wanted]
        return source._replace(learned=Order(ahead, forbidden, bool(self._named)))

    def recover(self, source: Source, fault: Fault) -> bool:
        """A gang was never forked. Returns whether the next attempt will go another way."""
        if (unsafe := fault.unsafe) is None:
            return False
        if unsafe.module:
            self._avoid(source, Stale(unsafe.module, unsafe.reason), for_ranks=False)
            return True
        self._count_lost_template()
        return self._templates_lost <= _MOST_NEW_TEMPLATES + 1 and source.mode != "fork"

    def avoid_stale(
        self, source: Source, shape: Shape, found: list[Stale], imports: list[Import] | None = None
    ) -> None:
        """`imports` are those that the worker made as it loaded the suite."""
        if imports is not None and self.libraries.is_a_guess and self.preloads_libraries:
            self.libraries.use(imports)
            self._orders.clear()
        elif self._is_current(source, shape) or imports is None:
            for stale in found:
                self._avoid(source, stale, for_ranks=bool(shape.backend))

    def _is_current(self, source: Source, shape: Shape) -> bool:
        return source.libraries == self.library_order(for_ranks=bool(shape.backend))

    def go_cold(self, reason: str) -> None:
        if self.preloads_libraries or self._named or self.lessons:
            self._say(f"importing nothing ahead, because {reason}")
        self.preloads_libraries, self._named, self.lessons = False, [], None

    def _avoid(self, source: Source, stale: Stale, *, for_ranks: bool) -> None:
        module, reason, along = stale
        learned = source.learned.imports if source.learned else ()
        if all(each.module != module for each in learned):
            self._leave_out(module, reason, only_for_ranks=for_ranks, along=along)
            return
        self.preloaded.discard(module)
        if module in self._named:
            self._named.remove(module)
            self._say(f"not preloading {module}: importing it {reason}")
        elif self.lessons:
            self.lessons.leave_out(module, reason)

    def _leave_out(
        self, module: str, reason: str, *, only_for_ranks: bool = False, along: tuple[str, ...] = ()
    ) -> None:
        if self.libraries.leave_out(module, reason, only_for_ranks=only_for_ranks, along=along):
            self._say(describe_left_out(module, reason, only_for_ranks))
            self._orders.clear()
            self._count_lost_template()

    def _count_lost_template(self) -> None:
        self._templates_lost += 1
        if self._templates_lost >= _MOST_NEW_TEMPLATES:
            self.go_cold("one template after another has turned out unfit")


def describe_left_out(module: str, reason: str, only_for_ranks: bool) -> str:
    whom = "rank" if only_for_ranks else "process"
    return f"each {whom} imports {module} for itself, because importing it {reason}"
