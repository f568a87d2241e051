"""Keeps preloaded modules out of `sys.modules` until the suite imports them.

So the suite sees what a new interpreter would show it. And at each import there is a moment at
which to check that importing the module now would have come to the same.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_muster.compat import cpython
from pytest_muster.compat.cpython import namespace
from pytest_muster.startup import code, environment
from pytest_muster.startup.imports import is_within
from pytest_muster.startup.preloading import Preloader, Step, checksum


class Stale(NamedTuple):
    """A module that was imported ahead, and would have come out otherwise at its proper time."""

    module: str
    reason: str  # what importing it does
    packages: tuple[str, ...] = ()  # that came along, and may be the true cause


def _root(name: str) -> str:
    return name.partition(".")[0]


class HiddenModules:
    def __init__(self, preloader: Preloader, on_stale: Callable[[Stale], None]) -> None:
        """The import goes on with the stale module, unless `on_stale` raises."""
        self._on_stale = on_stale
        self._path = set(preloader.path)
        self._steps = {  # of each hidden module, in the order of completion
            name: step
            for step in preloader.steps
            for name in step.modules
            # muster and pytest import standard modules whenever they please.
            if _root(name) not in sys.stdlib_module_names
        }
        self._unapplied = list(preloader.steps)
        self._children: dict[str, _HiddenChildren] = {}
        for name, step in self._steps.items():
            parent = name.rpartition(".")[0]
            is_added = self._steps.get(parent) is not step or is_within(step.module, [name])
            if is_added and parent in sys.modules:
                self._hide_attribute(name)
        for name in self._steps:
            sys.modules.pop(name, None)
        if self._steps:
            cpython.add_import_hook(self._find)

    def _hide_attribute(self, name: str) -> None:
        parent, _, child = name.rpartition(".")
        variables = namespace(sys.modules[parent])
        if child in variables and variables[child] is sys.modules.get(name):
            if parent not in self._children:
                self._children[parent] = _HiddenChildren(parent, variables)
            self._children[parent].hide(child)

    def _find(self, name: str, find: cpython.Find) -> ModuleSpec | None:
        if name not in self._steps:
            return find()
        real = namespace(self._steps[name].modules[name]).get("__spec__")
        loader: Any = _Loader(self._reveal)
        spec = ModuleSpec(name, loader, origin=getattr(real, "origin", None))
        spec.has_location = spec.origin is not None
        return spec

    def _reveal(self, wanted: str) -> None:
        """Show a module, and those that were complete before it, as it may depend on any."""
        __tracebackhide__ = True
        del sys.modules[wanted]  # The import system has put an empty module there.
        last = self._steps.get(wanted)
        names = [*itertools.takewhile(lambda name: name != wanted, self._steps), wanted]
        roots = {name for name in names if "." not in name}
        # A package that is still hidden may have been the importer of the wanted one.
        names = [name for name in names if _root(name) in roots or _root(name) not in self._steps]
        for step, group in itertools.groupby(names, self._steps.__getitem__):
            shown = list(group)
            reason = self._difference(step, shown)
            for name in shown:
                self._show(name)
            if step in self._unapplied and (step is not last or step.module in shown):
                self._unapplied.remove(step)
                reason = reason or _repeat_effects(step)
            if reason:
                others = {_root(name) for name in step.modules} - {_root(step.module)}
                self._on_stale(
                    Stale(step.module, reason, tuple(sorted(others - sys.stdlib_module_names)))
                )

    def _show(self, name: str) -> None:
        sys.modules.setdefault(name, self._steps.pop(name).modules[name])
        parent, _, child = name.rpartition(".")
        if parent in self._children:
            self._children[parent].show(child)

    def _difference(self, step: Step, names: list[str]) -> str | None:
        if variables := _variables_that_count(step):
            verb = "reads" if step.variables_read.issuperset(variables) else "may read"
            return f"{verb} {', '.join(variables)}, which differs from process to process"
        if step.working_folder not in (None, os.getcwd()):
            return "reads the working folder, which the suite changes"
        for path, expected in step.files_read.items():
            if checksum(path) != expected:
                return f"reads {os.path.basename(path)}, which the suite changes"
        for name in names:
            if name in sys.modules and sys.modules[name] is not step.modules[name]:
                return f"loads {name}, which the suite replaces"
        added = [entry for entry in sys.path if entry not in self._path]
        for name in [name for name in names if "." not in name] if added else ():
            own = namespace(step.modules[name]).get("__file__")
            if _origin(name, added) and _origin(name, sys.path) != own:
                return f"loads {name}, which the suite replaces"
        for name in step.not_found.difference(step.modules):
            if sys.modules.get(name) is not None or _origin(name, added):
                return f"looks for {name}, which only the suite provides"
        return None


def _origin(name: str, path: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, path) if path else None
    return spec.origin if spec else None


def _variables_that_count(step: Step) -> list[str]:
    changed = environment.material(environment.changes(step.environment, environment.snapshot()))
    is_opaque = step.is_native or environment.EVERY in step.variables_read
    return [
        name
        for name in changed
        if name in step.variables_read or (is_opaque and environment.may_be_read_natively(name))
    ]


def _repeat_effects(step: Step) -> str | None:
    """Do what the import did to the process. Returns why it is stale, if it turns out to be."""
    environment.apply(step.variables_set)
    if step.random_state:
        random.setstate(step.random_state)
    try:
        for warning in step.warned:
            _warn_again(warning, step)
    except Warning:
        return "warns, and this suite makes that an error"
    for action, message, category, module, line in reversed(step.filters):
        text, place = (getattr(each, "pattern", each) or "" for each in (message, module))
        warnings.filterwarnings(action, text, category, place, line)
    return None


def _warn_again(warning: warnings.WarningMessage, step: Step) -> None:
    file, line = warning.filename, warning.lineno
    modules = (namespace(each) for each in (*step.modules.values(), *list(sys.modules.values())))
    variables = next((each for each in modules if each.get("__file__") == file), {})
    if code.is_plumbing(file) and variables.get("__name__") not in step.modules:
        frame: FrameType | None = sys._getframe()  # It was meant for whoever imports the module.
        while frame and code.is_plumbing(frame.f_code.co_filename):
            frame = frame.f_back
        if frame:
            file, line, variables = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    registry = variables.setdefault("__warningregistry__", {})
    module = variables.get("__name__", file)
    warnings.warn_explicit(warning.message, warning.category, file, line, module, registry)


class _Loader:
    def __init__(self, reveal: Callable[[str], None]) -> None:
        self._reveal = reveal

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        self._reveal(module.__name__)


class _HiddenChildren:
    """Stands as a package's `__getattr__` while some of its submodules are hidden.

    Libraries still get those, because the submodule's import may have patched them to expect it.
    """

    def __init__(self, package: str, variables: dict[str, Any]) -> None:
        self._package = package
        self._variables = variables
        self._usual = variables.get("__getattr__")
        self._hidden: dict[str, Any] = {}
        variables["__getattr__"] = self

    def hide(self, child: str) -> None:
        self._hidden[child] = self._variables.pop(child)

    def show(self, child: str) -> None:
        if child in self._hidden:
            self._variables[child] = self._hidden.pop(child)
        if not self._hidden and self._variables.get("__getattr__") is self:
            del self._variables["__getattr__"]
            if self._usual:
                self._variables["__getattr__"] = self._usual

    def __call__(self, name: str) -> Any:
        __tracebackhide__ = True
        if name in self._hidden and code.is_installed(sys._getframe(1).f_code.co_filename):
            module = self._hidden[name]
            with contextlib.suppress(AttributeError):
                return self._usual(name) if self._usual else module
            return module
        if self._usual:
            return self._usual(name)
        raise AttributeError(f"module {self._package!r} has no attribute {name!r}")
