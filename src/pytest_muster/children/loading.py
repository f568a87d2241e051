"""Imports libraries in a template, and hands them to a child exactly as it imports them."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from typing import Any

from pytest_muster.children import effects, variables
from pytest_muster.children.effects import Effect, EffectRecorder
from pytest_muster.children.graph import ImportGraph
from pytest_muster.children.lessons import package_of
from pytest_muster.frameworks import generators
from pytest_muster.processes.template import Unsafe
from pytest_muster.startup import code, environment
from pytest_muster.startup.hidden import HiddenModules, Stale, why_files_differ
from pytest_muster.startup.imports import Import
from pytest_muster.startup.preloading import ImportList, ImportRecord, Preloader

_ABOUT_THE_PROCESS = (
    ("os", "getpid"), ("os", "getppid"), ("os", "getpgrp"), ("os", "register_at_fork"),
    ("multiprocessing", "current_process"), ("multiprocessing", "parent_process"),
)  # fmt: skip
_MAIN_ALIAS = "__mp_main__"  # Importing multiprocessing gives `__main__` this second name.


@dataclass
class _Findings:
    """What one import read and did, beyond what matters to a worker."""

    base: dict[str, str]  # the variables of the request that it was made for
    effects: list[Effect] = field(default_factory=list)
    argv: list[str] | None = None  # None unless it read them
    # Each package has called this function, whose answer is true of the template alone.
    asked: dict[str, str] = field(default_factory=dict)
    # psutil only tries out /proc with its id. The others have asked to be told of forks.
    expect_forks: set[str] = field(default_factory=lambda: {"psutil"})
    draws: bool = False  # It took numbers from a global random generator.


class ChildLoader:
    """Owns what a template has imported, muster's own modules included."""

    def __init__(self, graph: ImportGraph, at_start: Collection[str]) -> None:
        self.graph = graph
        self.preloader = Preloader()
        self.findings: dict[ImportRecord, _Findings] = {}
        self.streams: dict[tuple[int, int], int] = {}
        self.own_record = ImportRecord(__name__, {})
        self.order: dict[str, int] = {}  # in which the modules finished loading
        self._module_count = 0
        self._at_start = at_start

    def load(self, wanted: Import, excluded: frozenset[str]) -> Unsafe | None:
        steps, found = self.preloader.steps, _Findings(environment.snapshot())
        count, states = len(steps), generators.global_states()
        recorder = EffectRecorder(package_of(wanted.module))
        with effects.undone(), recorder.holding_back(), _watching(found):
            for earlier in self.findings.values():
                for effect in earlier.effects:
                    effect.set_up()
            self.graph.around = recorder.loading
            with variables.watching_scans() as scanned:
                unsafe = self.preloader.load(ImportList([wanted], excluded))
            self.graph.around = None
        self.streams |= recorder.streams
        for record in steps[count:]:
            self.findings[record], found.effects = found, recorder.effects
            record.variables_read |= scanned
            found.argv = sys.argv if record.reads_arguments else None
            found.draws = not record.random_state and generators.have_moved(states)
            self.graph.include(record.module, record.modules)
            for effect in found.effects:  # The import of its own package may have failed.
                effect.module = effect.module if effect.module in record.modules else record.module
        asked = [name for package, name in found.asked.items() if package not in found.expect_forks]
        return unsafe or (Unsafe(wanted.module, f"calls {asked[0]}") if asked else None)

    def fits(
        self, record: ImportRecord, given: Mapping[str, str], folder: str, argv: object
    ) -> bool:
        """Returns whether a child that starts like this could use the import."""
        found = self.findings[record]
        is_same_place = record.working_folder in (None, folder) and found.argv in (None, argv)
        return is_same_place and not _differences(record, found.base, variables.at_start(given))

    def prepare_for_children(self) -> None:
        """Do once what each child would otherwise do, at the price of copying many pages."""
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        self.graph.prune()
        steps = self.preloader.steps
        known = set(self._at_start).union(*(each.modules for each in steps))
        # All that no library's import has loaded gets a record, so that it is hidden too.
        own = {name: module for name, module in sys.modules.items() if name not in known}
        self.own_record = ImportRecord(__name__, {}, own)
        loaded = (name for step in (self.own_record, *steps) for name in step.modules)
        self.order = {name: at for at, name in enumerate(loaded)}


def _differences(
    record: ImportRecord, then: Mapping[str, str], now: Mapping[str, str]
) -> list[str]:
    """Returns the changed variables that the import has read, or may have."""
    read = set(map(os.fsdecode, record.variables_read))
    has_copied = read.issuperset([environment.ALL_VARIABLES, *then])
    may_read_any = record.is_native or environment.ALL_VARIABLES in read
    return sorted(
        name
        for name in environment.changes(then, now)
        if name in read or has_copied or (may_read_any and variables.may_change_a_library(name))
    )


