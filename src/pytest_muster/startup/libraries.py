"""Decides what a template preloads: the suite's libraries and those that its tests import.

The project under test is never preloaded, and neither is a library that proved unsafe or stale.
"""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_muster.startup.imports import Import, ImportLog, is_within, loaded_libraries
from pytest_muster.startup.preloading import ImportList

# A library that was left out may be fixed later, and trying again costs only one import.
_TRY_AGAIN_AFTER = 7 * 24 * 3600
NO_LONGER_IMPORTED = "is no longer wanted by its test"
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.:]+)")


class LeftOut(NamedTuple):
    """Why a module is not preloaded."""

    reason: str  # what importing it does; empty if a left-out module merely imported it
    only_for_ranks: bool
    since: float


def still_left_out(stored: dict[str, list[object]]) -> dict[str, LeftOut]:
    entries = {module: LeftOut._make(fields) for module, fields in stored.items()}
    oldest = time.time() - _TRY_AGAIN_AFTER
    return {module: entry for module, entry in entries.items() if entry.since > oldest}


class Libraries:
    """Owns the log of the suite's imports, and the packages that must not be preloaded."""

    def __init__(self, project: set[str], left_out: dict[str, LeftOut]) -> None:
        self.project = project
        self.left_out = left_out
        self.log: ImportLog | None = None
        self.is_a_guess = False  # True if no log saw the suite load, so variables may be wrong.
        self._fixed: list[Import] | None = None

    def excluded(self, *, for_ranks: bool = False) -> frozenset[str]:
        names = (name for name, why in self.left_out.items() if for_ranks or not why.only_for_ranks)
        return frozenset({*self.project, *names})

    def watch(self, listener: Callable[[Import], None] | None = None) -> ImportLog:
        self.log = ImportLog(self.excluded(), listener, freezes=True)
        return self.log

    def stop_watching(self) -> None:
        if self.log:
            self.log.stop()

    def guess(self, variables: dict[str, str | None]) -> None:
        """Without a log, assume that the suite imported all loaded libraries with `variables`."""
        self.is_a_guess = True
        # A package goes before its modules, or each of them would be blamed for it in turn.
        loaded = dict.fromkeys(loaded_libraries())
        lineages = (itertools.accumulate(name.split("."), "{}.{}".format) for name in loaded)
        ordered = dict.fromkeys(itertools.chain.from_iterable(lineages))
        self._fixed = [Import(module, variables) for module in ordered if module in loaded]

    def use(self, imports: list[Import]) -> None:
        """Use these imports instead of the log's, until one of them is left out."""
        self.is_a_guess, self._fixed = False, imports

    def leave_out(
        self, module: str, reason: str, *, only_for_ranks: bool = False, along: Iterable[str] = ()
    ) -> bool:
        """Stop preloading a module. Returns False if it was already left out."""
        known = self.left_out.get(module)
        if known and (only_for_ranks or not known.only_for_ranks):
            return False
        entry = LeftOut(reason, only_for_ranks, time.time())
        self.left_out = dict.fromkeys(along, entry._replace(reason="")) | self.left_out
        self.left_out[module] = entry
        return True

    def first_imported_after(self, module: str, *, for_ranks: bool) -> tuple[str, ...]:
        """The imports after this one, apart from those within packages that came before it."""
        names = [each.module for each in self.order(for_ranks=for_ranks).imports]
        before = list(itertools.takewhile(lambda name: name != module, names))
        return tuple(name for name in names[len(before) :] if not is_within(name, before))

    def order(self, *, for_ranks: bool = False) -> ImportList:
        excluded = self.excluded(for_ranks=for_ranks)
        imports = [each for each in self._fixed or () if not is_within(each.module, excluded)]
        # Only the log knows what a left-out module imports.
        if self.log and imports != self._fixed:
            imports = self.log.libraries(excluded)
        return ImportList(imports, excluded)


def project_packages(config: pytest.Config) -> set[str]:
    """The project's packages that are known before the suite loads, even installed ones."""
    given, root = config.known_args_namespace, config.rootpath
    folders = [folder for parent in (root, root / "src") for folder in parent.glob("*/")]
    is_a_project = not _installed_packages([root / "any"])
    names = {each.name for each in folders if is_a_project and (each / "__init__.py").exists()}
    names.add(root.name.replace("-", "_"))
    selected = [str(each) for each in given.file_or_dir] or config.getini("testpaths") or ["."]
    names |= _installed_packages(config.invocation_params.dir / each for each in selected)
    modules = [each for each in getattr(given, "cov_source", None) or () if isinstance(each, str)]
    if given.pyargs:
        modules += selected
    return names | {re.split(r"[.:]", each)[0] for each in modules}


def packages_holding_tests(session: pytest.Session) -> set[str]:
    return _installed_packages({item.path for item in session.items})


def _installed_packages(paths: Iterable[Path | str]) -> set[str]:
    return {found[1] for path in paths if (found := _INSTALLED.match(os.path.abspath(path)))}


class LearnedImports:
    """Owns the modules learned for each test file, and those that must not be preloaded."""

    def __init__(self, remembered: Any) -> None:
        remembered = remembered if isinstance(remembered, dict) else {}
        self.left_out = still_left_out(remembered.get("left_out", {}))
        self.modules: dict[str, None] = {}  # for this run, in the order of import
        self._by_file: dict[str, list[str]] = dict(remembered.get("files", {}))
        self._by_test: dict[str, list[str]] = dict(remembered.get("tests", {}))
        # Workers check that these tests, by number, still import what they did last time.
        self.expected: dict[int, list[str]] | None = None

    def recall_for_tests(self, tests: list[str]) -> None:
        found = ((number, self._by_test.get(test)) for number, test in enumerate(tests))
        self.expected = {number: self._allowed(modules) for number, modules in found if modules}
        self.modules |= dict.fromkeys(itertools.chain.from_iterable(self.expected.values()))

    def recall_for(self, files: Iterable[str]) -> None:
        for file in files:
            self.modules |= dict.fromkeys(self._allowed(self._by_file.get(file, ())))

    def learn(self, file: str, imported: list[tuple[str, bool]], test: str = "") -> None:
        """`imported` has each module, and whether the variables were unchanged at its import."""
        for module in (module for module, is_clean in imported if not is_clean):
            self.leave_out(module, "follows a change of variables")
        if test and self.expected is not None:
            self._by_test[test] = list(
                {**dict.fromkeys(self._by_test.get(test, ())), **dict(imported)}
            )
        new = [module for module in self._allowed(dict(imported)) if module not in self.modules]
        if new:
            self.modules |= dict.fromkeys(new)
            self._by_file[file] = list(dict.fromkeys([*self._by_file.get(file, ()), *new]))

    def leave_out(self, module: str, reason: str) -> None:
        self.left_out.setdefault(module, LeftOut(reason, False, time.time()))
        self.modules = dict.fromkeys(self._allowed(self.modules))

    def forget(self, module: str) -> None:
        self.modules.pop(module, None)
        for modules in *self._by_file.values(), *self._by_test.values():
            modules[:] = [each for each in modules if each != module]

    def to_remember(self) -> dict[str, object]:
        def pruned(learned: dict[str, list[str]]) -> dict[str, list[str]]:
            return {key: kept for key, each in learned.items() if (kept := self._allowed(each))}

        return {
            "left_out": {module: list(entry) for module, entry in self.left_out.items()},
            "files": pruned(self._by_file),
            "tests": pruned(self._by_test),
        }

    def _allowed(self, modules: Iterable[str]) -> list[str]:
        return [module for module in modules if not is_within(module, self.left_out)]
