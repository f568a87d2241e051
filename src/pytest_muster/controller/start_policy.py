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
from pytest_muster.protocol.spec import NO_IMPORTS, ForkFailure, StartRecipe
from pytest_muster.scheduling.model import Shape
from pytest_muster.startup import cuda_check, environment, libraries
from pytest_muster.startup.hidden import Stale
from pytest_muster.startup.imports import Import, is_within
from pytest_muster.startup.libraries import NO_LONGER_IMPORTED, LearnedImports, Libraries
from pytest_muster.startup.preloading import ImportList
from pytest_muster.worker import main

_MOST_NEW_TEMPLATES = 16  # Each imports all libraries again.
_MOST_CAREFUL_TRIES = 12  # After these, only the libraries that came before a culprit are kept.


class StartPolicy:
    """Owns the lists of what is imported ahead and what is left out, and the templates."""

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
        self._origin = config.stash[keys.INITIAL_STATE]
        self.templates = Templates(
            Supervisor(), self._origin, config.invocation_params.dir, self.hash_seed, main
        )
        config.add_cleanup(self.templates.supervisor.close)
        self.early = EarlyWorkers(self.templates)
        self.mode = settings.mode
        self.libraries = Libraries(libraries.project_packages(config), {})
        self._may_choose_libraries = settings.preload is None
        self.preloads_libraries = self.mode == "preload" and self._may_choose_libraries
        self.learned_imports: LearnedImports | None = None
        self.preloaded: set[str] = set()  # the learned modules that the last gang was given
        self.suite_environment: dict[str, str] = {}
        self._say = say
        self._named = list(settings.preload or ())
        self._orders: dict[bool, ImportList] = {}  # by whether a gang has a back end
        self._templates_lost = 0

    def preload_instead_of_forking(self, reason: str) -> None:
        self.mode, self.preloads_libraries = "preload", self._may_choose_libraries
        self._say(f"each worker loads the suite for itself, because {reason}")

    def record_collection(self, session: pytest.Session) -> None:
        """Note what collection has done to this process, before any test adds to it."""
        for name in self._named:
            if importlib.util.find_spec(name.partition(".")[0]) is None:
                raise pytest.UsageError(f"--muster-preload: there is no module named {name!r}")
        self.suite_environment = environment.snapshot() | cuda_check.confirmation()
        self.libraries.project |= libraries.packages_holding_tests(session)
        if self.libraries.log is None:
            self.libraries.guess(self._suite_changes())
        elif self.preloads_libraries:
            for module in self.libraries.log.importing_the_project():
                self._leave_out(module, "imports a module of the project")

    def _suite_changes(self) -> environment.Changes:
        return environment.changes(self._origin.environment, self.suite_environment)

    def library_order(self, *, for_ranks: bool = False) -> ImportList:
        if not self.preloads_libraries:
            return NO_IMPORTS
        if for_ranks not in self._orders:
            self._orders[for_ranks] = self.libraries.order(for_ranks=for_ranks)
        return self._orders[for_ranks]

    def recipe_for(self, shape: Shape) -> StartRecipe:
        for_ranks = bool(shape.backend)
        recipe = StartRecipe(self.mode, self.library_order(for_ranks=for_ranks))
        if self.mode == "spawn" or shape.retry:
            return recipe
        if learned := self.learned_order(for_ranks=for_ranks):
            self.preloaded = {each.module for each in learned.imports}
        return recipe._replace(learned=learned)

    def learned_order(self, *, for_ranks: bool) -> ImportList | None:
        excluded = self.libraries.excluded(for_ranks=for_ranks)
        learned = self.learned_imports.modules if self.learned_imports else ()
        wanted = self._named or [module for module in learned if not is_within(module, excluded)]
        changes = {} if self.mode == "fork" else self._suite_changes()
        forbidden = (
            excluded.union(self.learned_imports.left_out) if self.learned_imports else frozenset()
        )
        ahead = [Import(module, changes) for module in wanted]
        return ImportList(ahead, forbidden, bool(self._named)) if ahead else None

    def recover(self, recipe: StartRecipe, fault: ForkFailure) -> bool:
        """A gang was never forked. Returns whether the next attempt will go another way."""
        if (unsafe := fault.unsafe) is None:
            return False
        if unsafe.module:
            self._avoid(recipe, Stale(unsafe.module, unsafe.reason), for_ranks=False)
            return True
        self._count_lost_template()
        return self._templates_lost <= _MOST_NEW_TEMPLATES + 1 and recipe.mode != "fork"

    def avoid_stale(
        self,
        recipe: StartRecipe,
        shape: Shape,
        found: list[Stale],
        imports: list[Import] | None = None,
    ) -> None:
        """`imports` are those that the worker made as it loaded the suite."""
        if imports is not None and self.libraries.is_a_guess and self.preloads_libraries:
            self.libraries.use(imports)
            self._orders.clear()
        elif self._is_current(recipe, shape) or imports is None:
            for stale in found:
                self._avoid(recipe, stale, for_ranks=bool(shape.backend))

    def _is_current(self, recipe: StartRecipe, shape: Shape) -> bool:
        return recipe.libraries == self.library_order(for_ranks=bool(shape.backend))

    def go_cold(self, reason: str) -> None:
        if self.preloads_libraries or self._named or self.learned_imports:
            self._say(f"importing nothing ahead, because {reason}")
        self.preloads_libraries, self._named, self.learned_imports = False, [], None

    def _avoid(self, recipe: StartRecipe, stale: Stale, *, for_ranks: bool) -> None:
        module, reason, along = stale
        learned = recipe.learned.imports if recipe.learned else ()
        if all(each.module != module for each in learned):
            self._leave_out(module, reason, only_for_ranks=for_ranks, along=along)
            return
        self.preloaded.discard(module)
        if module in self._named:
            self._named.remove(module)
            self._say(f"not preloading {module}: importing it {reason}")
        elif self.learned_imports and reason == NO_LONGER_IMPORTED:
            self.learned_imports.forget(module)
        elif self.learned_imports:
            self.learned_imports.leave_out(module, reason)

    def _leave_out(
        self, module: str, reason: str, *, only_for_ranks: bool = False, along: tuple[str, ...] = ()
    ) -> None:
        if self._templates_lost >= _MOST_CAREFUL_TRIES:
            along += self.libraries.first_imported_after(module, for_ranks=only_for_ranks)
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