@contextlib.contextmanager
def _watching(found: _Findings) -> Iterator[None]:
    """See whether a library asks about this very process."""

    def watch(module: str, name: str) -> None:
        names = vars(sys.modules[module])
        real = names[name]

        def ask(**handlers: object) -> Any:
            if names[name] is ask and effects.is_called_by_library():
                package = package_of(sys._getframe(1).f_globals.get("__name__", ""))
                if handlers:
                    found.expect_forks.add(package)
                else:
                    found.asked[package] = f"{module}.{name}"
            return real(**handlers)

        names[name] = ask
        undo.callback(names.__setitem__, name, real)

    with contextlib.ExitStack() as undo:
        for module, name in _ABOUT_THE_PROCESS:
            watch(module, name)
        yield


class ChildModules(HiddenModules):
    """Hides Python's own modules too, and shows only what each import would really load."""

    def __init__(
        self, loader: ChildLoader, on_stale: Callable[[Stale], None], on_use: Callable[[str], None]
    ) -> None:
        self._loader = loader
        self._on_use = on_use
        self._packages = {package_of(step.module) for step in loader.preloader.steps}
        self._hooks = [builtins.__import__, *sys.meta_path]
        self._unseen = variables.unseen()
        self.random_state = generators.python_state()
        loader.preloader.steps.insert(0, loader.own_record)
        self._order = loader.order
        super().__init__(loader.preloader, on_stale)
        # A test may have put a module in any other folder since the template looked there.
        self._path = {each for each in self._path if not code.is_suite(each + os.sep)}

    def is_hidden(self, name: str) -> bool:
        return name in self._records

    def packages(self) -> list[str]:
        """Returns the packages that were imported ahead by name, and are still hidden."""
        return list(filter(self.is_hidden, self._packages))

    def _is_to_hide(self, name: str) -> bool:
        return True

    def _is_added(self, name: str, record: ImportRecord) -> bool:
        """A submodule that its package imports has finished loading before the package."""
        return self._order[name] > self._order.get(name.rpartition(".")[0], -1)

    def _loaded_along(self, wanted: str) -> list[str]:
        needed = self._loader.graph.closure(wanted, self._records)
        return sorted(needed, key=self._order.__getitem__)

    def _show(self, name: str) -> bool:
        if not super()._show(name):
            return False
        if name in self._packages:
            self._on_use(name)
        elif name == _MAIN_ALIAS:
            sys.modules[name] = sys.modules["__main__"]
        return True

    def _why_stale(self, record: ImportRecord, names: list[str]) -> str | None:
        found = self._loader.findings.get(record)
        libraries = {package_of(name) for name in names} - sys.stdlib_module_names
        # Standard modules that came along with a library do not depend on what it has read.
        if found and libraries:
            now = environment.snapshot() | dict(variables.unseen() - self._unseen)
            if changed := _differences(record, record.environment, now):
                return f"may read {', '.join(changed)}, which differs from child to child"
            if found.argv not in (None, sys.argv):
                return "reads the arguments, which differ from child to child"
            if found.draws and generators.may_be_seeded(self.random_state):
                return "draws random numbers, which the child has seeded"
            if reason := why_files_differ(record) or self._why_blocked(libraries):
                return reason
        return self._why_replaced(record, names)

    def _why_blocked(self, packages: set[str]) -> str | None:
        """A child may make a library unavailable, to show that the project does without it."""
        if self._is_childs_own(builtins.__import__, builtins.__import__):
            return "goes through `__import__`, which the child replaces"
        finders = [f for f in sys.meta_path if self._is_childs_own(f, getattr(f, "find_spec", f))]
        usual = self._loader.preloader.path
        is_usual = [entry for entry in sys.path if entry in usual] == usual
        for name in sorted(packages):
            try:
                if any(finder.find_spec(name, None, None) for finder in finders):
                    return f"loads {name}, which the suite replaces"
            except Exception:
                return f"loads {name}, which the child forbids"
            spec = None if is_usual else PathFinder.find_spec(name, usual)
            if spec and spec.origin != getattr(PathFinder.find_spec(name), "origin", None):
                return f"loads {name}, which is not on the child's path"
        return None

    def _is_childs_own(self, hook: object, function: Any) -> bool:
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        return hook not in self._hooks and not code.is_installed(file)

    def _repeat(self, record: ImportRecord, shown: list[str], wanted: str) -> str | None:
        if (found := self._loader.findings.get(record)) is None:
            return None
        reason, names = None, set(shown)
        for effect in found.effects:
            if effect.module in names:
                reason = reason or effect.repeat()
                # The rest of the import has seen these values, so they do not make it stale.
                record.environment = variables.changed(record.environment, effect.variables)
        if record.module not in names:
            return reason
        record.variables_set = {}
        return reason or super()._repeat(record, shown, wanted)
