"""Records which libraries a suite imports, in which order and under which variables."""

from __future__ import annotations

import contextlib
import gc
import sys
from _thread import get_ident
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from pytest_muster.compat import cpython
from pytest_muster.compat.pytest_internals import is_rewritten
from pytest_muster.startup import code, environment

_FREEZE_EVERY = 50  # modules


class Import(NamedTuple):
    module: str
    environment: environment.Changes  # what the suite had set by then


def is_within(module: str, packages: Collection[str]) -> bool:
    """Whether a module is one of these, or lies in one."""
    while module and module not in packages:
        module = module.rpartition(".")[0]
    return bool(module)


def is_library(spec: ModuleSpec | None) -> bool:
    """Whether a module is installed, and is neither a test module nor a plugin."""
    if not isinstance(spec, ModuleSpec) or is_rewritten(spec):
        return False
    return code.is_installed(spec.origin) and not code.is_plumbing(str(spec.origin))


def loaded_libraries() -> list[str]:
    modules = list(sys.modules.items())
    specs = {name: cpython.namespace(module).get("__spec__") for name, module in modules}
    return [name for name, spec in specs.items() if spec and is_library(spec) and spec.name == name]


@dataclass
class _Entry:
    outermost: Import
    nested: list[Import] = field(default_factory=list)  # of other packages
    runs_the_project: bool = False


class ImportLog:
    """Hears of each library that the suite imports, as opposed to one that a library imports.

    What lies in `excluded` counts as the suite's code, so its dependencies are logged.
    """

    def __init__(
        self,
        excluded: Collection[str] = (),
        listener: Callable[[Import], None] | None = None,
        *,
        freezes: bool = False,
    ) -> None:
        """With `freezes`, the collector is kept from going through the libraries as they load."""
        self.count = 0  # of all imports, the suite's own modules too
        self._excluded = excluded
        self._listener = listener
        self._freezes = freezes
        self._entries: list[_Entry] = []
        self._running: ModuleSpec | None = None
        self._thread = get_ident()
        self._start = environment.snapshot()
        self._set_by_suite: set[str] = set()
        self._set_by_library: set[str] = set()  # by the one that is running
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(environment.watched(on_write=self._variable_set))
        self._undo.callback(cpython.remove_import_hook, self._find)
        cpython.add_import_hook(self._find)

    def stop(self) -> None:
        self._undo.close()

    def clear(self) -> None:
        self._entries, self._running = [], None

    def suite_changes(self) -> environment.Changes:
        return self._changes(self._set_by_suite)

    def libraries(self, excluded: Collection[str] = ()) -> list[Import]:
        """Those that did load. One that is excluded gives way to its dependencies."""
        return [
            each
            for each in self._all(excluded)
            if each.module in sys.modules and not is_within(each.module, excluded)
        ]

    def running_the_project(self) -> list[str]:
        """The libraries that went on to import a module of the project."""
        return [entry.outermost.module for entry in self._entries if entry.runs_the_project]

    def _all(self, excluded: Collection[str]) -> Iterator[Import]:
        for entry in self._entries:
            if is_within(entry.outermost.module, excluded):
                yield from entry.nested
            else:
                yield entry.outermost

    def _is_in_library(self) -> bool:
        return self._running is not None and cpython.is_running_its_body(self._running)

    def _variable_set(self, name: str) -> None:
        (self._set_by_library if self._is_in_library() else self._set_by_suite).add(name)

    def _changes(self, names: set[str]) -> environment.Changes:
        now = environment.snapshot() if names else {}
        return {name: now.get(name) for name in names if now.get(name) != self._start.get(name)}

    def _find(self, name: str, find: cpython.Find) -> ModuleSpec | None:
        __tracebackhide__ = True
        spec = find()
        if spec is None or not spec.has_location or get_ident() != self._thread:
            return spec
        self.count += 1
        if self._is_in_library():
            self._note_nested(name, spec, self._entries[-1])
        elif is_library(spec) and not is_within(name, self._excluded):
            self._running, self._set_by_library = spec, set()
            self._entries.append(_Entry(Import(name, self.suite_changes())))
            if self._listener:
                self._listener(self._entries[-1].outermost)
        return spec

    def _note_nested(self, name: str, spec: ModuleSpec, entry: _Entry) -> None:
        if self._freezes and not self.count % _FREEZE_EVERY:
            gc.freeze()
        if code.is_the_projects(spec):
            entry.runs_the_project = True
        elif is_library(spec) and not is_within(name, [entry.outermost.module.partition(".")[0]]):
            changes = self._changes(self._set_by_suite | self._set_by_library)
            entry.nested.append(Import(name, changes))


class ImportRecorder:
    def __init__(self, excluded: frozenset[str]) -> None:
        self._log = ImportLog(excluded)
        self._seen = 0

    def new_imports(self) -> list[tuple[str, bool]] | None:
        """Each library module, and whether it was imported under an unchanged environment."""
        if self._log.count == self._seen:
            return None
        found = [
            (module, not environment.material(changes)) for module, changes in self._log.libraries()
        ]
        self._seen = self._log.count
        self._log.clear()
        return found
